//! Scenarios that measure requests served by a redirect map: exact rules, and patterns.
//!
//! Every rule has status 302 and a link's URL as its target, so its response is validated like a
//! link's and has the same length.

use std::fmt::Write;

use anyhow::Result;
use serde_json::json;

use super::Benchmark;
use super::results::{MetricName, Sample};
use super::traffic::{MAX_LOAD_DURATION, REDIRECTS_PER_CPU_SECOND, measure_interleaved};
use crate::generator::{KeyDistribution, LoadConfig};
use crate::links::{self, Code, LinkSet};
use crate::patterns::{PATTERN_COUNT, PatternList};
use crate::testbed::{NO_WARM_UP_FLAG, Server};

pub const RELATIVE_RULE_RATE: MetricName = "% of cached links";
pub const RELATIVE_LINK_RATE: MetricName = "links beside a map, % of links without";
pub const RESIDENT_MEMORY_MB: MetricName = "resident MB";
pub const LARGE_LIST_COST: MetricName = "CPU time ratio with 10x the patterns";

pub const MAP_HOST: &str = "map.example.org";
pub const SECOND_HOST: &str = "second.example.org";
/// Each of the two domains has this fraction of the seeded link count, to keep the setup short.
const LINK_COUNT_DIVISOR: usize = 20;
const LARGE_PATTERN_COUNT: usize = 10 * PATTERN_COUNT;

/// Returns a CSV row for each code, which redirects to the URL of the paired link number.
pub fn format_exact_rules<'a>(rules: impl Iterator<Item = (&'a Code, u64)>) -> String {
    rules.fold(String::new(), |mut csv, (code, number)| {
        writeln!(csv, "/{code},{},302", links::build_url(number)).expect("a String accepts writes");
        csv
    })
}

pub fn measure_exact_rules(benchmark: &mut Benchmark) -> Result<()> {
    let rule_count = benchmark.servers[0].links.codes.len();
    let link_count = rule_count / LINK_COUNT_DIVISOR;
    benchmark.results.notes.push(format!(
        "{rule_count} rules, and {link_count} links on each of two domains. Memory is that of the \
         whole process, with an empty link cache, after every rule was requested once."
    ));
    let rules = LinkSet::for_peer(rule_count).into_map_rules(MAP_HOST);
    let mut domain_links = Vec::new();
    for node in benchmark.iter_nodes() {
        domain_links.push(node.run_resumed(|node| {
            let link_sets = [
                create_domain_with_links(node, MAP_HOST, link_count)?,
                create_domain_with_links(node, SECOND_HOST, link_count)?,
            ];
            let csv = format_exact_rules(rules.codes.iter().zip(0..));
            node.create_api_client()?.apply_map(MAP_HOST, &csv)?;
            node.postgres()?.vacuum_and_checkpoint()?;
            Ok(link_sets)
        })?);
    }

    let load = LoadConfig::for_redirects(benchmark.sample_duration());
    benchmark.run_rounds(|server, _| {
        if !server.kind.is_carom() {
            return measure_peer(server, &load);
        }
        let [links_beside_map, links_without_map] = &domain_links[server.build_index];
        let link_sets = [&rules, &server.links, links_beside_map, links_without_map];
        let rates = measure_interleaved(server, &link_sets, &load)?;
        Ok(Sample::from([
            (REDIRECTS_PER_CPU_SECOND, rates[0]),
            (RELATIVE_RULE_RATE, 100.0 * rates[0] / rates[1]),
            (RELATIVE_LINK_RATE, 100.0 * rates[2] / rates[3]),
        ]))
    })?;

    benchmark.run_rounds(|server, _| {
        if server.kind.is_carom() {
            server.restart(&[NO_WARM_UP_FLAG])?;
            let api = server.create_api_client()?;
            api.wait_for_redirect(MAP_HOST, rules.codes[0], 0)?;
            request_each_path(server, &rules)?;
        }
        let resident_mb = server.read_resident_bytes()? / 1e6;
        Ok(Sample::from([(RESIDENT_MEMORY_MB, resident_mb)]))
    })
}

/// Registers `host`, and creates and caches links whose aliases cannot equal a rule's source.
fn create_domain_with_links(
    node: &Server,
    host: &'static str,
    link_count: usize,
) -> Result<LinkSet> {
    let api = node.create_api_client()?;
    api.register_domain(host)?;
    let links = api.create_links_with(link_count, |number| {
        let alias = format!("l-{}", Code::from_base36(number, 5));
        json!({ "url": links::build_url(number), "domain": host, "alias": alias })
    })?;
    let links = LinkSet {
        host: Some(host),
        ..links
    };
    request_each_path(node, &links)?;
    Ok(links)
}

fn request_each_path(node: &Server, links: &LinkSet) -> Result<()> {
    let load = LoadConfig {
        key_distribution: KeyDistribution::Once(0..links.codes.len()),
        ..LoadConfig::for_redirects(MAX_LOAD_DURATION)
    };
    node.send_load_to(links, &load).map(drop)
}

fn measure_peer(peer: &Server, load: &LoadConfig) -> Result<Sample> {
    let rates = measure_interleaved(peer, &[&peer.links], load)?;
    Ok(Sample::from([(REDIRECTS_PER_CPU_SECOND, rates[0])]))
}

pub fn measure_patterns(benchmark: &mut Benchmark) -> Result<()> {
    let mut request_sets = Vec::new();
    for (host, pattern_count) in [
        (MAP_HOST, PATTERN_COUNT),
        (SECOND_HOST, LARGE_PATTERN_COUNT),
    ] {
        let patterns = PatternList::generate(pattern_count);
        let requests = patterns.build_requests()?.into_map_rules(host);
        for node in benchmark.iter_nodes() {
            node.run_resumed(|node| {
                let api = node.create_api_client()?;
                api.register_domain(host)?;
                api.apply_map(host, &patterns.format_csv())
            })?;
        }
        request_sets.push(requests);
    }
    let load = LoadConfig {
        key_distribution: KeyDistribution::Uniform,
        ..LoadConfig::for_redirects(benchmark.sample_duration())
    };
    benchmark.run_rounds(|server, _| {
        if !server.kind.is_carom() {
            return measure_peer(server, &load);
        }
        let rates = measure_interleaved(server, &Vec::from_iter(&request_sets), &load)?;
        Ok(Sample::from([
            (REDIRECTS_PER_CPU_SECOND, rates[0]),
            (LARGE_LIST_COST, rates[0] / rates[1]),
        ]))
    })
}
