//! The behaviour of other products' links that their files imply, or store in columns that are no
//! field of a link.
//!
//! A product is detected from one row's column names, so a rejects file keeps its behaviour.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::cells::is_sql_null;
use super::{Cells, Column};
use crate::model::{Device, Rule, System};
use crate::service::import_export::interface::{Interface, Remedy};
use crate::text_input::{parse_flag, parse_named_value, quote_input};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Product {
    #[default]
    Other,
    Carom,
    DubCsv,
    DubApi,
    ShlinkCsv,
    ShlinkApi,
    Sink,
    Golink,
}

/// The first product whose normalized names a row has is the row's product.
#[rustfmt::skip]
const SIGNATURES: [(Product, &[&str]); 7] = [
    (Product::Carom, &["code", "shorturl", "url", "domain", "owner", "createdat"]),
    (Product::DubCsv, &["shortlink", "destinationurl"]),
    (Product::DubApi, &["shortlink", "key", "url", "workspaceid"]),
    (Product::ShlinkCsv, &["createdat", "shorturl", "longurl", "tags", "visits"]),
    (Product::ShlinkApi, &["shortcode", "longurl", "datecreated", "tags"]),
    (Product::Sink, &["id", "slug", "url", "createdat", "updatedat"]),
    (Product::Golink, &["short", "long", "created"]),
];

impl Product {
    pub fn detect(keys: &[String]) -> Self {
        let has_key = |name: &&str| keys.iter().any(|key| key == name);
        let signature = SIGNATURES
            .iter()
            .find(|(_, names)| names.iter().all(has_key));
        signature.map_or(Self::Other, |&(product, _)| product)
    }

    /// Returns the column names that have this meaning only in this product.
    pub fn get_column_names(self) -> &'static [(Column, &'static [&'static str])] {
        match self {
            Self::Golink => &[(Column::Url, &["long"]), (Column::Code, &["short"])],
            _ => &[],
        }
    }

    /// Sets the options that are on for all links of the product, unless the row has their column.
    #[inline]
    pub fn apply_defaults(self, cells: &mut Cells) -> Result<(), String> {
        use Column::{ForwardPath, ForwardQuery, IgnoreCase};
        let enabled_columns: &[Column] = match self {
            Self::Other => &[],
            Self::Carom => {
                cells.is_native_export = true;
                &[]
            }
            Self::DubCsv | Self::DubApi => &[IgnoreCase, ForwardQuery],
            Self::ShlinkCsv | Self::ShlinkApi => &[ForwardQuery],
            Self::Sink => &[IgnoreCase],
            Self::Golink if cells.get(Column::Url).is_some_and(|url| url.contains("{{")) => {
                return Err("the target is a template, which a link cannot evaluate".into());
            }
            Self::Golink => &[IgnoreCase, ForwardQuery, ForwardPath],
        };
        for &column in enabled_columns {
            if cells.get_nullable(column).is_none() {
                cells.set(column, "true");
            }
        }
        Ok(())
    }

    pub fn build_note(self, interface: Interface) -> Option<String> {
        Some(match self {
            Self::Other | Self::Carom | Self::ShlinkApi => return None,
            Self::DubCsv => "Dub's links ignore letter case and forward the query; its CSV has no \
                 expiry, passwords or targeting, so the links have none"
                .into(),
            Self::DubApi => "Dub's links ignore letter case and forward the query".into(),
            Self::ShlinkCsv => format!(
                "Shlink's links forward the query; its CSV has no expiry, limits or redirect \
                 rules, so the links have none: {}",
                interface.describe_remedy(Remedy::FetchFromProduct)
            ),
            Self::Sink => "Sink's links ignore letter case".into(),
            Self::Golink => "golink's links ignore letter case, and forward the path and the \
                 query; unlike there, the hyphens of a code must be typed"
                .into(),
        })
    }
}

/// A column that changes a link's rules, its confirmation or its state.
#[derive(Clone, Copy)]
pub enum SpecialColumn {
    SystemUrl(System),
    DesktopUrl,
    /// A JSON object with a URL for each country.
    CountryUrls,
    Unsafe,
    Enabled,
    /// A condition for access that a link cannot test.
    Restriction,
}

impl SpecialColumn {
    pub fn from_key(key: &str) -> Option<Self> {
        Some(match key {
            "apple" | "ios" | "devicelongurlsios" => Self::SystemUrl(System::Ios),
            "google" | "android" | "devicelongurlsandroid" => Self::SystemUrl(System::Android),
            "devicelongurlsdesktop" => Self::DesktopUrl,
            "geo" | "countryredirects" => Self::CountryUrls,
            "unsafe" => Self::Unsafe,
            "enabled" | "isenabled" | "active" | "isactive" => Self::Enabled,
            "hasredirectrules" | "dynamicrouting" | "allowedcountries" | "blockedcountries"
            | "allowedips" | "blockedips" | "activehours" | "viewexpireseconds" | "disabledat"
            | "deletedat" | "passwordprotected" | "isprivate" | "onetime" | "singleuse" => {
                Self::Restriction
            }
            _ => return None,
        })
    }
}

/// Applies each special column's cell, given with the column's name, to `cells`.
pub fn apply_special_cells<'a, 'n>(
    special_cells: impl Iterator<Item = (SpecialColumn, &'n str, Cow<'a, str>)>,
    cells: &mut Cells<'a>,
) -> Result<(), String> {
    let (mut device_rules, mut country_rules) = (Vec::new(), Vec::new());
    let build_rule = |url: &str| Rule {
        url: Some(url.to_owned()),
        ..Rule::default()
    };
    for (column, name, text) in special_cells {
        let text = text.trim();
        if matches!(text, "" | "[]" | "{}") || is_sql_null(text) {
            continue;
        }
        let read_flag = || parse_named_value(&quote_input(name), text, parse_flag);
        match column {
            SpecialColumn::SystemUrl(system) if text.contains(':') => device_rules.push(Rule {
                systems: vec![system],
                ..build_rule(text)
            }),
            SpecialColumn::DesktopUrl => device_rules.push(Rule {
                devices: vec![Device::Desktop],
                ..build_rule(text)
            }),
            SpecialColumn::CountryUrls
                if let Ok(urls) = serde_json::from_str::<BTreeMap<String, String>>(text) =>
            {
                country_rules.extend(urls.into_iter().map(|(country, url)| Rule {
                    countries: vec![country],
                    ..build_rule(&url)
                }));
            }
            SpecialColumn::SystemUrl(_) | SpecialColumn::CountryUrls => {
                let name = quote_input(name);
                (cells.warnings).push(format!("{name} has no URL, and is not imported").into());
            }
            SpecialColumn::Unsafe if read_flag()? => cells.set(Column::Confirm, "true"),
            SpecialColumn::Enabled if !read_flag()? => cells.set(Column::Disabled, "true"),
            SpecialColumn::Restriction if parse_flag(text) != Ok(false) => {
                cells.set(Column::Disabled, "true");
                let warning = format!(
                    "{} cannot be carried over, so the link is disabled: review it, then enable it",
                    quote_input(name)
                );
                cells.warnings.push(warning.into());
            }
            SpecialColumn::Unsafe | SpecialColumn::Enabled | SpecialColumn::Restriction => {}
        }
    }
    // In Sink and Dub, a device's target takes precedence over a country's.
    let rules = [device_rules, country_rules].concat();
    if !rules.is_empty() {
        let mut all_rules: Vec<Rule> = match cells.get(Column::Rules) {
            Some(text) => serde_json::from_str(text)
                .map_err(|error| format!("rules {}", quote_input(&error.to_string())))?,
            None => Vec::new(),
        };
        all_rules.extend(rules);
        cells.set(Column::Rules, serde_json::json!(all_rules).to_string());
    }
    Ok(())
}
