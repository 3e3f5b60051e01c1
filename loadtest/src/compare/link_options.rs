//! The scenario that compares links with options against plain links.
//!
//! Each link variant is built to redirect to the same URL as a plain link. Its responses therefore
//! have the same length as a plain link's, and are correct only if the option was applied.

use anyhow::Result;
use serde_json::{Value, json};

use super::Benchmark;
use super::results::{MetricName, Sample};
use super::traffic::{MAX_LOAD_DURATION, measure_interleaved};
use crate::api::ApiClient;
use crate::generator::{KeyDistribution, LoadConfig};
use crate::links::{self, Code, LinkSet};
use crate::testbed::Server;

pub const RELATIVE_RATE_METRICS: [MetricName; 6] = [
    "% of plain, with rules",
    "% of plain, forwarding a query",
    "% of plain, forwarding a path",
    "% of plain, alias with a slash",
    "% of plain, many paths below one link",
    "% of plain, the same beside aliases",
];

/// Each variant has this fraction of the seeded link count, to keep the setup short.
const LINK_COUNT_DIVISOR: usize = 20;
const QUERY: &str = "?utm_source=newsletter";
const PATH_AND_QUERY: &str = "/how-links-get-short?utm_source=newsletter";
/// The first segment of every alias with a slash.
const ALIAS_PREFIX: &str = "b";

struct LinkVariant {
    request_suffix: &'static str,
    /// Builds the create request's body from the target URL and the link number.
    build_fields: fn(&str, u64) -> Value,
}

/// Plain links, then the variants of [`RELATIVE_RATE_METRICS`] except the last two.
const LINK_VARIANTS: [LinkVariant; 5] = [
    LinkVariant {
        request_suffix: "",
        build_fields: |url, _| json!({ "url": url }),
    },
    LinkVariant {
        request_suffix: "",
        build_fields: |url, _| {
            json!({ "url": "https://www.example.com/", "rules": [
                { "devices": ["tablet"], "url": "https://www.example.com/tablet" },
                { "languages": ["de", "fr"], "url": "https://www.example.com/europe" },
                { "languages": ["en"], "url": url },
            ]})
        },
    },
    LinkVariant {
        request_suffix: QUERY,
        build_fields: |url, _| json!({ "url": url, "forwardQuery": true }),
    },
    LinkVariant {
        request_suffix: PATH_AND_QUERY,
        build_fields: |url, _| json!({ "url": url, "forwardQuery": true, "forwardPath": true }),
    },
    LinkVariant {
        request_suffix: "",
        build_fields: |url, number| json!({ "url": url, "alias": format!("{ALIAS_PREFIX}/{number}") }),
    },
];

pub fn measure_link_options(benchmark: &mut Benchmark) -> Result<()> {
    let path_count = benchmark.servers[0].links.codes.len();
    let link_count = path_count / LINK_COUNT_DIVISOR;
    let note = format!(
        "{link_count} links of each variant, and {path_count} paths below one link, by redirects per CPU second."
    );
    benchmark.results.notes.push(note);
    let mut link_sets = Vec::new();
    for node in &mut benchmark.servers {
        link_sets.push(node.run_resumed(|node| create_link_sets(node, link_count, path_count))?);
    }
    let load = LoadConfig::for_redirects(benchmark.sample_duration());
    let warm_up_load = LoadConfig {
        key_distribution: KeyDistribution::Once(0..link_count),
        ..LoadConfig::for_redirects(MAX_LOAD_DURATION)
    };
    benchmark.run_rounds(|node, _| {
        let variants = &link_sets[node.build_index];
        for links in variants {
            node.send_load_to(links, &warm_up_load)?;
        }
        let rates = measure_interleaved(node, &Vec::from_iter(variants), &load)?;
        let plain_rate = rates[0];
        let mut sample = Sample::from([("plain redirects/CPU s", plain_rate)]);
        let percentages = rates[1..].iter().map(|rate| 100.0 * rate / plain_rate);
        sample
            .metrics
            .extend(RELATIVE_RATE_METRICS.into_iter().zip(percentages));
        Ok(sample)
    })
}

fn create_link_sets(node: &Server, link_count: usize, path_count: usize) -> Result<Vec<LinkSet>> {
    let api = node.create_api_client()?;
    let create_variant = |&LinkVariant {
                              request_suffix,
                              build_fields,
                          }| {
        let build_target = |number| links::build_url(number).replace(request_suffix, "");
        let links = api.create_links_with(link_count, |number| {
            build_fields(&build_target(number), number)
        })?;
        Ok(LinkSet {
            request_suffix,
            ..links
        })
    };
    let mut link_sets = LINK_VARIANTS
        .iter()
        .map(create_variant)
        .collect::<Result<Vec<_>>>()?;
    for code in ["a", ALIAS_PREFIX] {
        link_sets.push(create_forwarded_paths(&api, code, path_count)?);
    }
    node.postgres()?.vacuum_and_checkpoint()?;
    Ok(link_sets)
}

/// Creates one path-forwarding link. Each returned "code" is `code` followed by the path segment
/// that distinguishes a target URL.
fn create_forwarded_paths(api: &ApiClient, code: &str, path_count: usize) -> Result<LinkSet> {
    let url_prefix = &links::build_url(0)[..links::DIGITS_OFFSET];
    let link =
        json!({ "url": url_prefix, "alias": code, "forwardQuery": true, "forwardPath": true });
    api.create_links_with(1, |_| link.clone())?;
    let build_path = |number| Code::parse(&format!("{code}/{number:00$}", links::DIGIT_COUNT));
    Ok(LinkSet {
        request_suffix: PATH_AND_QUERY,
        ..LinkSet::new((0..path_count).map(build_path).collect::<Result<_>>()?)
    })
}
