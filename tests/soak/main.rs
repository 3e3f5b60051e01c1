//! Soak test: mixed traffic on one node with Postgres and Redis, for the duration given as the
//! argument. Fails on an incorrect response, or if memory or descriptor usage grows in the second
//! half of the run.
//!
//!     cargo test --profile profiling --test soak -- 10m

#[path = "../integration/support/mod.rs"]
pub mod support;

use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;
use support::resource_usage::ResourceUsage;
use support::{API_KEY, Backend, HttpClient, Node};

const CLIENT_COUNT: usize = 4;
const REQUESTS_PER_CLIENT_SECOND: u32 = 250;
/// In total many times the cache capacity, so that the cache fills within seconds.
const INITIAL_LINKS_PER_CLIENT: usize = 5_000;
const CACHE_SIZE: &str = "512KiB";
const SAMPLE_COUNT: u32 = 60;
/// Allocator usage stabilizes slowly. Over ten minutes, this equals a leak of 7 bytes per request.
const MAX_MEMORY_GROWTH_BYTES: u64 = 2 << 20;
/// Allows for connections that are opening or closing, and for pools that resize with load.
const MAX_DESCRIPTOR_GROWTH: u64 = 16;

fn main() {
    let duration = std::env::args()
        .nth(1)
        .and_then(|text| humantime::parse_duration(&text).ok());
    let duration = duration.expect("expected the run duration as an argument, such as 10m");
    let backend = Backend::start_fleet();
    let mut node = backend
        .node_builder()
        .args(["--cache-size", CACHE_SIZE, "--access-log", "-"])
        .start();
    let pid = node.process().id();
    let clients: Vec<_> = (0..CLIENT_COUNT)
        .map(|seed| Client::new(&node, seed as u64))
        .collect();

    let start_time = Instant::now();
    let samples: Vec<_> = thread::scope(|scope| {
        for client in clients {
            scope.spawn(move || client.run(start_time + duration));
        }
        let take_sample = |index| {
            thread::sleep((duration * index / SAMPLE_COUNT).saturating_sub(start_time.elapsed()));
            let usage = ResourceUsage::from_pid(pid);
            println!(
                "{:5} s {:7} KiB {:4} descriptors",
                start_time.elapsed().as_secs(),
                usage.resident_bytes >> 10,
                usage.descriptor_count
            );
            usage
        };
        (1..=SAMPLE_COUNT).map(take_sample).collect()
    });
    for name in [
        "requests",
        "connections_accepted",
        "links_created",
        "cache_evictions",
    ] {
        println!(
            "{name}: {}",
            node.get_metric(&format!("carom_{name}_total"))
        );
    }
    assert!(
        node.get_metric("carom_cache_evictions_total") > 0.0,
        "the cache never filled"
    );
    node.stop();

    let (warmup_samples, steady_samples) = samples.split_at(samples.len() / 2);
    let measure_growth = |get_value: fn(&ResourceUsage) -> u64| {
        let find_peak = |samples: &[ResourceUsage]| samples.iter().map(get_value).max().unwrap();
        find_peak(steady_samples).saturating_sub(find_peak(warmup_samples))
    };
    let (memory_growth, descriptor_growth) = (
        measure_growth(|usage| usage.resident_bytes),
        measure_growth(|usage| usage.descriptor_count),
    );
    println!(
        "growth after the warm-up: {} KiB, {descriptor_growth} descriptors",
        memory_growth >> 10
    );
    assert!(memory_growth <= MAX_MEMORY_GROWTH_BYTES && descriptor_growth <= MAX_DESCRIPTOR_GROWTH);
}

/// A client with its own set of links, so it knows the expected target of each.
struct Client<'a> {
    node: &'a Node,
    http: HttpClient,
    rng: fastrand::Rng,
    /// Codes and their targets.
    links: Vec<(String, String)>,
}

impl<'a> Client<'a> {
    fn new(node: &'a Node, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let urls: Vec<_> = (0..INITIAL_LINKS_PER_CLIENT)
            .map(|_| json!({ "url": generate_url(&mut rng) }))
            .collect();
        let batch_response = node
            .api_client()
            .post("/api/v1/urls/batch", &json!({ "urls": urls }))
            .expect_status(200)
            .json();
        let links = batch_response["results"]
            .as_array()
            .unwrap()
            .iter()
            .map(|link| {
                let get_field = |name: &str| link[name].as_str().unwrap().to_owned();
                (get_field("code"), get_field("url"))
            });
        Self {
            node,
            http: connect_client(node),
            rng,
            links: links.collect(),
        }
    }

    fn run(mut self, deadline: Instant) {
        let mut next_request_time = Instant::now();
        while Instant::now() < deadline {
            self.send_random_request();
            next_request_time += Duration::from_secs(1) / REQUESTS_PER_CLIENT_SECOND;
            thread::sleep(next_request_time.saturating_duration_since(Instant::now()));
        }
    }

    fn send_random_request(&mut self) {
        // The distribution is skewed so that every cache tier serves requests.
        let index = (self.rng.f64().powi(4) * self.links.len() as f64) as usize;
        let (code, target) = &mut self.links[index];
        let api_path = format!("/api/v1/urls/{code}");
        match self.rng.u8(..100) {
            0 => {
                *target = generate_url(&mut self.rng);
                self.http
                    .patch(&api_path, &json!({ "url": target }))
                    .expect_status(200);
            }
            1 => {
                self.http.delete(&api_path).expect_status(204);
                self.http.get(&format!("/{code}")).expect_status(410);
                *target = generate_url(&mut self.rng);
                *code = self.http.create_link(target);
            }
            2 => {
                let target = generate_url(&mut self.rng);
                self.links.push((self.http.create_link(&target), target));
            }
            3 => drop(
                self.http
                    .get(&format!("{api_path}/stats"))
                    .expect_status(200),
            ),
            4..10 => self.http = connect_client(self.node),
            10..20 => drop(
                self.http
                    .get(&format!("/no-{}", self.rng.u64(..)))
                    .expect_status(404),
            ),
            _ => {
                let response = self.http.get(&format!("/{code}")).expect_status(302);
                assert_eq!(response.location(), Some(target.as_str()));
            }
        }
    }
}

fn connect_client(node: &Node) -> HttpClient {
    HttpClient::new(node.address()).with_api_key(API_KEY)
}

fn generate_url(rng: &mut fastrand::Rng) -> String {
    format!(
        "https://example.com/{}/{}",
        rng.u64(..),
        "a".repeat(rng.usize(..200))
    )
}
