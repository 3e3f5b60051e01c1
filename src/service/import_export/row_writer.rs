//! Writes input rows back out: all rows with their short URLs, or the rejected rows unchanged.

use std::io::{self, Write};
use std::ops::Range;

use super::DateOrder;
use super::reader::{FileLayout, Format, Members};
use super::values::escape_formula;
use crate::text_input::normalize_name;

pub const UTF8_BOM: &[u8] = "\u{feff}".as_bytes();

/// Writes the rejected rows byte for byte, as a file of the input's format.
pub struct RejectsWriter<'a, W> {
    layout: &'a FileLayout,
    writer: W,
    /// Declared in the first line, since the rejected rows alone may not determine it.
    date_order: Option<DateOrder>,
    is_started: bool,
}

impl<'a, W: Write> RejectsWriter<'a, W> {
    pub fn new(layout: &'a FileLayout, writer: W, date_order: Option<DateOrder>) -> Self {
        Self {
            layout,
            writer,
            date_order,
            is_started: false,
        }
    }

    /// If the row is meaningful only in `document`, writes that instead, once.
    pub(super) fn write_row(&mut self, row: &[u8], document: Option<&[u8]>) -> io::Result<()> {
        let is_first = !std::mem::replace(&mut self.is_started, true);
        if let Some(document) = document {
            return self.writer.write_all(if is_first { document } else { b"" });
        } else if is_first {
            self.write_header()?;
        } else if self.layout.format == Format::Json {
            self.writer.write_all(b",")?;
        }
        self.writer.write_all(row)
    }

    pub fn finish(mut self) -> io::Result<()> {
        if !self.is_started {
            self.date_order = None;
            self.write_header()?;
        }
        if self.layout.format == Format::Json {
            writeln!(self.writer, "]{}", self.date_order.map_or("", |_| "}"))?;
        }
        self.writer.flush()
    }

    fn write_header(&mut self) -> io::Result<()> {
        let Self { layout, writer, .. } = self;
        writer.write_all(if layout.has_bom { UTF8_BOM } else { b"" })?;
        match (layout.format, self.date_order.map(DateOrder::as_str)) {
            (Format::Json, Some(order)) => writeln!(writer, r#"{{"dates": "{order}", "links": ["#)?,
            (Format::Json, None) => writeln!(writer, "[")?,
            (_, Some(order)) => writeln!(writer, "# dates: {order}")?,
            (_, None) => {}
        }
        (layout.header.iter())
            .try_for_each(|header| writer.write_all(&[&header.text[..], b"\n"].concat()))
    }
}

/// Writes every row with its short URL.
pub(super) struct OutputWriter<'a, W> {
    layout: &'a FileLayout,
    writer: W,
    /// The input's own `shortUrl` column, whose cells are replaced.
    short_url_index: Option<usize>,
}

impl<'a, W: Write> OutputWriter<'a, W> {
    pub fn new(layout: &'a FileLayout, mut writer: W) -> io::Result<Self> {
        writer.write_all(if layout.has_bom { UTF8_BOM } else { b"" })?;
        let mut names = layout.header.iter().flat_map(|header| &header.names);
        let mut output = Self {
            short_url_index: names.position(|name| normalize_name(name) == "shorturl"),
            layout,
            writer,
        };
        match (&layout.header, layout.format) {
            (Some(header), _) if output.short_url_index.is_some() => {
                output
                    .writer
                    .write_all(&[&header.text[..], b"\n"].concat())?;
            }
            (Some(header), _) => output.write_row(&header.text, 0, "shortUrl")?,
            (None, Format::Json | Format::Jsonl) => {}
            (None, format) if format.is_table() => {}
            (None, Format::Urls) => writeln!(output.writer, "url,shortUrl")?,
            (None, Format::Sql) => writeln!(output.writer, "row,shortUrl")?,
            (None, _) => writeln!(output.writer, "redirect,shortUrl")?,
        }
        Ok(output)
    }

    /// `short_url` is empty for a row that has no link.
    pub fn write_row(&mut self, row: &[u8], padding: isize, short_url: &str) -> io::Result<()> {
        let Self { layout, writer, .. } = self;
        let row = row.strip_suffix(b"\n").unwrap_or(row);
        let row = row.strip_suffix(b"\r").unwrap_or(row);
        let (missing_cells, extra_cells) = (padding.max(0) as usize, -padding.min(0) as usize);
        match layout.format {
            Format::Json | Format::Jsonl => return write_json_row(writer, row, short_url),
            _ if let Some(index) = self.short_url_index => {
                let row = [row, &vec![layout.delimiter; missing_cells]].concat();
                let Range { start, end } = find_cell(&row, layout.delimiter, index);
                return writer.write_all(
                    &[&row[..start], short_url.as_bytes(), &row[end..], b"\n"].concat(),
                );
            }
            format if format.is_table() && !layout.is_single_column() => {
                let mut parts = row.rsplitn(1 + extra_cells, |&byte| byte == layout.delimiter);
                writer.write_all(parts.nth(extra_cells).unwrap_or(row))?;
                writer.write_all(&vec![layout.delimiter; missing_cells + 1])?;
            }
            _ if row.starts_with(b"\"") && row.ends_with(b"\"") => {
                writer.write_all(&[row, b","].concat())?
            }
            _ => {
                let text = String::from_utf8_lossy(row.trim_ascii());
                match text.contains([',', '"']) {
                    true => write!(
                        writer,
                        "\"{}\",",
                        escape_formula(&text).replace('"', "\"\"")
                    )?,
                    false => write!(writer, "{},", escape_formula(&text))?,
                }
            }
        }
        writeln!(writer, "{short_url}")
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

impl FileLayout {
    /// A single-column file has no delimiter of its own.
    fn is_single_column(&self) -> bool {
        self.header
            .as_ref()
            .is_some_and(|header| header.names.len() == 1)
    }

    pub(super) fn get_rejects_extension(&self) -> &'static str {
        match self.format {
            Format::Json | Format::Vercel => "json",
            Format::Jsonl => "jsonl",
            Format::Sql => "sql",
            Format::Nginx | Format::Apache => "conf",
            format if format.is_table() => self.get_output_extension(),
            _ => "txt",
        }
    }

    pub(super) fn get_output_extension(&self) -> &'static str {
        match self.format {
            Format::Json | Format::Jsonl => "jsonl",
            _ if self.delimiter == b'\t' && !self.is_single_column() => "tsv",
            _ => "csv",
        }
    }
}

/// Returns the bytes of the cell at `cell_index`, with its quotes.
fn find_cell(row: &[u8], delimiter: u8, cell_index: usize) -> Range<usize> {
    let (mut start, mut index, mut in_quotes) = (0, 0, false);
    for (offset, &byte) in row.iter().enumerate() {
        if byte == b'"' && row[start] == b'"' {
            in_quotes = !in_quotes;
        } else if byte == delimiter && !in_quotes {
            if index == cell_index {
                return start..offset;
            }
            (start, index) = (offset + 1, index + 1);
        }
    }
    if index == cell_index {
        start..row.len()
    } else {
        row.len()..row.len()
    }
}

fn write_json_row(writer: &mut impl Write, row: &[u8], short_url: &str) -> io::Result<()> {
    // An object of a JSON document may span lines.
    let row = &super::reader::join_lines(row);
    let Ok(Members(members)) = serde_json::from_slice(row) else {
        return writer.write_all(&[row, &b"\n"[..]].concat());
    };
    writer.write_all(b"{")?;
    for (key, value) in members.iter().filter(|(key, _)| key.0 != "shortUrl") {
        serde_json::to_writer(&mut *writer, &key.0)?;
        write!(writer, ":{value},")?;
    }
    let short_url = serde_json::json!(Some(short_url).filter(|url| !url.is_empty()));
    writeln!(writer, "\"shortUrl\":{short_url}}}")
}
