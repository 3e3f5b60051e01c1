//! A request's path, query, referrer and language: the forwarded URL, as a browser parses it, keeps
//! the target's host and parameters and stays under the target's path.
#![no_main]

use carom_fuzz::node::{create_link, send_request};
use url::Url;

const LINK_JSON: &str = r#"{"alias": "on", "url": "https://example.com/docs?id=1#top",
    "forwardPath": true, "forwardQuery": true}"#;

libfuzzer_sys::fuzz_target!(init: create_link(LINK_JSON), |bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    let mut lines = text.split('\n');
    let path_suffix = lines.next().unwrap();
    let headers: String = (["Referer", "Accept-Language", "User-Agent"].iter().zip(lines))
        .map(|(name, value)| format!("{name}: {value}\r\n"))
        .collect();
    let response = send_request(&format!("GET /on{path_suffix}"), &headers, b"");
    if let Some(location) = response.get_header("Location") {
        assert!(location.bytes().all(|byte| byte.is_ascii_graphic()));
        let url = Url::parse(location).unwrap();
        assert_eq!(url.host_str(), Some("example.com"));
        assert_eq!(url.path_segments().unwrap().next(), Some("docs"));
        assert_eq!(url.fragment(), Some("top"));
        let ids = url.query_pairs().filter(|(name, _)| name == "id");
        assert!(ids.map(|(_, value)| value).eq(["1"]), "{location}");
    }
});
