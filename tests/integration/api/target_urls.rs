//! Validation and normalization of target URLs.

use serde_json::json;

use crate::support::helpers::*;
use crate::support::{Backend, Node};

on_both_backends!(redirect_uses_normalized_target_url);

fn redirect_uses_normalized_target_url(backend: &Backend) {
    let node = backend.start_node();
    for suffix in [
        "c%2B%2B?e=a%2Bb",
        "?a+b",
        "r?u=a%2520b",
        "?flag#x",
        "?4711=x",
        "p?#code/Ab+c",
    ] {
        assert_redirects_to(
            &node,
            &node.create_link(&make_target(suffix)),
            &make_target(suffix),
        );
    }

    // The text is random because Postgres would compress repetitive text enough to fit an index
    // entry.
    let mut rng = fastrand::Rng::with_seed(20);
    let long_url = make_target(String::from_iter((0..20_000).map(|_| rng.alphanumeric())));
    for (input_url, normalized_url) in [
        ("HTTPS://Example.COM:443/Path", "https://example.com/Path"),
        (
            "https://bücher.example.com/ä",
            "https://xn--bcher-kva.example.com/%C3%A4",
        ),
        ("  https://example.com/pad \r\n", "https://example.com/pad"),
        (&long_url, &long_url),
    ] {
        let code = node.create_link(input_url);
        assert_redirects_to(&node, &code, normalized_url);
        let duplicate_response = node
            .api_client()
            .post(URLS_PATH, &json!({ "url": normalized_url }))
            .expect_status(200);
        assert_eq!(get_code(&duplicate_response.json()), code);
    }
}

#[test]
fn unsafe_or_incomplete_target_is_rejected_on_create_and_update() {
    let node = Node::start();
    let code = node.create_link(&make_target("kept"));
    let own_short_url = format!("http://{}/{code}", node.address());
    for (url, reason) in [
        ("https://example.com/a\r\nSet-Cookie: a=b", "control"),
        ("https://example.com/a\nb", "control"),
        ("https://example.com/a\0b", "control"),
        ("example.com/x", "missing its scheme"),
        ("/x", "missing its scheme"),
        ("//example.com", "missing its scheme"),
        ("ftp://example.com/", "does not allow"),
        ("mailto:a@example.com", "does not allow"),
        ("myapp://open", "does not allow"),
        ("JavaScript:alert(1)", "does not allow"),
        ("DATA:text/html,x", "does not allow"),
        ("fiLe:///notes.txt", "does not allow"),
        ("VBScript:x", "does not allow"),
        ("https://bank.example.com@evil.example.org/", "user name"),
        ("https://", "not a valid URL"),
        (&make_target("a".repeat(32 << 10)), "32 KiB"),
        (&own_short_url, "short link"),
    ] {
        let body = json!({ "url": url });
        let detail = assert_create_rejected(&node, &body, "url");
        assert!(detail.contains(reason), "{url:?}: {detail}");
        assert_problem(
            node.api_client().patch(&make_link_path(&code), &body),
            400,
            Some("url"),
        );
    }
    assert_redirects_to(&node, &code, &make_target("kept"));
}

#[test]
fn allow_scheme_flag_permits_additional_schemes() {
    let flags = ["--allow-scheme", "mailto", "--allow-scheme", "myapp"];
    let node = Node::builder().args(flags).start();
    for url in ["mailto:a@example.com?subject=Hi", "myapp://open/7"] {
        assert_redirects_to(&node, &node.create_link(url), url);
    }
    assert_create_rejected(&node, &json!({ "url": "ftp://example.com/" }), "url");
}
