//! Parses a line in Adblock filter syntax. Only a rule that blocks navigation to a host or a URL
//! yields a blocklist entry: the others would block sites that the list's author allows.

/// Options with which a rule applies to navigation.
const NAVIGATION_OPTIONS: [&str; 3] = ["all", "doc", "document"];
/// Options that do not change which requests a rule applies to.
const NEUTRAL_OPTIONS: [&str; 3] = ["important", "match-case", "reason"];
/// Options that cancel a rule, restrict it to some referrers, or modify instead of block.
const NON_BLOCKING_OPTIONS: [&str; 7] = [
    "badfilter",
    "domain",
    "from",
    "third-party",
    "3p",
    "removeparam",
    "csp",
];
const COSMETIC_SEPARATORS: [&str; 5] = ["##", "#@#", "#?#", "#$#", "#%#"];

pub(super) enum AdblockRule<'a> {
    /// Blocks a host, or a URL if the pattern contains a slash.
    Block { pattern: &'a str },
    /// An exception, a cosmetic rule, or a rule for embedded resources only.
    Ignored,
}

impl<'a> AdblockRule<'a> {
    /// Returns `None` if `line` is not in Adblock syntax.
    pub fn parse(line: &'a str) -> Option<Self> {
        let is_cosmetic = line.find(['#', '/', ' ', '\t']).is_some_and(|index| {
            (COSMETIC_SEPARATORS.iter()).any(|separator| line[index..].starts_with(separator))
        });
        if is_cosmetic || line.starts_with("@@") {
            return Some(Self::Ignored);
        }
        let rule = line.strip_prefix('|')?.split_whitespace().next()?;
        let rule = rule.strip_prefix('|').unwrap_or(rule);
        let pattern = match rule.rsplit_once('$') {
            // In `||host/a$b^`, the `$` belongs to the path.
            Some((_, options)) if options.ends_with('^') => rule,
            Some((pattern, options)) if blocks_navigation(options) => pattern,
            Some(_) => return Some(Self::Ignored),
            None => rule,
        };
        let pattern = pattern.trim_end_matches(['^', '|', '*']);
        Some(Self::Block {
            pattern: pattern.strip_prefix("*.").unwrap_or(pattern),
        })
    }
}

fn blocks_navigation(options: &str) -> bool {
    let names = || (options.split(',')).filter_map(|option| option.split('=').next());
    let is_listed =
        |list: &[&str], name: &str| list.iter().any(|item| item.eq_ignore_ascii_case(name));
    let applies_to_navigation = names().any(|name| is_listed(&NAVIGATION_OPTIONS, name))
        || names().all(|name| is_listed(&NEUTRAL_OPTIONS, name));
    applies_to_navigation && !names().any(|name| is_listed(&NON_BLOCKING_OPTIONS, name))
}
