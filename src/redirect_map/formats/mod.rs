//! Parsers that read other products' redirect lists into a [`RuleList`].
//!
//! Each format keeps its product's defaults and precedence. A rule that cannot be expressed is
//! reported with its line and omitted, never added without its condition. `carom import` uses
//! the same parsers.

mod apache;
mod collector;
mod detection;
mod haproxy;
pub mod netlify;
pub mod nginx;
mod regex_source;
mod source;
pub mod tables;
mod target_template;
#[cfg(test)]
mod tests;
mod trailing_slash;
mod vercel;

use std::io::Read;

use serde::{Deserialize, Serialize};

use self::collector::RuleCollector;
pub use self::detection::detect_format;
use super::{Diagnostic, RuleError, RuleList};
use crate::text_input::{InputError, LineReader, decode_input, decode_line, read_first_lines};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, utoipa::ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum MapFormat {
    /// CSV or TSV of old and new URLs, with or without a header
    #[serde(alias = "tsv")]
    Csv,
    /// Netlify's _redirects
    Netlify,
    /// Cloudflare Pages' _redirects
    CloudflarePages,
    /// Cloudflare's bulk redirects as CSV
    Cloudflare,
    /// vercel.json
    Vercel,
    /// Vercel's bulk redirects as CSV
    VercelCsv,
    /// An nginx configuration, or the entries of a map
    Nginx,
    /// An Apache configuration or .htaccess file
    Apache,
    /// An HAProxy map
    Haproxy,
    /// The CSV of WordPress's Redirection plugin
    Wordpress,
}

impl MapFormat {
    pub const ALL: [Self; 10] = [
        Self::Csv,
        Self::Netlify,
        Self::CloudflarePages,
        Self::Cloudflare,
        Self::Vercel,
        Self::VercelCsv,
        Self::Nginx,
        Self::Apache,
        Self::Haproxy,
        Self::Wordpress,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Csv => "csv",
            Self::Netlify => "netlify",
            Self::CloudflarePages => "cloudflare-pages",
            Self::Cloudflare => "cloudflare",
            Self::Vercel => "vercel",
            Self::VercelCsv => "vercel-csv",
            Self::Nginx => "nginx",
            Self::Apache => "apache",
            Self::Haproxy => "haproxy",
            Self::Wordpress => "wordpress",
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ParseOptions<'a> {
    /// `None` detects the format from the content.
    pub format: Option<MapFormat>,
    /// The status of a rule that specifies none. `None` is the default of the format's product.
    pub default_status: Option<u16>,
    /// The map's domain. A rule for another host is reported. With `None`, every rule is kept with
    /// the host that it names.
    pub host: Option<&'a str>,
}

#[derive(Debug)]
pub struct ParsedMap {
    pub format: MapFormat,
    /// In order of precedence.
    pub rules: RuleList,
    /// In order of line.
    pub diagnostics: Vec<Diagnostic>,
}

/// An error that makes the whole file unusable.
#[derive(Debug, thiserror::Error)]
pub enum ParseError {
    #[error(transparent)]
    Input(#[from] InputError),
    #[error("{0}")]
    Syntax(String),
    #[error("line {line}: {error}")]
    LimitExceeded { line: u32, error: RuleError },
}

pub fn parse(input: &[u8], options: ParseOptions) -> Result<ParsedMap, ParseError> {
    let first_lines = read_first_lines(input)?;
    let format = match options.format {
        Some(format) => format,
        None => detect_format(&first_lines)?,
    };
    let mut collector = RuleCollector::new(options);
    match format {
        MapFormat::Csv | MapFormat::Cloudflare | MapFormat::VercelCsv | MapFormat::Wordpress => {
            tables::parse_table(input, &first_lines, format, &mut collector)
        }
        MapFormat::Netlify | MapFormat::CloudflarePages => {
            netlify::parse_file(input, format, &mut collector)
        }
        MapFormat::Vercel => vercel::parse_file(input, &mut collector),
        MapFormat::Nginx => nginx::parse_file(input, &mut collector),
        MapFormat::Apache => apache::parse_file(input, &mut collector),
        MapFormat::Haproxy => haproxy::parse_file(input, &mut collector),
    }?;
    collector.finish(format)
}

/// Calls `on_line` with the number and the trimmed text of each line that is not a comment.
fn for_each_line(
    input: &[u8],
    collector: &mut RuleCollector,
    mut on_line: impl FnMut(u32, &str, &mut RuleCollector) -> Result<(), String>,
) -> Result<(), ParseError> {
    let mut lines = LineReader::new(decode_input(input));
    while lines.append_line().map_err(InputError::Read)? {
        let line = lines.first_line as u32;
        if let Some(text) = decode_line(&lines.text) {
            let result = text.and_then(|text| on_line(line, text.trim(), collector));
            collector.report_result(line, result);
        }
        lines.start_row();
    }
    Ok(())
}

/// Decodes a file whose syntax is not line-based. Invalid UTF-8, which is harmless in a comment,
/// becomes U+FFFD, and [`check_encoding`] rejects it in a rule.
fn decode_document(input: &[u8]) -> Result<String, InputError> {
    let mut bytes = Vec::with_capacity(input.len());
    decode_input(input).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn check_encoding(text: &str) -> Result<(), String> {
    match text.contains(char::REPLACEMENT_CHARACTER) {
        true => Err("the rule is not UTF-8: save the file in that encoding".into()),
        false => Ok(()),
    }
}
