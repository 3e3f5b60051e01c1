//! The formats that an import reads.

use serde::Deserialize;

use crate::redirect_map::formats::MapFormat;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    /// CSV or TSV with a header, such as carom's, Shlink's, YOURLS's or Bitly's
    #[serde(alias = "tsv", alias = "shlink", alias = "yourls", alias = "bitly")]
    Csv,
    /// Dub's CSV, whose codes ignore letter case
    Dub,
    /// Cloudflare's bulk redirects
    Cloudflare,
    /// One JSON object a line, such as carom's or golink's export
    Jsonl,
    /// A JSON list of links, such as Kutt's, Shlink's, Sink's or phpMyAdmin's
    #[serde(alias = "kutt")]
    Json,
    /// A MySQL dump, such as that of YOURLS
    Sql,
    /// One URL a line
    Urls,
    /// An nginx configuration, or the entries of a map
    Nginx,
    /// Netlify's _redirects
    Netlify,
    /// Cloudflare Pages' _redirects
    CloudflarePages,
    /// An Apache configuration or .htaccess file
    Apache,
    /// An HAProxy map
    Haproxy,
    /// vercel.json
    Vercel,
    /// Vercel's bulk redirects as CSV
    VercelCsv,
    /// The CSV of WordPress's Redirection plugin
    Wordpress,
    /// CSV or TSV of old and new URLs, with or without a header
    Redirects,
    /// What `carom export --all` writes
    All,
}

const MAP_FORMATS: [(Format, MapFormat); 10] = [
    (Format::Redirects, MapFormat::Csv),
    (Format::Netlify, MapFormat::Netlify),
    (Format::CloudflarePages, MapFormat::CloudflarePages),
    (Format::Cloudflare, MapFormat::Cloudflare),
    (Format::Vercel, MapFormat::Vercel),
    (Format::VercelCsv, MapFormat::VercelCsv),
    (Format::Nginx, MapFormat::Nginx),
    (Format::Apache, MapFormat::Apache),
    (Format::Haproxy, MapFormat::Haproxy),
    (Format::Wordpress, MapFormat::Wordpress),
];

impl Format {
    pub(super) fn from_map_format(map_format: MapFormat) -> Option<Self> {
        let entry = MAP_FORMATS.iter().find(|entry| entry.1 == map_format);
        entry.map(|entry| entry.0)
    }

    /// Returns `None` unless the format is a redirect list.
    pub(in crate::service::import_export) fn to_map_format(self) -> Option<MapFormat> {
        let entry = MAP_FORMATS.iter().find(|entry| entry.0 == self);
        entry.map(|entry| entry.1)
    }

    pub(in crate::service::import_export) fn is_table(self) -> bool {
        use Format::*;
        matches!(
            self,
            Csv | Dub | Cloudflare | VercelCsv | Wordpress | Redirects
        )
    }
}
