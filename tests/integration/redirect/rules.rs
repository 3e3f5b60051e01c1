//! Rules that select a different target URL depending on the request.

use std::fs;

use tempfile::NamedTempFile;

use super::*;
use crate::support::Backend;
use crate::support::geoip;

on_both_backends!(rules_select_target);

const IPHONE_USER_AGENT: &str =
    "Mozilla/5.0 (iPhone; CPU iPhone OS 19_0 like Mac OS X) Mobile/15E148";
const ANDROID_PHONE_USER_AGENT: &str =
    "Mozilla/5.0 (Linux; Android 10; K) Chrome/151.0 Mobile Safari/537.36";
const ANDROID_TABLET_USER_AGENT: &str =
    "Mozilla/5.0 (Linux; Android 10; K) Chrome/151.0 Safari/537.36";
const COUNTRY_HEADER: &str = "CF-IPCountry";

fn rules_select_target(backend: &Backend) {
    let file = NamedTempFile::new().unwrap();
    let networks = [
        ("192.0.2.0/24", "AT"),
        ("198.51.100.0/25", "JP"),
        ("2001:db8::/32", "JP"),
    ];
    fs::write(&file, geoip::build_database(&networks)).unwrap();
    let node = (backend.node_builder())
        .args([
            "--trusted-proxy",
            "127.0.0.1",
            "--country-header",
            COUNTRY_HEADER,
        ])
        .args(["--geoip", file.path().to_str().unwrap()])
        .start();
    assert_first_matching_rule_applies(&node);
    assert_country_header_precedes_geoip_database(&node);
    assert_split_follows_weights(&node);
    assert_link_options_apply_to_rule_target(&node);
}

fn assert_first_matching_rule_applies(node: &Node) {
    let (past, future) = ("2001-01-01T00:00:00Z", "2999-01-01T00:00:00Z");
    let rules = json!([
        { "until": past, "url": make_target("over") },
        { "from": future, "url": make_target("not-yet") },
        { "systems": ["ios"], "languages": ["de", "pt-BR"], "url": make_target("ios-translated") },
        { "systems": ["ios"], "url": make_target("ios") },
        { "devices": ["mobile"], "from": past, "until": future, "url": make_target("phone") },
    ]);
    assert_eq!(
        create_link(node, "app", json!({ "rules": rules }))["rules"],
        rules
    );
    for (user_agent, languages, name) in [
        (IPHONE_USER_AGENT, "de-AT,en;q=0.5", "ios-translated"),
        (IPHONE_USER_AGENT, "en;q=0.5,PT-br", "ios-translated"),
        (IPHONE_USER_AGENT, "pt-PT,de;q=0.9", "ios"),
        (IPHONE_USER_AGENT, "", "ios"),
        (ANDROID_PHONE_USER_AGENT, "de", "phone"),
        (ANDROID_TABLET_USER_AGENT, "de", "app"),
        (DESKTOP_USER_AGENT, "de", "app"),
    ] {
        let client = node.public_client().with_header("User-Agent", user_agent);
        let client = client.with_header("Accept-Language", languages);
        assert_eq!(
            get_location(&client, "/app"),
            make_target(name),
            "{languages}"
        );
    }
    update_link(node, "app", json!({ "rules": null }));
    let phone_client = node
        .public_client()
        .with_header("User-Agent", ANDROID_PHONE_USER_AGENT);
    assert_eq!(get_location(&phone_client, "/app"), make_target("app"));
}

fn create_country_link(node: &Node) {
    let rules = json!([
        { "countries": ["de", "AT"], "url": make_target("alps") },
        { "countries": ["JP"], "url": make_target("japan") },
    ]);
    create_link(node, "shop", json!({ "rules": rules }));
}

fn assert_country_header_precedes_geoip_database(node: &Node) {
    create_country_link(node);
    for (country, address, name) in [
        ("DE", "203.0.113.1", "alps"),
        ("jp", "192.0.2.1", "japan"),
        ("FR", "192.0.2.1", "shop"),
        ("XX", "192.0.2.1", "alps"),
        ("", "198.51.100.127", "japan"),
        ("", "198.51.100.128", "shop"),
        ("", "2001:db8::1", "japan"),
    ] {
        let client = node.public_client().with_header(COUNTRY_HEADER, country);
        let client = client.with_header("X-Forwarded-For", address);
        assert_eq!(
            get_location(&client, "/shop"),
            make_target(name),
            "{address}"
        );
    }
}

fn assert_split_follows_weights(node: &Node) {
    let split = [("a", 3), ("never", 0), ("b", 1)]
        .map(|(name, weight)| json!({ "url": make_target(name), "weight": weight }));
    create_link(node, "test", json!({ "rules": [{ "split": split }] }));
    let get_visitor_location = |visitor| {
        let address = format!("2001:db8::{visitor}");
        get_location(
            &node
                .public_client()
                .with_header("X-Forwarded-For", &address),
            "/test",
        )
    };
    let locations = Vec::from_iter((0..400).map(get_visitor_location));
    let count_redirects = |name| {
        locations
            .iter()
            .filter(|url| **url == make_target(name))
            .count()
    };
    // The range is seven standard deviations around the mean of 100.
    assert!(
        (40..160).contains(&count_redirects("b")),
        "{}",
        count_redirects("b")
    );
    assert_eq!(count_redirects("a") + count_redirects("b"), 400);
}

fn assert_link_options_apply_to_rule_target(node: &Node) {
    let rules = json!([{ "devices": ["desktop"], "url": " HTTPS://Example.COM/wide?v=1" }]);
    let fields =
        json!({ "rules": rules, "forwardPath": true, "forwardQuery": true, "maxClicks": 1 });
    create_link(node, "all", fields);
    let location = get_location(&make_browser_client(node), "/all/page?v=2&k");
    assert_eq!(location, make_target("wide/page?v=1&k"));
    make_browser_client(node)
        .get("/all/page")
        .expect_status(410);
}

#[test]
fn country_header_from_untrusted_client_is_ignored() {
    let flags = [
        "--trusted-proxy",
        "10.0.0.0/8",
        "--country-header",
        COUNTRY_HEADER,
    ];
    let node = Node::builder().args(flags).start();
    create_country_link(&node);
    let client = node.public_client().with_header(COUNTRY_HEADER, "JP");
    assert_eq!(get_location(&client, "/shop"), make_target("shop"));
}

#[test]
fn invalid_geoip_database_fails_startup() {
    let file = NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    let log = Node::builder()
        .args(["--geoip", path])
        .expect_start_failure();
    assert!(log[0].raw.contains(path), "{log:?}");
}

#[test]
fn invalid_rule_is_rejected_with_its_index() {
    let blocklist = NamedTempFile::new().unwrap();
    fs::write(&blocklist, "blocked.example.org\n").unwrap();
    let flags = ["--blocklist", blocklist.path().to_str().unwrap()];
    let node = Node::builder().args(flags).start();
    create_alias(&node, "kept");
    let assert_rules_rejected = |rules: Value, field: &str| {
        let fields = json!({ "url": make_target("x"), "rules": rules });
        assert_problem(
            node.api_client().patch(&make_link_path("kept"), &fields),
            400,
            Some(field),
        );
        assert_create_rejected(&node, &fields, field)
    };
    let url = make_target("x");
    let (valid_rule, split_entry) = (json!({ "url": url }), json!({ "url": url, "weight": 1 }));
    for invalid_url in [
        "JavaScript:alert(1)",
        "ftp://example.com/",
        "/local",
        "https://blocked.example.org/",
        "https://example.com/a\r\nb",
        "https://bank.example.com@evil.example.org/",
        &format!("http://{}/kept", node.address()),
        &make_target("a".repeat(32 << 10)),
    ] {
        let reason = assert_create_rejected(&node, &json!({ "url": invalid_url }), "url");
        let rules = json!([valid_rule, { "url": invalid_url }]);
        assert!(assert_rules_rejected(rules, "rules[1].url").ends_with(&reason));
        let rules = json!([{ "split": [split_entry, { "url": invalid_url, "weight": 0 }] }]);
        assert!(assert_rules_rejected(rules, "rules[0].split[1].url").ends_with(&reason));
    }
    let time = "2030-01-01T00:00:00Z";
    for (field, rule) in [
        ("url", json!({ "devices": ["mobile"] })),
        ("url", json!({ "url": url, "split": [split_entry] })),
        ("split", json!({ "split": [{ "url": url, "weight": 0 }] })),
        ("split", json!({ "split": vec![&split_entry; 33] })),
        ("devices[0]", json!({ "url": url, "devices": ["phone"] })),
        ("languages", json!({ "url": url, "languages": ["de,en"] })),
        ("countries", json!({ "url": url, "countries": ["DEU"] })),
        ("countries", json!({ "url": url, "countries": ["uk"] })),
        (
            "countries",
            json!({ "url": url, "countries": vec!["DE"; 257] }),
        ),
        ("country", json!({ "url": url, "country": "DE" })),
        ("until", json!({ "url": url, "from": time, "until": time })),
    ] {
        assert_rules_rejected(json!([rule]), &format!("rules[0].{field}"));
    }
    assert_rules_rejected(json!(vec![&valid_rule; 65]), "rules");
    let long_rule = json!({ "url": make_target("a".repeat(30_000)) });
    assert_rules_rejected(json!([long_rule, long_rule, long_rule]), "rules");
    assert_redirects_to(&node, "kept", &make_target("kept"));
}

#[test]
fn largest_valid_link_is_cached() {
    let node = Node::start();
    let build_url = |length: usize| make_target("u".repeat(length - make_target("").len()));
    let build_link = |language: &str| {
        let rule = json!({
            "languages": vec![language; 256],
            "countries": vec!["DE"; 256],
            "from": "2090-01-01T00:00:00Z",
            "until": "2091-01-01T00:00:00Z",
            "split": vec![json!({ "url": build_url(32), "weight": 65535 }); 32],
        });
        json!({ "url": build_url(32 << 10), "rules": vec![rule; 64] })
    };
    assert_create_rejected(&node, &build_link("es-419"), "rules");
    create_link(&node, "largest", build_link("pt-BR"));
    assert_eq!(trace_request(&node, "largest").0, 302);
    assert_eq!(trace_request(&node, "largest"), (302, "lru"));
}
