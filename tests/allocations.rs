//! A cache hit does not allocate. This is a separate executable because it replaces the global
//! allocator.
//!
//! Passing an event loop's clicks to the click writer does allocate, once per 100 ms for all hits.

#[path = "integration/support/geoip.rs"]
mod geoip;
#[path = "../bench/node.rs"]
mod node;

use std::time::{Instant, SystemTime};
use std::{fs, thread};

use allocation_counter::measure;
use carom::server::Handler;
use serde_json::json;
use tempfile::NamedTempFile;

use self::node::{Connection, Node, build_browser_request};

const API_KEY: &str = "an-admin-key-for-counting-allocations";

/// This is one test because the shutdown signal is per process, which allows only one node.
#[test]
fn cache_hit_does_not_allocate_on_event_loop() {
    let geoip_file = NamedTempFile::new().unwrap();
    fs::write(&geoip_file, geoip::build_database(&[("127.0.0.0/8", "JP")])).unwrap();
    let node = Node::start(&[
        &format!("--api-key={API_KEY}"),
        &format!("--geoip={}", geoip_file.path().display()),
        "--trusted-proxy=127.0.0.1",
        "--country-header=CF-IPCountry",
    ]);
    assert_plain_hits_do_not_allocate(&node);
    assert_http2_hits_do_not_allocate(&node);
    assert_extended_hits_do_not_allocate(&node);
    assert_map_requests_do_not_allocate(&node);
    node.stop();
}

fn assert_plain_hits_do_not_allocate(node: &Node) {
    node.cache_link("plain", 1, None);
    node.cache_link("expiring", 2, Some(i64::MAX));
    node.cache_link("🍊", 3, None);
    for path in ["plain", "plain?utm_source=m", "expiring", "%F0%9F%8D%8A"] {
        let (mut connection, request) = (node.connect(), build_browser_request(path));
        // A new engine grows its buffers once, which also verifies that allocations are counted.
        assert_ne!(measure(|| connection.serve_hit(&request)).count_total, 0);
        let steady_state_allocations =
            measure(|| (0..1_000).for_each(|_| connection.serve_hit(&request)));
        assert_eq!(steady_state_allocations.count_total, 0, "for /{path}");
    }
}

/// The headers are added to the HPACK table each time, as HAProxy does.
fn assert_http2_hits_do_not_allocate(node: &Node) {
    let Connection { engine, state } = &mut node.connect();
    engine.handle_input(
        state,
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0",
    );
    engine.process_backlog(state);
    // `:authority` is www.example.com, with Huffman coding.
    let block = b"\x82\x86\x44\x06/plain\x41\x8c\xf1\xe3\xc2\xe5\xf2\x3a\x6b\xa0\xab\x90\xf4\xff\x7a\x0bMozilla/5.0";
    let mut frame = [&[0, 0, block.len() as u8, 1, 5, 0, 0, 0, 0][..], block].concat();
    let mut stream_ids = (1u32..).step_by(2);
    let mut serve_hits = || {
        for stream_id in stream_ids.by_ref().take(1000) {
            engine.mark_sent(Instant::now());
            frame[5..9].copy_from_slice(&stream_id.to_be_bytes());
            for part in frame.chunks(if stream_id % 3 == 0 { 20 } else { frame.len() }) {
                engine.handle_input(state, part);
            }
            assert_eq!(&engine.output()[12..15], b"302");
            engine.handler_mut().end_iteration();
        }
    };
    assert_ne!(measure(&mut serve_hits).count_total, 0);
    assert_eq!(measure(&mut serve_hits).count_total, 0);
}

/// Covers links with rules, forwarding, a cacheable status or a route.
fn assert_extended_hits_do_not_allocate(node: &Node) {
    let make_url = |path| format!("https://example.com/{path}");
    let split = [1, 3].map(|weight| json!({ "url": make_url("split"), "weight": weight }));
    let rules = json!([
        { "systems": ["ios"], "url": make_url("ios") },
        { "languages": ["de"], "url": make_url("de") },
        { "until": "2001-01-01T00:00:00Z", "url": make_url("over") },
        { "devices": ["desktop"], "languages": ["en"], "countries": ["JP"], "split": split },
    ]);
    let links = json!({ "urls": [
        { "alias": "rules", "url": make_url(""), "rules": rules },
        { "alias": "kept", "url": make_url("kept"), "status": 301, "ttlSeconds": 600 },
        { "alias": "docs", "url": make_url("d?v=1#f"), "forwardPath": true, "forwardQuery": true },
        { "alias": "Sale", "url": make_url("sale"), "ignoreCase": true },
        { "alias": "jason", "url": "/users/jason", "kind": "route" },
    ] });
    let (body, mut connection) = (links.to_string(), node.connect());
    let create_request = format!(
        "POST /api/v1/urls/batch HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {API_KEY}\r\n\
         Content-Length: {}\r\n\r\n{body}",
        body.len()
    );
    assert_response_contains(&mut connection, create_request.as_bytes(), "200 OK");

    for (path, expected_text) in [
        ("rules", ".com/split\r"),
        ("kept", "max-age="),
        ("docs?v=2&utm_source=m", ".com/d?v=1&utm_source=m#f\r"),
        ("docs/a/b", ".com/d/a/b?v=1#f\r"),
        ("docs/%C3%A4%2520?q", ".com/d/%C3%A4%2520?v=1&q#f\r"),
        ("SALE", ".com/sale\r"),
        ("jason", "X-Accel-Redirect: /users/jason\r"),
    ] {
        assert_steady_state_does_not_allocate(node, path, expected_text);
    }
}

fn assert_map_requests_do_not_allocate(node: &Node) {
    let rules = "/exact /new 301\n/blog/:year/* /news/:year/:splat 302\n";
    let apply_request = format!(
        "PUT /api/v1/domains/s.example.com/redirects HTTP/1.1\r\nHost: h\r\n\
         Authorization: Bearer {API_KEY}\r\nContent-Length: {}\r\n\r\n{rules}",
        rules.len()
    );
    assert_response_contains(&mut node.connect(), apply_request.as_bytes(), "200 OK");
    for (path, expected_text) in [
        ("exact", "Location: /new\r"),
        ("blog/2027/a", "Location: /news/2027/a\r"),
        ("unknown$path?a=1", "404 Not Found"),
    ] {
        assert_steady_state_does_not_allocate(node, path, expected_text);
    }
}

#[track_caller]
fn assert_steady_state_does_not_allocate(node: &Node, path: &str, expected_text: &str) {
    let (mut connection, request) = (node.connect(), build_browser_request(path));
    let mut send_requests = |request_count| {
        (0..request_count)
            .for_each(|_| assert_response_contains(&mut connection, &request, expected_text))
    };
    // The first request is a cache miss, or grows the buffers.
    assert_ne!(measure(|| send_requests(2)).count_total, 0);
    // One more miss occurs whenever the node applies the creates from the change log.
    let allocation_counts = [(); 3].map(|()| measure(|| send_requests(200)).count_total);
    assert!(
        allocation_counts.contains(&0),
        "{allocation_counts:?} for /{path}"
    );
}

/// Sends `request`, waits for the response from any thread, and asserts that it contains
/// `expected_text`.
#[track_caller]
fn assert_response_contains(
    Connection { engine, state }: &mut Connection,
    request: &[u8],
    expected_text: &str,
) {
    engine.set_time(Instant::now(), SystemTime::now());
    engine.handle_input(state, request);
    while engine.output().is_empty() {
        engine.handler_mut().end_iteration();
        thread::yield_now();
        engine.collect_completions();
        while let Some(result) = engine.pop_completion() {
            engine.apply_completion(state, result);
        }
    }
    let response = str::from_utf8(engine.output()).unwrap();
    assert!(response.contains(expected_text), "{response}");
    engine.mark_sent(Instant::now());
    engine.handler_mut().end_iteration();
}
