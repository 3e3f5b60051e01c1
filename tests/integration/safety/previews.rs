//! The preview page `/{code}+`, and abuse reports submitted from it.

use serde_json::json;

use super::*;
use crate::support::helpers::*;
use crate::support::{Backend, Browser, MockServer};

on_both_backends!(reports_are_limited_listed_and_dismissed);

#[track_caller]
pub fn submit_report(client: &HttpClient, code: &str, form: &str) -> HttpResponse {
    let path = format!("/{code}+");
    client
        .send_request("POST", &path, Some(form.as_bytes()))
        .unwrap()
}

#[test]
fn preview_shows_active_targets_and_counts_no_click() {
    let node = Node::start();
    let rules = json!([
        { "devices": ["mobile"], "url": make_target("phone") },
        { "from": "2099-01-01T00:00:00Z", "url": make_target("launch") },
    ]);
    let link =
        json!({ "url": "https://bücher.example/?a=1&b='", "alias": "한/글", "rules": rules });
    node.api_client().create_link_with(&link);
    for (suffix, query) in [("+", ""), ("%2B", ""), ("+", "?utm_source=m")] {
        let page = node
            .get(&format!("/%ED%95%9C/%EA%B8%80{suffix}{query}"))
            .expect_status(200)
            .text();
        assert!(page.contains("<b>xn--bcher-kva.example</b>") && page.contains("/phone"));
        assert!(
            !page.contains("launch") && page.contains(&format!(r#"href="./%EA%B8%80{query}""#))
        );
    }
    let code = node.create_link(&make_target("plain"));
    node.get(&format!("/{code}+")).expect_status(200);
    assert_redirects_to(&node, &code, &make_target("plain"));
    wait_for_clicks(&node, &code, 1);
    node.get("/nothing+").expect_status(404);
}

#[test]
fn preview_hides_targets_of_restricted_links() {
    let node = Node::start();
    for (option, value, status) in [
        ("password", json!("sesame"), 200),
        ("maxClicks", json!(1), 200),
        ("confirm", json!(true), 200),
        ("startsAt", json!("2099-01-01T00:00:00Z"), 404),
        ("disabled", json!(true), 410),
    ] {
        let rules = json!([{ "devices": ["mobile"], "url": make_target("secret") }]);
        let link =
            json!({ "url": make_target("secret"), "alias": option, "rules": rules, option: value });
        node.api_client().create_link_with(&link);
        let page = node
            .get(&format!("/{option}+"))
            .expect_status(status)
            .text();
        assert!(!page.contains("example.com"), "{option}: {page}");
    }
    let response = node
        .public_client()
        .send_request("POST", "/maxClicks", Some(b""))
        .unwrap();
    assert_eq!(response.location(), Some(&*make_target("secret")));
}

#[test]
fn plus_suffix_in_forwarded_path_is_forwarded() {
    let node = Node::start();
    let link = json!({ "url": make_target("wiki"), "alias": "docs", "forwardPath": true });
    node.api_client().create_link_with(&link);
    assert_redirects_to(&node, "docs/c++", &make_target("wiki/c++"));
    assert_redirects_to(&node, "docs/c%2B", &make_target("wiki/c%2B"));
    node.get("/docs+").expect_status(200);
}

fn reports_are_limited_listed_and_dismissed(backend: &Backend) {
    let rate_limit_flags = ["--rate-capacity", "22", "--rate-refill", "0.0001"];
    let node = backend.node_builder().args(rate_limit_flags).start();
    let (api, owner_client, client) = (
        node.api_client(),
        create_owner_client(&node),
        node.public_client(),
    );
    let code = owner_client.create_link(&make_target("prize"));
    let flags_path = format!("{URLS_PATH}/{code}/flags");

    submit_report(&client, &code, "category=boring").expect_status(400);
    submit_report(
        &client,
        &code,
        &format!("category=spam&details={}", "x".repeat(401)),
    )
    .expect_status(400);
    let cross_site_client = client.with_header("Sec-Fetch-Site", "cross-site");
    submit_report(&cross_site_client, &code, "category=spam").expect_status(403);
    submit_report(&client, "nothing", "category=spam").expect_status(404);
    submit_report(&client, &code, "category=phishing&details=a%00%1B%0D%0Ab").expect_status(200);
    assert_eq!(
        list_links_in_state(&api, "reported"),
        [(code.clone(), "phishing: a b".into())]
    );
    for _ in 0..21 {
        submit_report(&client, &code, "category=spam").expect_status(200);
    }
    assert!(
        submit_report(&client, &code, "category=spam")
            .expect_status(429)
            .header("retry-after")
            .is_some()
    );
    assert_eq!(
        api.get(&flags_path).json()["flags"]
            .as_array()
            .unwrap()
            .len(),
        20
    );
    assert_redirects_to(&node, &code, &make_target("prize"));

    assert_eq!(owner_client.get(&flags_path).json(), json!({ "flags": [] }));
    owner_client
        .get(&format!("{URLS_PATH}?state=reported"))
        .expect_status(403);
    owner_client
        .delete(&format!("{URLS_PATH}/{code}/reports"))
        .expect_status(403);
    api.delete(&format!("{URLS_PATH}/{code}/reports"))
        .expect_status(204);
    assert_eq!(list_links_in_state(&api, "reported"), []);
}

#[test]
fn redirect_node_accepts_reports() {
    let backend = Backend::start_fleet();
    let (management_node, redirect_node) = (
        backend.start_node(),
        backend.node_builder().args(["--role", "redirect"]).start(),
    );
    let code = management_node.create_link(&make_target("prize"));
    submit_report(&redirect_node.public_client(), &code, "category=spam").expect_status(200);
    assert_eq!(
        list_links_in_state(&management_node.api_client(), "reported"),
        [(code, "spam".into())]
    );
}

#[test]
fn browser_previews_reports_and_opens_link() {
    let (node, application, browser) = (Node::start(), MockServer::start(), Browser::start());
    let url = application.url(&format!("/page?q=<b>&lt;&long={}", "x".repeat(150)));
    let link = node
        .api_client()
        .post(URLS_PATH, &json!({ "url": url, "alias": "a" }))
        .json();

    browser.open_page(node.address(), "/a+");
    assert_eq!(browser.find_element("code").text(), link["url"]);
    browser.save_screenshot("preview");
    browser.set_viewport(360, 720);
    browser.set_dark_mode(true);
    browser.find_element("summary").click();
    browser.find_element("[value=malware]").click();
    browser
        .find_element("textarea")
        .fill_text("<script>böse & 100%");
    assert_eq!(
        browser.run_script("return document.documentElement.scrollWidth <= innerWidth"),
        true
    );
    browser.save_screenshot("report");
    browser.find_element("button").click();
    browser.wait_for_text("Thank you");
    assert_eq!(
        list_links_in_state(&node.api_client(), "reported")[0].1,
        "malware: <script>böse & 100%"
    );

    browser.open_page(node.address(), "/a+");
    assert_eq!(browser.take_console_errors(), [""; 0]);
    browser.find_element("a").click();
    browser.wait_for_text(r#""method":"GET""#);
    send_put(
        &node.api_client(),
        &format!("{URLS_PATH}/a/block"),
        &json!({ "reason": "malware" }),
    )
    .expect_status(200);
    browser.open_page(node.address(), "/a");
    browser.wait_for_text("Warning");
    browser.save_screenshot("blocked");
}
