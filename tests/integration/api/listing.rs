//! Listing, filtering and paginating links and tags.

use serde_json::json;

use super::{create_client, fetch_all_pages, list_codes, url_encode};
use crate::support::helpers::*;
use crate::support::{Backend, Node, wait_until};

on_both_backends!(
    filters_return_matching_links_newest_first,
    large_campaign_is_paginated_updated_and_deleted,
    state_filter_finds_old_links_among_many_newer_links
);

fn filters_return_matching_links_newest_first(backend: &Backend) {
    let node = backend.start_node();
    let (admin, ann_client) = (node.api_client(), create_client(&node, "ann", "write"));
    let domain = json!({ "host": "go.example.org" });
    admin.post("/api/v1/domains", &domain).expect_status(201);
    #[rustfmt::skip]
    let links = [
        (&ann_client, json!({ "alias": "sale-1", "url": "https://shop.example.com/50%25", "tags": ["spring", "mail"] })),
        (&admin, json!({ "alias": "sale_2", "url": "https://shop.example.com:8443/Shoes in red", "tags": ["spring"], "disabled": true })),
        (&ann_client, json!({ "alias": "Sale", "url": "https://bücher.example.com/ä", "title": r"Привет a\b" })),
        (&admin, json!({ "alias": "sale-1", "url": "https://example.com/shop.example.com", "domain": "go.example.org" })),
        (&ann_client, json!({ "alias": "한글", "url": make_target("brief"), "ttlSeconds": 1 })),
        (&ann_client, json!({ "alias": "sale-gone", "url": "https://shop.example.com/", "tags": ["spring", "old"] })),
    ];
    for (api, link) in links {
        api.create_link_with(&link);
    }
    ann_client
        .delete(&make_link_path("sale-gone"))
        .expect_status(204);
    wait_until("the link expires", || {
        list_codes(&admin, "state=expired") == ["한글"]
    });

    let (cyrillic, umlaut, jamo) = (
        url_encode("пРИВЕТ"),
        url_encode("ä"),
        url_encode("\u{1112}\u{1161}\u{11ab}"),
    );
    for (api, query, expected_codes) in [
        (&admin, "q=&tag=", "한글 sale-1 Sale sale_2 sale-1"),
        (&ann_client, "", "한글 Sale sale-1"),
        (&admin, "owner=ann", "한글 Sale sale-1"),
        (&admin, "owner=nobody", ""),
        (&admin, "tag=spring", "sale_2 sale-1"),
        (&ann_client, "tag=spring&owner=ann", "sale-1"),
        (&admin, "tag=old", ""),
        (&admin, "prefix=sale", "sale-1 sale_2 sale-1"),
        (&admin, "prefix=sale_", "sale_2"),
        (&admin, &format!("prefix={jamo}"), "한글"),
        (&admin, "host=SHOP.example.com", "sale_2 sale-1"),
        (
            &ann_client,
            &format!("host={}", url_encode("bücher.example.com")),
            "Sale",
        ),
        (&admin, "domain=go.example.org", "sale-1"),
        (&admin, "domain=127.0.0.1&prefix=sale", "sale_2 sale-1"),
        (&admin, "state=disabled", "sale_2"),
        (&admin, "state=active", "sale-1 Sale sale-1"),
        (&admin, "q=sHOES", "sale_2"),
        (&admin, "q=in+red", "sale_2"),
        (&admin, "q=LE-1", "sale-1 sale-1"),
        (&admin, "q=_", "sale_2"),
        (&admin, "q=0%25", "sale-1"),
        (&admin, "q=a%5Cb", "Sale"),
        (&admin, "q=%27", ""),
        (&admin, &format!("q={cyrillic}"), "Sale"),
        (&admin, &format!("q={umlaut}"), "Sale"),
        (
            &admin,
            "tag=mail&host=shop.example.com&prefix=s&q=50&state=active",
            "sale-1",
        ),
    ] {
        let actual_codes = list_codes(api, &format!("limit=2&{query}"));
        assert_eq!(actual_codes.join(" "), expected_codes, "{query}");
    }

    assert_eq!(node.get("/Sale").status, 302);
    wait_for_clicks(&node, "Sale", 1);
    let links = fetch_all_pages(&ann_client, &format!("{URLS_PATH}?"), "urls");
    let clicks: Vec<_> = links.iter().map(|link| &link["clicks"]).collect();
    assert_eq!(clicks, [0, 1, 0]);

    let list_tags = |api| json!(fetch_all_pages(api, "/api/v1/tags?limit=1", "tags"));
    let make_tag_count = |tag, link_count| json!({ "tag": tag, "links": link_count });
    assert_eq!(
        list_tags(&admin),
        json!([make_tag_count("mail", 1), make_tag_count("spring", 2)])
    );
    assert_eq!(
        list_tags(&ann_client),
        json!([make_tag_count("mail", 1), make_tag_count("spring", 1)])
    );

    let patch = json!({ "url": "https://example.net/", "tags": ["autumn"] });
    ann_client
        .patch(&make_link_path("sale-1"), &patch)
        .expect_status(200);
    assert_eq!(
        list_codes(&ann_client, "host=example.net&tag=autumn"),
        ["sale-1"]
    );
    assert_eq!(list_codes(&ann_client, "host=shop.example.com"), [""; 0]);
    assert_eq!(list_tags(&ann_client), json!([make_tag_count("autumn", 1)]));
}

/// Uses more links than a listing sorts in one read, and more than one commit updates.
fn large_campaign_is_paginated_updated_and_deleted(backend: &Backend) {
    let nodes = start_nodes(backend);
    let (node, other_node) = (&nodes[0], nodes.last().unwrap());
    let (admin, ann_client) = (node.api_client(), create_client(node, "ann", "write"));
    let make_row =
        |index| json!({ "alias": format!("c{index}"), "url": make_target(index), "tags": ["big"] });
    admin.create_link_with(&make_row(9999));
    let rows: Vec<_> = (0..2_100).map(make_row).collect();
    ann_client
        .post(BATCH_PATH, &json!({ "urls": rows }))
        .expect_status(200);
    let expected_codes: Vec<_> = (0..2_100).rev().map(|index| format!("c{index}")).collect();
    for query in ["", "tag=big", "prefix=c", "host=example.com", "q=EXAMPLE"] {
        let actual_codes = list_codes(&ann_client, &format!("limit=1000&{query}"));
        assert!(actual_codes == expected_codes, "{query}");
    }

    let first_page = ann_client.get(URLS_PATH).expect_status(200).json();
    assert_eq!(first_page["urls"].as_array().unwrap().len(), 50);
    ann_client
        .delete(&make_link_path("c2050"))
        .expect_status(204);
    ann_client.create_link(&make_target("meanwhile"));
    let second_page_path = format!(
        "{URLS_PATH}?cursor={}",
        first_page["nextCursor"].as_str().unwrap()
    );
    assert_eq!(
        ann_client.get(&second_page_path).json()["urls"][0]["code"],
        "c2049"
    );

    let (tag_path, boundary_paths) = (format!("{URLS_PATH}?tag=big"), ["/c0", "/c2099"]);
    let wait_for_responses = |status, url| {
        let is_expected = |response: crate::support::HttpResponse| {
            (response.status, response.location()) == (status, url)
        };
        wait_until("the other node applies the change", || {
            boundary_paths
                .iter()
                .all(|path| is_expected(other_node.get(path)))
        });
        assert_redirects_to(other_node, "c9999", &make_target(9999));
    };
    let update_campaign =
        |patch| assert_eq!(ann_client.patch(&tag_path, &patch).json()["changed"], 2099);
    assert_redirects_to(other_node, "c0", &make_target(0));
    update_campaign(json!({ "disabled": true }));
    wait_for_responses(410, None);
    update_campaign(json!({ "disabled": false, "url": "https://example.net/" }));
    wait_for_responses(302, Some("https://example.net/"));
    assert_problem(
        ann_client.patch(&tag_path, &json!({ "alias": "a" })),
        400,
        Some("alias"),
    );
    assert_eq!(ann_client.delete(&tag_path).json()["deleted"], 2099);
    wait_for_responses(410, None);
    assert_eq!(list_codes(&admin, "tag=big"), ["c9999"]);
    assert_eq!(ann_client.get("/api/v1/me").json()["owner"]["links"], 1);
}

#[test]
fn error_names_invalid_query_parameter() {
    let node = Node::start();
    for query in [
        "limit=0",
        "limit=1001",
        "limit=many",
        "cursor=zzz",
        "state=unknown",
        "q=%00",
        "prefix=%00",
        "tag=%00",
        "host=https://example.com",
        "domain=example.org",
        "sort=code",
    ] {
        let response = node.api_client().get(&format!("{URLS_PATH}?{query}"));
        assert_problem(response, 400, query.split('=').next());
    }
}

fn state_filter_finds_old_links_among_many_newer_links(backend: &Backend) {
    let node = backend.start_node();
    let (admin, ann_client) = (node.api_client(), create_client(&node, "ann", "write"));
    for (api, alias, ttl_seconds, is_disabled) in [
        (&ann_client, "off", None, true),
        (&ann_client, "gone", Some(1), true),
        (&ann_client, "later", Some(3600), false),
        (&admin, "both", Some(1), true),
        (&ann_client, "over", Some(1), false),
    ] {
        api.create_link_with(&json!({
            "alias": alias, "url": make_target(alias), "ttlSeconds": ttl_seconds, "disabled": is_disabled,
        }));
    }
    ann_client
        .delete(&make_link_path("gone"))
        .expect_status(204);
    let rows: Vec<_> = (0..10_000)
        .map(|index| json!({ "url": make_target(index) }))
        .collect();
    ann_client
        .post(BATCH_PATH, &json!({ "urls": rows }))
        .expect_status(200);
    wait_until("the links expire", || {
        list_codes(&admin, "state=expired") == ["over", "both"]
    });
    assert_eq!(list_codes(&ann_client, "state=expired"), ["over"]);
    assert_eq!(
        list_codes(&admin, "state=disabled&limit=1"),
        ["both", "off"]
    );
    assert_eq!(list_codes(&ann_client, "state=disabled"), ["off"]);
}

#[test]
fn page_of_long_urls_ends_early_with_cursor() {
    let node = Node::start();
    let build_link = |index| json!({ "url": make_target(format!("{index:032000}")) });
    let mut expected_codes: Vec<_> = (create_batch(&node, (0..200).map(build_link)).iter())
        .map(get_code)
        .collect();
    let api = node.api_client();
    let first_page = api.get(&format!("{URLS_PATH}?limit=1000"));
    assert!(first_page.body.len() < 5 << 20, "{}", first_page.body.len());
    let mut actual_codes = list_codes(&api, "limit=1000");
    actual_codes.sort();
    expected_codes.sort();
    assert_eq!(actual_codes, expected_codes);
}
