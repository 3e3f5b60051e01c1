//! Scenarios over HTTP/2: behind HAProxy, and direct. A peer without HTTP/2 gets the same number
//! of concurrent requests over HTTP/1.1.

use anyhow::Result;

use super::Benchmark;
use super::results::{MetricName, Sample};
use super::traffic::{
    CPU_MICROS_PER_REDIRECT, REDIRECT_RATE, REDIRECTS_PER_CPU_SECOND, Tier, measure_closed_loop,
    measure_cpu,
};
use crate::generator::{LoadConfig, Protocol};
use crate::testbed::{Balancer, Server};

pub const RATE_WITH_BALANCER_CPU: MetricName = "redirects/CPU s with HAProxy's";
pub const RATE_WITH_FEW_CLIENTS: MetricName = "redirects/CPU s, 16 clients";

pub const CONNECTION_COUNT: usize = 8;
pub const STREAMS_PER_CONNECTION: usize = 32;
const FEW_CLIENT_COUNT: usize = 16;

/// Returns `load` over `CONNECTION_COUNT` HTTP/2 connections.
pub fn build_multiplexed_load(load: &LoadConfig) -> LoadConfig {
    LoadConfig {
        protocol: Protocol::Http2,
        connection_count: CONNECTION_COUNT,
        requests_per_connection: STREAMS_PER_CONNECTION,
        ..load.clone()
    }
}

pub fn measure_multiplexed(benchmark: &mut Benchmark) -> Result<()> {
    let http1_load = LoadConfig::for_redirects(benchmark.sample_duration());
    let http2_load = build_multiplexed_load(&http1_load);
    benchmark.run_rounds(|server, _| {
        let load = match server.kind.get_preferred_protocol() {
            Protocol::Http1 => &http1_load,
            Protocol::Http2 => &http2_load,
        };
        measure_closed_loop(server, load, Tier::Lru)
    })
}

pub fn measure_balanced(benchmark: &mut Benchmark) -> Result<()> {
    let load = LoadConfig {
        // The generator shares its core with HAProxy.
        should_busy_poll: false,
        ..LoadConfig::for_redirects(benchmark.sample_duration())
    };
    let few_clients_load = LoadConfig {
        connection_count: FEW_CLIENT_COUNT,
        ..load.clone()
    };
    benchmark.run_rounds(|server, _| {
        let (many_clients, few_clients) = Tier::Lru.verify_source(server, || {
            Ok((
                measure_through_balancer(server, &load)?,
                measure_through_balancer(server, &few_clients_load)?,
            ))
        })?;
        server.verify_clicks(0)?;
        let total_micros = many_clients.server_micros + many_clients.balancer_micros;
        Ok(Sample::from([
            (REDIRECT_RATE, many_clients.rate),
            (REDIRECTS_PER_CPU_SECOND, 1e6 / many_clients.server_micros),
            (CPU_MICROS_PER_REDIRECT, many_clients.server_micros),
            ("HAProxy's µs", many_clients.balancer_micros),
            (RATE_WITH_BALANCER_CPU, 1e6 / total_micros),
            (RATE_WITH_FEW_CLIENTS, 1e6 / few_clients.server_micros),
            ("CPU µs each, 16 clients", few_clients.server_micros),
        ]))
    })
}

/// Redirects per second, and the CPU time of each.
struct BalancedCost {
    rate: f64,
    server_micros: f64,
    balancer_micros: f64,
}

/// Starts a new HAProxy, so that no measurement inherits the connection pool of another.
fn measure_through_balancer(server: &Server, load: &LoadConfig) -> Result<BalancedCost> {
    let balancer = Balancer::start(server)?;
    let mut driver = server.connect(balancer.address, &server.links, load)?;
    let balancer_cpu_before = balancer.read_cpu_seconds();
    let (result, server_seconds) =
        measure_cpu(server, || server.run_driver(&mut driver, &server.links))?;
    let balancer_seconds = balancer.read_cpu_seconds() - balancer_cpu_before;
    Ok(BalancedCost {
        rate: result.response_rate(),
        server_micros: 1e6 * server_seconds / result.redirect_count as f64,
        balancer_micros: 1e6 * balancer_seconds / result.redirect_count as f64,
    })
}
