//! Request helpers and assertions shared by the integration tests.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::support::{
    API_KEY, Backend, HttpResponse, Node, Postgres, Redis, TEST_TIMEOUT, wait_for_value,
};

pub const URLS_PATH: &str = "/api/v1/urls";
pub const BATCH_PATH: &str = "/api/v1/urls/batch";

pub fn make_target(name: impl std::fmt::Display) -> String {
    format!("https://example.com/{name}")
}

pub fn make_link_path(code: &str) -> String {
    format!("{URLS_PATH}/{code}")
}

/// Creates a link with the alias `name` that redirects to [`make_target`]`(name)`.
#[track_caller]
pub fn create_alias(node: &Node, name: &str) {
    let link = json!({ "url": make_target(name), "alias": name });
    node.api_client().create_link_with(&link);
}

#[track_caller]
pub fn create_batch(node: &Node, rows: impl IntoIterator<Item = Value>) -> Vec<Value> {
    let body = json!({ "urls": Vec::from_iter(rows) });
    let response = node
        .api_client()
        .post(BATCH_PATH, &body)
        .expect_status(200)
        .json();
    response["results"].as_array().unwrap().clone()
}

#[track_caller]
pub fn get_code(link: &Value) -> String {
    let code = link["code"].as_str();
    code.unwrap_or_else(|| panic!("not a link: {link}")).into()
}

#[track_caller]
pub fn get_stats(node: &Node, code: &str) -> Value {
    let path = format!("{URLS_PATH}/{code}/stats");
    node.api_client().get(&path).expect_status(200).json()
}

/// Waits until the link has at least `expected_clicks` clicks, then asserts that the count is
/// exact.
#[track_caller]
pub fn wait_for_clicks(node: &Node, code: &str, expected_clicks: u64) -> Value {
    let has_enough_clicks = |stats: &Value| stats["clicks"].as_u64().unwrap() >= expected_clicks;
    let stats = wait_for_value("the clicks are counted", || {
        Some(get_stats(node, code)).filter(has_enough_clicks)
    });
    assert_eq!(stats["clicks"], expected_clicks);
    stats
}

#[track_caller]
pub fn assert_redirects_to(node: &Node, code: &str, url: &str) {
    let response = node.get(&format!("/{code}"));
    assert_eq!(
        (response.status, response.location()),
        (302, Some(url)),
        "{code}"
    );
}

/// Asserts that `response` is a problem details document with `status` and `field`, and returns its
/// `detail`.
#[track_caller]
pub fn assert_problem(response: HttpResponse, status: u16, field: Option<&str>) -> String {
    let response = response.expect_status(status);
    let content_type = response.header("content-type");
    assert_eq!(content_type, Some("application/problem+json"));
    let problem = response.json();
    assert_eq!(problem["status"], status);
    assert_eq!(problem["field"].as_str(), field, "{problem}");
    problem["detail"].as_str().unwrap().into()
}

/// Asserts that creating `link` returns a 400 that names `field`, and returns the error detail.
#[track_caller]
pub fn assert_create_rejected(node: &Node, link: &Value, field: &str) -> String {
    assert_problem(node.api_client().post(URLS_PATH, link), 400, Some(field))
}

pub fn send_raw_request(node: &Node, bytes: &str) -> TcpStream {
    let mut stream = TcpStream::connect(node.address()).unwrap();
    stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    stream.write_all(bytes.as_bytes()).unwrap();
    stream
}

pub fn read_until_closed(mut stream: TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

/// Like [`send_concurrently`], for create requests.
pub fn create_concurrently(nodes: &mut [Node], links: &[Value]) -> Vec<(u16, Value)> {
    let requests = links
        .iter()
        .map(|link| ("POST", URLS_PATH.to_owned(), link.clone()));
    send_concurrently(nodes, &Vec::from_iter(requests))
}

/// Sends each method, path and body round-robin to the suspended nodes and then resumes them, so
/// that all arrive concurrently. Returns the status and body of each response.
pub fn send_concurrently(
    nodes: &mut [Node],
    requests: &[(&str, String, Value)],
) -> Vec<(u16, Value)> {
    nodes.iter_mut().for_each(|node| node.process().suspend());
    let send_request = |((method, path, body), node): (&(&str, String, Value), &Node)| {
        let body = body.to_string();
        let headers = format!("Host: h\r\nConnection: close\r\nAuthorization: Bearer {API_KEY}");
        let length_header = format!("Content-Length: {}", body.len());
        let head = format!("{method} {path} HTTP/1.1\r\n{headers}\r\n{length_header}");
        send_raw_request(node, &format!("{head}\r\n\r\n{body}"))
    };
    let streams: Vec<_> = requests
        .iter()
        .zip(nodes.iter().cycle())
        .map(send_request)
        .collect();
    nodes.iter_mut().for_each(|node| node.process().resume());
    let read_response = |stream| {
        let text = read_until_closed(stream);
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        let status = head.split(' ').nth(1).unwrap().parse().unwrap();
        (status, serde_json::from_str(body).unwrap_or_default())
    };
    streams.into_iter().map(read_response).collect()
}

/// Starts one node on SQLite, or two nodes on Postgres.
pub fn start_nodes(backend: &Backend) -> Vec<Node> {
    let node_count = get_stores(backend).map_or(1, |_| 2);
    (0..node_count).map(|_| backend.start_node()).collect()
}

pub fn get_stores(backend: &Backend) -> Option<&(Postgres, Redis)> {
    match backend {
        Backend::Sqlite => None,
        Backend::Fleet(stores) => Some(stores),
    }
}

/// Opens the node's SQLite database, attached as `carom` so that table names match those in
/// Postgres.
pub fn open_sqlite(node: &Node) -> rusqlite::Connection {
    let connection = rusqlite::Connection::open_in_memory().unwrap();
    let file = node.data_dir().join("carom.db");
    let attach_result = connection.execute("ATTACH ?1 AS carom", [file.to_str()]);
    attach_result.unwrap();
    connection
}

/// Requests `code`, and returns the status and the cache tier that served it. All earlier requests
/// to the node must also have used this function, so that the latency report already includes them.
#[track_caller]
pub fn trace_request(node: &Node, code: &str) -> (u16, &'static str) {
    let get_tier_counts = || {
        let report = node
            .api_client()
            .get("/api/v1/latency")
            .expect_status(200)
            .json();
        let get_request_count = |tier| report["sinceStart"]["bySource"][tier]["requests"].as_u64();
        ["lru", "redis", "database"].map(|tier| (tier, get_request_count(tier).unwrap()))
    };
    let initial_counts = get_tier_counts();
    let status = node.get(&format!("/{code}")).status;
    let find_changed_tier = || {
        get_tier_counts()
            .into_iter()
            .find(|count| !initial_counts.contains(count))
    };
    (
        status,
        wait_for_value("the request is reported", find_changed_tier).0,
    )
}

#[track_caller]
pub fn wait_for_key_filter(node: &Node) {
    super::wait_until("the key filter is loaded", || {
        node.get_metric("carom_key_filter_bytes") > 0.0
    });
}

/// Runs `sql` on the node's database.
pub fn execute_sql(backend: &Backend, node: &Node, sql: &str) {
    match get_stores(backend) {
        Some((postgres, _)) => postgres.execute(sql),
        None => open_sqlite(node).execute_batch(sql).unwrap(),
    }
}

/// Returns the single integer that `sql` selects from the node's database.
pub fn query_integer(backend: &Backend, node: &Node, sql: &str) -> i64 {
    match get_stores(backend) {
        Some((postgres, _)) => postgres.query_value(sql),
        None => (open_sqlite(node).query_row(sql, [], |row| row.get(0))).unwrap(),
    }
}

pub fn read_env_setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}
