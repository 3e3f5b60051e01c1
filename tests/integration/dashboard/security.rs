use serde_json::json;

use super::*;
use crate::support::{API_KEY, Backend, Postgres, wait_until};

on_both_backends!(session_ends_on_sign_out_key_revocation_or_suspension);

const TARGET_URL: &str = "https://example.com/page";
const XSS_PAYLOAD: &str = r#""><script>alert(1)</script>'<img src=x>"#;
const ADMIN_PAGES: [&str; 7] = [
    "/admin/live",
    "/admin/keys",
    "/admin/domains",
    "/admin/safety",
    "/admin/safety?show=blocked",
    "/admin/safety?show=broken",
    "/admin/safety?show=domains",
];

#[track_caller]
pub(super) fn is_signed_in(client: &HttpClient) -> bool {
    let response = client.get("/admin");
    assert!(response.status == 200 || response.location() == Some(SIGN_IN_PATH));
    response.status == 200
}

fn session_ends_on_sign_out_key_revocation_or_suspension(backend: &Backend) {
    let node = backend.start_node();
    let [first_key, second_key] = [(); 2].map(|()| issue_key(&node, "acme", "write"));
    let [signed_out_client, revoked_client, suspended_client] =
        [&first_key, &first_key, &second_key].map(|key| sign_in_client(&node, get_secret(key)));

    submit_form(&signed_out_client, "/admin/sign-out", &[]).expect_status(303);
    assert!(!is_signed_in(&signed_out_client) && is_signed_in(&revoked_client));

    let key_path = format!("/api/v1/keys/{}", first_key["id"].as_str().unwrap());
    node.api_client().delete(&key_path).expect_status(204);
    assert!(!is_signed_in(&revoked_client) && is_signed_in(&suspended_client));

    for is_suspended in [true, false] {
        let patch = json!({ "suspended": is_suspended });
        node.api_client()
            .patch("/api/v1/owners/acme", &patch)
            .expect_status(200);
        assert!(!is_signed_in(&suspended_client));
    }
}

#[test]
fn session_is_valid_on_every_node_until_expiry_and_during_outage() {
    let mut postgres = Postgres::start();
    let start_node = || {
        Node::builder()
            .args(["--database", &postgres.url()])
            .start()
    };
    let (first_node, second_node) = (start_node(), start_node());
    let key = issue_key(&first_node, "acme", "read");
    let make_second_node_client = |key| {
        make_same_origin_client(&second_node)
            .with_header("Cookie", &get_session_cookie(&first_node, key))
    };
    let [signed_out_client, expiring_client] = [get_secret(&key); 2].map(make_second_node_client);
    assert!(is_signed_in(&signed_out_client) && is_signed_in(&expiring_client));

    let first_node_client = sign_in_client(&first_node, get_secret(&key));
    submit_form(&signed_out_client, "/admin/sign-out", &[]).expect_status(303);
    postgres.execute("UPDATE carom.sign_ins SET expires_at = 1");
    issue_key(&second_node, "acme", "read");
    assert!(!is_signed_in(&expiring_client));
    wait_until("the first node rejects the expired session", || {
        !is_signed_in(&first_node_client)
    });

    let admin = make_second_node_client(API_KEY);
    assert!(is_signed_in(&admin));
    postgres.kill();
    wait_until("the live page reports that the database is down", || {
        admin
            .get("/admin/live")
            .expect_status(200)
            .text()
            .contains("Down")
    });
    let page = admin.get("/admin/keys").expect_status(503);
    assert!(page.text().contains("This cannot be done right now"));
}

#[test]
fn session_cookie_is_http_only_same_site_and_not_api_key() {
    let node = Node::start();
    let get_set_cookie = |scheme: &str| {
        let origin = format!("{scheme}://{}", node.address());
        let client = node.anonymous_client().with_header("Origin", &origin);
        let fields = [("key", API_KEY), ("back", "//example.org/admin")];
        let response = submit_form(&client, SIGN_IN_PATH, &fields).expect_status(303);
        assert_eq!(response.location(), Some("/admin"));
        response.header("set-cookie").unwrap().to_owned()
    };
    let [http_cookie, https_cookie] = ["http", "https"].map(get_set_cookie);
    assert!(http_cookie.ends_with("; Path=/admin; Max-Age=604800; HttpOnly; SameSite=Lax"));
    assert!(https_cookie.ends_with("; HttpOnly; SameSite=Lax; Secure"));
    assert!(!http_cookie.contains(API_KEY));

    let token = http_cookie.split(['=', ';']).nth(1).unwrap();
    (node
        .anonymous_client()
        .with_api_key(token)
        .get("/api/v1/urls"))
    .expect_status(401);
    (sign_in_client(&node, API_KEY).get("/api/v1/urls")).expect_status(401);
}

#[test]
fn failed_sign_ins_are_rate_limited_without_blocking_valid_key() {
    let flags = ["--rate-capacity", "2", "--rate-refill", "0.01"];
    let node = Node::builder().args(flags).start();
    let try_sign_in = |key| {
        submit_form(
            &make_same_origin_client(&node),
            SIGN_IN_PATH,
            &[("key", key)],
        )
    };
    assert!(
        try_sign_in("wrong")
            .expect_status(403)
            .text()
            .contains("not known")
    );
    try_sign_in("").expect_status(403);
    assert!(
        try_sign_in("wrong")
            .expect_status(429)
            .header("retry-after")
            .is_some()
    );
    try_sign_in(API_KEY).expect_status(303);
}

#[test]
fn cross_site_form_submissions_are_rejected() {
    let node = Node::builder().args(["--public"]).start();
    let code = node.create_link(TARGET_URL);
    let cookie_client =
        (node.anonymous_client()).with_header("Cookie", &get_session_cookie(&node, API_KEY));
    let delete_path = format!("/admin/link/delete?code={code}");
    for (header, value) in [
        ("Origin", "https://example.org"),
        ("Origin", "http://127.0.0.1:1"),
        ("Origin", "null"),
        ("Sec-Fetch-Site", "cross-site"),
        ("Sec-Fetch-Site", "same-site"),
    ] {
        for path in [&delete_path, "/admin", "/admin/keys", SIGN_IN_PATH, "/"] {
            let fields = [("key", API_KEY), ("url", TARGET_URL)];
            submit_form(&cookie_client.with_header(header, value), path, &fields)
                .expect_status(403);
        }
    }
    submit_form(&cookie_client, &delete_path, &[]).expect_status(403);
    cookie_client.get(&delete_path).expect_status(303);
    node.get(&format!("/{code}")).expect_status(302);

    let same_origin_client = cookie_client.with_header("Sec-Fetch-Site", "same-origin");
    submit_form(&same_origin_client, &delete_path, &[]).expect_status(303);
    node.get(&format!("/{code}")).expect_status(410);
}

#[test]
fn owner_accesses_only_own_links() {
    let node = Node::start();
    let [acme_key, other_key] = ["acme", "other"].map(|owner| issue_key(&node, owner, "write"));
    let acme_link = json!({ "url": "https://example.com/secret", "alias": "x", "tags": ["t"] });
    node.anonymous_client()
        .with_api_key(get_secret(&acme_key))
        .create_link_with(&acme_link);
    node.get("/x").expect_status(302);
    let [acme_client, other_client] =
        [acme_key, other_key].map(|key| sign_in_client(&node, get_secret(&key)));
    wait_until("the click is counted", || {
        acme_client
            .get("/admin/analytics")
            .text()
            .contains("com/secret")
    });

    let list_paths = [
        "?made=x",
        "?q=secre",
        "?tag=t",
        "/analytics",
        "/files/export",
    ];
    for path in list_paths.map(|path| format!("/admin{path}")) {
        assert!(
            acme_client
                .get(&path)
                .expect_status(200)
                .text()
                .contains("com/secret")
        );
        let page = other_client.get(&path).expect_status(200).text();
        assert!(!page.contains("com/secret") && !page.contains("code=x"));
    }
    for path in ["", "/analytics", "/files/export"] {
        other_client
            .get(&format!("/admin{path}?owner=acme"))
            .expect_status(403);
    }
    for path in ["", "/edit", "/qr"] {
        other_client
            .get(&format!("/admin/link{path}?code=x"))
            .expect_status(404);
    }
    for action in ["edit", "disable", "delete"] {
        let path = format!("/admin/link/{action}?code=x");
        submit_form(&other_client, &path, &[("url", TARGET_URL)]).expect_status(404);
    }
    for path in ADMIN_PAGES {
        other_client.get(path).expect_status(403);
    }
    submit_form(&acme_client, "/admin/keys", &[("role", "admin")]).expect_status(403);
    assert_eq!(node.get("/x").location(), acme_link["url"].as_str());
}

#[test]
fn read_only_key_sees_no_write_forms() {
    let node = Node::start();
    let code = node.create_link(TARGET_URL);
    let reader = sign_in_client(&node, get_secret(&issue_key(&node, "admin", "read")));
    for path in [
        "/admin",
        &format!("/admin/link?code={code}"),
        "/admin/files",
    ] {
        let page = reader.get(path).expect_status(200).text();
        let content = page.split_once("<main").unwrap().1;
        for control in ["method=\"post\" action", "formaction", "/edit", "popover"] {
            assert!(!content.contains(control), "{path} has {control}");
        }
        assert!(!page.contains("/admin/keys"));
    }
    submit_form(&reader, "/admin", &[("url", TARGET_URL)]).expect_status(403);
    submit_form(&reader, &format!("/admin/link/delete?code={code}"), &[]).expect_status(403);
}

#[test]
fn user_input_is_escaped_on_every_page() {
    let node = Node::start();
    let key = issue_key(&node, XSS_PAYLOAD, "admin");
    let api = node.anonymous_client().with_api_key(get_secret(&key));
    api.create_link_with(
        &json!({ "url": TARGET_URL, "alias": "x", "title": XSS_PAYLOAD, "tags": [XSS_PAYLOAD] }),
    );
    node.get("/x").expect_status(302);
    let report = [("category", "other"), ("details", XSS_PAYLOAD)];
    submit_form(&node.public_client(), "/x+", &report).expect_status(200);
    let admin = sign_in_client(&node, API_KEY);
    submit_form(
        &admin,
        "/admin/link/block?code=x",
        &[("reason", XSS_PAYLOAD)],
    )
    .expect_status(303);
    let domain = [("host", "bad.example"), ("note", XSS_PAYLOAD)];
    submit_form(&admin, "/admin/safety", &domain).expect_status(303);
    wait_until("the click is counted", || {
        admin.get("/admin/analytics").text().contains("Top links")
    });

    let encode_payload = |name| serde_urlencoded::to_string([(name, XSS_PAYLOAD)]).unwrap();
    for response in [
        admin.get("/admin"),
        admin.get(&format!(
            "/admin?{}&{}",
            encode_payload("q"),
            encode_payload("tag")
        )),
        admin.get(&format!("/admin?{}", encode_payload("state"))),
        admin.get("/admin/link?code=x"),
        admin.get("/admin/link/edit?code=x"),
        admin.get("/admin/analytics"),
        admin.get(&format!("/admin/analytics?{}", encode_payload("from"))),
        admin.get("/admin/keys"),
        admin.get("/admin/safety"),
        admin.get("/admin/safety?show=domains"),
        submit_form(
            &admin,
            "/admin",
            &[("url", XSS_PAYLOAD), ("title", XSS_PAYLOAD)],
        ),
        (node.anonymous_client()).get(&format!("{SIGN_IN_PATH}?{}", encode_payload("back"))),
    ] {
        let page = response.text();
        assert!(page.contains("&#60;script&#62;alert"), "{page}");
        assert!(!page.contains("<script>") && !page.contains("<img src=x"));
        let policy = response.header("content-security-policy").unwrap();
        assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"));
    }
}

#[test]
fn save_updates_only_edited_fields() {
    let node = Node::start();
    let rules =
        json!([{ "from": "2031-01-01T00:00:07Z", "split": [{ "url": TARGET_URL, "weight": 3 }] }]);
    node.api_client().create_link_with(&json!({
        "url": TARGET_URL, "alias": "x", "tags": ["a, b", "c"], "expiresAt": "2031-01-01T12:00:59Z",
        "password": "sesame", "rules": rules, "status": 307, "forwardQuery": true,
    }));
    let admin = sign_in_client(&node, API_KEY);
    let page = admin.get("/admin/link/edit?code=x").text();
    let original_form = page.split_once(r#"name="was" value=""#).unwrap().1;
    let original_form = original_form
        .split_once('"')
        .unwrap()
        .0
        .replace("&#38;", "&");
    let concurrent_patch = json!({ "url": "https://example.com/moved" });
    let mut expected = (node.api_client().patch("/api/v1/urls/x", &concurrent_patch)).json();

    let mut fields: Vec<(String, String)> = serde_urlencoded::from_str(&original_form).unwrap();
    fields.extend([
        ("title".into(), "New".into()),
        ("was".into(), original_form),
    ]);
    let fields: Vec<_> = fields
        .iter()
        .map(|(name, value)| (&**name, &**value))
        .collect();
    submit_form(&admin, "/admin/link/edit?code=x", &fields).expect_status(303);
    expected["title"] = "New".into();
    expected["updatedAt"] = get_link(&node, "x")["updatedAt"].take();
    assert_eq!(get_link(&node, "x"), expected);

    let fields = [&fields[..], &[("rule.1.url.0", TARGET_URL)]].concat();
    submit_form(&admin, "/admin/link/edit?code=x", &fields).expect_status(303);
    assert_eq!(
        get_link(&node, "x")["rules"],
        json!([rules[0], { "url": TARGET_URL }])
    );
}

#[test]
fn dashboard_respects_admin_listener_and_node_role() {
    let flags = ["--admin-listen", "127.0.0.1:0", "--public"];
    let node = Node::builder().args(flags).start();
    assert!(is_signed_in(&sign_in_client(&node, API_KEY)));
    for path in ["/admin", SIGN_IN_PATH] {
        node.get(path).expect_status(404);
    }
    let form = node.get("/").expect_status(200).text();
    let style = form.split_once(r#"stylesheet" href=""#).unwrap().1;
    let style = style.split_once('"').unwrap().0.replace("&amp;", "&");
    let style = node.get(&format!("/{style}")).expect_status(200);
    assert_eq!(
        style.header("content-type"),
        Some("text/css; charset=utf-8")
    );

    let flags = ["--role", "redirect", "--public"];
    let node = Node::builder().args(flags).start();
    node.get("/admin").expect_status(404);
    assert!(!node.get("/").expect_status(200).text().contains("<form"));
    submit_form(&node.public_client(), "/", &[("url", TARGET_URL)]).expect_status(405);
}

#[test]
fn public_form_shares_api_validation_and_rate_limit() {
    let flags = ["--public", "--rate-capacity", "3", "--rate-refill", "0.01"];
    let node = Node::builder().args(flags).start();
    let shorten_url = |url| {
        submit_form(
            &node.public_client(),
            "/",
            &[("url", url), ("alias", "mine")],
        )
    };
    assert!(
        shorten_url(TARGET_URL)
            .expect_status(200)
            .text()
            .contains("Here is your")
    );
    node.get("/mine").expect_status(404);
    shorten_url("javascript:alert(1)").expect_status(400);
    let body = json!({ "url": TARGET_URL });
    node.anonymous_client()
        .post("/api/v1/urls", &body)
        .expect_status(200);
    assert!(
        shorten_url(TARGET_URL)
            .expect_status(429)
            .header("retry-after")
            .is_some()
    );

    let private_node = Node::start();
    assert!(
        !private_node
            .get("/")
            .expect_status(200)
            .text()
            .contains("<form")
    );
    submit_form(&private_node.public_client(), "/", &[("url", TARGET_URL)]).expect_status(405);
}

#[test]
fn rules_are_reordered_and_removed_and_rejected_form_keeps_input() {
    let node = Node::start();
    let admin = sign_in_client(&node, API_KEY);
    let mut fields = vec![
        ("url", TARGET_URL),
        ("alias", "x"),
        ("rule.0.url.0", "https://example.com/a"),
        ("rule.1.url.0", "https://example.com/b"),
        ("rule.1.remove", "on"),
        ("rule.2.position", "1"),
        ("rule.2.url.0", "example.com/c"),
    ];
    let page = submit_form(&admin, "/admin", &fields)
        .expect_status(400)
        .text();
    assert!(page.contains("Rule 1: the URL is missing its scheme"));
    assert!(page.contains(r#"value="example.com/c""#));

    fields[6].1 = "https://example.com/c";
    submit_form(&admin, "/admin", &fields).expect_status(303);
    let rules = [6, 2].map(|index| json!({ "url": fields[index].1 }));
    assert_eq!(get_link(&node, "x")["rules"], json!(rules));
}
