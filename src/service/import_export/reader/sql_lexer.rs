//! Splits a MySQL dump into tokens, without its comments. Memory use is bounded by one row.

use std::io::BufRead;

use crate::service::import_export::{Error, Result};
use crate::text_input::check_row_length;

#[derive(PartialEq, Eq)]
pub enum Token {
    /// A keyword, an unquoted name or a number.
    Word(Vec<u8>),
    /// A string or a quoted name, unescaped.
    Quoted(Vec<u8>),
    Symbol(u8),
}

impl Token {
    pub fn is_keyword(&self, keyword: &str) -> bool {
        matches!(self, Self::Word(word) if word.eq_ignore_ascii_case(keyword.as_bytes()))
    }

    pub fn to_name(&self) -> String {
        match self {
            Self::Word(bytes) | Self::Quoted(bytes) => String::from_utf8_lossy(bytes).into_owned(),
            Self::Symbol(byte) => char::from(*byte).into(),
        }
    }
}

pub struct Lexer<R> {
    input: R,
    pub line: u64,
    /// The bytes read since [`Self::start_capture`].
    pub captured: Vec<u8>,
    capture_line: u64,
    /// Set while a statement is skipped, whose strings may have any length.
    is_skipping: bool,
    is_statement_complete: bool,
}

impl<R: BufRead> Lexer<R> {
    pub fn new(input: R) -> Self {
        Self {
            input,
            line: 1,
            captured: Vec::new(),
            capture_line: 1,
            is_skipping: false,
            is_statement_complete: true,
        }
    }

    pub fn start_capture(&mut self) {
        self.captured.clear();
        self.capture_line = self.line;
    }

    fn peek_byte(&mut self) -> Result<Option<u8>> {
        Ok(self.input.fill_buf().map_err(Error::Read)?.first().copied())
    }

    fn read_byte_if(&mut self, is_expected: impl Fn(u8) -> bool) -> Result<Option<u8>> {
        let Some(byte) = self.peek_byte()?.filter(|&byte| is_expected(byte)) else {
            return Ok(None);
        };
        self.input.consume(1);
        let is_line_end = byte == b'\n' || byte == b'\r' && self.peek_byte()? != Some(b'\n');
        self.line += u64::from(is_line_end);
        if !self.is_skipping {
            self.captured.push(byte);
            check_row_length(&self.captured, self.capture_line).map_err(Error::Read)?;
        }
        Ok(Some(byte))
    }

    fn skip_byte(&mut self, expected: u8) -> Result<bool> {
        Ok(self.read_byte_if(|byte| byte == expected)?.is_some())
    }

    fn expect_byte(&mut self) -> Result<u8> {
        (self.read_byte_if(|_| true)?).ok_or_else(|| self.build_truncation_error())
    }

    fn build_truncation_error(&self) -> Error {
        Error::at_line(self.line, "the SQL ends before it is complete")
    }

    pub fn expect_token(&mut self) -> Result<Token> {
        (self.read_token()?).ok_or_else(|| self.build_truncation_error())
    }

    pub fn read_token(&mut self) -> Result<Option<Token>> {
        while let Some(byte) = self.read_byte_if(|_| true)? {
            let token = match byte {
                _ if byte.is_ascii_whitespace() => continue,
                b'#' | b'-' if byte == b'#' || self.skip_byte(b'-')? => {
                    while self
                        .read_byte_if(|byte| !b"\r\n".contains(&byte))?
                        .is_some()
                    {}
                    continue;
                }
                b'/' if self.skip_byte(b'*')? => {
                    while !(self.expect_byte()? == b'*' && self.skip_byte(b'/')?) {}
                    continue;
                }
                b'\'' | b'"' | b'`' => Token::Quoted(self.read_quoted(byte)?),
                _ if is_word_byte(byte) => Token::Word(self.read_word(byte)?),
                _ => Token::Symbol(byte),
            };
            self.is_statement_complete = token == Token::Symbol(b';');
            return Ok(Some(token));
        }
        Ok(None)
    }

    fn read_word(&mut self, first_byte: u8) -> Result<Vec<u8>> {
        let mut word = vec![first_byte];
        let is_number = first_byte.is_ascii_digit();
        while let Some(byte) =
            self.read_byte_if(|byte| is_word_byte(byte) || is_number && byte == b'.')?
        {
            word.extend((!self.is_skipping).then_some(byte));
        }
        Ok(word)
    }

    fn read_quoted(&mut self, quote: u8) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        loop {
            let byte = match self.expect_byte()? {
                byte if byte == quote && !self.skip_byte(quote)? => return Ok(text),
                b'\\' if quote != b'`' => match self.expect_byte()? {
                    b'0' => 0,
                    b'b' => 0x08,
                    b'n' => b'\n',
                    b'r' => b'\r',
                    b't' => b'\t',
                    b'Z' => 0x1a,
                    byte => byte,
                },
                byte => byte,
            };
            text.extend((!self.is_skipping).then_some(byte));
        }
    }

    /// Reads up to the `)` that closes the last token, and returns the tokens between commas.
    pub fn read_list(&mut self) -> Result<Vec<Vec<Token>>> {
        let (mut elements, mut tokens, mut depth) = (Vec::new(), Vec::new(), 0_u32);
        loop {
            let token = self.expect_token()?;
            match token {
                Token::Symbol(symbol @ (b',' | b')')) if depth == 0 => {
                    elements.push(std::mem::take(&mut tokens));
                    match symbol {
                        b')' => return Ok(elements),
                        _ => continue,
                    }
                }
                Token::Symbol(b'(') => depth += 1,
                Token::Symbol(b')') => depth -= 1,
                _ => {}
            }
            tokens.push(token);
        }
    }

    /// Skips to the end of the current statement, unless the last token ended it.
    pub fn skip_statement(&mut self) -> Result<()> {
        self.is_skipping = true;
        while !self.is_statement_complete && self.read_token()?.is_some() {}
        self.is_skipping = false;
        Ok(())
    }
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$') || !byte.is_ascii()
}
