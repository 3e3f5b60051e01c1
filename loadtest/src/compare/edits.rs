//! The scenario that changes the URLs of links through the API.

use anyhow::Result;

use super::Benchmark;
use super::external_clients::build_write_load;
use super::results::{MetricName, Sample};
use crate::generator::{KeyDistribution, LoadConfig, WriteKind};
use crate::links::LinkSet;

pub const DIFFERENT_LINKS_RATE: MetricName = "edits/s on different links";
pub const SINGLE_LINK_RATE: MetricName = "edits/s on one link";

pub fn measure_edits(benchmark: &mut Benchmark) -> Result<()> {
    let load = LoadConfig {
        key_distribution: KeyDistribution::Uniform,
        ..build_write_load(WriteKind::Edit, benchmark.sample_duration())
    };
    for node in benchmark.iter_nodes() {
        node.run_resumed(|node| node.postgres()?.preallocate_wal())?;
    }
    benchmark.run_rounds(|node, round_index| {
        let single_link = LinkSet::new(vec![node.links.codes[round_index]]);
        Ok(Sample::from([
            (DIFFERENT_LINKS_RATE, node.send_load(&load)?.response_rate()),
            (
                SINGLE_LINK_RATE,
                node.send_load_to(&single_link, &load)?.response_rate(),
            ),
        ]))
    })
}
