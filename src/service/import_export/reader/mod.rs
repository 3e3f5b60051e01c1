//! Parses a file of any supported format into rows of named cells. Except for the lists that
//! [`redirect_list`] reads, one row is in memory at a time.

mod cells;
mod code_hints;
mod column_assignment;
mod columns;
mod fingerprint;
mod format;
mod format_detection;
mod header;
mod json;
mod json_document;
mod link_rows;
mod prefix_rules;
mod products;
mod redirect_list;
mod sql;
mod sql_lexer;
mod survey;

use std::io::{BufRead, Read};
use std::sync::Arc;

pub use self::cells::{Cells, ColumnSet};
pub use self::column_assignment::ColumnAssignment;
pub use self::fingerprint::Fingerprints;
pub use self::format::Format;
pub use self::format_detection::FileLayout;
use self::header::Header;
pub use self::json::{Members, join_lines};
pub use self::json_document::find_total;
use self::prefix_rules::PrefixRules;
pub use self::survey::Survey;
use super::{Error, Result, values};
use crate::redirect_map::formats::tables::cloudflare;
pub use crate::service::field_table::Column;
use crate::text_input::{
    LineReader, RecordReader, check_cell_count, decode_input, decode_line, is_comment_row,
};

pub struct Row<'a> {
    pub line: u64,
    /// The raw row, including its line terminator.
    pub text: &'a [u8],
    /// The table's column count minus the row's cell count. Negative if the row has extra empty
    /// cells.
    pub padding: isize,
    pub cells: Result<Cells<'a>, String>,
    /// The whole file, if the row has a different meaning without it.
    pub document: Option<&'a Arc<[u8]>>,
    record: Option<&'a csv::ByteRecord>,
}

impl<'a> Row<'a> {
    fn new(line: u64, text: &'a [u8], cells: Result<Cells<'a>, String>) -> Self {
        Self {
            line,
            text,
            padding: 0,
            cells,
            document: None,
            record: None,
        }
    }
}

/// `None` for a line that contains no link.
type ParsedLine<'a> = Option<Result<Cells<'a>, String>>;
type RowCallback<'a> = &'a mut dyn FnMut(Row) -> Result<()>;

impl FileLayout {
    /// Calls `on_row` for each row, skipping headers, comments and empty rows.
    pub(super) fn for_each_row(
        &self,
        input: impl Read,
        survey: &mut Survey,
        on_row: RowCallback,
    ) -> Result<()> {
        if let Some(map_format) = self.map_format {
            (self.unused_map_columns.iter())
                .for_each(|name| survey.findings.add_unused_column(name));
            return redirect_list::for_each_row(
                input,
                self,
                map_format,
                &mut survey.findings,
                on_row,
            );
        }
        let (input, mut column_maps) = (decode_input(input), json::ColumnMapCache::default());
        match self.format {
            Format::Csv | Format::Dub | Format::Cloudflare => {
                self.for_each_csv_record(input, survey, on_row)
            }
            Format::Json => {
                let findings = json_document::for_each_item(input, &mut |item| {
                    emit_row(
                        item.line,
                        item.text,
                        |text| column_maps.parse_cells(text, item.table, survey),
                        on_row,
                    )
                })?;
                survey.findings.merge(findings);
                Ok(())
            }
            Format::Jsonl => for_each_line(input, on_row, |text| {
                column_maps.parse_cells(text, None, survey)
            }),
            Format::Sql => sql::for_each_row(input, survey, on_row),
            Format::Urls => for_each_line(input, on_row, link_rows::parse_url_line),
            Format::Nginx => {
                let mut is_outside_map = false;
                for_each_line(input, on_row, |text| {
                    link_rows::convert_nginx_line(text, &mut is_outside_map)
                })
            }
            Format::Netlify => {
                (survey.findings).add_note(
                    "the file is read as Netlify's _redirects, whose rules forward the query",
                );
                let mut prefix_rules = PrefixRules::default();
                for_each_line(input, on_row, |text| {
                    link_rows::convert_netlify_line(text, &mut prefix_rules)
                })
            }
            Format::All => Err(Error::File(
                "the file contains a whole installation, which only `carom import` can load".into(),
            )),
            format => unreachable!("{format:?} has a map format"),
        }
    }

    fn for_each_csv_record(
        &self,
        input: impl BufRead,
        survey: &mut Survey,
        on_row: RowCallback,
    ) -> Result<()> {
        // A spreadsheet pads its rows with blank columns, which are reported only if they are used.
        let mut blank_indexes = Vec::new();
        if let Some(Header { names, columns, .. }) = &self.header {
            survey.add_product_and_names(columns);
            for index in columns.list_unused_indexes() {
                match names[index].is_empty() {
                    true => blank_indexes.push(index),
                    false => survey.findings.add_unused_column(&columns.names[index]),
                }
            }
        }
        let header_line = self.header.as_ref().map_or(0, |header| header.line);
        let mut reader = RecordReader::new(input, self.delimiter, header_line)?;
        while let Some(record) = reader.read_record()? {
            let texts = record.decode_cells();
            let cells = match (&texts, &self.header) {
                (Err(reason), _) => Some(Err(reason.clone())),
                (Ok(texts), _) if is_comment_row(texts) => None,
                (Ok(texts), Some(header)) => {
                    let has_text = |index: &mut usize| {
                        texts
                            .get(*index)
                            .is_some_and(|text| !text.trim().is_empty())
                    };
                    for index in blank_indexes.extract_if(.., has_text) {
                        (survey.findings).add_unused_column(&header.columns.names[index]);
                    }
                    self.parse_cells(header, texts)
                }
                (Ok(texts), None) => Some(link_rows::convert_cloudflare_row(texts)),
            };
            if let Some(cells) = cells {
                on_row(Row {
                    padding: self.compute_padding(record.cells),
                    record: Some(record.cells),
                    ..Row::new(record.line, record.text, cells)
                })?;
            }
        }
        Ok(())
    }

    fn compute_padding(&self, record: &csv::ByteRecord) -> isize {
        let column_count =
            (self.header.as_ref()).map_or(cloudflare::COLUMN_COUNT, |header| header.names.len());
        let trailing_blanks = record
            .iter()
            .rev()
            .take_while(|cell| cell.trim_ascii().is_empty());
        (column_count as isize - record.len() as isize).max(-(trailing_blanks.count() as isize))
    }

    fn parse_cells<'a>(&self, header: &Header, texts: &[&'a str]) -> ParsedLine<'a> {
        let Header { names, columns, .. } = header;
        // Concatenated files repeat their header.
        if texts.iter().map(|text| text.trim()).eq(names) {
            return None;
        }
        if let Err(reason) = check_cell_count(texts, names.len(), self.delimiter) {
            return Some(Err(reason));
        }
        Some(columns.extract_cells(|index| {
            values::unescape_formula(texts.get(index).unwrap_or(&"")).into()
        }))
    }
}

fn for_each_line(
    input: impl BufRead,
    on_row: RowCallback,
    mut parse_line: impl FnMut(&str) -> ParsedLine,
) -> Result<()> {
    let mut lines = LineReader::new(input);
    while lines.append_line().map_err(Error::Read)? {
        emit_row(lines.first_line, &lines.text, &mut parse_line, on_row)?;
        lines.start_row();
    }
    Ok(())
}

fn emit_row(
    line: u64,
    text: &[u8],
    parse_line: impl FnOnce(&str) -> ParsedLine,
    on_row: RowCallback,
) -> Result<()> {
    let cells =
        decode_line(text).and_then(|text| text.map_or_else(|reason| Some(Err(reason)), parse_line));
    cells.map_or(Ok(()), |cells| on_row(Row::new(line, text, cells)))
}
