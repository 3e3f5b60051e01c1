//! Detects a table's delimiter, header, columns and product from its first lines.

use super::super::MapFormat;
use super::super::source::is_host_name;
use crate::text_input::{
    DELIMITERS, has_scheme, is_comment, normalize_name, parse_flag, split_cells,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Column {
    Source,
    Target,
    Status,
    Host,
    Regex,
    Permanent,
    CaseSensitive,
    PreserveQuery,
    IncludeSubdomains,
    SubpathMatching,
    PreservePathSuffix,
    Enabled,
    Action,
}

/// Each column's normalized names in priority order, in the order of [`Column`].
#[rustfmt::skip]
const COLUMN_NAMES: [&[&str]; 13] = [
    &["source", "sourceurl", "sourcepath", "old", "oldurl", "oldurls", "oldpath", "oldlink", "oldaddress",
      "oldpage", "from", "fromurl", "frompath", "redirectfrom", "origin", "original", "originalurl",
      "legacyurl", "requesturl", "requestpath", "request", "path", "address", "url"],
    &["target", "targeturl", "targetpath", "destination", "destinationurl", "destinationpath", "new", "newurl",
      "newurls", "newpath", "newlink", "newaddress", "newpage", "to", "tourl", "topath", "redirectto",
      "redirecturl", "redirect", "location", "url"],
    &["statuscode", "code", "httpcode", "httpstatus", "httpstatuscode", "redirectcode", "redirecttype", "status", "type"],
    &["host", "domain", "hostname"],
    &["regex", "isregex"],
    &["permanent"],
    &["casesensitive"],
    &["preservequerystring", "preservequeryparams", "preservequery", "forwardquery"],
    &["includesubdomains"],
    &["subpathmatching"],
    &["preservepathsuffix"],
    &["enabled", "active", "status"],
    &["type", "action"],
];

pub const SOURCE_NAMES: &[&str] = COLUMN_NAMES[Column::Source as usize];
pub const TARGET_NAMES: &[&str] = COLUMN_NAMES[Column::Target as usize];

/// Columns that do not affect a redirect.
const INFORMATIONAL_NAMES: [&str; 9] = [
    "",
    "id",
    "hits",
    "title",
    "note",
    "notes",
    "comment",
    "comments",
    "description",
];

impl Column {
    pub fn get_name(self) -> &'static str {
        COLUMN_NAMES[self as usize][0]
    }
}

pub struct TableLayout {
    pub format: MapFormat,
    pub delimiter: u8,
    /// The line of the header, or of the last title above the rows. 0 if there is neither.
    pub last_title_line: u64,
    pub column_count: usize,
    /// Empty if the table has no recognized header.
    header: Vec<String>,
    indexes: [Option<usize>; COLUMN_NAMES.len()],
}

impl Default for TableLayout {
    fn default() -> Self {
        Self {
            format: MapFormat::Csv,
            delimiter: b',',
            last_title_line: 0,
            column_count: 0,
            header: Vec::new(),
            indexes: Default::default(),
        }
    }
}

impl TableLayout {
    pub fn detect(first_lines: &[(u64, String)]) -> Option<Self> {
        let is_title = |text: &str| {
            is_comment(text)
                || !text.contains('/')
                || !text.split([',', ';', '|', '\t', ' ', '"']).any(is_address)
        };
        let titles = first_lines.iter().take_while(|(_, text)| is_title(text));
        let headers = titles.flat_map(|(line, text)| {
            DELIMITERS
                .into_iter()
                .filter_map(|delimiter| Self::from_header(*line, text, delimiter))
        });
        // A comment may look like a header, so it counts only above rows with its delimiter.
        let headerless = Self::from_rows(first_lines);
        let is_commented = |layout: &Self| layout.header[0].starts_with('#');
        let headers = headers.filter(|layout| {
            !is_commented(layout)
                || headerless
                    .as_ref()
                    .is_some_and(|rows| rows.delimiter == layout.delimiter)
        });
        headers
            .max_by_key(|layout| {
                (
                    !is_commented(layout),
                    layout.indexes.iter().flatten().count(),
                )
            })
            .or(headerless)
    }

    fn from_header(line: u64, text: &str, delimiter: u8) -> Option<Self> {
        let header = split_cells(text, delimiter);
        let names: Vec<_> = header.iter().map(|name| normalize_name(name)).collect();
        let mut layout = Self {
            delimiter,
            last_title_line: line,
            column_count: header.len(),
            header,
            ..Self::default()
        };
        for (column_index, accepted_names) in COLUMN_NAMES.iter().enumerate() {
            let mut indexes = accepted_names
                .iter()
                .filter_map(|accepted| names.iter().position(|name| name == accepted));
            layout.indexes[column_index] =
                indexes.find(|&index| !layout.indexes.contains(&Some(index)));
        }
        layout
            .get_index(Column::Source)
            .and(layout.get_index(Column::Target))?;
        let has_any = |expected: &[&str]| names.iter().any(|name| expected.contains(&&**name));
        layout.format = if has_any(&["includesubdomains", "subpathmatching", "preservepathsuffix"])
        {
            MapFormat::Cloudflare
        } else if has_any(&["regex"]) && has_any(&["source"]) && has_any(&["target"]) {
            MapFormat::Wordpress
        } else if has_any(&["source"])
            && has_any(&["destination"])
            && has_any(&[
                "statuscode",
                "permanent",
                "casesensitive",
                "preservequeryparams",
            ])
        {
            MapFormat::VercelCsv
        } else {
            MapFormat::Csv
        };
        Some(layout)
    }

    /// Picks the delimiter that splits the most lines into a source and a target. More than half of
    /// the lines that contain an address must agree, since a URL may contain any delimiter.
    fn from_rows(first_lines: &[(u64, String)]) -> Option<Self> {
        let lines: Vec<_> = first_lines
            .iter()
            .filter(|(_, text)| !is_comment(text) && text.contains('/'))
            .collect();
        let candidates = DELIMITERS.map(|delimiter| {
            let rows = lines.iter().map(|(_, text)| split_cells(text, delimiter));
            (
                delimiter,
                rows.filter(|cells| is_redirect_row(cells))
                    .collect::<Vec<_>>(),
            )
        });
        let (delimiter, rows) = candidates.into_iter().max_by_key(|(_, rows)| rows.len())?;
        if rows.is_empty() || rows.len() * 2 < lines.len() {
            return None;
        }
        let is_cloudflare_row = |cells: &Vec<String>| {
            cells.len() == 7
                && cells[3..].iter().all(String::is_empty)
                && is_host_name(cells[0].split('/').next().unwrap_or_default())
                || cells.iter().skip(3).any(|cell| parse_flag(cell).is_ok())
        };
        let format = if rows
            .iter()
            .all(|cells| cells.get(2).is_some_and(|cell| cell == "0" || cell == "1"))
        {
            MapFormat::Wordpress
        } else if rows.iter().any(is_cloudflare_row) {
            MapFormat::Cloudflare
        } else {
            MapFormat::Csv
        };
        let is_title = |text: &str| {
            is_comment(text)
                || !is_redirect_row(&split_cells(text, delimiter))
                    && !text
                        .split([char::from(delimiter), ' ', '"'])
                        .any(is_address)
        };
        let titles = first_lines.iter().take_while(|(_, text)| is_title(text));
        Some(Self {
            format,
            delimiter,
            last_title_line: titles.last().map_or(0, |(line, _)| *line),
            ..Self::default()
        })
    }

    /// The format determines which columns are read and, without a header, their order.
    pub fn with_format(mut self, format: MapFormat) -> Self {
        use Column::*;
        self.format = format;
        let unsupported_columns: &[Column] = match format {
            MapFormat::Cloudflare => &[Host, Regex, Permanent, CaseSensitive, Enabled, Action],
            MapFormat::Wordpress => &[
                Host,
                Permanent,
                CaseSensitive,
                PreserveQuery,
                IncludeSubdomains,
                SubpathMatching,
                PreservePathSuffix,
            ],
            _ => &[
                Action,
                IncludeSubdomains,
                SubpathMatching,
                PreservePathSuffix,
            ],
        };
        for &column in unsupported_columns {
            self.indexes[column as usize] = None;
        }
        if !self.has_header() {
            let columns: &[Column] = match format {
                MapFormat::Cloudflare => &super::cloudflare::COLUMNS,
                MapFormat::Wordpress => &[Source, Target, Regex, Status, Action],
                MapFormat::VercelCsv => &[Source, Target, Status, CaseSensitive, PreserveQuery],
                _ => &[Source, Target, Status],
            };
            for (index, &column) in columns.iter().enumerate() {
                self.indexes[column as usize] = Some(index);
            }
            self.column_count = columns.len();
        }
        self
    }

    pub fn has_header(&self) -> bool {
        !self.header.is_empty()
    }

    pub fn is_header(&self, cells: &[&str]) -> bool {
        cells.iter().map(|cell| cell.trim()).eq(&self.header)
    }

    pub fn get_index(&self, column: Column) -> Option<usize> {
        self.indexes[column as usize]
    }

    /// Whether a column changes how a rule matches or responds, as no column of a link does.
    pub fn has_rule_options(&self) -> bool {
        use Column::*;
        [
            Regex,
            Permanent,
            CaseSensitive,
            IncludeSubdomains,
            SubpathMatching,
            PreservePathSuffix,
        ]
        .into_iter()
        .any(|column| self.get_index(column).is_some())
            || (self.get_index(PreserveQuery))
                .is_some_and(|index| normalize_name(&self.header[index]) != "forwardquery")
    }

    pub fn list_unused_columns(&self) -> impl Iterator<Item = &String> {
        let columns = self.header.iter().enumerate();
        columns
            .filter(|(index, name)| !self.indexes.contains(&Some(*index)) && !name.is_empty())
            .map(|(_, name)| name)
    }

    /// Returns the unused columns that may affect a redirect.
    pub fn list_unknown_columns(&self) -> impl Iterator<Item = &String> {
        (self.list_unused_columns())
            .filter(|name| !INFORMATIONAL_NAMES.contains(&&*normalize_name(name)))
    }
}

/// Whether `text` is a path, a URL with or without a scheme, or an anchored regular expression.
fn is_address(text: &str) -> bool {
    text.starts_with(['/', '^'])
        || has_scheme(text)
        || text.split('/').next().is_some_and(is_host_name) && text.contains('/')
}

fn is_redirect_row(cells: &[String]) -> bool {
    let [source, target, others @ ..] = cells else {
        return false;
    };
    // In `/a /b,/c`, the comma is part of a target.
    let has_second_address = source.split_whitespace().skip(1).any(is_address);
    let has_status = others
        .first()
        .is_some_and(|cell| cell.parse::<u16>().is_ok());
    !source.is_empty()
        && !has_second_address
        && (is_address(target) || target.is_empty() && has_status)
}
