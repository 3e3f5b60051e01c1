//! Click analytics by time and by dimension, for requests sent during the test.

use serde_json::{Value, json};

use crate::support::analytics::{
    FIREFOX_USER_AGENT, breakdown_to_object, fetch_analytics, wait_for_analytics,
};
use crate::support::helpers::*;
use crate::support::{Backend, HttpClient, Node};

on_both_backends!(clicks_are_broken_down_by_link_tag_and_owner);
on_both_backends!(load_test_clicks_never_count_toward_installation);

const SAFARI_USER_AGENT: &str = "Mozilla/5.0 (iPhone; CPU iPhone OS 19_0 like Mac OS X) AppleWebKit/605.1.15 \
                      (KHTML, like Gecko) Version/19.0 Mobile/15E148 Safari/604.1";

fn send_requests(node: &Node, code: &str, request_count: usize, headers: &[(&str, &str)]) {
    let add_header =
        |client: HttpClient, (name, value): &(&str, &str)| client.with_header(name, value);
    let client = headers
        .iter()
        .fold(HttpClient::new(node.address()), add_header);
    for _ in 0..request_count {
        client.get(&format!("/{code}")).expect_status(302);
    }
}

fn create_owner_client(node: &Node, name: &str) -> HttpClient {
    let key = json!({ "owner": name, "role": "write" });
    let key = node
        .api_client()
        .post("/api/v1/keys", &key)
        .expect_status(201)
        .json();
    node.anonymous_client()
        .with_api_key(key["key"].as_str().unwrap())
}

fn get_top_links(report: &Value) -> Value {
    let links = report["topLinks"].as_array().unwrap().iter();
    links
        .map(|link| json!([link["code"], link["clicks"]]))
        .collect()
}

fn clicks_are_broken_down_by_link_tag_and_owner(backend: &Backend) {
    let flags = [
        "--trusted-proxy",
        "127.0.0.1/32",
        "--country-header",
        "Country",
    ];
    let node = backend.node_builder().args(flags).start();
    let (admin, ann_client, bob_client) = (
        node.api_client(),
        create_owner_client(&node, "ann"),
        create_owner_client(&node, "bob"),
    );
    ann_client
        .create_link_with(&json!({ "url": make_target("a"), "alias": "a", "tags": ["sale"] }));
    ann_client.create_link_with(&json!({ "url": make_target("b"), "alias": "b", "maxClicks": 9 }));
    bob_client
        .create_link_with(&json!({ "url": make_target("c"), "alias": "c", "tags": ["sale"] }));
    let news_referrer = ("Referer", "https://WWW.News.example/story?reader=7");
    send_requests(
        &node,
        "a",
        4,
        &[
            ("User-Agent", FIREFOX_USER_AGENT),
            news_referrer,
            ("Country", "de"),
        ],
    );
    send_requests(&node, "a", 2, &[("User-Agent", SAFARI_USER_AGENT)]);
    send_requests(
        &node,
        "a",
        1,
        &[
            ("User-Agent", SAFARI_USER_AGENT),
            ("Referer", "http://192.0.2.1/"),
        ],
    );
    send_requests(
        &node,
        "a",
        3,
        &[("User-Agent", "ExampleBot/1"), news_referrer],
    );
    send_requests(
        &node,
        "b",
        2,
        &[("User-Agent", FIREFOX_USER_AGENT), news_referrer],
    );
    send_requests(&node, "c", 5, &[("User-Agent", SAFARI_USER_AGENT)]);

    let global_report = wait_for_analytics(&admin, "/api/v1/analytics", 17);
    assert_eq!(
        get_top_links(&global_report),
        json!([["a", 10], ["c", 5], ["b", 2]])
    );
    let link_report = fetch_analytics(
        &ann_client,
        "/api/v1/urls/a/analytics?step=hour&tz=Asia/Kolkata",
    );
    assert_eq!([&link_report["clicks"], &link_report["bots"]], [10, 3]);
    assert!(
        link_report["series"][0]["start"]
            .as_str()
            .unwrap()
            .ends_with(":00:00+05:30")
    );
    for (name, expected) in [
        (
            "referrers",
            json!({ "news.example": 4, "(direct)": 2, "(other)": 1, "(bots)": 3 }),
        ),
        ("countries", json!({ "DE": 4, "(unknown)": 3, "(bots)": 3 })),
        (
            "browsers",
            json!({ "Firefox": 4, "Safari": 3, "(bots)": 3 }),
        ),
        ("systems", json!({ "Linux": 4, "iOS": 3, "(bots)": 3 })),
        ("devices", json!({ "Desktop": 4, "Mobile": 3, "(bots)": 3 })),
    ] {
        assert_eq!(breakdown_to_object(&link_report, name), expected);
    }
    let limited_link_report = fetch_analytics(&ann_client, "/api/v1/urls/b/analytics");
    assert_eq!(
        breakdown_to_object(&limited_link_report, "referrers"),
        json!({ "news.example": 2 })
    );
    for (client, query, clicks) in [
        (&ann_client, "", 12),
        (&ann_client, "tag=sale", 10),
        (&bob_client, "tag=sale", 5),
        (&admin, "tag=sale", 15),
        (&admin, "owner=bob", 5),
        (&admin, "owner=ann&tag=sale", 10),
        (&admin, "tag=unused", 0),
        (&admin, "from=2020-01-01&to=2020-01-31", 0),
    ] {
        let report = fetch_analytics(client, &format!("/api/v1/analytics?{query}"));
        assert_eq!(report["clicks"], clicks, "{query}");
    }
    bob_client
        .get("/api/v1/urls/a/analytics")
        .expect_status(404);
    bob_client
        .get("/api/v1/analytics?owner=ann")
        .expect_status(403);

    ann_client
        .patch(&make_link_path("b"), &json!({ "tags": ["sale"] }))
        .expect_status(200);
    wait_for_analytics(&ann_client, "/api/v1/analytics?tag=sale", 12);
    ann_client.delete(&make_link_path("a")).expect_status(204);
    let remaining_report = wait_for_analytics(&ann_client, "/api/v1/analytics", 2);
    assert_eq!(
        breakdown_to_object(&remaining_report, "countries"),
        json!({ "(unknown)": 2 })
    );
    let global_report = wait_for_analytics(&admin, "/api/v1/analytics", 17);
    assert_eq!(get_top_links(&global_report), json!([["c", 5], ["b", 2]]));
}

#[test]
fn analytics_requires_key_and_names_invalid_period_parameter() {
    let node = Node::builder().args(["--public"]).start();
    let path = format!(
        "{}/analytics",
        make_link_path(&node.anonymous_client().create_link(&make_target("a")))
    );
    node.anonymous_client().get(&path).expect_status(401);
    for (query, field) in [
        ("tz=Mars/Olympus", "tz"),
        ("from=yesterday", "from"),
        ("from=2027-01-01T10:00", "from"),
        ("to=9999-12-31", "to"),
        ("from=2027-01-02&to=2027-01-01", "to"),
        ("step=minute", "step"),
        ("from=2020-01-01&to=2024-01-01&step=hour", "step"),
    ] {
        assert_problem(
            node.api_client().get(&format!("{path}?{query}")),
            400,
            Some(field),
        );
    }
    for (query, expected_point_count) in [
        ("", 1),
        ("from=&to=&step=&tz=", 1),
        (
            "from=2026-03-29&to=2026-03-29&step=hour&tz=Europe/Paris",
            23,
        ),
        ("from=2026-01-01T00:00:00+01:00&to=2026-01-03T00:00:00Z", 3),
        ("from=9000-01-01", 0),
        ("to=9999-12-29", 1),
        ("from=0001-01-01&to=0001-01-02", 0),
    ] {
        let report = fetch_analytics(&node.api_client(), &format!("{path}?{query}"));
        assert_eq!(
            report["series"].as_array().unwrap().len(),
            expected_point_count,
            "{query}"
        );
    }
}

#[test]
fn zero_retention_records_only_click_and_bot_counts() {
    let node = Node::builder().args(["--analytics-retention", "0"]).start();
    create_alias(&node, "a");
    send_requests(
        &node,
        "a",
        2,
        &[
            ("User-Agent", FIREFOX_USER_AGENT),
            ("Referer", "https://news.example/"),
        ],
    );
    send_requests(&node, "a", 1, &[("User-Agent", "ExampleBot/1")]);
    let report = wait_for_analytics(&node.api_client(), "/api/v1/urls/a/analytics", 3);
    assert_eq!(
        breakdown_to_object(&report, "referrers"),
        json!({ "(not kept)": 2, "(bots)": 1 })
    );
}

fn load_test_clicks_never_count_toward_installation(backend: &Backend) {
    let node = backend.node_builder().start();
    let admin = node.api_client();
    for (alias, tag) in [
        ("real", "sale"),
        ("load", "carom-loadtest-1"),
        ("kept", "carom-loadtest-2"),
    ] {
        admin
            .create_link_with(&json!({ "url": make_target(alias), "alias": alias, "tags": [tag] }));
    }
    for (alias, request_count) in [("real", 2), ("load", 10), ("kept", 5)] {
        send_requests(
            &node,
            alias,
            request_count,
            &[("User-Agent", FIREFOX_USER_AGENT)],
        );
    }
    let assert_clicks = |owner_clicks, installation_clicks: u64| {
        wait_for_analytics(&admin, "/api/v1/analytics?owner=admin", owner_clicks);
        let report = fetch_analytics(&admin, "/api/v1/analytics");
        let stats = admin.get("/api/v1/stats").expect_status(200).json();
        assert_eq!(
            [&report["clicks"], &stats["clicks"]],
            [installation_clicks; 2]
        );
    };
    assert_clicks(17, 2);
    admin
        .delete("/api/v1/urls?tag=carom-loadtest-1")
        .expect_status(200);
    assert_clicks(7, 2);

    admin
        .patch("/api/v1/urls/kept", &json!({ "tags": ["sale"] }))
        .expect_status(200);
    wait_for_analytics(&admin, "/api/v1/analytics?tag=sale", 7);
    assert_clicks(7, 7);
}
