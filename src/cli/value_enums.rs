//! The flag values, with their help text, of enums that lower layers define.

use clap::ValueEnum;
use clap::builder::PossibleValue;

use crate::clicks::timeseries::Step;
use crate::redirect_map::formats::MapFormat;
use crate::service::import_export::{DateOrder, ExportFormat, Format, SourceProduct};
use crate::service::{AnalyticsTable, ListSort, ListState};
use crate::{codes, model, node};

/// The generated `match` is exhaustive, so a new variant does not compile until it is listed here.
macro_rules! impl_value_enum {
    ($($type:ty {
        $($variant:ident = $name:literal $(| $alias:literal)* $(: $help:literal)?,)*
    })*) => {$(
        impl ValueEnum for $type {
            fn value_variants<'a>() -> &'a [Self] {
                &[$(Self::$variant),*]
            }

            fn to_possible_value(&self) -> Option<PossibleValue> {
                Some(match self {
                    $(Self::$variant => PossibleValue::new($name)$(.alias($alias))*$(.help($help))?,)*
                })
            }
        }
    )*};
}

impl_value_enum! {
    node::Role {
        All = "all": "Redirects and the API",
        Redirect = "redirect": "Redirects, health and metrics only",
    }
    model::Kind {
        Redirect = "redirect": "Sends the browser to the target",
        Route = "route":
            "Has the proxy serve a local path in its place, so that the browser's address stays",
    }
    model::Role {
        Read = "read": "Reads its owner's links",
        Write = "write": "Also creates, changes and deletes them",
        Admin = "admin": "Does anything, to everyone's links",
    }
    codes::Strategy {
        Block = "block": "7 characters that cannot be guessed",
        Snowflake = "snowflake": "11 characters of time, node id and sequence",
        Hash = "hash": "7 characters that follow from the owner and the URL",
    }
    Step {
        Hour = "hour",
        Day = "day",
    }
    ListSort {
        CreatedAt = "createdAt" | "created-at": "Newest first",
        Clicks = "clicks": "Most clicked first",
        LastClickAt = "lastClickAt" | "last-click-at": "Most recently clicked first",
    }
    AnalyticsTable {
        Series = "series": "The clicks and visitors of each day or hour",
        Referrers = "referrers",
        Countries = "countries",
        Browsers = "browsers",
        Systems = "systems",
        Devices = "devices",
        Targets = "targets": "The URLs that a link's rules selected",
        TopLinks = "topLinks" | "top-links",
    }
    ListState {
        Active = "active": "Not disabled, blocked or expired",
        Disabled = "disabled",
        Expired = "expired",
        Blocked = "blocked": "Stopped by a blocklist, a blocked domain or an administrator",
        Broken = "broken": "Its target has been failing for days",
        Reported = "reported": "A visitor has reported it; for administrators only",
        Deleted = "deleted": "Deleted in the last 30 days, and can be restored",
    }
    DateOrder {
        Dmy = "dmy": "The day comes first",
        Mdy = "mdy": "The month comes first",
    }
    Format {
        Csv = "csv" | "tsv" | "shlink" | "yourls" | "bitly":
            "CSV or TSV with a header, such as carom's, Shlink's, YOURLS's or Bitly's",
        Dub = "dub": "Dub's CSV, whose codes ignore letter case",
        Cloudflare = "cloudflare": "Cloudflare's bulk redirects",
        Jsonl = "jsonl": "One JSON object a line, such as carom's or golink's export",
        Json = "json" | "kutt":
            "A JSON list of links, such as Kutt's, Shlink's, Sink's or phpMyAdmin's",
        Sql = "sql": "A MySQL dump, such as that of YOURLS",
        Urls = "urls": "One URL a line",
        Nginx = "nginx": "An nginx configuration, or the entries of a map",
        Netlify = "netlify": "Netlify's _redirects",
        CloudflarePages = "cloudflare-pages": "Cloudflare Pages' _redirects",
        Apache = "apache": "An Apache configuration or .htaccess file",
        Haproxy = "haproxy": "An HAProxy map",
        Vercel = "vercel": "vercel.json",
        VercelCsv = "vercel-csv": "Vercel's bulk redirects as CSV",
        Wordpress = "wordpress": "The CSV of WordPress's Redirection plugin",
        Redirects = "redirects": "CSV or TSV of old and new URLs, with or without a header",
        All = "all": "What `carom export --all` writes",
    }
    SourceProduct {
        Shlink = "shlink",
        Yourls = "yourls",
        Kutt = "kutt",
    }
    MapFormat {
        Csv = "csv" | "tsv": "CSV or TSV of old and new URLs, with or without a header",
        Netlify = "netlify": "Netlify's _redirects",
        CloudflarePages = "cloudflare-pages": "Cloudflare Pages' _redirects",
        Cloudflare = "cloudflare": "Cloudflare's bulk redirects as CSV",
        Vercel = "vercel": "vercel.json",
        VercelCsv = "vercel-csv": "Vercel's bulk redirects as CSV",
        Nginx = "nginx": "An nginx configuration, or the entries of a map",
        Apache = "apache": "An Apache configuration or .htaccess file",
        Haproxy = "haproxy": "An HAProxy map",
        Wordpress = "wordpress": "The CSV of WordPress's Redirection plugin",
    }
    ExportFormat {
        Jsonl = "jsonl": "One JSON object a line",
        Csv = "csv": "For spreadsheets",
    }
}
