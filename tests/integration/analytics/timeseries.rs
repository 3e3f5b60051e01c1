//! Analytics over long periods. Requests cannot be backdated, so these tests insert timestamped
//! click batches into a running node's database, as another node would upload them, and compare the
//! node's reports with a model.

use std::collections::BTreeMap;
use std::ops::Range;

use carom::clicks::batch::{BatchWriter, EncodedBatch};
use carom::clicks::client_info::UserAgentClassifier;
use carom::clicks::{Click, ClickChunk, aggregate_pending, record_imported_clicks};
use carom::metrics::Metrics;
use carom::model::{ClickTotals, Country, LinkId, Millis, now_ms};
use carom::store::{ClickBatch, QueryTimeout, Store, generate_random_id};
use serde_json::{Value, json};

use crate::support::analytics::{
    FIREFOX_USER_AGENT, breakdown_to_object, fetch_analytics, find_link_ids, open_store,
    wait_for_analytics,
};
use crate::support::helpers::*;
use crate::support::{Backend, Node, wait_until};

on_both_backends!(
    report_for_any_period_matches_recorded_clicks,
    old_dimensions_expire_and_referrer_cardinality_is_capped,
    deleted_links_do_not_displace_remaining_top_links,
);

const QUARTER_HOUR_MS: Millis = 15 * 60 * 1000;
const DAY_MS: Millis = 96 * QUARTER_HOUR_MS;
const GLOBAL_ANALYTICS_PATH: &str = "/api/v1/analytics?";

struct RecordedClick {
    link: usize,
    timestamp_ms: Millis,
    /// `None` for a bot.
    host: Option<String>,
}

struct TimeseriesHarness {
    node: Node,
    store: Store,
    /// Link `n` has the code `n`.
    link_ids: Vec<LinkId>,
    recorded_clicks: Vec<RecordedClick>,
}

impl TimeseriesHarness {
    /// Starts a node with `link_count` links, of which every third is tagged.
    fn start(backend: &Backend, link_count: usize) -> Self {
        let node = backend.start_node();
        let store = open_store(backend, &node);
        let make_link = |index: usize| {
            let tags = Vec::from_iter(index.is_multiple_of(3).then_some("t"));
            json!({ "url": make_target(index), "alias": index.to_string(), "tags": tags })
        };
        create_batch(&node, (0..link_count).map(make_link));
        let link_ids = find_link_ids(&store, link_count);
        Self {
            node,
            store,
            link_ids,
            recorded_clicks: Vec::new(),
        }
    }

    /// Uploads and aggregates one batch for each sequence of clicks with the same timestamp.
    fn record_clicks(&mut self, recorded_clicks: Vec<RecordedClick>) {
        let mut classifier = UserAgentClassifier::new();
        let encode_batch = |recorded_clicks: &[RecordedClick]| {
            let mut writer = BatchWriter::new(true);
            for recorded_clicks in recorded_clicks.chunks(500) {
                let mut click_buffer = ClickChunk::default();
                for RecordedClick { link, host, .. } in recorded_clicks {
                    let user_agent = classifier.classify_user_agent(
                        host.as_ref().map_or("", |_| FIREFOX_USER_AGENT).as_bytes(),
                    );
                    let referrer = format!("https://{}/", host.as_deref().unwrap_or_default());
                    let click = Click::new(self.link_ids[*link], user_agent, Country::parse(b"NZ"));
                    click_buffer.push(click, referrer.as_bytes());
                }
                writer.add_clicks(&click_buffer);
            }
            writer.finish(recorded_clicks[0].timestamp_ms)
        };
        let batches: Vec<_> = recorded_clicks
            .chunk_by(|left, right| left.timestamp_ms == right.timestamp_ms)
            .map(encode_batch)
            .collect();
        let numbered_batches: Vec<_> = (1..)
            .zip(batches.iter())
            .map(|(sequence, batch): (_, &EncodedBatch)| ClickBatch {
                sequence,
                counts: &batch.counts,
                supplement: Some(&batch.supplement),
            })
            .collect();
        let instance_id = generate_random_id();
        self.store
            .write(QueryTimeout::Background, |db| {
                db.insert_click_batches(instance_id, &numbered_batches)
            })
            .unwrap();
        aggregate_pending(&self.store, &Metrics::default());
        self.recorded_clicks.extend(recorded_clicks);
    }

    /// Compares the report at `path` for `period` with the recorded clicks on the links that
    /// `is_included` selects.
    #[track_caller]
    fn assert_report_matches(
        &self,
        path: &str,
        is_included: impl Fn(usize) -> bool,
        period: &Range<Millis>,
    ) -> Value {
        let [from, to] = [period.start, period.end].map(carom::service::to_timestamp);
        let path = format!("{path}from={from}&to={to}&tz=Asia/Kolkata");
        let report = fetch_analytics(&self.node.api_client(), &path);
        let mut clicks_by_host = BTreeMap::<_, u64>::new();
        let (mut clicks_by_day, mut clicks_by_link) =
            (BTreeMap::<_, u64>::new(), BTreeMap::<_, u64>::new());
        for click in self
            .recorded_clicks
            .iter()
            .filter(|click| is_included(click.link) && period.contains(&click.timestamp_ms))
        {
            *clicks_by_host
                .entry(click.host.as_deref().unwrap_or("(bots)"))
                .or_default() += 1;
            *clicks_by_day
                .entry((click.timestamp_ms + 22 * QUARTER_HOUR_MS) / DAY_MS)
                .or_default() += 1;
            *clicks_by_link.entry(click.link.to_string()).or_default() += 1;
        }
        assert_eq!(
            breakdown_to_object(&report, "referrers"),
            json!(clicks_by_host),
            "{path}"
        );
        let get_click_count = |entry: &Value| {
            entry["clicks"]
                .as_u64()
                .filter(|&click_count| click_count > 0)
        };
        let series = report["series"].as_array().unwrap();
        assert!(
            series
                .iter()
                .filter_map(get_click_count)
                .eq(clicks_by_day.into_values()),
            "{path}"
        );
        if let Some(top_links) = report["topLinks"].as_array() {
            assert!(
                top_links
                    .iter()
                    .all(|entry| entry["clicks"] == clicks_by_link[&get_code(entry)]),
                "{path}"
            );
            let mut sorted_counts: Vec<_> = clicks_by_link.into_values().collect();
            sorted_counts.sort_unstable();
            assert!(
                top_links
                    .iter()
                    .filter_map(get_click_count)
                    .eq(sorted_counts.into_iter().rev().take(10)),
                "{path}"
            );
        }
        report
    }

    /// Returns the stored segments of the link's partition and those of the link's own series.
    fn read_segments(&self, link: usize) -> [Vec<Vec<u8>>; 2] {
        let id = self.link_ids[link];
        let read_series = |series_id| {
            self.store.read(QueryTimeout::Interactive, |db| {
                db.get_segments(id / 256, series_id)
            })
        };
        [None, Some(id)].map(|series_id| read_series(series_id).unwrap())
    }
}

fn report_for_any_period_matches_recorded_clicks(backend: &Backend) {
    let (mut harness, mut rng) = (
        TimeseriesHarness::start(backend, 300),
        fastrand::Rng::with_seed(11),
    );
    let (start, quarter_count) = ((now_ms() / DAY_MS - 30) * DAY_MS, 960);
    for pass in 0..30 {
        let mut recorded_clicks = Vec::new();
        for quarter in 0..32 {
            // Some batches arrive late, as they do after an outage.
            let quarter = if quarter == 0 {
                rng.i64(0..quarter_count)
            } else {
                pass * 32 + quarter
            };
            let timestamp_ms = start + quarter * QUARTER_HOUR_MS + rng.i64(0..QUARTER_HOUR_MS);
            recorded_clicks.extend((0..12).map(|_| {
                RecordedClick {
                    link: 300_f64.powf(rng.f64().powi(2)) as usize - 1,
                    host: Some(rng.u8(..9))
                        .filter(|&index| index > 0)
                        .map(|index| format!("h{index}.example")),
                    timestamp_ms,
                }
            }));
        }
        harness.record_clicks(recorded_clicks);
    }
    let [partition_segments, link_segments] = harness.read_segments(0);
    assert!(
        partition_segments.len() < 16 && !link_segments.is_empty(),
        "segments are merged"
    );
    let full_period = start..start + quarter_count * QUARTER_HOUR_MS;
    let mut periods = vec![full_period];
    periods.extend((0..12).map(|_| {
        let (first_quarter, length) = (rng.i64(0..quarter_count), 500_f64.powf(rng.f64()) as i64);
        start + first_quarter * QUARTER_HOUR_MS..start + (first_quarter + length) * QUARTER_HOUR_MS
    }));
    for period in &periods {
        harness.assert_report_matches(GLOBAL_ANALYTICS_PATH, |_| true, period);
        harness.assert_report_matches("/api/v1/analytics?tag=t&", |link| link % 3 == 0, period);
        for link in [0, 7, 280] {
            harness.assert_report_matches(
                &format!("{URLS_PATH}/{link}/analytics?"),
                |link_index| link_index == link,
                period,
            );
        }
    }

    let api = harness.node.api_client();
    let imported = ClickTotals {
        clicks: 1_000,
        bots: 10,
        last_click_at: 0,
    };
    let imported = [
        (harness.link_ids[1], imported),
        (harness.link_ids[3], imported),
    ];
    (harness.store)
        .write(QueryTimeout::Background, |db| {
            record_imported_clicks(db, &imported)
        })
        .unwrap();
    let report = fetch_analytics(&api, "/api/v1/urls/1/analytics");
    assert_eq!(report["clicks"], get_stats(&harness.node, "1")["clicks"]);
    assert_eq!(breakdown_to_object(&report, "devices")["(imported)"], 1_000);
    assert_eq!(
        report["series"][0],
        json!({ "start": null, "clicks": 1_000, "bots": 10, "visitors": 0 })
    );

    api.patch(&make_link_path("1"), &json!({ "tags": ["t"] }))
        .expect_status(200);
    api.patch(&make_link_path("3"), &json!({ "tags": [] }))
        .expect_status(200);
    api.delete(&make_link_path("0?purge=true"))
        .expect_status(204);
    let is_tagged = |link| link == 1 || link > 3 && link % 3 == 0;
    let tagged_count = harness
        .recorded_clicks
        .iter()
        .filter(|click| is_tagged(click.link))
        .count() as u64;
    wait_for_analytics(&api, "/api/v1/analytics?tag=t", tagged_count + 1_000);
    for period in &periods {
        harness.assert_report_matches("/api/v1/analytics?tag=t&", is_tagged, period);
        harness.assert_report_matches("/api/v1/analytics?owner=admin&", |link| link != 0, period);
        harness.assert_report_matches("/api/v1/urls/7/analytics?", |link| link == 7, period);
    }
    let [partition_segments, link_segments] = harness.read_segments(0);
    let contains_link = |segment: &Vec<u8>| {
        let series_list = carom::clicks::timeseries::segment::SegmentReader::new(segment)
            .unwrap()
            .decode_series();
        series_list
            .unwrap()
            .iter()
            .any(|series| series.series_id.0 == harness.link_ids[0])
    };
    assert!(link_segments.is_empty() && !partition_segments.iter().any(contains_link));
    wait_for_analytics(
        &api,
        GLOBAL_ANALYTICS_PATH,
        harness.recorded_clicks.len() as u64 + 2_000,
    );
}

fn old_dimensions_expire_and_referrer_cardinality_is_capped(backend: &Backend) {
    let (mut harness, today) = (
        TimeseriesHarness::start(backend, 2),
        now_ms() / DAY_MS * DAY_MS,
    );
    let make_click = |link, timestamp_ms, host: &str| RecordedClick {
        link,
        timestamp_ms,
        host: Some(host.into()),
    };
    let old_clicks = (0..600).map(|index| {
        make_click(
            0,
            today - 500 * DAY_MS + index * QUARTER_HOUR_MS,
            "old.example",
        )
    });
    harness.record_clicks(old_clicks.collect());
    for pass in 0..3 {
        let mut recorded_clicks = vec![
            make_click(0, today, "real.example"),
            make_click(0, today, "real.example"),
        ];
        recorded_clicks.extend(
            (0..5_000).map(|index| make_click(0, today, &format!("{pass}-{index}.example"))),
        );
        recorded_clicks.push(make_click(1, today, &format!("rare{pass}.example")));
        harness.record_clicks(recorded_clicks);
    }
    let read_segment_bytes =
        |harness: &TimeseriesHarness| harness.read_segments(0).concat().concat();
    assert!(read_segment_bytes(&harness).len() < 16 << 10);
    harness.assert_report_matches(
        "/api/v1/urls/1/analytics?",
        |link| link == 1,
        &(today..today + DAY_MS),
    );

    // A node expires old dimension data at startup.
    harness.node.restart();
    let api = harness.node.api_client();
    for path in ["/api/v1/urls/0/analytics", GLOBAL_ANALYTICS_PATH] {
        wait_until("old dimension data has expired", || {
            breakdown_to_object(&fetch_analytics(&api, path), "referrers")["(not kept)"] == 600
        });
        let report = fetch_analytics(&api, path);
        assert_eq!(
            report["referrers"][0],
            json!({ "name": "real.example", "clicks": 6 })
        );
        assert_eq!(report["series"][0]["clicks"], 96);
    }
    assert!(!String::from_utf8_lossy(&read_segment_bytes(&harness)).contains("old.example"));
    assert_eq!(get_stats(&harness.node, "0")["clicks"], 15_606);
    assert_eq!(
        fetch_analytics(&api, GLOBAL_ANALYTICS_PATH)["topLinks"][0]["clicks"],
        15_606
    );
}

fn deleted_links_do_not_displace_remaining_top_links(backend: &Backend) {
    let (mut harness, today) = (
        TimeseriesHarness::start(backend, 900),
        now_ms() / DAY_MS * DAY_MS,
    );
    let make_click = |link: usize| RecordedClick {
        link,
        timestamp_ms: today - (1 + link as Millis % 7) * DAY_MS,
        host: None,
    };
    let tagged_links_repeated = (0..900).step_by(3).flat_map(|link| [link; 2]);
    let mut recorded_clicks: Vec<_> = tagged_links_repeated.chain([1]).map(make_click).collect();
    recorded_clicks.sort_by_key(|click| click.timestamp_ms);
    harness.record_clicks(recorded_clicks);
    let api = harness.node.api_client();
    api.delete(&format!("{URLS_PATH}?tag=t")).expect_status(200);
    let report = fetch_analytics(&api, GLOBAL_ANALYTICS_PATH);
    assert_eq!(report["topLinks"][0]["code"], "1");
}
