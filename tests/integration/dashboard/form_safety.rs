//! In a browser, a form stores what was entered, stores it once, and keeps its input after an error.

use serde_json::json;

use super::browser_flows::sign_in;
use super::*;
use crate::support::{API_KEY, Browser};

const TARGET_URL: &str = "https://example.com/page";

fn start_node_with_link() -> Node {
    let node = Node::start();
    node.api_client()
        .create_link_with(&json!({ "url": TARGET_URL, "alias": "x" }));
    node
}

fn submit_field(browser: &Browser, selector: &str, text: &str) {
    browser
        .find_element(selector)
        .fill_text(&format!("{text}{}", Browser::ENTER));
}

#[test]
fn key_requires_owner_and_edit_keeps_manual_block() {
    let node = start_node_with_link();
    let admin = sign_in_client(&node, API_KEY);
    submit_form(&admin, "/admin/keys", &[("role", "write")]).expect_status(400);
    submit_form(
        &admin,
        "/admin/keys",
        &[("owner", "acme"), ("name", "Billing")],
    )
    .expect_status(200);
    submit_form(&admin, "/admin/link/block?code=x", &[("reason", "spam")]).expect_status(303);
    let browser = sign_in(&node, "/admin/keys");
    browser.find_element("[name=owner]:invalid");
    browser.find_element(".card > button").click();
    browser.wait_for_text("Revoke Billing");

    browser.open_page(node.address(), "/admin/link/edit?code=x");
    browser.wait_for_text("printed QR codes");
    submit_field(&browser, "[name=url]", "https://example.com/new");
    browser.find_element(".qr");
    assert_eq!(get_link(&node, "x")["url"], "https://example.com/new");
    node.get("/x").expect_status(410);
}

#[test]
fn rules_are_validated_and_stored_in_requested_order() {
    let node = Node::start();
    let [a, b, c] = ["a", "b", "c"].map(|path| format!("https://example.com/{path}"));
    let fields = [
        ("url", TARGET_URL),
        ("alias", "x"),
        ("rule.0.url.0", &a),
        ("rule.1.url.0", &b),
        ("rule.2.url.0", &c),
        ("rule.1.position", "1"),
        ("rule.2.position", "2"),
    ];
    submit_form(&sign_in_client(&node, API_KEY), "/admin", &fields).expect_status(303);
    assert_eq!(
        get_link(&node, "x")["rules"],
        json!([{ "url": b }, { "url": c }, { "url": a }])
    );

    let browser = sign_in(&node, "/admin/link/edit?code=x&tz=Asia/Tokyo");
    browser.find_element("[data-move=down]").click();
    submit_field(&browser, "[name='rule.0.languages']", "German");
    browser.wait_for_text("must be tags such as de");
    browser
        .find_element("[name='rule.0.languages']")
        .fill_text("de");
    submit_field(&browser, "[name='rule.0.url.0']", &format!("{c} 30 {a}"));
    browser.wait_for_text("contains a space");
    submit_field(&browser, "[name='rule.0.url.0']", &c);
    browser.wait_for_text(&format!("If language de: {c}"));
    let expected = json!([{ "url": c, "languages": ["de"] }, { "url": b }, { "url": a }]);
    assert_eq!(get_link(&node, "x")["rules"], expected);
    browser.find_element(".header a[href*=edit]").click();
    browser.wait_for_text("Times are in Asia/Tokyo");
}

#[test]
fn edit_survives_ended_session_and_rename() {
    let node = start_node_with_link();
    let browser = sign_in(&node, "/admin/link/edit?code=x");
    browser.run_script("return fetch('/admin/sign-out', { method: 'POST' }).then(() => null)");
    node.api_client()
        .patch("/api/v1/urls/x", &json!({ "alias": "y" }))
        .expect_status(200);
    submit_field(&browser, "[name=title]", "Kept");
    browser.wait_for_text("Your session has ended");
    browser.run_script(&format!(
        "const body = new URLSearchParams({{ key: '{API_KEY}' }});
         return fetch('/admin/sign-in', {{ method: 'POST', body }}).then(() => null)"
    ));
    browser.find_element(".primary").click();
    submit_field(&browser, "[name=currentCode]", "y");
    browser.find_element(".qr");
    assert_eq!(get_link(&node, "y")["title"], "Kept");
}

#[test]
fn domain_forms_write_only_changed_fields() {
    let node = Node::start();
    let admin = sign_in_client(&node, API_KEY);
    submit_form(&admin, "/admin/domains", &[("host", "go.example.org")]).expect_status(303);
    let browser = sign_in(&node, "/admin/domains");
    let fields = [("edited", "go.example.org"), ("notFoundUrl", TARGET_URL)];
    submit_form(&admin, "/admin/domains/edit", &fields).expect_status(303);
    submit_field(&browser, "section [name=rootUrl]", "no scheme");
    browser.find_element("section .alert");
    submit_field(
        &browser,
        "section [name=rootUrl]",
        "https://example.com/root",
    );
    browser.find_element(&format!("section [name=notFoundUrl][value='{TARGET_URL}']"));

    for note in ["First note", ""] {
        submit_form(
            &admin,
            "/admin/safety",
            &[("host", "bad.example"), ("note", note)],
        )
        .expect_status(303);
    }
    assert!(
        admin
            .get("/admin/safety?show=domains")
            .text()
            .contains("First note")
    );
}

#[test]
fn second_submission_and_reload_repeat_no_action() {
    let node = start_node_with_link();
    let browser = sign_in(&node, "/admin");
    browser.find_element("[name=url]").fill_text(TARGET_URL);
    let cancelled_flags = browser.run_script(
        "const flags = [];
         addEventListener('submit', (event) => flags.push(event.defaultPrevented));
         const button = document.querySelector('.shorten .primary');
         button.click(); button.click();
         return flags",
    );
    assert_eq!(cancelled_flags, json!([false, true]));
    browser.find_element(".result");
    assert_eq!(browser.find_elements(".card").len(), 2);

    browser.open_page(node.address(), "/admin/keys/revoke");
    browser.wait_for_text("No stored keys");

    browser.open_page(node.address(), "/x+?ref=mail");
    browser.find_element(".go[href='./x?ref=mail']");
    browser.find_element("summary").click();
    browser.find_element("select:invalid [value=spam]").click();
    browser.find_element("form button").click();
    browser.wait_for_text("Thank you");
    assert!(browser.current_url().ends_with("/x+?report-sent"));
}
