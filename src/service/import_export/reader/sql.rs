//! Reads the rows of a MySQL dump, as mysqldump and phpMyAdmin write it, one at a time.
//!
//! Nothing is executed. `CREATE TABLE` supplies the column names that an `INSERT` omits, and every
//! other statement is skipped. Only tables with a code and a URL are read.

use std::borrow::Cow;
use std::io::BufRead;

use foldhash::HashMap;

use super::columns::ColumnMap;
use super::sql_lexer::{Lexer, Token};
use super::{Row, RowCallback, Survey};
use crate::service::import_export::{Error, Result, quote_input};

/// The columns of `yourls_url`, for a dump without table definitions.
const YOURLS_COLUMNS: [&str; 6] = ["keyword", "url", "title", "timestamp", "ip", "clicks"];
#[rustfmt::skip]
const CONSTRAINT_KEYWORDS: [&str; 8] = ["primary", "unique", "key", "index", "constraint", "foreign", "fulltext", "check"];
#[rustfmt::skip]
const DUMP_PREFIXES: [&str; 10] = [
    "-- MySQL dump", "-- MariaDB dump", "-- phpMyAdmin", "-- Adminer", "/*!", "/*M!", "INSERT INTO ",
    "INSERT IGNORE INTO ", "REPLACE INTO ", "CREATE TABLE ",
];
const MAX_TABLES: usize = 10_000;

/// Whether `line` occurs only in a dump.
pub fn is_dump_line(line: &str) -> bool {
    let line = line.trim_start();
    DUMP_PREFIXES.iter().any(|prefix| line.starts_with(prefix))
}

struct DumpReader<'a, 's, R> {
    lexer: Lexer<R>,
    survey: &'a mut Survey<'s>,
    /// The column names of each table that has been defined.
    definitions: HashMap<String, Vec<String>>,
    /// The last statement's column names and their map, since statements usually repeat them.
    cached_columns: Option<(Vec<String>, ColumnMap)>,
}

pub fn for_each_row(input: impl BufRead, survey: &mut Survey, on_row: RowCallback) -> Result<()> {
    let mut reader = DumpReader {
        lexer: Lexer::new(input),
        survey,
        definitions: HashMap::default(),
        cached_columns: None,
    };
    loop {
        reader.lexer.start_capture();
        match reader.lexer.read_token()? {
            None => return Ok(()),
            Some(Token::Symbol(b';')) => continue,
            Some(token) if token.is_keyword("create") => reader.read_definition()?,
            Some(token) if token.is_keyword("insert") || token.is_keyword("replace") => {
                reader.read_insert(on_row)?;
            }
            Some(_) => {}
        }
        reader.lexer.skip_statement()?;
    }
}

impl<R: BufRead> DumpReader<'_, '_, R> {
    fn read_definition(&mut self) -> Result<()> {
        if !self.lexer.expect_token()?.is_keyword("table") {
            return Ok(());
        }
        let (table, Token::Symbol(b'(')) = self.read_table_name()? else {
            return Ok(());
        };
        let is_column = |token: &&Token| {
            let mut keywords = CONSTRAINT_KEYWORDS.iter();
            !keywords.any(|keyword| token.is_keyword(keyword))
        };
        let elements = self.lexer.read_list()?;
        let tokens = elements.iter().filter_map(|tokens| tokens.first());
        let names = tokens.filter(is_column).map(Token::to_name).collect();
        if self.definitions.len() < MAX_TABLES {
            self.definitions.insert(table, names);
        }
        Ok(())
    }

    /// Returns the last name before a symbol, `VALUES` or `SELECT`, and the token that follows it.
    fn read_table_name(&mut self) -> Result<(String, Token)> {
        let mut name = String::new();
        loop {
            match self.lexer.expect_token()? {
                Token::Symbol(b'.') => {}
                token @ Token::Symbol(_) => return Ok((name, token)),
                token if token.is_keyword("values") || token.is_keyword("select") => {
                    return Ok((name, token));
                }
                token => name = token.to_name(),
            }
        }
    }

    fn read_insert(&mut self, on_row: RowCallback) -> Result<()> {
        let (table, mut token) = self.read_table_name()?;
        let names = if token == Token::Symbol(b'(') {
            let elements = self.lexer.read_list()?;
            token = self.lexer.expect_token()?;
            elements.iter().flatten().map(Token::to_name).collect()
        } else if let Some(names) = self.definitions.get(&table) {
            names.clone()
        } else if table.ends_with("url") {
            YOURLS_COLUMNS.map(String::from).into()
        } else {
            Vec::new()
        };
        self.cached_columns.take_if(|(cached, _)| *cached != names);
        let (names, columns) = self.cached_columns.get_or_insert_with(|| {
            let columns = ColumnMap::from_names(&names, &self.survey.options.columns);
            if columns.is_link_table() {
                self.survey.add_columns(&columns);
            }
            (names, columns)
        });
        if !columns.is_link_table() {
            self.survey.add_skipped_table(&table);
            return Ok(());
        }
        let prefix = format_insert_prefix(&table, names);
        while token.is_keyword("values") || token == Token::Symbol(b',') {
            if self.lexer.expect_token()? != Token::Symbol(b'(') {
                break;
            }
            let line = self.lexer.line;
            self.lexer.start_capture();
            let values = decode_values(&self.lexer.read_list()?, names.len());
            let text = [prefix.as_bytes(), &self.lexer.captured, b";\n"].concat();
            let cells = (values.as_ref().map_err(String::clone))
                .and_then(|values| columns.extract_cells(|index| Cow::from(&values[index])));
            on_row(Row::new(line, &text, cells))?;
            token = self.lexer.read_token()?.unwrap_or(Token::Symbol(b';'));
            if token == Token::Symbol(b';') || token.is_keyword("on") {
                return Ok(());
            }
        }
        let reason = format!(
            "expected a row of values for the table {}",
            quote_input(&table)
        );
        Err(Error::at_line(self.lexer.line, reason))
    }
}

/// Returns the text that makes a captured row a statement of its own, for the rejects file.
fn format_insert_prefix(table: &str, names: &[String]) -> String {
    let quote_name = |name: &str| format!("`{}`", name.replace('`', "``"));
    let names = Vec::from_iter(names.iter().map(|name| quote_name(name))).join(", ");
    format!("INSERT INTO {} ({names}) VALUES (", quote_name(table))
}

fn decode_values(elements: &[Vec<Token>], column_count: usize) -> Result<Vec<String>, String> {
    if elements.len() != column_count {
        let value_count = elements.len();
        return Err(format!(
            "the row has {value_count} values and the table {column_count} columns"
        ));
    }
    let decode_value = |tokens: &Vec<Token>| {
        let bytes = match &tokens[..] {
            [token] if token.is_keyword("null") => Vec::new(),
            [Token::Word(word)] => match word.strip_prefix(b"0x") {
                Some(digits) => hex::decode(digits).map_err(|_| "a value is not hexadecimal")?,
                None => word.clone(),
            },
            [Token::Symbol(b'-'), Token::Word(digits)] => [b"-", &digits[..]].concat(),
            [Token::Quoted(text)] => text.clone(),
            // A character set precedes the string: `_binary 'a'`.
            [Token::Word(word), Token::Quoted(text)] if word.starts_with(b"_") => text.clone(),
            _ => return Err("a value is an expression, not a literal"),
        };
        String::from_utf8(bytes).map_err(|_| "the row is not UTF-8: dump the table as utf8mb4")
    };
    let values: Result<_, &str> = elements.iter().map(decode_value).collect();
    values.map_err(String::from)
}
