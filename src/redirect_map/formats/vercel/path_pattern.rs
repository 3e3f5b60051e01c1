//! The source syntax of `vercel.json`, which is that of path-to-regexp 6: `:name`, `:name(regex)`,
//! `(regex)` and `{prefix:name}`, each with an optional `?`, `*` or `+`.

use super::super::regex_source::decode_escapes;
use super::super::source::parse_path_pattern;
use crate::redirect_map::SourcePath;

const SEGMENT_PATTERN: &str = "[^/]+?";

/// Returns the source and the name of each of its captures, which is empty for `(regex)`.
pub fn parse_source(source: &str) -> Result<(SourcePath<'_>, Vec<&str>), String> {
    let is_simple = |segment: &str| match segment.strip_prefix(':') {
        Some(name) => name.starts_with(char::is_alphabetic) && split_name(name).1.is_empty(),
        None => !segment.contains(|c| r":(){}*+?\".contains(c)),
    };
    if !source.starts_with('/') {
        return Err("the source must start with /".into());
    } else if source.split('/').all(is_simple) {
        return Ok(parse_path_pattern(source));
    }
    let mut parser = PatternParser {
        remainder: source,
        names: Vec::new(),
    };
    let pattern = parser.convert_to_regex()?;
    Ok((
        SourcePath::Regex(decode_escapes(&pattern).into()),
        parser.names,
    ))
}

/// Splits `text` after the parameter name that it starts with.
pub fn split_name(text: &str) -> (&str, &str) {
    text.split_at(
        text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .unwrap_or(text.len()),
    )
}

struct PatternParser<'a> {
    remainder: &'a str,
    names: Vec<&'a str>,
}

impl<'a> PatternParser<'a> {
    fn convert_to_regex(&mut self) -> Result<String, String> {
        let mut regex = String::from("^");
        loop {
            let mut literal = self.read_literal();
            let (prefix, pattern, suffix);
            if self.consume('{') {
                (prefix, pattern, suffix) = (
                    self.read_literal(),
                    self.read_parameter()?,
                    self.read_literal(),
                );
                if !self.consume('}') {
                    return Err("the source has a { without its }".into());
                }
            } else if let Some(parameter) = self.read_parameter()? {
                // A `/` or `.` before a parameter is optional or repeated together with it.
                prefix =
                    literal.split_off(literal.len() - usize::from(literal.ends_with(['/', '.'])));
                (pattern, suffix) = (Some(parameter), String::new());
            } else if self.remainder.is_empty() {
                return Ok(regex + &regex_syntax::escape(&literal) + "$");
            } else {
                return Err("the source has a *, +, ? or } that follows no parameter: write /:path* for a prefix".into());
            }
            let modifier = ['?', '*', '+']
                .into_iter()
                .find(|&modifier| self.consume(modifier));
            let (prefix, suffix) = (regex_syntax::escape(&prefix), regex_syntax::escape(&suffix));
            regex_syntax::escape_into(&literal, &mut regex);
            regex += &match (pattern, modifier) {
                (None, _) => format!("(?:{prefix}{suffix}){}", String::from_iter(modifier)),
                (Some(pattern), None) => format!("{prefix}({pattern}){suffix}"),
                (Some(pattern), Some('?')) => format!("(?:{prefix}({pattern}){suffix})?"),
                (Some(pattern), Some(modifier)) => {
                    let optional = if modifier == '*' { "?" } else { "" };
                    format!(
                        "(?:{prefix}((?:{pattern})(?:{suffix}{prefix}(?:{pattern}))*){suffix}){optional}"
                    )
                }
            };
        }
    }

    fn consume(&mut self, expected: char) -> bool {
        self.remainder
            .strip_prefix(expected)
            .map(|remainder| self.remainder = remainder)
            .is_some()
    }

    fn read_literal(&mut self) -> String {
        let mut literal = String::new();
        loop {
            let mut characters = self.remainder.chars();
            match characters.next() {
                None | Some(':' | '(' | '{' | '}' | '*' | '+' | '?') => return literal,
                Some('\\') => literal.extend(characters.next()),
                Some(c) => literal.push(c),
            }
            self.remainder = characters.as_str();
        }
    }

    /// Reads `:name`, `(regex)` or both, and returns the parameter's regular expression.
    fn read_parameter(&mut self) -> Result<Option<&'a str>, String> {
        let mut name = "";
        if self.consume(':') {
            (name, self.remainder) = split_name(self.remainder);
            if name.is_empty() {
                return Err("the source has a : without a parameter name".into());
            }
        }
        let pattern = match self.consume('(') {
            true => self.read_group()?,
            false if name.is_empty() => return Ok(None),
            false => SEGMENT_PATTERN,
        };
        self.names.push(name);
        Ok(Some(pattern))
    }

    /// Reads up to the `)` that closes the current group.
    fn read_group(&mut self) -> Result<&'a str, String> {
        let (text, mut depth) = (self.remainder, 1);
        let mut characters = text.char_indices();
        while let Some((index, c)) = characters.next() {
            match c {
                '\\' => _ = characters.next(),
                '(' if !text[index..].starts_with("(?") => {
                    return Err(
                        "a parameter's regular expression must not have a capturing group".into(),
                    );
                }
                '(' => depth += 1,
                ')' if depth == 1 => {
                    self.remainder = &text[index + 1..];
                    return Ok(&text[..index]);
                }
                ')' => depth -= 1,
                _ => {}
            }
        }
        Err("the source has a ( without its )".into())
    }
}
