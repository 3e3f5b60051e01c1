//! Scenario definitions: the servers, the measurement function and the targets of each.

use anyhow::Result;

use super::footprint::{
    self, BYTES_PER_CACHED_LINK, BYTES_PER_IDLE_CONNECTION, FIRST_RESPONSE_MS, PEAK_MEMORY_MB,
    RESIDENT_BYTES_PER_LINK, WARM_UP_MICROS_PER_LINK, WARM_UP_SECONDS,
};
use super::targets::Bound::{AtLeast, AtMost, Unbounded};
use super::targets::Target;
use super::traffic::{
    self, CPU_MICROS_PER_REDIRECT, P50, P90, P99, REDIRECT_RATE, REDIRECTS_PER_CPU_SECOND,
    RELATIVE_HIT_RATIO,
};
use super::{
    Benchmark, edits, external_clients, http2, link_options, map_apply, redirect_maps, safety, tls,
    unknown_paths, visitors,
};
use crate::testbed::NodeSetup;
use crate::testbed::ServerKind::{
    self, Carom, CaromLarge, CaromSqlite, Floor, FloorH2, H2o, Haproxy, Nginx, NginxH2,
    NginxLocations, NginxRedis, NginxRegexMap, NginxTls, Pgbench,
};

pub struct Scenario {
    pub name: &'static str,
    pub title: &'static str,
    pub is_default: bool,
    pub servers: &'static [ServerKind],
    /// A server that `--servers` must not exclude.
    pub required_server: Option<ServerKind>,
    /// A client program that replaces the built-in load generator, or relays its requests.
    pub external_client: Option<&'static str>,
    pub setup: NodeSetup,
    pub measure: fn(&mut Benchmark) -> Result<()>,
    pub targets: &'static [Target],
}

const KEEP_ALIVE: Scenario = Scenario {
    name: "keep-alive",
    title: "Keep-alive hits, before click aggregation",
    is_default: true,
    servers: &[Floor, Nginx, Haproxy, NginxRedis, Carom, CaromSqlite],
    required_server: None,
    external_client: None,
    setup: NodeSetup::Warm,
    measure: traffic::measure_keep_alive,
    targets: &[
        Target::ratio(
            &[REDIRECT_RATE, REDIRECTS_PER_CPU_SECOND],
            Floor,
            AtLeast(0.90),
        ),
        Target::ratio(
            &[REDIRECT_RATE, REDIRECTS_PER_CPU_SECOND],
            Nginx,
            AtLeast(1.35),
        ),
        Target::ratio(
            &[REDIRECT_RATE, REDIRECTS_PER_CPU_SECOND],
            NginxRedis,
            AtLeast(4.5),
        ),
        Target::ratio(
            &[REDIRECT_RATE, REDIRECTS_PER_CPU_SECOND],
            Haproxy,
            Unbounded,
        ),
    ],
};

const MULTIPLEXED: Scenario = Scenario {
    name: "multiplexed",
    title: "Hits over 8 HTTP/2 connections of 32 streams",
    servers: &[FloorH2, Nginx, NginxH2, H2o, Carom],
    measure: http2::measure_multiplexed,
    targets: &[
        Target::ratio_to_best_nginx(&[REDIRECTS_PER_CPU_SECOND], AtLeast(10.0)),
        Target::ratio(&[REDIRECTS_PER_CPU_SECOND], H2o, Unbounded),
        Target::ratio(&[REDIRECTS_PER_CPU_SECOND], FloorH2, Unbounded),
    ],
    ..KEEP_ALIVE
};

pub const SCENARIOS: &[Scenario] = &[
    KEEP_ALIVE,
    Scenario {
        name: "folding",
        title: "Keep-alive hits in long runs, including the CPU time of click aggregation",
        is_default: false,
        servers: &[Floor, Nginx, NginxRedis, Carom, CaromSqlite],
        measure: traffic::measure_aggregation,
        targets: &[
            Target::ratio(
                &[REDIRECT_RATE, REDIRECTS_PER_CPU_SECOND],
                Floor,
                AtLeast(0.85),
            ),
            Target::ratio(
                &[REDIRECT_RATE, REDIRECTS_PER_CPU_SECOND],
                Nginx,
                AtLeast(1.35),
            ),
            Target::ratio(
                &[REDIRECT_RATE, REDIRECTS_PER_CPU_SECOND],
                NginxRedis,
                AtLeast(4.5),
            ),
        ],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "uniform",
        title: "Keep-alive hits with uniform keys",
        servers: &[Nginx, Carom, CaromSqlite],
        measure: traffic::measure_uniform,
        targets: &[Target::ratio(
            &[REDIRECT_RATE, REDIRECTS_PER_CPU_SECOND],
            Nginx,
            AtLeast(1.3),
        )],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "pipelined",
        title: "Hits pipelined 16 deep",
        servers: &[Floor, Nginx, Carom],
        measure: traffic::measure_pipelined,
        targets: &[Target::ratio(
            &[REDIRECT_RATE, REDIRECTS_PER_CPU_SECOND],
            Nginx,
            AtLeast(10.0),
        )],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "balanced",
        title: "Hits through HAProxy, from 256 and from 16 HTTP/1.1 clients",
        servers: &[FloorH2, Nginx, NginxH2, H2o, Carom],
        external_client: Some("haproxy"),
        setup: NodeSetup::BehindBalancer,
        measure: http2::measure_balanced,
        targets: &[
            Target::ratio_to_best_nginx(&[REDIRECTS_PER_CPU_SECOND], AtLeast(8.0)),
            Target::ratio(&[REDIRECTS_PER_CPU_SECOND], H2o, AtLeast(3.0)),
            Target::ratio(&[REDIRECTS_PER_CPU_SECOND], FloorH2, Unbounded),
            Target::ratio_to_best_nginx(&[http2::RATE_WITH_BALANCER_CPU], AtLeast(1.7)),
            Target::ratio_to_best_nginx(&[http2::RATE_WITH_FEW_CLIENTS], AtLeast(3.0)),
            Target::ratio(&[http2::RATE_WITH_FEW_CLIENTS], H2o, AtLeast(2.0)),
        ],
        ..KEEP_ALIVE
    },
    MULTIPLEXED,
    Scenario {
        name: "tls",
        title: "Full TLS handshakes, and keep-alive hits over TLS",
        servers: &[NginxTls, Carom],
        setup: NodeSetup::Tls,
        measure: tls::measure_tls,
        targets: &[
            Target::ratio(&[tls::HANDSHAKE_CPU_MICROS], NginxTls, AtMost(0.5)),
            Target::ratio(&[tls::HTTP1_RATE], NginxTls, AtLeast(1.5)),
            Target::ratio(&[tls::HTTP2_RATE], NginxTls, AtLeast(4.0)),
        ],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "tls-memory",
        title: "Memory for 2,000 idle TLS connections",
        servers: &[Carom],
        setup: NodeSetup::Tls,
        measure: tls::measure_idle_memory,
        targets: &[Target::absolute(&tls::IDLE_BYTES_METRICS, AtMost(16_000.0))],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "reconnect",
        title: "A new connection for each request",
        servers: &[Floor, Nginx, Carom],
        measure: traffic::measure_reconnect,
        targets: &[Target::ratio(
            &[CPU_MICROS_PER_REDIRECT],
            Nginx,
            AtMost(1.0),
        )],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "latency",
        title: "Latency at 80% of nginx's peak rate, in an open loop",
        servers: &[Floor, Nginx, Carom],
        required_server: Some(Nginx),
        measure: traffic::measure_latency,
        targets: &[
            Target::ratio(&[P99], Nginx, AtMost(0.5)),
            Target::ratio(&[P50, P90], Nginx, Unbounded),
        ],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "fresh",
        title: "Fresh links, each requested once, served from Redis",
        servers: &[NginxRedis, Carom],
        setup: NodeSetup::Cold,
        measure: traffic::measure_fresh_links,
        targets: &[Target::ratio(
            &[REDIRECT_RATE, REDIRECTS_PER_CPU_SECOND],
            NginxRedis,
            AtLeast(2.5),
        )],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "cold",
        title: "Both caches cold, served from Postgres",
        servers: &[NginxRedis, Carom],
        setup: NodeSetup::Cold,
        measure: traffic::measure_cold_cache,
        targets: &[Target::ratio(
            &[REDIRECT_RATE, REDIRECTS_PER_CPU_SECOND],
            NginxRedis,
            AtLeast(1.2),
        )],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "scan",
        title: "Half of all requests for random unknown paths, with a small LRU",
        servers: &[Carom],
        setup: NodeSetup::SmallCache,
        measure: traffic::measure_scan,
        targets: &[Target::absolute(&[RELATIVE_HIT_RATIO], AtLeast(99.0))],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "unknown",
        title: "Random unknown paths of 1 to 6 segments, compared with hits on the same node",
        servers: &[Carom, CaromSqlite],
        measure: unknown_paths::measure_unknown_paths,
        targets: &[
            Target::absolute(&unknown_paths::RELATIVE_RATES, AtLeast(80.0)),
            Target::absolute(&[unknown_paths::QUERY_RATE], AtMost(1000.0)),
        ],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "options",
        title: "Links with rules or forwarding, compared with plain ones on the same node",
        servers: &[Carom],
        measure: link_options::measure_link_options,
        targets: &[Target::absolute(
            &link_options::RELATIVE_RATE_METRICS,
            AtLeast(90.0),
        )],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "visitors",
        title: "1,000,000 addresses in X-Forwarded-For, and click events, compared with one address",
        servers: &[Carom, CaromSqlite],
        measure: visitors::measure_visitors,
        targets: &[
            Target::absolute(
                &[visitors::HTTP1_VISITOR_RATE, visitors::HTTP2_VISITOR_RATE],
                AtLeast(95.0),
            ),
            Target::absolute(&[visitors::EVENT_RATE], AtLeast(85.0)),
        ],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "map",
        title: "Exact rules of a redirect map, compared with cached links and with nginx's map",
        servers: &[Nginx, Carom],
        measure: redirect_maps::measure_exact_rules,
        targets: &[
            Target::absolute(
                &[
                    redirect_maps::RELATIVE_RULE_RATE,
                    redirect_maps::RELATIVE_LINK_RATE,
                ],
                AtLeast(95.0),
            ),
            Target::ratio(&[REDIRECTS_PER_CPU_SECOND], Nginx, Unbounded),
            Target::ratio(&[redirect_maps::RESIDENT_MEMORY_MB], Nginx, AtMost(0.5)),
        ],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "map-apply",
        title: "Replacing a redirect map on two nodes under load, on both cores",
        servers: &[Carom],
        setup: NodeSetup::BothCores,
        measure: map_apply::measure_map_apply,
        targets: &[
            Target::absolute(&[map_apply::APPLY_SECONDS], AtMost(5.0)),
            Target::absolute(&[map_apply::PROPAGATION_SECONDS], AtMost(2.0)),
            Target::absolute(&[map_apply::SMALL_MAP_LIVE_MS], AtMost(250.0)),
        ],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "patterns",
        title: "1,000 patterns, 200 of them regular expressions, requested uniformly",
        servers: &[NginxRegexMap, NginxLocations, Carom],
        measure: redirect_maps::measure_patterns,
        targets: &[
            Target::ratio(&[REDIRECTS_PER_CPU_SECOND], NginxRegexMap, AtLeast(5.0)),
            Target::ratio(&[REDIRECTS_PER_CPU_SECOND], NginxLocations, AtLeast(5.0)),
            Target::absolute(&[redirect_maps::LARGE_LIST_COST], AtMost(2.0)),
        ],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "creates",
        title: "Durable creates over 64 connections, on both cores",
        servers: &[Pgbench, Carom],
        setup: NodeSetup::BothCores,
        measure: external_clients::measure_creates,
        targets: &[
            Target::ratio(&[external_clients::CREATE_RATE], Pgbench, AtLeast(2.0)),
            Target::absolute(&[external_clients::RELATIVE_ALIAS_RATE], AtLeast(0.8)),
        ],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "edits",
        title: "Durable edits over 64 connections, on both cores",
        servers: &[Carom],
        setup: NodeSetup::BothCores,
        measure: edits::measure_edits,
        targets: &[
            Target::absolute(&[edits::DIFFERENT_LINKS_RATE], AtLeast(5000.0)),
            Target::absolute(&[edits::SINGLE_LINK_RATE], Unbounded),
        ],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "memory",
        title: "Memory for links, under load, and for 15,000 idle connections",
        servers: &[Nginx, Carom],
        measure: footprint::measure_memory,
        targets: &[
            Target::absolute(&[BYTES_PER_CACHED_LINK], AtMost(150.0)),
            Target::ratio(&[PEAK_MEMORY_MB], Nginx, AtMost(0.5)),
            Target::absolute(&[BYTES_PER_IDLE_CONNECTION], AtMost(1000.0)),
        ],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "start",
        title: "Time to the first response, and until all links are warm",
        servers: &[Nginx, Carom, CaromSqlite],
        measure: footprint::measure_startup,
        targets: &[
            Target::absolute(&[FIRST_RESPONSE_MS], AtMost(100.0)),
            Target::ratio(&[WARM_UP_SECONDS], Nginx, AtMost(0.5)),
        ],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "large",
        title: "Ten times the links, in a cache that fits them all",
        is_default: false,
        servers: &[Carom, CaromLarge],
        measure: footprint::measure_large_dataset,
        targets: &[
            Target::ratio(
                &[REDIRECT_RATE, REDIRECTS_PER_CPU_SECOND],
                Carom,
                AtLeast(0.85),
            ),
            // Linear scaling, with a margin for hash tables that grow by doubling.
            Target::ratio(
                &[WARM_UP_MICROS_PER_LINK, RESIDENT_BYTES_PER_LINK],
                Carom,
                AtMost(1.2),
            ),
        ],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "blocklist",
        title: "A blocklist of 2,000,000 entries: loading, creates, and a reload",
        is_default: false,
        servers: &[Carom, CaromSqlite],
        setup: NodeSetup::BothCores,
        measure: safety::measure_blocklist,
        targets: &[
            Target::absolute(&[safety::BLOCKLIST_LOAD_SECONDS], AtMost(2.0)),
            Target::absolute(&[safety::ADDED_PEAK_MEMORY_MB], AtMost(150.0)),
            Target::absolute(&[safety::RELATIVE_CREATE_RATE], AtLeast(95.0)),
        ],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "sweep",
        title: "Every link against that blocklist",
        is_default: false,
        servers: &[Carom, CaromSqlite],
        setup: NodeSetup::BothCores,
        measure: safety::measure_sweep,
        targets: &[Target::absolute(
            &[safety::SWEEP_SECONDS, safety::BLOCK_SECONDS],
            AtMost(10.0),
        )],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "wrk",
        title: "Keep-alive hits under wrk",
        servers: &[Floor, Nginx, Carom],
        external_client: Some("wrk"),
        measure: external_clients::measure_wrk,
        targets: &[Target::ratio(
            &[REDIRECTS_PER_CPU_SECOND],
            Nginx,
            AtLeast(1.25),
        )],
        ..KEEP_ALIVE
    },
    Scenario {
        name: "h2load",
        title: "Multiplexed hits under h2load",
        external_client: Some("h2load"),
        measure: external_clients::measure_h2load,
        ..MULTIPLEXED
    },
];
