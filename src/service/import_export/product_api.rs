//! Downloads all links from the API of Shlink, YOURLS or Kutt, as JSON Lines that an import reads.
//!
//! The key is sent only to the given URL, never in a query string, and is in no error message.

use std::io::Write;
use std::time::Duration;

use foldhash::HashSet;
use serde::Deserialize;
use serde_json::{Value, json};
use ureq::Agent;
use url::Url;
use xxhash_rust::xxh3::xxh3_128;

use super::reader::find_total;
use super::{Error, ImportFindings, Result};
use crate::http_client;
use crate::model::{Device, Rule, System};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_RESPONSE_BYTES: u64 = 256 << 20;
const SHLINK_PAGE_LINKS: u64 = 500;
/// YOURLS orders links by a time in seconds, so links created together can move between pages.
const YOURLS_PAGE_LINKS: u64 = 20_000;
/// Kutt's maximum.
const KUTT_PAGE_LINKS: u64 = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceProduct {
    Shlink,
    Yourls,
    Kutt,
}

pub struct ProductClient {
    product: SourceProduct,
    base_url: Url,
    key: String,
    agent: Agent,
}

impl ProductClient {
    pub fn new(product: SourceProduct, base_url: Url, key: String) -> Self {
        Self {
            agent: http_client::build_agent(REQUEST_TIMEOUT, 1),
            product,
            base_url,
            key,
        }
    }

    /// Writes each link once. The findings say if the API returned fewer links than its total.
    pub fn download_links(&self, writer: &mut dyn Write) -> Result<ImportFindings> {
        let (mut seen_links, mut offset, mut total) = (HashSet::default(), 0, 0);
        for page_number in 1.. {
            let (links, page_total) = self.fetch_page(page_number, offset)?;
            let previous_count = seen_links.len();
            (offset, total) = (offset + links.len() as u64, page_total);
            for mut link in links {
                let identity = ["shortCode", "shorturl", "address", "domain"].map(|key| &link[key]);
                if seen_links.insert(xxh3_128(json!(identity).to_string().as_bytes())) {
                    if self.product == SourceProduct::Shlink && link["hasRedirectRules"] == true {
                        self.add_shlink_rules(&mut link)?;
                    }
                    writeln!(writer, "{link}").map_err(Error::Write)?;
                }
            }
            if offset >= total || seen_links.len() == previous_count {
                break;
            }
        }
        writer.flush().map_err(Error::Write)?;
        let mut findings = ImportFindings::default();
        if (seen_links.len() as u64) < total {
            findings.add_partial_list(seen_links.len() as u64, Some(total));
        }
        Ok(findings)
    }

    /// Returns the page's links, and the number of links in all pages.
    fn fetch_page(&self, page_number: u64, offset: u64) -> Result<(Vec<Value>, u64)> {
        let (mut page, list_pointer) = match self.product {
            SourceProduct::Shlink => {
                let mut url = self.build_url(&["rest", "v3", "short-urls"]);
                url.set_query(Some(&format!(
                    "page={page_number}&itemsPerPage={SHLINK_PAGE_LINKS}&orderBy=dateCreated-ASC"
                )));
                (self.send_request(&url, None)?, "/shortUrls/data")
            }
            SourceProduct::Kutt => {
                let mut url = self.build_url(&["api", "v2", "links"]);
                url.set_query(Some(&format!("limit={KUTT_PAGE_LINKS}&skip={offset}")));
                (self.send_request(&url, None)?, "/data")
            }
            SourceProduct::Yourls => {
                let url = match self.base_url.path().ends_with(".php") {
                    true => self.base_url.clone(),
                    false => self.build_url(&["yourls-api.php"]),
                };
                let form = [
                    ("signature", &*self.key),
                    ("action", "stats"),
                    ("format", "json"),
                    ("filter", "last"),
                    ("limit", &YOURLS_PAGE_LINKS.to_string()),
                    ("start", &offset.to_string()),
                ];
                (self.send_request(&url, Some(&form))?, "/links")
            }
        };
        let links = match page.pointer_mut(list_pointer).map(Value::take) {
            Some(Value::Array(links)) => links,
            Some(Value::Object(links)) => links.into_values().collect(),
            _ => Vec::new(),
        };
        let total = find_total(&page).filter(|_| links.iter().all(Value::is_object));
        let total =
            total.ok_or_else(|| self.build_error("did not respond with a list of links"))?;
        Ok((links, total))
    }

    /// Leaves `hasRedirectRules` set, which disables the link, if a rule cannot be converted.
    fn add_shlink_rules(&self, link: &mut Value) -> Result<()> {
        let code = link["shortCode"].as_str().unwrap_or_default();
        let mut url = self.build_url(&["rest", "v3", "short-urls", code, "redirect-rules"]);
        if let Some(domain) = link["domain"].as_str() {
            url.query_pairs_mut().append_pair("domain", domain);
        }
        let response = self.send_request(&url, None)?;
        let mut rules = Vec::<ShlinkRule>::deserialize(&response["redirectRules"])
            .map_err(|_| self.build_error("did not respond with a list of redirect rules"))?;
        rules.sort_by_key(|rule| rule.priority);
        let rules: Option<Vec<_>> = rules.into_iter().map(ShlinkRule::into_rule).collect();
        if let Some(rules) = rules {
            (link["rules"], link["hasRedirectRules"]) = (json!(rules), json!(false));
        }
        Ok(())
    }

    fn build_url(&self, segments: &[&str]) -> Url {
        let mut url = self.base_url.clone();
        (url.path_segments_mut().expect("an HTTP URL has a path"))
            .pop_if_empty()
            .extend(segments);
        url
    }

    /// Posts `form`, or else sends a `GET` with the key in a header.
    fn send_request(&self, url: &Url, form: Option<&[(&str, &str)]>) -> Result<Value> {
        let result = match form {
            Some(form) => self
                .agent
                .post(url.as_str())
                .send_form(form.iter().copied()),
            None => (self.agent.get(url.as_str()))
                .header("Accept", "application/json")
                .header("X-Api-Key", &self.key)
                .call(),
        };
        let to_error = |error| self.build_error(&format!("cannot be read: {error}"));
        let response = result.map_err(to_error)?;
        let status = response.status().as_u16();
        let advice = match status {
            200 => {
                let body = response.into_body().into_with_config();
                return body.limit(MAX_RESPONSE_BYTES).read_json().map_err(to_error);
            }
            401 | 403 => "check the key",
            429 | 500.. => "try again later",
            _ => "check the URL",
        };
        Err(self.build_error(&format!("responded with status {status}: {advice}")))
    }

    fn build_error(&self, reason: &str) -> Error {
        let origin = self.base_url.origin().ascii_serialization();
        Error::ProductApi(format!("{origin} {reason}"))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ShlinkRule {
    long_url: String,
    priority: i64,
    conditions: Vec<ShlinkCondition>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ShlinkCondition {
    r#type: String,
    match_value: Option<String>,
}

impl ShlinkRule {
    /// Returns `None` if a condition has no equivalent. Shlink requires all conditions, whereas a
    /// [`Rule`] accepts any value of one kind, so each kind may occur once.
    fn into_rule(self) -> Option<Rule> {
        let mut rule = Rule {
            url: Some(self.long_url),
            ..Rule::default()
        };
        let mut seen_types = HashSet::default();
        for condition in &self.conditions {
            let value = condition.match_value.clone()?;
            match (&*condition.r#type, &*value) {
                _ if !seen_types.insert(&condition.r#type) => return None,
                ("language", _) => rule.languages.push(value.replace('_', "-")),
                ("geolocation-country-code", _) => rule.countries.push(value),
                ("device", "desktop") => rule.devices.push(Device::Desktop),
                ("device", "mobile") => rule.devices.extend([Device::Mobile, Device::Tablet]),
                ("device", _) => rule.systems.push(System::deserialize(json!(value)).ok()?),
                _ => return None,
            }
        }
        (!self.conditions.is_empty()).then_some(rule)
    }
}
