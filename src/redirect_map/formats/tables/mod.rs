//! Redirect lists in CSV or TSV: reads the rows, and passes each to the parser of its product.

pub mod cloudflare;
mod generic;
mod layout;
mod wordpress;

use self::layout::Column;
pub use self::layout::{SOURCE_NAMES, TARGET_NAMES, TableLayout};
use super::collector::RuleCollector;
use super::source::parse_status;
use super::{MapFormat, ParseError};
use crate::text_input::{
    RecordReader, check_cell_count, decode_input, is_comment, is_comment_row, parse_flag,
    parse_named_value, quote_input,
};

struct Row<'a> {
    line: u32,
    cells: &'a [&'a str],
    layout: &'a TableLayout,
}

impl<'a> Row<'a> {
    /// Returns the trimmed cell, which is empty if the table has no such column.
    fn get_text(&self, column: Column) -> &'a str {
        let cell = self
            .layout
            .get_index(column)
            .and_then(|index| self.cells.get(index));
        cell.map_or("", |cell| cell.trim())
    }

    fn parse_flag(&self, column: Column) -> Result<Option<bool>, String> {
        parse_optional_flag(column.get_name(), self.get_text(column))
    }

    fn is_enabled(&self) -> Result<bool, String> {
        match &*self.get_text(Column::Enabled).to_ascii_lowercase() {
            "" | "active" | "enabled" => Ok(true),
            "disabled" | "inactive" => Ok(false),
            _ => Ok(self.parse_flag(Column::Enabled)? == Some(true)),
        }
    }

    fn parse_status(&self) -> Result<Option<u16>, String> {
        match self.get_text(Column::Status) {
            "" => Ok(None),
            text => parse_status(text).map(Some),
        }
    }
}

fn parse_optional_flag(name: &str, text: &str) -> Result<Option<bool>, String> {
    (!text.is_empty())
        .then(|| parse_named_value(name, text, parse_flag))
        .transpose()
}

pub(super) fn parse_table(
    input: &[u8],
    first_lines: &[(u64, String)],
    format: MapFormat,
    collector: &mut RuleCollector,
) -> Result<(), ParseError> {
    let layout = TableLayout::detect(first_lines)
        .unwrap_or_default()
        .with_format(format);
    report_ignored_input(&layout, first_lines, collector);
    let mut reader = RecordReader::new(
        decode_input(input),
        layout.delimiter,
        layout.last_title_line,
    )?;
    let mut cloudflare_rules = Vec::new();
    while let Some(record) = reader.read_record()? {
        let line = record.line as u32;
        let result = record.decode_cells().and_then(|cells| {
            let row = Row {
                line,
                cells: &cells,
                layout: &layout,
            };
            // Concatenated files repeat their header.
            if is_comment_row(&cells) || layout.is_header(&cells) {
                return Ok(());
            } else if cells[0].trim_start().starts_with('#')
                && layout.get_index(Column::Source) == Some(0)
            {
                // No source starts with `#`, so the row is commented out.
                return check_formula_error(cells[0]);
            }
            check_cell_count(&cells, layout.column_count, layout.delimiter)?;
            match format {
                MapFormat::Cloudflare => {
                    cloudflare::convert_row(&row, collector, &mut cloudflare_rules)
                }
                MapFormat::Wordpress => wordpress::add_row(&row, collector),
                _ => generic::add_row(&row, collector),
            }
        });
        collector.report_result(line, result);
    }
    cloudflare::add_by_specificity(cloudflare_rules, collector);
    Ok(())
}

fn check_formula_error(cell: &str) -> Result<(), String> {
    match is_comment(cell) {
        true => Ok(()),
        false => Err(format!(
            "the source is the spreadsheet error {}",
            quote_input(cell)
        )),
    }
}

fn report_ignored_input(
    layout: &TableLayout,
    first_lines: &[(u64, String)],
    collector: &mut RuleCollector,
) {
    if layout.has_header() {
        for name in layout.list_unknown_columns() {
            let message = format!("the column {} is ignored", quote_input(name));
            collector.report_warning(layout.last_title_line as u32, message);
        }
        return;
    }
    for (line, text) in first_lines {
        if *line <= layout.last_title_line && !is_comment(text) {
            let message = "the line is skipped as a header: the first column is read as the source, and the second as the target";
            collector.report_warning(*line as u32, message);
        }
    }
}
