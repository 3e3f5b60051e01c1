//! Finds the links in JSON documents, buffering one object at a time.
//!
//! The links are the objects of a top-level array, of an array under one of [`LIST_KEYS`], of a
//! table in phpMyAdmin's export, or under YOURLS's keys `link_1`, `link_2` and so on. A document
//! without any of these is itself a link. The text around the links is the envelope, which says
//! whether the document is one page of a longer list.

use std::io::BufRead;

use serde_json::Value;

use crate::service::import_export::{Error, ImportFindings, Result};
use crate::text_input::check_row_length;

/// The keys under which products list their links.
const LIST_KEYS: [&str; 5] = ["data", "urls", "links", "items", "results"];
/// Where Kutt, Shlink, YOURLS and others store the length of the whole list.
#[rustfmt::skip]
const TOTAL_POINTERS: [&str; 5] = [
    "/total", "/shortUrls/pagination/totalItems", "/stats/total_links", "/pagination/totalItems",
    "/pagination/total",
];
/// Where Bitly, Sink and others name the next page.
#[rustfmt::skip]
const NEXT_PAGE_POINTERS: [&str; 5] = ["/pagination/next", "/cursor", "/nextCursor", "/nextPageToken", "/next"];
/// Keys of an envelope that describe the page, and are not reported as unused.
#[rustfmt::skip]
const PAGING_KEYS: [&str; 14] = [
    "total", "count", "limit", "skip", "shortUrls", "stats", "pagination", "cursor", "nextCursor",
    "nextPageToken", "next", "list_complete", "statusCode", "dates",
];

pub struct Item<'a> {
    pub line: u64,
    /// The object's bytes, followed by a line feed.
    pub text: &'a [u8],
    /// The table of phpMyAdmin's export that contains the object.
    pub table: Option<&'a str>,
}

#[derive(Default)]
struct Scanner {
    line: u64,
    depth: u64,
    in_string: bool,
    is_escaped: bool,
    /// The depth inside the open list.
    list_depth: Option<u64>,
    /// The depth outside the open item.
    item_depth: Option<u64>,
    item: Vec<u8>,
    item_line: u64,
    item_count: u64,
    envelope: Vec<u8>,
    envelope_line: u64,
    /// Whether the open document has a list, and so is not itself a link.
    has_list: bool,
    is_phpmyadmin_export: bool,
    table: Option<String>,
    total: Option<u64>,
    has_next_page: bool,
    findings: ImportFindings,
}

type ItemCallback<'a> = &'a mut dyn FnMut(Item) -> Result<()>;

/// Returns what the envelopes say about the file.
pub fn for_each_item(input: impl BufRead, on_item: ItemCallback) -> Result<ImportFindings> {
    let mut scanner = Scanner {
        line: 1,
        ..Scanner::default()
    };
    for byte in input.bytes() {
        scanner.scan_byte(byte.map_err(Error::Read)?, on_item)?;
    }
    if scanner.depth > 0 {
        let reason = "the JSON ends before it is complete";
        return Err(Error::at_line(scanner.line, reason));
    }
    let (item_count, mut findings) = (scanner.item_count, scanner.findings);
    let total = scanner.total.filter(|&total| total > item_count);
    if total.is_some() || scanner.has_next_page {
        findings.add_partial_list(item_count, total);
    }
    Ok(findings)
}

impl Scanner {
    #[inline]
    fn scan_byte(&mut self, byte: u8, on_item: ItemCallback) -> Result<()> {
        let is_structure = !self.in_string;
        if self.in_string {
            self.in_string = self.is_escaped || byte != b'"';
            self.is_escaped = !self.is_escaped && byte == b'\\';
        } else if self.list_depth == Some(self.depth) && !b"{], \t\r\n".contains(&byte) {
            let reason = "the list contains a value that is not an object";
            return Err(Error::at_line(self.line, reason));
        } else if matches!(byte, b'[' | b'{') {
            self.open_bracket(byte);
        } else {
            self.in_string = byte == b'"';
        }
        if self.item_depth.is_some() {
            self.item.push(byte);
            check_row_length(&self.item, self.item_line).map_err(Error::Read)?;
        } else if self.list_depth.is_none() && self.depth > 0 {
            self.envelope.push(byte);
            check_row_length(&self.envelope, self.envelope_line).map_err(Error::Read)?;
        }
        if is_structure && matches!(byte, b']' | b'}') {
            self.close_bracket(on_item)?;
        }
        self.line += u64::from(byte == b'\n');
        Ok(())
    }

    fn open_bracket(&mut self, byte: u8) {
        if self.depth == 0 {
            self.envelope.clear();
            (self.envelope_line, self.has_list) = (self.line, false);
        }
        let is_in_envelope = self.list_depth.is_none() && self.item_depth.is_none();
        if byte == b'[' {
            if is_in_envelope && (self.depth == 0 || ends_in_list_key(&self.envelope)) {
                self.envelope.extend(b"[]");
                (self.list_depth, self.has_list) = (Some(self.depth + 1), true);
            } else if self.is_phpmyadmin_export && self.depth == 2 && ends_in_list_key(&self.item) {
                self.item.extend(b"0}");
                let table: Value = serde_json::from_slice(&self.item).unwrap_or_default();
                self.table = Some(table["name"].as_str().unwrap_or_default().to_owned());
                (self.list_depth, self.item_depth) = (Some(3), None);
            }
        } else if self.list_depth == Some(self.depth) {
            self.start_item();
        } else if is_in_envelope && ends_in_yourls_key(&self.envelope) {
            // Remove the key, so that the envelope does not grow with the list.
            let quotes = memchr::memrchr_iter(b'"', &self.envelope);
            let key_start = quotes.into_iter().nth(1).unwrap_or(0);
            let prefix = self.envelope[..key_start].trim_ascii_end();
            let length = prefix.strip_suffix(b",").unwrap_or(prefix).len();
            self.envelope.truncate(length);
            self.has_list = true;
            self.start_item();
        }
        self.depth += 1;
    }

    fn start_item(&mut self) {
        (self.item_depth, self.item_line) = (Some(self.depth), self.line);
        self.item.clear();
    }

    fn close_bracket(&mut self, on_item: ItemCallback) -> Result<()> {
        if self.list_depth == Some(self.depth) {
            // A table is an item of the top-level array.
            self.list_depth = self.table.take().map(|_| 1);
        }
        self.depth = (self.depth.checked_sub(1))
            .ok_or_else(|| Error::at_line(self.line, "a bracket closes that was never opened"))?;
        if self.item_depth == Some(self.depth) {
            self.item_depth = None;
            self.is_phpmyadmin_export |=
                self.item_count == 0 && self.depth == 1 && is_phpmyadmin_header(&self.item);
            if !self.is_phpmyadmin_export || self.table.is_some() {
                self.emit_item(on_item)?;
            }
        } else if self.depth == 0 && self.has_list {
            self.read_envelope();
        } else if self.depth == 0 {
            std::mem::swap(&mut self.item, &mut self.envelope);
            self.item_line = self.envelope_line;
            self.emit_item(on_item)?;
        }
        Ok(())
    }

    fn emit_item(&mut self, on_item: ItemCallback) -> Result<()> {
        self.item.push(b'\n');
        self.item_count += 1;
        on_item(Item {
            line: self.item_line,
            text: &self.item,
            table: self.table.as_deref(),
        })
    }

    /// Of concatenated pages, only the last one says whether another follows.
    fn read_envelope(&mut self) {
        let Ok(envelope) = serde_json::from_slice::<Value>(&self.envelope) else {
            let line = self.envelope_line;
            let note = format!("the JSON around the links at line {line} is invalid, and ignored");
            return self.findings.add_note(&note);
        };
        self.total = self.total.max(find_total(&envelope));
        let mut next_pages =
            (NEXT_PAGE_POINTERS.iter()).filter_map(|pointer| envelope.pointer(pointer)?.as_str());
        self.has_next_page = match envelope["list_complete"].as_bool() {
            Some(is_complete) => !is_complete,
            None => next_pages.any(|text| !text.is_empty()),
        };
        for (key, _) in envelope.as_object().into_iter().flatten() {
            if !LIST_KEYS.contains(&&**key) && !PAGING_KEYS.contains(&&**key) {
                self.findings.add_unused_column(key);
            }
        }
    }
}

/// Returns the length of the list of which `page` is a part. YOURLS may send it as a string.
pub fn find_total(page: &Value) -> Option<u64> {
    TOTAL_POINTERS.iter().find_map(|pointer| {
        let total = page.pointer(pointer)?;
        total.as_u64().or_else(|| total.as_str()?.parse().ok())
    })
}

pub fn has_list_start(line: &str) -> bool {
    let get_prefix = |(index, _)| &line.as_bytes()[..index];
    let get_prefixes = |bracket| line.match_indices(bracket).map(get_prefix);
    get_prefixes('[').any(ends_in_list_key) || get_prefixes('{').any(ends_in_yourls_key)
}

/// Returns `key` if `text` ends in `"key":`.
fn get_last_key(text: &[u8]) -> Option<&[u8]> {
    let text = text.trim_ascii_end().strip_suffix(b":")?;
    let text = text.trim_ascii_end().strip_suffix(b"\"")?;
    text.rsplit(|&byte| byte == b'"').next()
}

fn ends_in_list_key(text: &[u8]) -> bool {
    get_last_key(text).is_some_and(|key| LIST_KEYS.iter().any(|name| name.as_bytes() == key))
}

fn ends_in_yourls_key(text: &[u8]) -> bool {
    let number = get_last_key(text).and_then(|key| key.strip_prefix(b"link_"));
    number.is_some_and(|digits| digits.iter().all(u8::is_ascii_digit))
}

fn is_phpmyadmin_header(item: &[u8]) -> bool {
    let item: Value = serde_json::from_slice(item).unwrap_or_default();
    let comment = item["comment"].as_str().unwrap_or_default();
    item["type"] == "header" && comment.to_ascii_lowercase().contains("phpmyadmin")
}
