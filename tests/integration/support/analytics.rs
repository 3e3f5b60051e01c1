//! Fetches analytics reports and asserts that each breakdown sums to the report's total.

use carom::model::{Code, Domain, LinkId, LinkKey};
use carom::store::{DatabaseLocation, QueryTimeout, Store};
use serde_json::Value;

use super::helpers::get_stores;
use super::{Backend, HttpClient, HttpResponse, Node, wait_for_value};

pub const FIREFOX_USER_AGENT: &str =
    "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0";

pub const BREAKDOWNS: [&str; 5] = ["referrers", "countries", "browsers", "systems", "devices"];

#[track_caller]
pub fn fetch_analytics(client: &HttpClient, path: &str) -> Value {
    let report = client.get(path).expect_status(200).json();
    let sum_field = |list_name: &str, field: &str| -> u64 {
        let items = report[list_name].as_array().unwrap().iter();
        items.map(|item| item[field].as_u64().unwrap()).sum()
    };
    for list_name in BREAKDOWNS.into_iter().chain(["series"]) {
        assert_eq!(
            sum_field(list_name, "clicks"),
            report["clicks"],
            "{list_name} of {path}"
        );
    }
    assert_eq!(
        sum_field("series", "bots"),
        report["bots"],
        "bots of {path}"
    );
    report
}

#[track_caller]
pub fn wait_for_analytics(client: &HttpClient, path: &str, expected_clicks: u64) -> Value {
    wait_for_value(&format!("{path} has {expected_clicks} clicks"), || {
        Some(fetch_analytics(client, path)).filter(|report| report["clicks"] == expected_clicks)
    })
}

/// Converts `breakdown` to a JSON object that maps each name to its click count.
pub fn breakdown_to_object(report: &Value, breakdown: &str) -> Value {
    let to_entry = |item: &Value| {
        (
            item["name"].as_str().unwrap().to_owned(),
            item["clicks"].clone(),
        )
    };
    report[breakdown]
        .as_array()
        .unwrap()
        .iter()
        .map(to_entry)
        .collect()
}

/// Requests `path` as the person with the number `visitor`, whose address is in `X-Forwarded-For`.
pub fn send_visit(client: &HttpClient, path: &str, visitor: u32) -> HttpResponse {
    let address = std::net::Ipv4Addr::from_bits(0xc612_0000 + visitor);
    (client.with_header("User-Agent", FIREFOX_USER_AGENT))
        .with_header("X-Forwarded-For", &format!("{address}, 10.0.0.1"))
        .get(path)
}

/// Opens the database of `node`, to insert clicks as another node would.
pub fn open_store(backend: &Backend, node: &Node) -> Store {
    Store::new(match get_stores(backend) {
        Some((postgres, _)) => {
            DatabaseLocation::Postgres(Box::new(postgres.url().parse().unwrap()))
        }
        None => DatabaseLocation::Sqlite(node.data_dir().join("carom.db")),
    })
}

/// Returns the ids of the links whose codes are the numbers below `link_count`.
pub fn find_link_ids(store: &Store, link_count: usize) -> Vec<LinkId> {
    let to_key = |index: usize| {
        LinkKey::new_exact(
            &Domain::default(),
            &Code::parse(&index.to_string()).unwrap(),
        )
    };
    let keys = Vec::from_iter((0..link_count).map(to_key));
    let mut links = store
        .read(QueryTimeout::Background, |db| db.get_links_by_keys(&keys))
        .unwrap();
    links.sort_by_cached_key(|link| link.code.as_str().parse::<usize>().unwrap());
    links.iter().map(|link| link.id).collect()
}
