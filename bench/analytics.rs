//! The cost of click ingestion outside the event loop, and analytics query latency, with 1,000,000
//! links.
//!
//! Runs on SQLite, or on the empty Postgres database in `CAROM_BENCH_DATABASE`. One thread runs all
//! stages sequentially, so the timings include database and disk time.

use std::time::{Duration, Instant};

use carom::clicks::batch::{BatchWriter, EncodedBatch};
use carom::clicks::client_info::{UserAgentClassifier, UserAgentInfo, VisitorHash};
use carom::clicks::timeseries::{Period, PeriodTotals, RollupScope, Step};
use carom::clicks::visitors::DailyKey;
use carom::clicks::{Click, ClickChunk, aggregate_pending, record_imported_clicks};
use carom::metrics::Metrics;
use carom::model::{ClickTotals, Code, Country, Domain, Link, LinkId, Millis, Owner, Tags, now_ms};
use carom::store::{self, ClickBatch, ColumnValue, DatabaseLocation, QueryTimeout, Store};
use fastrand::Rng;
use jiff::tz::TimeZone;
use tempfile::TempDir;

use crate::harness::{measure_median, measure_once, print_result};
use crate::workload::generate_zipf_trace;

const LINK_COUNT: usize = 1_000_000;
/// Half a second at 200,000 clicks a second.
const CLICKS_PER_BATCH: usize = 100_000;
const VISITOR_COUNT: u32 = 1_000_000;
const BATCHES_PER_AGGREGATION: usize = 80;
/// Ten minutes of traffic, enough for every partition to be merged.
const AGGREGATION_COUNT: usize = 15;
const QUARTER_HOUR_MS: Millis = 15 * 60 * 1000;
const DAY_MS: Millis = 96 * QUARTER_HOUR_MS;
const PLATFORMS: [&str; 6] = [
    "(Windows NT 10.0) Gecko Chrome/1 Safari/1",
    "(Windows NT 10.0) Gecko Chrome/1 Safari/1 Edg/1",
    "(iPhone) Gecko Mobile/1 Safari/1",
    "(Linux; Android 10) Gecko Chrome/1 Mobile Safari/1",
    "(Macintosh) Gecko Safari/1",
    "(X11; Linux) Gecko Firefox/1",
];

struct AnalyticsBench {
    store: Store,
    user_agents: [UserAgentInfo; PLATFORMS.len()],
    referrers: Vec<String>,
    rng: Rng,
    batch_count: i64,
    _data_directory: TempDir,
}

/// Uses the load test's traffic: six user agents, five referrers and no country.
pub fn bench_aggregation() {
    for (title, counts_visitors) in [("without visitors", false), ("with 1M visitors", true)] {
        println!(" {title}");
        measure_aggregation(counts_visitors);
    }
}

fn measure_aggregation(counts_visitors: bool) {
    let mut bench = AnalyticsBench::start();
    let trace = generate_zipf_trace(LINK_COUNT, 1.0, CLICKS_PER_BATCH * BATCHES_PER_AGGREGATION);
    let (mut timestamp_ms, mut steady_state_totals) = (now_ms() - DAY_MS, [Duration::ZERO; 3]);
    let get_ns_per_click = |elapsed: Duration, pass_count| {
        elapsed.as_nanos() as f64 / (trace.len() * pass_count) as f64
    };
    for pass in 0..AGGREGATION_COUNT {
        let mut elapsed = [Duration::ZERO; 3];
        for keys in trace.chunks(CLICKS_PER_BATCH) {
            timestamp_ms += 500;
            let links = keys.iter().map(|&key| LinkId::from_le_bytes(key));
            let click_buffers = bench.generate_clicks(links, |rng| (rng.usize(..5), None));
            let batch = accumulate_time(&mut elapsed[0], || {
                encode_batch(&click_buffers, timestamp_ms, counts_visitors)
            });
            accumulate_time(&mut elapsed[1], || bench.upload_batches(&[batch]));
        }
        accumulate_time(&mut elapsed[2], || bench.aggregate_batches());
        match pass {
            0 => print_result(
                "first clicks of 1M links: aggregate",
                get_ns_per_click(elapsed[2], 1),
                "ns per click",
            ),
            _ => (0..3).for_each(|step| steady_state_totals[step] += elapsed[step]),
        }
    }
    for (step, elapsed) in ["encode", "upload", "aggregate and merge"]
        .iter()
        .zip(steady_state_totals)
    {
        print_result(
            &format!("later clicks: {step}"),
            get_ns_per_click(elapsed, AGGREGATION_COUNT - 1),
            "ns per click",
        );
    }
    print_result(
        "stored time series and sketches",
        bench.measure_series_bytes() as f64 / (trace.len() * AGGREGATION_COUNT) as f64,
        "bytes per click",
    );
    bench.time_queries(
        LinkId::from_le_bytes(trace[0]),
        &[("all time", None, Step::Day)],
    );
}

/// Queries a year of data in which link 0 has 10,000,000 clicks and the next 2,000 links as many in
/// total, from 200 hosts and 100 countries. Every link also has imported clicks.
pub fn bench_queries() {
    let (mut bench, now) = (AnalyticsBench::start(), now_ms());
    let totals = ClickTotals {
        clicks: 5,
        ..ClickTotals::default()
    };
    let imported: Vec<_> = (0..LINK_COUNT as LinkId)
        .map(|link| (link, totals))
        .collect();
    let import_totals = |_| {
        (bench.store)
            .write(QueryTimeout::Background, |db| {
                record_imported_clicks(db, &imported)
            })
            .unwrap()
    };
    print_result(
        "import the totals of 1M links",
        measure_once(1, import_totals) / 1e6,
        "ms",
    );

    let sample_skewed = |rng: &mut Rng, upper_bound: f64| upper_bound.powf(rng.f64()) as usize - 1;
    let mut rng = Rng::with_seed(2);
    let quarters: Vec<_> = (0..365 * 96)
        .rev()
        .map(|quarters_ago| now - quarters_ago * QUARTER_HOUR_MS)
        .collect();
    for quarters in quarters.chunks(24) {
        let mut make_batch = |&timestamp_ms: &Millis| {
            let links = (0..2 * 286)
                .map(|index| index % 2 * (1 + sample_skewed(&mut rng, 2_000.0) as LinkId));
            let sample_client = |rng: &mut Rng| {
                let country = sample_skewed(rng, 100.0) as u8;
                (
                    sample_skewed(rng, 200.0),
                    Some(Country([b'A' + country / 10, b'A' + country % 10])),
                )
            };
            encode_batch(
                &bench.generate_clicks(links, sample_client),
                timestamp_ms,
                true,
            )
        };
        let batches: Vec<_> = quarters.iter().map(&mut make_batch).collect();
        bench.upload_batches(&batches);
        bench.aggregate_batches();
    }
    let periods = [
        ("all time", None, Step::Day),
        ("a year by the hour", Some(now - 365 * DAY_MS), Step::Hour),
        ("30 days", Some(now - 30 * DAY_MS), Step::Day),
    ];
    bench.time_queries(0, &periods);
}

fn accumulate_time<T>(total: &mut Duration, operation: impl FnOnce() -> T) -> T {
    let start_time = Instant::now();
    let result = operation();
    *total += start_time.elapsed();
    result
}

fn encode_batch(
    click_buffers: &[ClickChunk],
    timestamp_ms: Millis,
    counts_visitors: bool,
) -> EncodedBatch {
    let mut writer = BatchWriter::new(true)
        .with_visitor_key(counts_visitors.then(|| DailyKey::new(timestamp_ms, 1)));
    click_buffers
        .iter()
        .for_each(|click_buffer| writer.add_clicks(click_buffer));
    writer.finish(timestamp_ms)
}

impl AnalyticsBench {
    /// All links have the same owner and tag, as in the load test.
    fn start() -> Self {
        let data_directory = TempDir::with_prefix("carom-").unwrap();
        let store = Store::new(match std::env::var("CAROM_BENCH_DATABASE") {
            Ok(url) => DatabaseLocation::Postgres(Box::new(url.parse().unwrap())),
            Err(_) => DatabaseLocation::Sqlite(data_directory.path().join("carom.db")),
        });
        store.migrate().unwrap();
        let link_count = store
            .read(QueryTimeout::Interactive, |db| db.count_links(1))
            .unwrap();
        assert_eq!(link_count, 0, "the database must be empty");
        let make_link = |id: LinkId| {
            let code = Code::parse(&format!("{id:07}")).unwrap();
            Link {
                tags: Tags::parse(&["all".into()]).unwrap(),
                ..Link::new_empty(id, Domain::default(), code, Owner::ADMIN, 0)
            }
        };
        for first_id in (0..LINK_COUNT as LinkId).step_by(10_000) {
            let links: Vec<_> = (first_id..first_id + 10_000).map(make_link).collect();
            let links: Vec<_> = links.iter().collect();
            store
                .write(QueryTimeout::Maintenance, |db| db.insert_links(&links))
                .unwrap();
        }
        let mut classifier = UserAgentClassifier::new();
        Self {
            store,
            user_agents: PLATFORMS.map(|platform| {
                classifier.classify_user_agent(format!("Mozilla/5.0 {platform}").as_bytes())
            }),
            referrers: (0..200)
                .map(|index| format!("https://news{index}.example.org/"))
                .collect(),
            rng: Rng::with_seed(1),
            batch_count: 0,
            _data_directory: data_directory,
        }
    }

    /// `sample_client` returns a random referrer index and country.
    fn generate_clicks(
        &mut self,
        links: impl Iterator<Item = LinkId>,
        sample_client: impl Fn(&mut Rng) -> (usize, Option<Country>),
    ) -> Vec<ClickChunk> {
        let (mut click_buffers, mut click_buffer) = (Vec::new(), ClickChunk::default());
        for link in links {
            let (referrer, country) = sample_client(&mut self.rng);
            let click = Click::new(
                link,
                self.user_agents[self.rng.usize(..PLATFORMS.len())],
                country,
            )
            .with_visitor(VisitorHash(self.rng.u32(..VISITOR_COUNT)));
            if !click_buffer.push(click, self.referrers[referrer].as_bytes()) {
                click_buffers.push(std::mem::take(&mut click_buffer));
            }
        }
        click_buffers.push(click_buffer);
        click_buffers
    }

    fn upload_batches(&mut self, batches: &[EncodedBatch]) {
        let numbered_batches: Vec<_> = (self.batch_count + 1..)
            .zip(batches.iter())
            .map(|(sequence, batch): (_, &EncodedBatch)| ClickBatch {
                sequence,
                counts: &batch.counts,
                supplement: Some(&batch.supplement),
            })
            .collect();
        self.store
            .write(QueryTimeout::Background, |db| {
                db.insert_click_batches(1, &numbered_batches)
            })
            .unwrap();
        self.batch_count += batches.len() as i64;
    }

    fn aggregate_batches(&self) {
        aggregate_pending(&self.store, &Metrics::default());
        let pending_batches = self
            .store
            .read(QueryTimeout::Interactive, |db| db.list_pending_batches(1));
        assert_eq!(
            pending_batches.unwrap(),
            [],
            "aggregation left pending batches"
        );
    }

    /// Returns the size of the segments of links and rollups, and of their visitors.
    fn measure_series_bytes(&self) -> usize {
        let mut bytes = 0;
        let mut measure_table = |db: &mut store::DbConnection| {
            let tables = db.list_exported_tables()?;
            let table = tables
                .iter()
                .find(|table| table.name == "click_history")
                .unwrap();
            db.for_each_row(table, |values| {
                let measure_value = |value: &ColumnValue| match value {
                    ColumnValue::Blob(data) => data.len(),
                    _ => 8,
                };
                bytes += values.iter().map(measure_value).sum::<usize>();
                Ok::<_, store::Error>(())
            })
        };
        self.store
            .read(QueryTimeout::Maintenance, &mut measure_table)
            .unwrap();
        bytes
    }

    /// Times each query, including its JSON serialization.
    fn time_queries(&self, link: LinkId, periods: &[(&str, Option<Millis>, Step)]) {
        let owner_scope = RollupScope {
            owner: Some(&Owner::ADMIN),
            tag: None,
        };
        let tag_scope = RollupScope {
            owner: None,
            tag: Some("all"),
        };
        for &(name, from, step) in periods {
            let zone = TimeZone::get("America/St_Johns").unwrap();
            let period = Period {
                from,
                to: None,
                step,
                zone,
            };
            for (scope_name, scope) in [
                ("a link", None),
                ("an owner", Some(owner_scope)),
                ("a tag", Some(tag_scope)),
            ] {
                let run_query = |db: &mut store::DbConnection| {
                    let Some(scope) = scope else {
                        return PeriodTotals::load_for_link(db, link, &period);
                    };
                    let sums = PeriodTotals::load_for_scope(db, scope, &period)?;
                    assert_eq!(sums.find_top_links(db, scope, &period)?.len(), 10);
                    Ok(sums)
                };
                let build_response = || {
                    let analytics = self
                        .store
                        .read(QueryTimeout::Background, run_query)
                        .unwrap()
                        .to_analytics(&period);
                    serde_json::to_vec(&analytics.unwrap()).unwrap()
                };
                let elapsed = measure_median(|| measure_once(1, |_| build_response()));
                print_result(&format!("read {scope_name}: {name}"), elapsed / 1e6, "ms");
            }
        }
    }
}
