//! HTTP/1 request framing and the exact serialization of responses.

use carom::metrics::ResponseSource;
use carom::server::message::Response;
use carom::server::message::limits::{
    MAX_BODY_BYTES, MAX_HEAD_BYTES, MAX_HEADERS, MAX_UPLOAD_BYTES,
};

use crate::engine_harness::EngineHarness;
use crate::loopback::{format_get, format_post, format_post_with_body};
use crate::mock_handler::{SMALL_BODY_BYTES, generate_pattern};

const CHUNKED_HEADER: &str = "Transfer-Encoding: chunked";

/// Asserts that `request` is rejected with `status`, that the body contains `expected_text`, and
/// that no later request is handled.
#[track_caller]
fn assert_rejected(request: &str, status: u16, expected_text: &str) {
    let mut harness = EngineHarness::new();
    let response = harness
        .send(request)
        .send(format_get("/hit"))
        .take_response();
    let request_prefix = &request[..request.len().min(100)];
    assert_eq!(response.status, status, "{request_prefix:?}");
    assert!(
        response.body.contains(expected_text),
        "{request_prefix:?}: {}",
        response.body
    );
    assert!(
        response.has_connection_close() && harness.connection.is_finished(),
        "{request_prefix:?}"
    );
    assert_eq!(
        harness.handler.get_reported_responses(),
        [(ResponseSource::Other, status)]
    );
}

#[test]
fn redirect_has_exact_bytes_and_current_date() {
    let mut harness = EngineHarness::new();
    assert_eq!(
        harness
            .advance_ms(61_500)
            .send(format_get("/hit?https://example.com/"))
            .take_output(),
        "HTTP/1.1 302 Found\r\nDate: Thu, 01 Jan 1970 00:01:01 GMT\r\n\
         Location: https://example.com/\r\nCache-Control: no-store\r\nContent-Length: 0\r\n\r\n"
    );
    assert_eq!(
        harness.send(format_get("/now")).take_response().body,
        "61500"
    );
}

#[test]
fn targets_are_split_into_host_path_and_query() {
    for (request, expected_body) in [
        (format_get("/a%20b?x=1?y"), r#"Get h /a%20b Some("x=1?y") "#),
        (format_get("/a?"), r#"Get h /a Some("") "#),
        (format_get("/ä#f?x"), "Get h /ä None "),
        (format_get("/a?x#f"), r#"Get h /a Some("x") "#),
        (
            format_get("HTTP://other:81/a?b"),
            r#"Get other:81 /a Some("b") "#,
        ),
        (format_get("https://[::1]?b"), r#"Get [::1] / Some("b") "#),
        (
            "OPTIONS * HTTP/1.1\r\nhOST: h\r\nUSER-agent: u/1\r\n\r\n".into(),
            "Options h * None u/1",
        ),
        ("OPTIONS / HTTP/1.0\r\n\r\n".into(), "Options - / None "),
        (
            "\r\n\r\nBREW /a HTTP/1.1\nHost: h\n\n".into(),
            "Other h /a None ",
        ),
    ] {
        assert_eq!(
            EngineHarness::new().send(request).take_response().body,
            expected_body
        );
    }
}

#[test]
fn malformed_head_returns_400_and_closes() {
    for (request, expected_text) in [
        ("\x16\x03\x01\x02", "well-formed"),
        ("GET / HTTP/2.0\r\n\r\n", "well-formed"),
        ("GET / HTTP/1.1\r\nHost : h\r\n\r\n", "well-formed"),
        (
            "GET / HTTP/1.1\r\nHost: h\r\nA: b\r\n folded\r\n\r\n",
            "well-formed",
        ),
        ("GET / HTTP/1.1\r\n\r\n", "Host"),
        ("GET / HTTP/1.1\r\nHost: a\r\nHost: a\r\n\r\n", "Host"),
        ("GET / HTTP/1.1\r\nHost: a/b\r\n\r\n", "Host"),
        (&format_get("*"), "target"),
        (&format_get("a"), "target"),
        (&format_get("ftp://h/a"), "target"),
        (&format_get("http:///a"), "target"),
        (&format_get("http://user@h/a"), "target"),
    ] {
        assert_rejected(request, 400, expected_text);
    }
}

#[test]
fn ambiguous_framing_returns_400_and_closes() {
    for headers in [
        "Content-Length: +5",
        "Content-Length: -1",
        "Content-Length: 0x5",
        "Content-Length: 5, 5",
        "Content-Length:",
        "Content-Length: 5\r\nContent-Length: 6",
        "Content-Length: 5\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked, gzip",
        "Transfer-Encoding: xchunked",
    ] {
        assert_rejected(&format_post("/body", headers), 400, "Content-Length");
    }
    assert_rejected(
        &format!("POST / HTTP/1.0\r\n{CHUNKED_HEADER}\r\n\r\n0\r\n\r\n"),
        400,
        "HTTP/1.1",
    );
    assert_rejected(
        &format_post("/body", "Transfer-Encoding: gzip, chunked"),
        501,
        "chunked",
    );
}

#[test]
fn chunked_body_is_decoded_without_extensions_and_trailers() {
    let chunks = "2;a=\"b\"\r\nab\r\n00A ;x\r\n0123\r\n6789\r\n0\r\nHost: other\r\n\r\n";
    let responses = EngineHarness::new()
        .send(format_post("/body", CHUNKED_HEADER) + chunks + &format_get("/a"))
        .take_responses();
    let bodies: Vec<_> = responses.iter().map(|response| &response.body).collect();
    assert_eq!(bodies, ["ab0123\r\n6789", "Get h /a None "]);
}

#[test]
fn malformed_chunk_framing_returns_400_and_closes() {
    for chunks in [
        "\r\n\r\n",
        "1\na\r\n",
        "1\r\na\n",
        "1\r\nab\r\n",
        "1 \r\n",
        "+1\r\n",
        "0x1\r\n",
        "1;a\nb\r\n",
        "1;a\0\r\n",
        "00000000000000001\r\n",
        "0\r\nA: b\n\r\n",
        "0\r\n\n",
    ] {
        assert_rejected(
            &(format_post("/body", CHUNKED_HEADER) + chunks),
            400,
            "chunked",
        );
    }
}

#[test]
fn get_body_is_not_parsed_as_request() {
    let request = format_post_with_body("/body", &format_get("/hit")).replacen("POST", "GET", 1);
    assert_eq!(
        EngineHarness::new().send(request).take_response().body,
        format_get("/hit")
    );
}

#[test]
fn head_limits_are_inclusive_and_enforced() {
    let build_head_with_size = |size_bytes: usize| {
        format_post(
            "/hit",
            &format!(
                "A: {}",
                "a".repeat(size_bytes - format_post("/hit", "A: ").len())
            ),
        )
    };
    let build_head_with_headers =
        |header_count: usize| format_post("/hit", &vec!["A: a"; header_count - 1].join("\r\n"));
    let largest_request =
        build_head_with_size(MAX_HEAD_BYTES) + &build_head_with_headers(MAX_HEADERS);
    assert_eq!(
        EngineHarness::new().send(largest_request).take_statuses(),
        [302, 302]
    );
    assert_rejected(&build_head_with_size(MAX_HEAD_BYTES + 1), 431, "64 KiB");
    assert_rejected(
        &build_head_with_headers(MAX_HEADERS + 1),
        431,
        "128 headers",
    );
}

#[test]
fn body_limit_is_inclusive_and_enforced() {
    let body = generate_pattern(MAX_BODY_BYTES);
    let largest_request =
        format_post("/body", CHUNKED_HEADER) + &format!("{MAX_BODY_BYTES:x}\r\n{body}\r\n");
    assert!(
        EngineHarness::new()
            .send(&largest_request)
            .send("0\r\n\r\n")
            .take_response()
            .body
            == body
    );
    assert!(
        EngineHarness::new()
            .send(format_post_with_body("/body", &body))
            .take_response()
            .body
            == body
    );
    for request in [
        largest_request + "1\r\n",
        format_post("/body", &format!("Content-Length: {}", MAX_BODY_BYTES + 1)),
    ] {
        assert_rejected(&request, 413, "8.0 MiB");
    }
    for request in [
        format_post("/upload", CHUNKED_HEADER) + "ffffffffffffffff\r\n",
        format_post(
            "/upload",
            &format!("Content-Length: {}", MAX_UPLOAD_BYTES + 1),
        ),
        format_post("/upload", "Content-Length: 99999999999999999999999"),
    ] {
        assert_rejected(&request, 413, "256.0 MiB");
    }
    assert_rejected(
        &(format_post("/body", CHUNKED_HEADER) + "1;" + &body),
        413,
        "64 KiB",
    );
}

#[test]
fn handler_rejects_or_limits_body_before_100_continue() {
    let build_expect_request = |path, length: usize| {
        format_post(
            path,
            &format!("Expect: 100-Continue\r\nContent-Length: {length}"),
        )
    };
    assert_rejected(&build_expect_request("/locked", 1), 401, "No key");
    assert_rejected(
        &build_expect_request("/small", SMALL_BODY_BYTES + 1),
        413,
        "16 B",
    );
    assert_rejected(
        &format_post("/body", "Expect: miracles"),
        417,
        "100-continue",
    );
    assert_eq!(
        EngineHarness::new()
            .send(build_expect_request("/small", SMALL_BODY_BYTES))
            .take_statuses(),
        [100]
    );
    assert_eq!(
        EngineHarness::new()
            .send(format_post("/small", CHUNKED_HEADER))
            .send("11\r\n")
            .take_statuses(),
        [413]
    );
    assert_eq!(
        EngineHarness::new()
            .send(build_expect_request("/locked", 1) + "a")
            .take_statuses(),
        [200]
    );
    let http_1_0_request = build_expect_request("/body", 1).replace("1.1", "1.0");
    assert_eq!(
        EngineHarness::new()
            .send(http_1_0_request)
            .send("a")
            .take_statuses(),
        [200]
    );
}

#[test]
fn keep_alive_depends_on_version_and_connection_header() {
    for (version, request_header, expected_header) in [
        ("1.1", "upgrade", None),
        ("1.1", "TE, Close", Some("close")),
        ("1.0", "upgrade", Some("close")),
        ("1.0", "Keep-Alive", Some("keep-alive")),
        ("1.0", "keep-alive, close", Some("close")),
    ] {
        let request =
            format!("GET /hit HTTP/{version}\r\nHost: h\r\nConnection: {request_header}\r\n\r\n");
        let responses = EngineHarness::new()
            .send(request.repeat(2))
            .take_responses();
        assert_eq!(responses[0].get_header("Connection"), expected_header);
        assert_eq!(
            responses.len(),
            if expected_header == Some("close") {
                1
            } else {
                2
            }
        );
    }
}

#[test]
fn head_returns_get_headers_without_body() {
    let get_response = EngineHarness::new()
        .send(format_get("/bytes?5"))
        .take_response();
    let format_head = |target| format_get(target).replace("GET", "HEAD");
    assert_eq!(
        EngineHarness::new()
            .send(format_head("/bytes?5"))
            .take_output(),
        get_response.head
    );
    let error_response = EngineHarness::new()
        .send(format_head("nowhere"))
        .take_output();
    assert!(error_response.starts_with("HTTP/1.1 400") && error_response.ends_with("\r\n\r\n"));
}

#[test]
fn status_204_omits_content_length() {
    let response = EngineHarness::new()
        .send(format_get("/empty"))
        .take_response();
    assert_eq!(
        (response.status, response.get_header("Content-Length")),
        (204, None)
    );
}

#[test]
fn header_value_cannot_inject_header() {
    let response = EngineHarness::new()
        .send(format_get("/inject"))
        .take_response();
    assert_eq!(response.get_header("Note"), Some("a  Set-Cookie: b"));
    assert_eq!(response.get_header("Set-Cookie"), None);
}

#[test]
fn problem_response_is_rfc_9457_json() {
    let mut harness = EngineHarness::new();
    harness.send(format_get("/defer"));
    let problem = Response::field_problem(409, "alias", "\"a\" is taken.");
    harness
        .handler
        .take_responder()
        .send_response(problem, &mut Default::default());
    let response = harness.run_until_idle().take_response();
    assert_eq!(
        response.get_header("Content-Type"),
        Some("application/problem+json")
    );
    assert_eq!(
        response.body,
        r#"{"type":"about:blank","status":409,"title":"Conflict","detail":"\"a\" is taken.","field":"alias"}"#
    );
}

#[test]
fn truncated_request_returns_400() {
    assert_eq!(
        EngineHarness::new()
            .send("GET / HT")
            .close_input()
            .take_statuses(),
        [400]
    );
    assert_eq!(
        EngineHarness::new()
            .send(format_post("/body", "Content-Length: 2") + "a")
            .close_input()
            .take_statuses(),
        [400]
    );
    assert_eq!(
        EngineHarness::new()
            .send(format_get("/hit") + "\r\n")
            .close_input()
            .take_statuses(),
        [302]
    );
}
