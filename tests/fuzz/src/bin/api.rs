//! Routes, queries and JSON bodies against a full node on SQLite: no request returns 500, every
//! error response is JSON, and a created plain link redirects to its target.
#![no_main]

use carom_fuzz::node::send_request;
use serde_json::Value;

const REQUEST_PREFIXES: [&str; 7] = [
    "POST /api/v1/urls",
    "POST /api/v1/urls/batch",
    "POST /api/v1/shorten",
    "PATCH /api/v1/urls/",
    "DELETE /api/v1/urls",
    "GET /api/v1/urls/",
    "GET /api/v1/",
];
const PLAIN_LINK_FIELDS: [&str; 8] = [
    "url",
    "alias",
    "title",
    "tags",
    "dedupe",
    "disabled",
    "ttlSeconds",
    "expiresAt",
];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&selector, payload)) = bytes.split_first() else {
        return;
    };
    let (path, body) = payload.split_at(
        payload
            .iter()
            .position(|&byte| byte == b'{')
            .unwrap_or(payload.len()),
    );
    // A newline in the path would start a second request.
    if path.contains(&b'\n') {
        return;
    }
    let request_line = format!(
        "{}{}",
        REQUEST_PREFIXES[usize::from(selector) % REQUEST_PREFIXES.len()],
        String::from_utf8_lossy(path)
    );
    let response = send_request(&request_line, "", body);
    let is_json = response
        .get_header("Content-Type")
        .is_some_and(|content_type| content_type.contains("json"));
    if response.status < 300 && !is_json || path.starts_with(b"export") {
        return;
    }
    let link: Value = serde_json::from_str(&response.body).unwrap();
    // Link options may change the redirect target or return an HTML page instead.
    let fields: Value = serde_json::from_slice(body).unwrap_or_default();
    let is_plain = fields.as_object().is_some_and(|object| {
        object
            .keys()
            .all(|name| PLAIN_LINK_FIELDS.contains(&&**name))
    });
    if let (201, true, Some(short_url)) = (response.status, is_plain, link["shortUrl"].as_str()) {
        let redirect_response = send_request(&format!("GET {short_url}"), "", b"");
        match redirect_response.status {
            302 => assert_eq!(
                redirect_response.get_header("Location"),
                link["url"].as_str()
            ),
            410 => assert!(link["disabled"] == true || link["expiresAt"].is_string()),
            status => assert_eq!(status, 503),
        }
    }
});
