//! Compares the matcher with a reference that tries every rule in order, on seeded random maps.

use std::cmp::Reverse;

use fastrand::Rng;
use regex_automata::meta::Regex;

use super::*;

const SEGMENTS: [&str; 7] = ["a", "A", "ab", "b", "é", "É", ""];
const REGEXES: [&str; 10] = [
    "^/a/(.*)$",
    "^/a/(b|ab)$",
    "^/a/([^/]+)/b",
    "^/A(b?)",
    "^/(a|b)/a$",
    "(b)/$",
    "(ab)",
    "^/é/(.+)",
    "^/(.*)/A$",
    "(É)$|^/b$",
];
const PARAMETERS: [&str; 6] = ["x=1", "x=2", "y=1", "y=a", "Y=A", "z=:z"];

/// A rule, with its source path as regular expressions that respect and ignore case.
struct ReferenceRule<'a> {
    rule: Rule<'a>,
    regexes: [Regex; 2],
    /// Equal for rules that have the same path, provided that both match.
    path_key: String,
}

impl<'a> ReferenceRule<'a> {
    fn new(rule: Rule<'a>) -> Self {
        let translate_part = |part: &SourcePart| match part {
            SourcePart::Literal(literal) => literal.to_string(),
            SourcePart::Placeholder(_) => "([^/]+)".into(),
            SourcePart::Splat => "(.*)".into(),
        };
        let (pattern, path_key) = match &rule.path {
            SourcePath::Exact(path) => (format!("^{path}$"), String::new()),
            SourcePath::Template(parts) => {
                let pattern: String = parts.iter().map(translate_part).collect();
                (format!("^{pattern}$"), pattern.to_lowercase())
            }
            SourcePath::Regex(pattern) => (
                pattern.to_string(),
                format!("~{}{pattern}", rule.ignores_case),
            ),
        };
        let config = Regex::config()
            .dfa(false)
            .hybrid(false)
            .onepass(false)
            .auto_prefilter(false);
        let compile = |flags| {
            Regex::builder()
                .configure(config.clone())
                .build(&format!("{flags}{pattern}"))
                .unwrap()
        };
        Self {
            regexes: ["", "(?i)"].map(compile),
            rule,
            path_key,
        }
    }

    /// Returns the first capture, or the empty string, if the rule matches.
    fn find_capture(
        &self,
        path: &str,
        query: &[&str],
        is_subdomain: bool,
        ignores_case: bool,
    ) -> Option<String> {
        let ignores_case = ignores_case || self.rule.ignores_case;
        let is_equal = |left: &str, right: &str| {
            left == right || (ignores_case && left.eq_ignore_ascii_case(right))
        };
        let is_satisfied = |condition: &QueryCondition| {
            query.iter().filter_map(|pair| pair.split_once('=')).any(|(name, value)| {
                is_equal(name, &condition.name)
                    && !matches!(&condition.value, QueryValue::Literal(literal) if !is_equal(value, literal))
            })
        };
        if (is_subdomain && !self.rule.includes_subdomains)
            || !self.rule.query.iter().all(is_satisfied)
        {
            return None;
        }
        let regex = &self.regexes[usize::from(ignores_case)];
        let mut captures = regex.create_captures();
        regex.captures(path, &mut captures);
        captures
            .is_match()
            .then(|| captures.get_group(1).map_or("", |span| &path[span]).into())
    }
}

/// Returns the winning rule's index, its first capture, and whether it is a fallback.
fn find_reference(
    rules: &[ReferenceRule],
    path: &str,
    query: &[&str],
    is_subdomain: bool,
) -> Option<(usize, String, bool)> {
    let toggled = path
        .strip_suffix('/')
        .map_or(format!("{path}/"), String::from);
    let passes = [
        (path, false),
        (path, true),
        (&toggled, false),
        (&toggled, true),
    ];
    passes
        .into_iter()
        .enumerate()
        .find_map(|(pass, (path, ignores_case))| {
            let matches: Vec<_> = (rules.iter().enumerate())
                .filter(|(_, rule)| pass == 0 || !matches!(rule.rule.path, SourcePath::Regex(_)))
                .filter_map(|(index, rule)| {
                    Some((
                        index,
                        rule.find_capture(path, query, is_subdomain, ignores_case)?,
                    ))
                })
                .collect();
            let path_key = &rules[matches.first()?.0].path_key;
            (matches.into_iter())
                .filter(|(index, _)| rules[*index].path_key == *path_key)
                .min_by_key(|(index, _)| Reverse(rules[*index].rule.query.len()))
                .map(|(index, capture)| (index, capture, pass > 0))
        })
}

fn generate_path(rng: &mut Rng, placeholder_percent: u8) -> String {
    let mut path = String::new();
    for _ in 0..rng.usize(1..4) {
        path.extend(["/", rng.choice(SEGMENTS).unwrap()]);
        if rng.u8(..100) < placeholder_percent {
            path.push_str(":p");
        }
    }
    path
}

fn generate_query(rng: &mut Rng, max_count: usize) -> Vec<&'static str> {
    (0..rng.usize(..=max_count))
        .map(|_| rng.choice(PARAMETERS).unwrap())
        .collect()
}

fn generate_rules(rng: &mut Rng) -> RuleList {
    let shared_path = generate_path(rng, 10);
    let mut list = RuleList::new();
    for line in 0..rng.u32(1..40) {
        let path = match rng.u8(..10) {
            0..3 => generate_path(rng, 0),
            3..6 => shared_path.clone(),
            6..8 => generate_path(rng, 50),
            _ => generate_path(rng, 0) + "*",
        };
        let condition_count = if rng.bool() { 3 } else { 0 };
        let source = format!("{path}?{}", generate_query(rng, condition_count).join("&"));
        let is_regex = rng.u8(..4) == 0;
        let has_capture = is_regex || path.contains([':', '*']);
        let mut rule = parse_rule(
            &source,
            if has_capture {
                "https://new.example/#$1"
            } else {
                "https://new.example/#"
            },
        );
        if is_regex {
            rule.path = SourcePath::Regex(rng.choice(REGEXES).unwrap().into());
        }
        list.push(&Rule {
            line,
            ignores_case: rng.u8(..5) == 0,
            includes_subdomains: rng.bool(),
            ..rule
        })
        .unwrap();
    }
    list
}

#[test]
fn matcher_agrees_with_the_reference() {
    let mut buffers = MatchBuffers::default();
    // Misses, strict exact matches, other strict matches and fallbacks.
    let mut outcome_counts = [0; 4];
    for seed in 0..150 {
        let mut rng = Rng::with_seed(seed);
        let list = generate_rules(&mut rng);
        let rules: Vec<_> = list.iter().map(ReferenceRule::new).collect();
        let map = RedirectMap::compile(list.clone()).unwrap();
        for _ in 0..100 {
            let (path, query, is_subdomain) = (
                generate_path(&mut rng, 0),
                generate_query(&mut rng, 4),
                rng.u8(..5) == 0,
            );
            // Every occurrence of a character has the same encoding, so captures can be compared.
            let encodings = [
                ("b", rng.choice(["b", "%62"])),
                ("é", rng.choice(["%C3%A9", "e%CC%81"])),
                ("É", Some("%C3%89")),
            ];
            let encode = |text: &str| {
                encodings.iter().fold(text.to_owned(), |text, (from, to)| {
                    text.replace(from, to.unwrap())
                })
            };
            let target = format!("{}?{}", encode(&path), query.join("&"));
            let request = MapRequest {
                is_subdomain,
                ..build_request(&target)
            };

            let expected = find_reference(&rules, &path, &query, is_subdomain).map(
                |(index, capture, is_fallback)| {
                    (
                        index,
                        format!("https://new.example/#{}", encode(&capture)),
                        is_fallback,
                    )
                },
            );
            let expected_exact = (expected.clone()).filter(|(index, _, is_fallback)| {
                !is_fallback && matches!(rules[*index].rule.path, SourcePath::Exact(_))
            });
            let describe = |found: RuleMatch| {
                (
                    found.rule_index,
                    found.location.escape_ascii().to_string(),
                    found.is_fallback,
                )
            };
            assert_eq!(
                map.find_exact(&mut buffers, request).map(describe),
                expected_exact,
                "seed {seed}: {target}"
            );
            assert_eq!(
                map.find_pattern(&mut buffers, request).map(describe),
                expected,
                "seed {seed}: {target}"
            );
            outcome_counts[match expected {
                None => 0,
                Some(_) if expected_exact.is_some() => 1,
                Some((_, _, is_fallback)) => 2 + usize::from(is_fallback),
            }] += 1;
        }
    }
    assert!(
        outcome_counts.iter().all(|&count| count > 200),
        "{outcome_counts:?}"
    );
}
