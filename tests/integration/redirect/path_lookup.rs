//! How a request path resolves to a link, and the resulting response.

use jiff::{SignedDuration, Timestamp, tz::Offset};
use serde_json::json;

use crate::support::helpers::*;
use crate::support::{Backend, Node, wait_until};

on_both_backends!(path_resolves_to_intended_link, link_expires_at_expiry_time);

fn path_resolves_to_intended_link(backend: &Backend) {
    let node = backend.start_node();
    // Each path is requested twice: first from the stores, then from the LRU.
    for name in ["a", "b", "b.", "Sale", "docs/intro", "🍊", "한글"] {
        create_alias(&node, name);
    }
    for _ in 0..2 {
        assert_trailing_punctuation_and_query_are_ignored(&node);
        assert_percent_encoding_is_decoded(&node);
        for path in ["/sale", "/docs", "/a/b", "/%ff", "/%00", "/%zz", "/a%00"] {
            assert_eq!(node.get(path).status, 404, "{path}");
        }
    }
    assert_head_matches_get_without_body(&node);
    assert_pipelined_miss_preserves_response_order(&node);
}

fn assert_trailing_punctuation_and_query_are_ignored(node: &Node) {
    for path in ["a", "a/", "a.", "a)", "a,", "a).", "a?utm_source=m"] {
        assert_redirects_to(node, path, &make_target("a"));
    }
    for name in ["b", "b.", "Sale", "docs/intro"] {
        assert_redirects_to(node, name, &make_target(name));
    }
}

fn assert_percent_encoding_is_decoded(node: &Node) {
    let (emoji, hangul) = ("%F0%9F%8D%8A", "%ED%95%9C%EA%B8%80");
    let decomposed = "%E1%84%92%E1%85%A1%E1%86%AB%E1%84%80%E1%85%B3%E1%86%AF";
    for (path, expected_suffix) in [(emoji, emoji), (hangul, hangul), (decomposed, hangul)] {
        assert_redirects_to(node, path, &make_target(expected_suffix));
        assert_redirects_to(node, &path.to_lowercase(), &make_target(expected_suffix));
    }
}

fn assert_head_matches_get_without_body(node: &Node) {
    for path in ["/a", "/nothing"] {
        let [get_response, head_response] = ["GET", "HEAD"].map(|method| {
            let request = format!("{method} {path} HTTP/1.0\r\n\r\n");
            let response = read_until_closed(send_raw_request(node, &request));
            let lines = response.split_inclusive('\n');
            String::from_iter(lines.filter(|line| !line.starts_with("Date:")))
        });
        assert_eq!(
            head_response,
            get_response[..get_response.find("\r\n\r\n").unwrap() + 4]
        );
        assert!(
            head_response.contains("Cache-Control: no-store\r\n"),
            "{head_response}"
        );
    }
}

fn assert_pipelined_miss_preserves_response_order(node: &Node) {
    create_alias(node, "cold");
    let format_request = |code| format!("GET /{code} HTTP/1.1\r\nHost: h\r\n\r\n");
    let stream = send_raw_request(
        node,
        &["a", "cold", "b", "unheard", "a"]
            .map(format_request)
            .concat(),
    );
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    let responses = read_until_closed(stream);
    let outcomes = responses.split("HTTP/1.1 ").skip(1).map(|response| {
        let location = response
            .lines()
            .find_map(|line| line.strip_prefix("Location: "));
        location.unwrap_or(&response[..3])
    });
    let [url_a, uncached_url, url_b] = ["a", "cold", "b"].map(make_target);
    assert_eq!(
        Vec::from_iter(outcomes),
        [&url_a, &uncached_url, &url_b, "404", &url_a]
    );
}

fn link_expires_at_expiry_time(backend: &Backend) {
    let node = backend.start_node();
    let expiry_time = Timestamp::from_second(Timestamp::now().as_second() + 3).unwrap();
    let expiry_with_offset = expiry_time
        .display_with_offset(Offset::constant(3))
        .to_string();
    let link = json!({ "url": make_target("soon"), "expiresAt": expiry_with_offset });
    let [cached_code, uncached_code] = [(); 2].map(|()| node.api_client().create_link_with(&link));
    assert_eq!(
        get_stats(&node, &cached_code)["expiresAt"],
        expiry_time.to_string()
    );

    let link = json!({ "url": make_target("later"), "ttlSeconds": 3600 });
    let long_lived_link = node
        .api_client()
        .post(URLS_PATH, &link)
        .expect_status(201)
        .json();
    let parse_time = |field: &str| {
        long_lived_link[field]
            .as_str()
            .unwrap()
            .parse::<Timestamp>()
            .unwrap()
    };
    let ttl = parse_time("expiresAt").duration_since(parse_time("createdAt"));
    assert_eq!(ttl, SignedDuration::from_hours(1));

    wait_until("the link expires", || {
        let (request_time, response) = (Timestamp::now(), node.get(&format!("/{cached_code}")));
        match response.status {
            302 => assert!(request_time < expiry_time, "a redirect at {request_time}"),
            status => assert!(status == 410 && Timestamp::now() >= expiry_time, "{status}"),
        }
        response.status == 410
    });
    node.get(&format!("/{uncached_code}")).expect_status(410);
    assert_redirects_to(&node, &get_code(&long_lived_link), &make_target("later"));
}

#[test]
fn html_pages_do_not_reflect_request_input() {
    let node = Node::start();
    create_alias(&node, "marker-gone");
    node.api_client()
        .delete(&make_link_path("marker-gone"))
        .expect_status(204);
    for (path, status) in [("/?marker", 200), ("/marker", 404), ("/marker-gone", 410)] {
        let page = node.get(path).expect_status(status);
        let content_type = page.header("content-type");
        assert_eq!(content_type, Some("text/html; charset=utf-8"));
        assert_eq!(page.location(), None);
        assert!(page.text().contains("<h1>") && !page.text().contains("marker"));
    }
    let client = node.public_client();
    client
        .send_request("OPTIONS", "/", None)
        .unwrap()
        .expect_status(200);
    let active_path = format!("/{}", node.create_link("https://example.com/live"));
    let error_response = client.delete(&active_path).expect_status(405);
    assert!(error_response.header("allow").unwrap().contains("GET"));
}
