//! Reads CSV and TSV records together with their line numbers and raw text.

use std::io::BufRead;

use super::{InputError, LineReader};

/// Tab is last, so it wins ties for a single column, whose URLs may contain any other delimiter.
pub const DELIMITERS: [u8; 4] = *b"|;,\t";
const NOT_UTF8_MESSAGE: &str = "the row is not UTF-8: save the file as \"CSV UTF-8\"";

pub struct RecordReader<R> {
    reader: csv::Reader<LineReader<R>>,
    cells: csv::ByteRecord,
}

pub struct Record<'a> {
    pub line: u64,
    /// The raw row, including its line terminator.
    pub text: &'a [u8],
    pub cells: &'a csv::ByteRecord,
}

impl<R: BufRead> RecordReader<R> {
    /// Skips the lines up to and including `header_line`, which is 0 if there is no header.
    pub fn new(input: R, delimiter: u8, header_line: u64) -> Result<Self, InputError> {
        let mut lines = LineReader::new(input);
        // Title lines bypass the CSV parser, so that a quote in one does not open a quoted field.
        while lines.first_line < header_line && lines.append_line()? {
            lines.start_row();
        }
        Ok(Self {
            reader: build_csv_parser(delimiter).from_reader(lines),
            cells: csv::ByteRecord::new(),
        })
    }

    pub fn read_record(&mut self) -> Result<Option<Record<'_>>, InputError> {
        self.reader.get_mut().start_row();
        if !(self.reader.read_byte_record(&mut self.cells)).map_err(std::io::Error::from)? {
            return Ok(None);
        }
        let lines = self.reader.get_ref();
        if lines.is_eof {
            let reason = format!("line {}: a quote opens and never closes", lines.first_line);
            return Err(InputError::Malformed(reason));
        }
        Ok(Some(Record {
            line: lines.first_line,
            text: &lines.text,
            cells: &self.cells,
        }))
    }
}

impl<'a> Record<'a> {
    pub fn decode_cells(&self) -> Result<Vec<&'a str>, String> {
        let texts: Result<_, _> = self.cells.iter().map(str::from_utf8).collect();
        texts.map_err(|_| NOT_UTF8_MESSAGE.into())
    }
}

/// Rejects a row that has a non-empty cell beyond the header's `column_count`.
pub fn check_cell_count(texts: &[&str], column_count: usize, delimiter: u8) -> Result<(), String> {
    if texts
        .iter()
        .skip(column_count)
        .all(|text| text.trim().is_empty())
    {
        return Ok(());
    }
    Err(format!(
        "the row has {} cells and the header {column_count}: put quotes around a cell that contains {:?}",
        texts.len(),
        char::from(delimiter)
    ))
}

fn build_csv_parser(delimiter: u8) -> csv::ReaderBuilder {
    let mut parser = csv::ReaderBuilder::new();
    parser
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true);
    parser
}

pub fn split_cells(line: &str, delimiter: u8) -> Vec<String> {
    let mut reader = build_csv_parser(delimiter).from_reader(line.as_bytes());
    let record = reader.records().flatten().next().unwrap_or_default();
    record.iter().map(|cell| cell.trim().to_owned()).collect()
}

/// Keeps only letters and digits, in lower case, and drops a bracketed suffix such as `(UTC)`.
pub fn normalize_name(name: &str) -> String {
    let name = name.split(['(', '[']).next().unwrap_or_default();
    let letters = name.chars().filter(|c| c.is_alphanumeric());
    letters.flat_map(char::to_lowercase).collect()
}
