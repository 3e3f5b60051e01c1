//! The cost of recording each request's latency, user agent and referrer.

use std::time::Duration;

use carom::clicks::client_info::UserAgentClassifier;
use carom::clicks::{Click, ClickChunk};
use carom::metrics::ResponseSource;
use carom::metrics::latency::LatencyTracker;

use crate::harness::report_time;

pub fn bench_recording() {
    let latency = LatencyTracker::new();
    let mut recorder = latency.create_recorder();
    let make_duration = |index: usize| Duration::from_nanos(1000 + index as u64 % 4096);
    report_time("latency: record", 4_000_000, |index| {
        recorder.record_request(ResponseSource::Lru, 302, make_duration(index))
    });
    report_time("latency: record and flush", 10_000, |index| {
        recorder.record_request(ResponseSource::Lru, 302, make_duration(index));
        recorder.flush();
    });
    report_time("latency: report", 100, |_| latency.build_report());

    let user_agents: Vec<_> = (0..16_384).map(make_user_agent).collect();
    let mut classifier = UserAgentClassifier::new();
    for (name, distinct_count) in [
        ("agent: seen before", 16),
        ("agent: new", user_agents.len()),
    ] {
        report_time(name, 1_000_000, |index| {
            classifier
                .classify_user_agent(user_agents[index & (distinct_count - 1)].as_bytes())
                .is_bot
        });
    }

    let click = Click::new(
        1,
        classifier.classify_user_agent(user_agents[0].as_bytes()),
        None,
    );
    let referrers: Vec<_> = (0..8)
        .map(|index| format!("https://news{index}.example.org/story"))
        .collect();
    let mut click_buffer = ClickChunk::default();
    report_time("click: count with its referrer", 4_000_000, |index| {
        if !click_buffer.push(click, referrers[index % 8].as_bytes()) {
            click_buffer = ClickChunk::default();
        }
    });
}

fn make_user_agent(build_number: usize) -> String {
    let engine = "AppleWebKit/537.36 (KHTML, like Gecko)";
    format!(
        "Mozilla/5.0 (Windows NT 10.0; Win64; x64) {engine} Chrome/151.0.{build_number}.0 Safari/537.36"
    )
}
