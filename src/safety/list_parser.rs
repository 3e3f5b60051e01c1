//! Parses the formats of public blocklists: domain lists, hosts files, URL lists, Adblock filters,
//! and CSV tables of domains or URLs.

use std::io::{self, BufRead, BufReader, Read};
use std::net::IpAddr;

use encoding_rs_io::DecodeReaderBytesBuilder;
use ipnet::IpNet;

use super::adblock_rule::AdblockRule;
use super::{CanonicalUrl, canonicalize_host};

const MAX_LINE_BYTES: u64 = 1 << 20;
/// Every large list contains some invalid lines. A file with a higher proportion is rejected.
const MIN_VALID_LINES_PER_INVALID: usize = 100;
const MAX_EXCERPT_CHARS: usize = 60;
const COLUMN_NAMES: [&str; 4] = ["url", "domain", "host", "hostname"];
/// Hosts file entries that refer to the local machine, in addition to names without a dot.
const LOCAL_HOST_NAMES: [&str; 2] = ["localhost.localdomain", "0.0.0.0"];

#[derive(Debug, thiserror::Error)]
pub(super) enum ListParseError {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("line {0} is longer than 1 MiB")]
    LineTooLong(usize),
    #[error("{0}")]
    InvalidLines(InvalidLines),
}

#[derive(Debug, thiserror::Error)]
#[error(
    "line {number} is not a domain, an address or a URL: {text:?} (such lines: {count}; \
     a comment starts with #)"
)]
pub(super) struct InvalidLines {
    number: usize,
    text: String,
    count: usize,
}

pub(super) struct ParseSummary {
    pub skipped: Option<InvalidLines>,
    pub ends_in_newline: bool,
}

/// Calls `on_entry` with each entry of `file`: a host, or the bytes of a [`CanonicalUrl`].
pub(super) fn parse_list(
    file: impl Read,
    mut on_entry: impl FnMut(&[u8]),
) -> Result<ParseSummary, ListParseError> {
    let mut decoder = DecodeReaderBytesBuilder::new();
    let mut file = BufReader::with_capacity(1 << 16, decoder.strip_bom(true).build(file));
    let (mut bytes, mut line_number, mut valid_count) = (Vec::new(), 0, 0);
    let (mut table, mut skipped, mut ends_in_newline) = (None, None, false);
    while (file.by_ref().take(MAX_LINE_BYTES)).read_until(b'\n', &mut bytes)? > 0 {
        if bytes.len() as u64 == MAX_LINE_BYTES {
            return Err(ListParseError::LineTooLong(line_number + 1));
        }
        ends_in_newline = matches!(bytes.last(), Some(b'\n' | b'\r'));
        let text =
            str::from_utf8(&bytes).map_or_else(|_| String::from_utf8_lossy(&bytes), Into::into);
        for line in text.trim_end().split('\r') {
            line_number += 1;
            if valid_count == 0
                && let Some(header) = CsvColumnReader::from_header(line)
            {
                // Lines before the header are the table's title, not errors.
                (table, skipped) = (Some(header), None);
                continue;
            }
            if is_comment(line.trim_start()) {
                continue;
            }
            let parsed = match &mut table {
                Some(table) => table
                    .read_cell(line)
                    .and_then(|cell| parse_line(cell, &mut on_entry)),
                None => parse_line(line, &mut on_entry),
            };
            if parsed.is_some() {
                valid_count += 1;
                continue;
            }
            let first_invalid = || InvalidLines {
                number: line_number,
                text: line.chars().take(MAX_EXCERPT_CHARS).collect(),
                count: 0,
            };
            skipped.get_or_insert_with(first_invalid).count += 1;
        }
        bytes.clear();
    }
    match skipped {
        Some(invalid) if invalid.count * MIN_VALID_LINES_PER_INVALID > valid_count => {
            Err(ListParseError::InvalidLines(invalid))
        }
        skipped => Ok(ParseSummary {
            skipped,
            ends_in_newline,
        }),
    }
}

/// Also true for an empty row as exported by a spreadsheet.
fn is_comment(line: &str) -> bool {
    line.starts_with(['#', '!'])
        || line.starts_with("[Adblock")
        || line
            .chars()
            .all(|character| character.is_whitespace() || ",;\"".contains(character))
}

/// Returns `None` if `line` cannot be parsed.
fn parse_line(line: &str, on_entry: &mut impl FnMut(&[u8])) -> Option<()> {
    match AdblockRule::parse(line.trim()) {
        // A wildcard would be stored literally, and would match nothing.
        Some(AdblockRule::Block { pattern }) if pattern.contains('*') => return None,
        Some(AdblockRule::Block { pattern }) if pattern.contains('/') => {
            return parse_entry(pattern, on_entry);
        }
        Some(AdblockRule::Block { pattern }) => return parse_host(pattern, on_entry),
        Some(AdblockRule::Ignored) => return Some(()),
        None => {}
    }
    let mut tokens = line
        .split_whitespace()
        .take_while(|token| !token.starts_with('#'))
        .peekable();
    let first_token = tokens.next()?;
    if tokens.peek().is_none() {
        return parse_entry(first_token, on_entry);
    }
    // A hosts file line, whose address may have a zone id.
    first_token.split('%').next()?.parse::<IpAddr>().ok()?;
    tokens
        .filter(|name| name.contains('.') && !LOCAL_HOST_NAMES.contains(name))
        .try_for_each(|name| parse_entry(name, on_entry))
}

fn parse_entry(token: &str, on_entry: &mut impl FnMut(&[u8])) -> Option<()> {
    if token.contains('/') {
        // A CIDR range would parse as a URL, and would block almost nothing.
        let url = CanonicalUrl::parse(token).filter(|_| token.parse::<IpNet>().is_err())?;
        return is_host(url.host()).then(|| on_entry(url.as_bytes()));
    }
    let token = token.split('#').next()?;
    let name = (token.strip_prefix("*."))
        .or_else(|| token.strip_prefix('.'))
        // A bare word is more likely part of an error message than a top-level domain.
        .or_else(|| {
            token
                .trim_end_matches('.')
                .contains(['.', ':'])
                .then_some(token)
        })?;
    parse_host(name, on_entry)
}

fn is_host(host: &str) -> bool {
    host.bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-_.[:]".contains(&byte))
}

fn parse_host(name: &str, on_entry: &mut impl FnMut(&[u8])) -> Option<()> {
    let host = canonicalize_host(name)
        .or_else(|| Some(canonicalize_host(&format!("[{name}]"))?.into_owned().into()))?;
    is_host(&host).then(|| on_entry(host.as_bytes()))
}

/// Reads the column that contains the entries, in a file with a header row.
struct CsvColumnReader {
    reader: csv::Reader<io::Cursor<Vec<u8>>>,
    row: csv::StringRecord,
    column_index: usize,
}

impl CsvColumnReader {
    /// URLhaus puts its header in a comment. A comment with a single word is not treated as a
    /// header.
    fn from_header(line: &str) -> Option<Self> {
        let delimiter = line.bytes().find(|byte| b",;\t".contains(byte));
        let header = line.strip_prefix('#').filter(|_| delimiter.is_some());
        let mut table = Self {
            reader: csv::ReaderBuilder::new()
                .delimiter(delimiter.unwrap_or(b','))
                .has_headers(false)
                .flexible(true)
                .from_reader(io::Cursor::default()),
            row: csv::StringRecord::new(),
            column_index: 0,
        };
        table.read_cell(header.unwrap_or(line))?;
        // A comment that contains spaces is prose, not a header.
        if header.is_some_and(|header| header.trim().contains(' ')) {
            return None;
        }
        table.column_index = COLUMN_NAMES.iter().find_map(|name| {
            let mut cells = table.row.iter();
            cells.position(|cell| cell.trim().eq_ignore_ascii_case(name))
        })?;
        Some(table)
    }

    /// Each line is parsed separately, so that an unbalanced quote affects only its own row.
    fn read_cell(&mut self, line: &str) -> Option<&str> {
        line.as_bytes().clone_into(self.reader.get_mut().get_mut());
        let start = io::SeekFrom::Start(0);
        self.reader.seek_raw(start, csv::Position::new()).ok()?;
        self.reader.read_record(&mut self.row).ok()?;
        self.row.get(self.column_index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_entries(bytes: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
        let mut entries = Vec::new();
        let on_entry = |entry: &[u8]| entries.push(String::from_utf8_lossy(entry).into_owned());
        parse_list(bytes.as_ref(), on_entry).map_err(|error| error.to_string())?;
        Ok(entries)
    }

    #[test]
    fn all_domain_list_formats_are_parsed() {
        for text in [
            "a.example\nb.example",
            "\u{feff}# Title\r\n\r\n  A.Example.  # why\r\n*.b.example\r\n",
            "# Saved on an old Mac\ra.example\r.b.example\r",
            "127.0.0.1 localhost\nfe80::1%lo0 localhost\n0.0.0.0 0.0.0.0\n0.0.0.0\ta.example b.example#x\n",
            "[Adblock Plus 2.0]\n! Title\n||a.example^\n||b.example^\n",
            "sep=;\nBad sites;\nSeen;Domain\n2027-01-01;a.example\n;\n2027-01-02;\"b.example\"\n",
            "# Columns: name, domain, date\na.example\nb.example\n",
        ] {
            assert_eq!(
                parse_entries(text).unwrap(),
                ["a.example", "b.example"],
                "{text}"
            );
        }
        let utf16 = "\u{feff}bücher.example\r\n".encode_utf16();
        let utf16: Vec<_> = utf16.flat_map(u16::to_le_bytes).collect();
        assert_eq!(parse_entries(utf16).unwrap(), ["xn--bcher-kva.example"]);
        assert_eq!(
            parse_entries("2001:DB8::1\n.zip").unwrap(),
            ["[2001:db8::1]", "zip"]
        );
    }

    #[test]
    fn adblock_rule_yields_entry_only_if_it_blocks_navigation() {
        for (line, expected) in [
            ("||a.example^$all", Some("a.example")),
            ("||a.example$document,popup", Some("a.example")),
            ("||*.a.example^|$important", Some("a.example")),
            ("||a.example/x.exe^$all", Some("a.example/x.exe")),
            ("||a.example:8080/x$y^$doc", Some("a.example/x$y")),
            ("||a.example/x$y^", Some("a.example/x$y")),
            ("|https://a.example/x|", Some("a.example/x")),
            ("||a.example^$script,third-party", None),
            ("||a.example^$all,badfilter", None),
            ("||a.example^$doc,domain=b.example", None),
            ("@@||a.example^$all", None),
            ("a.example##.banner > div", None),
        ] {
            let entries = parse_entries(line).unwrap();
            assert_eq!(entries, expected.as_slice(), "{line}");
        }
    }

    #[test]
    fn csv_list_yields_only_url_column() {
        let text = "# id,dateadded,url,link\n\
                    \"1\",\"2027-01-01 10:00:00\",\"http://a.example/x,y\",\"https://feed.example/1/\"\n";
        assert_eq!(parse_entries(text).unwrap(), ["a.example/x,y"]);
    }

    #[test]
    fn invalid_list_is_rejected_with_line_number() {
        for line in [
            "<html>",
            "Forbidden",
            "404 Not Found",
            "192.0.2.0/24",
            "a.example,b.example",
            "http://",
            "||a.example/*/x^",
            "||^$all",
            "\0\0\0\0",
        ] {
            let error = parse_entries(format!("a.example\n{line}\n")).unwrap_err();
            assert!(error.starts_with("line 2 is not"), "{line}: {error}");
        }
    }

    #[test]
    fn large_list_tolerates_few_invalid_lines() {
        let text = "a.example\n".repeat(MIN_VALID_LINES_PER_INVALID) + "rubbish\n";
        assert_eq!(
            parse_entries(text).unwrap().len(),
            MIN_VALID_LINES_PER_INVALID
        );
    }
}
