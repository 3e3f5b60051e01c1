//! Link options that control the start time, the redirect status and which codes match.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::*;
use crate::support::{Backend, wait_until};

on_both_backends!(link_options_control_redirect);

fn link_options_control_redirect(backend: &Backend) {
    let node = backend.start_node();
    assert_permanent_redirect_max_age_is_capped(&node);
    assert_only_307_and_308_accept_other_methods(&node);
    assert_exact_code_precedes_case_insensitive_code(&node);
    assert_renamed_link_stays_case_insensitive(&node);
    assert_case_variants_stay_reserved_for_owner(&node);
    assert_alias_cannot_shadow_link_of_another_owner(&node);
    assert_code_of_requested_length_is_random(&node);
    assert_link_returns_404_before_start_time(&node);
}

fn assert_permanent_redirect_max_age_is_capped(node: &Node) {
    let get_cache_control = |name: &str, fields: Value| {
        let status = create_link(node, name, fields)["status"].as_u64().unwrap();
        let response = node.get(&format!("/{name}")).expect_status(status as u16);
        assert_eq!(response.location(), Some(&*make_target(name)));
        response.header("cache-control").unwrap().to_owned()
    };
    for (status, expected_header) in [
        (301, "private, max-age=3600"),
        (302, "no-store"),
        (307, "no-store"),
        (308, "private, max-age=3600"),
    ] {
        let fields = json!({ "status": status, "ttlSeconds": 86_400 });
        assert_eq!(
            get_cache_control(&format!("s{status}"), fields),
            expected_header
        );
    }
    let short_ttl_header = get_cache_control("brief", json!({ "status": 301, "ttlSeconds": 600 }));
    let max_age_seconds = short_ttl_header
        .rsplit('=')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert!((500..=600).contains(&max_age_seconds), "{short_ttl_header}");
    let rules = json!([{ "languages": ["de"], "url": make_target("de") }]);
    let rule_link_header = get_cache_control("ruled", json!({ "status": 301, "rules": rules }));
    assert_eq!(rule_link_header, "no-store");

    update_link(node, "s301", json!({ "status": null }));
    assert_redirects_to(node, "s301", &make_target("s301"));
}

fn assert_only_307_and_308_accept_other_methods(node: &Node) {
    let get_post_status = |path| node.public_client().post(path, &json!({})).status;
    let statuses = ["/s302", "/brief", "/s307", "/s308"].map(get_post_status);
    assert_eq!(statuses, [405, 405, 307, 308]);
}

fn assert_exact_code_precedes_case_insensitive_code(node: &Node) {
    create_alias(node, "Sale");
    node.get("/sale").expect_status(404);
    update_link(node, "Sale", json!({ "ignoreCase": true }));
    for path in ["Sale", "sale", "SALE", "sALE)."] {
        assert_redirects_to(node, path, &make_target("Sale"));
    }
    create_alias(node, "sale");
    assert_redirects_to(node, "sale", &make_target("sale"));
    assert_redirects_to(node, "SALE", &make_target("Sale"));
    let conflicting_link = build_link_body("SALE", json!({ "ignoreCase": true }));
    node.api_client()
        .post(URLS_PATH, &conflicting_link)
        .expect_status(409);

    update_link(node, "Sale", json!({ "url": make_target("moved") }));
    assert_redirects_to(node, "SALE", &make_target("moved"));
    update_link(node, "Sale", json!({ "ignoreCase": false }));
    node.get("/SALE").expect_status(404);

    let fields = json!({ "ignoreCase": true, "url": make_target("oil") });
    create_link(node, "Öl", fields);
    assert_redirects_to(node, "%C3%B6L", &make_target("oil"));
}

fn assert_renamed_link_stays_case_insensitive(node: &Node) {
    create_link(node, "menu", json!({ "ignoreCase": true }));
    update_link(node, "menu", json!({ "alias": "Menu" }));
    for path in ["menu", "Menu", "MENU"] {
        assert_redirects_to(node, path, &make_target("menu"));
    }
    update_link(node, "Menu", json!({ "alias": "card" }));
    assert_redirects_to(node, "CARD", &make_target("menu"));
    node.get("/MENU").expect_status(410);
}

fn assert_case_variants_stay_reserved_for_owner(node: &Node) {
    let [owner, other_owner] = ["owner", "other"].map(|owner| create_client(node, owner, "write"));
    owner.create_link_with(&build_link_body("map", json!({})));
    for (old_code, new_code) in [("map", "Map"), ("Map", "map"), ("map", "MAP")] {
        update_link(
            node,
            old_code,
            json!({ "alias": new_code, "ignoreCase": true }),
        );
        assert_redirects_to(node, old_code, &make_target("map"));
    }
    update_link(node, "MAP", json!({ "ignoreCase": false }));
    for old_code in ["map", "Map"] {
        node.get(&format!("/{old_code}")).expect_status(404);
        other_owner
            .post(URLS_PATH, &build_link_body(old_code, json!({})))
            .expect_status(409);
        owner.create_link_with(&build_link_body(
            old_code,
            json!({ "url": make_target("again") }),
        ));
        assert_redirects_to(node, old_code, &make_target("again"));
    }
}

fn assert_alias_cannot_shadow_link_of_another_owner(node: &Node) {
    let [first_owner, second_owner] =
        ["first", "second"].map(|owner| create_client(node, owner, "write"));
    let own_link_path = make_link_path(&second_owner.create_link(&make_target("own")));
    for (name, fields, shadowing_alias) in [
        ("spring", json!({}), "spring."),
        ("docs", json!({ "forwardPath": true }), "docs/x"),
        ("offer", json!({ "ignoreCase": true }), "Offer"),
    ] {
        first_owner.create_link_with(&build_link_body(name, fields));
        let link = build_link_body(shadowing_alias, json!({}));
        second_owner.post(URLS_PATH, &link).expect_status(409);
        second_owner
            .patch(&own_link_path, &json!({ "alias": shadowing_alias }))
            .expect_status(409);
        first_owner.create_link_with(&link);
        assert_redirects_to(node, shadowing_alias, &make_target(shadowing_alias));
    }
    second_owner.create_link_with(&build_link_body("spring/x", json!({})));

    // With `ignoreCase`, these aliases would match `/docs/y` and `/я/y`.
    first_owner.create_link_with(&build_link_body("я", json!({ "forwardPath": true })));
    let ignore_case_fields = json!({ "ignoreCase": true });
    for shadowing_alias in ["DOCS/y", "Я/y"] {
        let link = build_link_body(shadowing_alias, ignore_case_fields.clone());
        second_owner.post(URLS_PATH, &link).expect_status(409);
        second_owner.create_link_with(&build_link_body(shadowing_alias, json!({})));
        let path =
            make_link_path(&utf8_percent_encode(shadowing_alias, NON_ALPHANUMERIC).to_string());
        second_owner
            .patch(&path, &ignore_case_fields)
            .expect_status(409);
    }
    first_owner.create_link_with(&build_link_body("DOCS/z", ignore_case_fields));
}

fn assert_code_of_requested_length_is_random(node: &Node) {
    for length in [8, 22] {
        let link = json!({ "url": make_target("secret"), "codeLength": length });
        let codes = Vec::from_iter(create_batch(node, vec![link; 100]).iter().map(get_code));
        assert!(codes.iter().all(|code| code.len() == length), "{codes:?}");
        for position in 0..length {
            let symbols: HashSet<_> = codes.iter().map(|code| code.as_bytes()[position]).collect();
            assert!(symbols.len() > 25 && symbols.iter().all(u8::is_ascii_alphanumeric));
        }
        assert_redirects_to(node, &codes[0], &make_target("secret"));
    }
}

fn assert_link_returns_404_before_start_time(node: &Node) {
    create_link(node, "far", json!({ "startsAt": "2999-01-01T00:00:00Z" }));
    assert_eq!(
        node.get("/far").expect_status(404).body,
        node.get("/none").body
    );
    update_link(node, "far", json!({ "startsAt": null }));
    assert_redirects_to(node, "far", &make_target("far"));

    let start_time = Timestamp::now() + SignedDuration::from_millis(500);
    let link = create_link(node, "soon", json!({ "startsAt": start_time }));
    let start_time: Timestamp = link["startsAt"].as_str().unwrap().parse().unwrap();
    wait_until("the link starts", || {
        let request_time = Timestamp::now();
        let status = node.get("/soon").status;
        match status {
            404 => assert!(request_time < start_time, "a 404 at {request_time}"),
            _ => assert!(status == 302 && Timestamp::now() >= start_time, "{status}"),
        }
        status == 302
    });
}

#[test]
fn invalid_options_are_rejected() {
    let node = Node::builder().args(["--allow-scheme", "mailto"]).start();
    let mailto_url = "mailto:a@example.com";
    for (field, mut link) in [
        ("codeLength", json!({ "codeLength": 7 })),
        ("codeLength", json!({ "codeLength": 23 })),
        ("codeLength", json!({ "codeLength": 8, "alias": "a" })),
        ("status", json!({ "status": 303 })),
        ("maxClicks", json!({ "maxClicks": 0 })),
        ("password", json!({ "password": "" })),
        ("password", json!({ "password": "a".repeat(1025) })),
        ("startsAt", json!({ "startsAt": "2999-01-01" })),
        ("startsAt", json!({ "startsAt": "-002999-01-01T00:00:00Z" })),
        (
            "startsAt",
            json!({ "startsAt": "2999-01-01T00:00:00Z", "ttlSeconds": 60 }),
        ),
        ("domain", json!({ "domain": "other.example.com" })),
        (
            "forwardPath",
            json!({ "forwardPath": true, "url": mailto_url }),
        ),
        (
            "forwardPath",
            json!({ "forwardPath": true, "rules": [{ "url": mailto_url }] }),
        ),
        (
            "forwardPath",
            json!({ "forwardPath": true, "alias": "a/b/c/d/e" }),
        ),
    ] {
        if link["url"].is_null() {
            link["url"] = make_target("x").into();
        }
        assert_create_rejected(&node, &link, field);
    }
}
