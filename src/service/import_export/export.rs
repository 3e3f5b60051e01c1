//! Exports links and their totals as JSON Lines or CSV, one page at a time. Both formats can be
//! imported.

use std::fmt::Write as _;
use std::io::Write;
use std::thread;

use crossbeam::channel;
use jiff::fmt::temporal::DateTimePrinter;
use serde::Deserialize;

use super::row_writer::UTF8_BOM;
use super::values::{escape_formula, format_tags};
use super::{Error, Result};
use crate::auth::Principal;
use crate::model::{BaseUrl, ClickTotals, Code, Domain, Link, Owner, Role};
use crate::server::message::{BodyStream, Response};
use crate::service::field_table::{Column, FieldValue, LINK_FIELDS};
use crate::service::{self, LinkScan, Services, to_timestamp};

/// The columns before those of [`LINK_FIELDS`], in the order of [`PageEncoder::get_row_values`].
#[rustfmt::skip]
const LEADING_COLUMN_NAMES: [&str; 9] =
    ["code", "shortUrl", "url", "domain", "owner", "createdAt", "clicks", "bots", "lastClickAt"];
/// JSON omits default values, except in this many leading columns.
const REQUIRED_COLUMN_COUNT: usize = 7;
const INFALLIBLE_WRITE_MESSAGE: &str = "text and numbers can always be written to memory";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ExportFormat {
    /// One JSON object a line
    #[default]
    Jsonl,
    /// For spreadsheets
    Csv,
}

impl ExportFormat {
    fn content_type(self) -> &'static str {
        match self {
            Self::Jsonl => "application/x-ndjson",
            Self::Csv => "text/csv; charset=utf-8",
        }
    }

    fn file_name(self) -> &'static str {
        match self {
            Self::Jsonl => "links.jsonl",
            Self::Csv => "links.csv",
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct ExportSelection<'a> {
    pub owner: Option<&'a Owner>,
    pub tag: Option<&'a str>,
    /// A registered host, or `default`.
    pub domain: Option<&'a str>,
}

pub struct Export {
    requester: Owner,
    scan: LinkScan,
    encoder: PageEncoder,
}

struct PageEncoder {
    format: ExportFormat,
    base_url: BaseUrl,
    /// False for a read-only key, which must not get hashes to brute-force.
    includes_password_hashes: bool,
    /// Links on other domains are omitted.
    domain: Option<Domain>,
    has_bom: bool,
    is_started: bool,
}

impl Export {
    /// Exports the links of `selection` that `principal` can see.
    pub fn new(
        services: &Services,
        principal: &Principal,
        ExportSelection { owner, tag, domain }: ExportSelection,
        format: ExportFormat,
    ) -> service::Result<Self> {
        Ok(Self {
            requester: principal.owner.clone(),
            scan: services.links.scan_links(principal, owner, tag)?,
            encoder: PageEncoder {
                format,
                base_url: services.targets.base_url.clone(),
                includes_password_hashes: principal.role >= Role::Write,
                domain: domain
                    .map(|name| super::resolve_domain_option(services, name))
                    .transpose()?,
                has_bom: false,
                is_started: false,
            },
        })
    }

    /// Starts a CSV with a byte order mark, without which Excel does not read it as UTF-8.
    pub fn with_bom(mut self) -> Self {
        self.encoder.has_bom = true;
        self
    }

    /// Builds a streaming download. The first page is read eagerly, so that a database outage
    /// yields an error status.
    pub fn into_response(self) -> service::Result<Response> {
        let Self {
            requester,
            scan,
            mut encoder,
        } = self;
        let format = encoder.format;
        let mut chunks = scan.map(move |page| page.map(|page| encoder.encode_page(&page)));
        let first_chunk = chunks.next().transpose()?.unwrap_or_default();
        let attachment = format!("attachment; filename={}", format.file_name());
        Ok(Response::new(200)
            .header("Cache-Control", "no-store")
            .header("Content-Disposition", attachment)
            .body(format.content_type(), first_chunk)
            .with_body_stream(BodyStream::new(requester.as_str(), chunks)))
    }

    /// Reads each page while the previous one is written. `on_progress` receives each page's link
    /// count.
    pub fn write_to(self, writer: &mut dyn Write, on_progress: impl Fn(u64)) -> Result<()> {
        let Self {
            scan, mut encoder, ..
        } = self;
        let (sender, pages) = channel::bounded(2);
        thread::scope(|scope| {
            scope.spawn(move || scan.into_iter().try_for_each(|page| sender.send(page).ok()));
            for page in pages {
                let page = page?;
                writer
                    .write_all(&encoder.encode_page(&page))
                    .map_err(Error::Write)?;
                on_progress(page.0.len() as u64);
            }
            writer.flush().map_err(Error::Write)
        })
    }
}

impl PageEncoder {
    fn encode_page(&mut self, (links, totals): &(Vec<Link>, Vec<ClickTotals>)) -> Vec<u8> {
        let mut buffer = Vec::with_capacity(256 * links.len());
        let is_first_page = !std::mem::replace(&mut self.is_started, true);
        let field_names = LINK_FIELDS.iter().map(|field| field.name);
        let names = Vec::from_iter(LEADING_COLUMN_NAMES.into_iter().chain(field_names));
        let rows = (links.iter().zip(totals)).filter(|(link, _)| {
            self.domain
                .as_ref()
                .is_none_or(|domain| *domain == link.domain)
        });
        let mut short_urls = ShortUrlBuffer::default();
        if self.format == ExportFormat::Jsonl {
            for (link, totals) in rows {
                let short_url = short_urls.format_url(&self.base_url, link);
                write_json_line(
                    &mut buffer,
                    &names,
                    self.get_row_values(link, short_url, totals),
                );
            }
            return buffer;
        }
        if is_first_page {
            buffer.extend_from_slice(if self.has_bom { UTF8_BOM } else { b"" });
            writeln!(buffer, "{}", names.join(",")).expect(INFALLIBLE_WRITE_MESSAGE);
        }
        for (link, totals) in rows {
            let short_url = short_urls.format_url(&self.base_url, link);
            self.get_row_values(link, short_url, totals)
                .for_each(|value| {
                    write_cell(&mut buffer, value);
                    buffer.push(b',');
                });
            buffer.pop();
            buffer.push(b'\n');
        }
        buffer
    }

    fn get_row_values<'a>(
        &self,
        link: &'a Link,
        short_url: &'a str,
        totals: &ClickTotals,
    ) -> impl Iterator<Item = FieldValue<'a>> {
        use FieldValue::{Count, Text, Time};
        let leading_values: [_; LEADING_COLUMN_NAMES.len()] = [
            Text(Some(link.code.as_str())),
            Text(Some(short_url)),
            Text(Some(link.target.as_str())),
            Text(link.domain.host()),
            Text(Some(link.owner.as_str())),
            Time(Some(to_timestamp(link.created_at))),
            Count(totals.clicks),
            Count(totals.bots),
            Time(totals.get_last_click_time()),
        ];
        let field_values = LINK_FIELDS.iter().map(|field| match field.column {
            Column::PasswordHash if !self.includes_password_hashes => Text(None),
            _ => (field.get_value)(link),
        });
        leading_values.into_iter().chain(field_values)
    }
}

/// Formats short URLs without allocating, while consecutive links are on the same domain.
#[derive(Default)]
struct ShortUrlBuffer<'a> {
    text: String,
    domain: Option<&'a Domain>,
    prefix_length: usize,
}

impl<'a> ShortUrlBuffer<'a> {
    fn format_url(&mut self, base_url: &BaseUrl, link: &'a Link) -> &str {
        if self.domain.replace(&link.domain) != Some(&link.domain) {
            self.text = base_url.build_short_url(&link.domain, &Code::new_unchecked(""));
            self.prefix_length = self.text.len();
        }
        self.text.truncate(self.prefix_length);
        write!(self.text, "{}", link.code.encode_path()).expect(INFALLIBLE_WRITE_MESSAGE);
        &self.text
    }
}

/// Appends one JSON object to `buffer`. `names` must not need escaping.
fn write_json_line<'a>(
    buffer: &mut Vec<u8>,
    names: &[&str],
    values: impl Iterator<Item = FieldValue<'a>>,
) {
    values.enumerate().for_each(|(index, value)| {
        if index < REQUIRED_COLUMN_COUNT || !value.is_default() {
            buffer.extend_from_slice(if index == 0 { b"{\"" } else { b",\"" });
            buffer.extend_from_slice(names[index].as_bytes());
            buffer.extend_from_slice(b"\":");
            serde_json::to_writer(&mut *buffer, &value).expect(INFALLIBLE_WRITE_MESSAGE);
        }
    });
    buffer.extend_from_slice(b"}\n");
}

/// Appends the CSV cell for `value`. Most cells are empty, and only text can need quotes, so this is
/// written without `csv::Writer`, which copies and scans every cell.
#[inline]
fn write_cell(buffer: &mut Vec<u8>, value: FieldValue) {
    let mut digits = itoa::Buffer::new();
    match value {
        FieldValue::Text(None) | FieldValue::Integer(None) | FieldValue::Time(None) => {}
        FieldValue::Flag(false) | FieldValue::Tags([]) | FieldValue::Rules([]) => {}
        FieldValue::Flag(true) => buffer.extend_from_slice(b"true"),
        FieldValue::Count(count) => buffer.extend(digits.format(count).bytes()),
        FieldValue::Integer(Some(number)) => buffer.extend(digits.format(number).bytes()),
        FieldValue::Status(status) => buffer.extend(digits.format(status.as_u16()).bytes()),
        FieldValue::Time(Some(timestamp)) => (DateTimePrinter::new())
            .print_timestamp(&timestamp, buffer)
            .expect(INFALLIBLE_WRITE_MESSAGE),
        FieldValue::Text(Some(text)) => write_text_cell(buffer, text),
        FieldValue::Tags(tags) => write_text_cell(buffer, &format_tags(tags)),
        FieldValue::Rules(rules) => write_text_cell(buffer, &serde_json::json!(rules).to_string()),
    }
}

fn write_text_cell(buffer: &mut Vec<u8>, text: &str) {
    let text = escape_formula(text);
    // Without short-circuiting, the compiler vectorizes the scan.
    let is_special = |byte| (byte == b',') | (byte == b'"') | (byte == b'\n') | (byte == b'\r');
    match text
        .bytes()
        .fold(false, |found, byte| found | is_special(byte))
    {
        true => {
            write!(buffer, "\"{}\"", text.replace('"', "\"\"")).expect(INFALLIBLE_WRITE_MESSAGE)
        }
        false => buffer.extend_from_slice(text.as_bytes()),
    }
}
