//! Detects a file's format from its first lines. If they are ambiguous, the error says which option
//! decides.

use super::header::Header;
use super::products::Product;
use super::{Column, Format, json_document, sql};
use crate::redirect_map::formats::tables::TableLayout;
use crate::redirect_map::formats::{self, MapFormat, netlify, nginx};
use crate::service::import_export::interface::Remedy;
use crate::service::import_export::{DateOrder, Error, ImportOptions, Result, dump};
use crate::text_input::{
    DELIMITERS, LineReader, decode_input, has_scheme, is_comment, normalize_name, quote_input,
    read_first_lines, split_cells,
};

#[derive(Clone)]
pub struct FileLayout {
    pub format: Format,
    pub(in crate::service::import_export) delimiter: u8,
    pub(in crate::service::import_export) header: Option<Header>,
    /// Whether the file starts with a byte order mark, which the output must keep for spreadsheets.
    pub(in crate::service::import_export) has_bom: bool,
    /// The order that a rejects file declares in its first line.
    pub(in crate::service::import_export) date_order: Option<DateOrder>,
    /// Set if the parser of redirect maps reads the file as a whole.
    pub(super) map_format: Option<MapFormat>,
    pub(super) unused_map_columns: Vec<String>,
}

impl FileLayout {
    /// `head` is the start of the file.
    pub fn detect_format(head: &[u8], options: &ImportOptions) -> Result<Self> {
        let lines = read_first_lines(head)?;
        let first_lines = FirstLines::new(&lines, options);
        let format = match options.format {
            Some(format) => format,
            None => first_lines.detect_format()?,
        };
        let mut layout = Self {
            format,
            delimiter: b',',
            header: None,
            has_bom: matches!(head, [0xef, 0xbb, 0xbf, ..] | [0xfe | 0xff, ..]),
            date_order: lines.first().and_then(|(_, text)| parse_date_order(text)),
            map_format: (format.to_map_format()).filter(|_| !first_lines.is_line_based(format)),
            unused_map_columns: Vec::new(),
        };
        match (format, layout.map_format) {
            (Format::Csv | Format::Dub, _) => {
                layout.header = Some(first_lines.into_header(format)?)
            }
            (Format::Cloudflare, None) => {
                layout.delimiter = first_lines.detect_pair_delimiter().unwrap_or(b',');
            }
            (_, Some(map_format)) if format.is_table() => {
                let table = TableLayout::detect(&lines)
                    .unwrap_or_default()
                    .with_format(map_format);
                layout.delimiter = table.delimiter;
                layout.unused_map_columns = table.list_unused_columns().cloned().collect();
                let header_line = (lines.iter())
                    .find(|(line, _)| table.has_header() && *line == table.last_title_line);
                layout.header =
                    header_line.map(|(line, text)| Header::new(*line, text, table.delimiter, &[]));
            }
            _ => {}
        }
        if let Some(header) = &mut layout.header {
            layout.delimiter = header.delimiter;
            header.text = read_raw_line(head, header.line)?;
        }
        Ok(layout)
    }
}

struct FirstLines<'a> {
    lines: &'a [(u64, String)],
    /// The lines that are not comments.
    texts: Vec<&'a str>,
    options: &'a ImportOptions,
    /// A header that has a column for the target, or else any header.
    header: Option<Header>,
    table: Option<TableLayout>,
}

impl<'a> FirstLines<'a> {
    fn new(lines: &'a [(u64, String)], options: &'a ImportOptions) -> Self {
        let texts = lines.iter().map(|(_, text)| &**text);
        Self {
            texts: texts.filter(|text| !is_comment(text)).collect(),
            header: Header::find_known(lines, &options.columns)
                .or_else(|| Header::find_unknown(lines, &options.columns)),
            table: TableLayout::detect(lines),
            lines,
            options,
        }
    }

    fn detect_format(&self) -> Result<Format> {
        if let Some(format) = detect_json_format(&self.texts) {
            return Ok(format);
        }
        let header = self.header.as_ref();
        let is_above_header = |line: u64| header.is_none_or(|header| line <= header.line);
        if (self.lines.iter()).any(|(line, text)| sql::is_dump_line(text) && is_above_header(*line))
        {
            return Ok(Format::Sql);
        }
        let Some(header) = header else {
            return self.detect_list_format();
        };
        let table = self.table.as_ref().filter(|table| {
            table.has_header() && table.has_rule_options() && self.options.columns.is_empty()
        });
        let is_single_comment =
            header.names.len() == 1 && is_comment(&String::from_utf8_lossy(&header.text));
        Ok(
            match table.and_then(|table| Format::from_map_format(table.format)) {
                Some(format) => format,
                None if header.columns.product == Product::DubCsv => Format::Dub,
                // A comment such as `# Redirect to` above a web server's rules is not a header.
                None if is_single_comment => (self.detect_list_format().ok())
                    .filter(|&format| format != Format::Urls)
                    .unwrap_or(Format::Csv),
                None => Format::Csv,
            },
        )
    }

    /// Detects the format of a file without a header.
    fn detect_list_format(&self) -> Result<Format> {
        let matches_any = |is_match: fn(&str) -> bool| self.texts.iter().copied().any(is_match);
        let is_url = |line: &str| has_scheme(line.trim().trim_start_matches('"'));
        let starts_with_path =
            matches_any(|line| line.trim_start_matches('"').starts_with(['/', '^']));
        Ok(match formats::detect_format(self.lines).ok() {
            _ if self.texts.is_empty() => Format::Urls,
            Some(MapFormat::Apache) => Format::Apache,
            Some(MapFormat::Wordpress) => Format::Wordpress,
            _ if self.detect_pair_delimiter().is_some() => Format::Cloudflare,
            _ if matches_any(nginx::syntax::is_map_entry) => Format::Nginx,
            Some(MapFormat::Nginx) => Format::Nginx,
            Some(MapFormat::Haproxy) => Format::Haproxy,
            Some(MapFormat::Csv)
                if starts_with_path && self.get_table_delimiter() != Some(b'\t') =>
            {
                Format::Redirects
            }
            _ if matches_any(netlify::is_rule) => Format::Netlify,
            _ if matches_any(is_url) && self.has_uniform_columns() => {
                return Err(Error::File(format!(
                    "the file has several columns and no header: add a header that names them, \
                     such as url,code, or if each line is one URL, {}",
                    self.options
                        .interface
                        .describe_remedy(Remedy::ChooseUrlList)
                )));
            }
            _ if matches_any(is_url) => Format::Urls,
            _ => return Err(self.build_missing_header_error()),
        })
    }

    fn get_table_delimiter(&self) -> Option<u8> {
        self.table.as_ref().map(|table| table.delimiter)
    }

    /// Whether each line is a complete rule, so that the file can be streamed.
    fn is_line_based(&self, format: Format) -> bool {
        match format {
            Format::Netlify => true,
            Format::Cloudflare => !self.table.as_ref().is_some_and(TableLayout::has_header),
            Format::Nginx => !self
                .texts
                .iter()
                .any(|text| nginx::is_server_directive(text)),
            _ => false,
        }
    }

    /// Whether every line is a URL followed by the same number of cells. A comma in a query, or in
    /// the `@` coordinates of a map, belongs to the URL.
    fn has_uniform_columns(&self) -> bool {
        DELIMITERS.into_iter().any(|delimiter| {
            let rows = Vec::from_iter(self.texts.iter().map(|text| split_cells(text, delimiter)));
            let is_uniform = |cells: &Vec<String>| cells.len() == rows[0].len();
            let is_plain = |cells: &Vec<String>| cells.len() > 1 && !cells[0].contains(['?', '@']);
            rows.len() > 1 && rows.iter().all(is_uniform) && rows.iter().any(is_plain)
        })
    }

    /// Detects the delimiter of lines that start with a short URL and a target.
    fn detect_pair_delimiter(&self) -> Option<u8> {
        let is_short_url = |text: &str| {
            text.contains('/') && !text.starts_with(['/', '^']) && !text.contains(['?', ' '])
        };
        self.texts.iter().find_map(|line| {
            DELIMITERS.into_iter().find(|&delimiter| {
                matches!(&split_cells(line, delimiter)[..], [short_url, url, ..]
                    if is_short_url(short_url) && has_scheme(url))
            })
        })
    }

    fn into_header(mut self, format: Format) -> Result<Header> {
        let mut header = (self.header.take()).ok_or_else(|| self.build_missing_header_error())?;
        if header.columns.get_index(Column::Url).is_none() {
            let names = header.columns.names;
            let quoted_names = Vec::from_iter(names.iter().take(20).map(|name| quote_input(name)));
            let message = format!(
                "none of the columns {} is known to be the target: {}",
                quoted_names.join(", "),
                self.options
                    .interface
                    .describe_remedy(Remedy::AssignColumns)
            );
            return Err(Error::UnknownColumns { message, names });
        }
        if format == Format::Dub {
            header.columns.product = Product::DubCsv;
        }
        Ok(header)
    }

    fn build_missing_header_error(&self) -> Error {
        Error::File(format!(
            "found no header that names the targets' column, in a file that starts with {}: \
             call that column url, and the codes' column code, or name another format",
            quote_input(self.texts.first().unwrap_or(&""))
        ))
    }
}

fn detect_json_format(lines: &[&str]) -> Option<Format> {
    let first_line = lines.first()?.trim();
    let starts_list = |suffix: &str| suffix.is_empty() || suffix.starts_with(['{', ']']);
    let is_object = |line: &&str| line.starts_with('{') && line.trim_end().ends_with('}');
    if dump::is_dump_header(first_line) {
        Some(Format::All)
    } else if (first_line.strip_prefix('[')).is_some_and(|suffix| starts_list(suffix.trim_start()))
    {
        Some(Format::Json)
    } else if !first_line.starts_with('{') {
        None
    } else if is_vercel_config(lines) {
        Some(Format::Vercel)
    } else if !json_document::has_list_start(first_line)
        && first_line != "{"
        && lines.iter().any(is_object)
    {
        Some(Format::Jsonl)
    } else {
        Some(Format::Json)
    }
}

fn is_vercel_config(lines: &[&str]) -> bool {
    let text: String = lines
        .iter()
        .flat_map(|line| line.split_whitespace())
        .collect();
    text.contains("\"redirects\":[") && !json_document::has_list_start(&text)
        || text.contains("\"$schema\":\"https://openapi.vercel.sh/")
}

/// Parses the declaration that starts a rejects file: `# dates: dmy`, or `{"dates": "dmy"` in JSON.
fn parse_date_order(first_line: &str) -> Option<DateOrder> {
    let text = normalize_name(&first_line[..first_line.floor_char_boundary(32)]);
    [DateOrder::Dmy, DateOrder::Mdy]
        .into_iter()
        .find(|order| text.starts_with(&format!("dates{}", order.as_str())))
}

/// Returns a line without its terminator, and with any bytes that are not UTF-8.
fn read_raw_line(head: &[u8], line: u64) -> Result<Vec<u8>> {
    let mut lines = LineReader::new(decode_input(head));
    while lines.append_line().map_err(Error::Read)? && lines.first_line < line {
        lines.start_row();
    }
    while lines.text.pop_if(|byte| b"\r\n".contains(byte)).is_some() {}
    Ok(lines.text)
}
