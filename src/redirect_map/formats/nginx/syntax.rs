//! Splits an nginx configuration into tokens, and parses them into a tree of directives.

use std::borrow::Cow;

use crate::text_input::has_scheme;

/// Bounds the recursion of the parser and of every traversal of its result.
const MAX_BLOCK_DEPTH: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token<'a> {
    /// The text without its quotes, and with its escape sequences.
    Word(&'a str),
    Semicolon,
    BlockStart,
    BlockEnd,
    UnclosedQuote,
}

struct Lexer<'a> {
    remainder: &'a str,
    /// The line of the last token.
    line: u32,
    /// The line on which `remainder` starts.
    remainder_line: u32,
    /// Map entries contain no blocks, so a `{` does not end a word in one.
    is_map_entry: bool,
}

impl<'a> Lexer<'a> {
    fn new(text: &'a str, is_map_entry: bool) -> Self {
        Self {
            remainder: text,
            line: 1,
            remainder_line: 1,
            is_map_entry,
        }
    }

    fn consume(&mut self, byte_count: usize) -> &'a str {
        let (text, remainder) = self.remainder.split_at(byte_count);
        self.remainder = remainder;
        self.remainder_line += memchr::memchr_iter(b'\n', text.as_bytes()).count() as u32;
        text
    }

    /// Returns the offset of the first unescaped character for which `is_end` is true, given the
    /// character before it.
    fn find_end(&self, is_end: impl Fn(char, char) -> bool) -> Option<usize> {
        let (mut previous, mut is_escaped) = (' ', false);
        self.remainder.find(|c| {
            let is_match = !is_escaped && is_end(previous, c);
            (previous, is_escaped) = (c, !is_escaped && c == '\\');
            is_match
        })
    }
}

impl<'a> Iterator for Lexer<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        loop {
            self.consume(self.remainder.len() - self.remainder.trim_start().len());
            if !self.remainder.starts_with('#') {
                break;
            }
            self.consume(self.remainder.find('\n').unwrap_or(self.remainder.len()));
        }
        self.line = self.remainder_line;
        let token = match self.remainder.chars().next()? {
            ';' => Token::Semicolon,
            '{' => Token::BlockStart,
            '}' => Token::BlockEnd,
            quote @ ('"' | '\'') => {
                self.consume(1);
                match self.find_end(|_, c| c == quote) {
                    Some(end) => Token::Word(self.consume(end)),
                    None => return Some(Token::UnclosedQuote),
                }
            }
            _ => {
                let end = self.find_end(|previous, c| {
                    c.is_whitespace()
                        || c == ';'
                        || c == '{' && previous != '$' && !self.is_map_entry
                });
                return Some(Token::Word(
                    self.consume(end.unwrap_or(self.remainder.len())),
                ));
            }
        };
        self.consume(1);
        Some(token)
    }
}

/// Splits one line of a `map` block into tokens, up to any comment.
pub fn tokenize_map_line(line: &str) -> Vec<Token<'_>> {
    Lexer::new(line, true).collect()
}

/// Whether `line` is one entry of a `map` that contains redirects.
pub fn is_map_entry(line: &str) -> bool {
    matches!(tokenize_map_line(line)[..], [Token::Word(key), Token::Word(value), Token::Semicolon]
        if key.starts_with(['/', '~']) || key == "default" || has_scheme(value))
}

pub struct Directive<'a> {
    pub line: u32,
    pub name: Cow<'a, str>,
    pub arguments: Vec<Cow<'a, str>>,
    pub block: Option<Vec<Directive<'a>>>,
}

impl Directive<'_> {
    pub fn get_children(&self) -> &[Self] {
        self.block.as_deref().unwrap_or_default()
    }

    pub fn list_arguments(&self) -> Vec<&str> {
        self.arguments.iter().map(|argument| &**argument).collect()
    }

    /// Calls `visit` for this directive and for each of its descendants.
    pub fn visit_tree<'d>(&'d self, visit: &mut impl FnMut(&'d Self)) {
        visit(self);
        for child in self.get_children() {
            child.visit_tree(visit);
        }
    }
}

/// A syntax error makes the structure of the remaining file unknown, so it is fatal.
pub fn parse_directives(text: &str) -> Result<Vec<Directive<'_>>, String> {
    let mut lexer = Lexer::new(text, false);
    parse_block(&mut lexer, 0).map_err(|reason| format!("line {}: {reason}", lexer.line))
}

fn parse_block<'a>(
    lexer: &mut Lexer<'a>,
    depth: usize,
) -> Result<Vec<Directive<'a>>, &'static str> {
    let mut directives = Vec::new();
    loop {
        let name = match lexer.next() {
            Some(Token::Word(name)) => unescape_word(name),
            None if depth == 0 => return Ok(directives),
            Some(Token::BlockEnd) if depth > 0 => return Ok(directives),
            None => return Err("the file ends inside a block: expected \"}\""),
            Some(Token::UnclosedQuote) => return Err("a quote opens and never closes"),
            Some(_) => return Err("expected a directive, and found \";\", \"{\" or \"}\""),
        };
        let (line, mut arguments) = (lexer.line, Vec::with_capacity(1));
        let block = loop {
            match lexer.next() {
                Some(Token::Word(word)) => arguments.push(unescape_word(word)),
                Some(Token::Semicolon) => break None,
                Some(Token::BlockStart) if depth == MAX_BLOCK_DEPTH => {
                    return Err("blocks are nested too deeply");
                }
                Some(Token::BlockStart) => break Some(parse_block(lexer, depth + 1)?),
                Some(Token::UnclosedQuote) => return Err("a quote opens and never closes"),
                Some(Token::BlockEnd) | None => {
                    lexer.line = line;
                    return Err("the directive does not end in \";\"");
                }
            }
        };
        directives.push(Directive {
            line,
            name,
            arguments,
            block,
        });
    }
}

/// nginx keeps the backslash of any other escape sequence, which regular expressions rely on.
fn unescape_word(word: &str) -> Cow<'_, str> {
    if !word.contains('\\') {
        return word.into();
    }
    let (mut text, mut characters) = (String::new(), word.chars());
    while let Some(c) = characters.next() {
        match (c == '\\').then(|| characters.next()).flatten() {
            None => text.push(c),
            Some(escaped @ ('"' | '\'' | '\\')) => text.push(escaped),
            Some('t') => text.push('\t'),
            Some('r') => text.push('\r'),
            Some('n') => text.push('\n'),
            Some(other) => text.extend(['\\', other]),
        }
    }
    text.into()
}
