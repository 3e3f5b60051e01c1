//! Dashboard flows in a browser. Each ends by asserting an empty console, which also shows that the
//! Content Security Policy blocked nothing.

use std::fs;

use serde_json::json;

use super::*;
use crate::support::{API_KEY, Browser, Sandbox, wait_until};

const TARGET_URL: &str = "https://example.com/a/long/page";
/// The WebDriver code point of the Control key.
const CONTROL_KEY: char = '\u{e009}';

pub(super) fn sign_in(node: &Node, path: &str) -> Browser {
    let browser = Browser::start();
    browser.set_viewport(1280, 1600);
    browser.open_page(node.address(), path);
    (browser.find_element("[name=key]")).fill_text(&format!("{API_KEY}{}", Browser::ENTER));
    browser.find_element(".sidebar");
    browser
}

fn type_into_focused(browser: &Browser, field: &str, text: &str) {
    browser.find_element(&format!("{field}:focus"));
    browser.press_keys(text.chars().chain([Browser::ENTER]));
}

#[track_caller]
pub(super) fn assert_no_console_errors(browser: &Browser) {
    assert_eq!(browser.take_console_errors(), [""; 0]);
}

#[test]
fn link_is_shortened_copied_searched_edited_disabled_and_deleted() {
    let node = Node::start();
    let browser = sign_in(&node, "/admin");
    browser.wait_for_text("No links yet");

    type_into_focused(&browser, "[name=url]", TARGET_URL);
    type_into_focused(&browser, "[data-copy]", "");
    browser.wait_for_text("Copied.");
    let short_url = browser.find_element(".result").get_property("value");
    let field = browser.find_element("[name=url]");
    field.fill_text(&format!("{CONTROL_KEY}v"));
    assert_eq!(field.get_property("value"), short_url);
    let code = short_url.as_str().unwrap().rsplit('/').next().unwrap();
    assert_eq!(node.get(&format!("/{code}")).location(), Some(TARGET_URL));

    field.fill_text("https://example.org/");
    browser.find_element(".shorten summary").click();
    browser.find_element("[name=alias]").fill_text("docs/intro");
    browser.find_element(".disclosure .primary").click();
    browser.wait_for_text("docs/intro");
    type_into_focused(&browser, "[data-copy]", "/intro");
    wait_until("one link is found", || {
        browser.find_elements(".card").len() == 1
    });

    browser.find_element(".card summary").click();
    let cookies = browser.run_script("return document.cookie");
    assert!(cookies.as_str().unwrap().starts_with("carom_zone="));
    browser.run_script("document.cookie = 'carom_zone=Asia/Kolkata; Path=/admin'");
    browser.find_element(".menu-items a").click();
    browser.wait_for_text("Times are in Asia/Kolkata");
    browser.run_script("document.querySelector('[name=expiresAt]').value = '2040-01-01T12:00'");
    browser.find_element("[name=alias]").fill_text("app");
    browser
        .find_element("[name=tags]")
        .fill_text("<b>one</b>, two");
    browser.find_element(".rule summary").click();
    for (name, value) in [
        ("url.0", "https://example.org/a"),
        ("weight.0", "3"),
        ("url.1", "https://example.org/b"),
        ("weight.1", "1"),
    ] {
        browser
            .find_element(&format!("[name='rule.0.{name}']"))
            .fill_text(value);
    }
    browser.find_element("[value=ios]").click();
    browser
        .find_element("[name='rule.0.countries']")
        .fill_text("de, at");
    browser.find_element(".rule:last-child summary").click();
    browser
        .find_element("[name='rule.1.url.0']")
        .fill_text(TARGET_URL);
    browser.find_element(".sticky .primary").click();
    browser.wait_for_text("<b>one</b>");
    let saved_link = get_link(&node, "app");
    assert_eq!(saved_link["expiresAt"], "2040-01-01T06:30:00Z");
    assert_eq!(saved_link["tags"], json!(["<b>one</b>", "two"]));
    let make_split_entry =
        |weight, page| json!({ "weight": weight, "url": format!("https://example.org/{page}") });
    let split = [make_split_entry(3, "a"), make_split_entry(1, "b")];
    let rule = json!({ "systems": ["ios"], "countries": ["DE", "AT"], "split": split });
    assert_eq!(saved_link["rules"], json!([rule, { "url": TARGET_URL }]));
    wait_until("the QR code is drawn", || {
        browser.find_element(".qr img").get_property("naturalWidth") != 0
    });

    browser.find_element(".header summary").click();
    browser.find_element("[formaction*=disable]").click();
    browser.wait_for_text("The link is disabled.");
    node.get("/app").expect_status(410);
    browser.find_element(".header summary").click();
    browser
        .find_element(".menu-items [popovertarget^=delete]")
        .click();
    browser.find_element(":popover-open .danger").click();
    browser.wait_for_text("The link is deleted.");
    assert_eq!(browser.find_elements(".card").len(), 1);

    wait_until("the click is charted", || {
        browser.open_page(node.address(), &format!("/admin/link?code={code}&days=1"));
        browser.page_text().contains("Referrers")
    });
    browser.find_element(".current-user button").click();
    browser.wait_for_text("You are signed out.");
    assert_no_console_errors(&browser);
}

#[test]
fn expired_url_is_set_on_create_and_shown() {
    let node = Node::start();
    let browser = sign_in(&node, "/admin");
    browser
        .find_element("[name=url]")
        .fill_text("https://example.org/");
    browser.find_element(".shorten summary").click();
    browser.find_element("[name=alias]").fill_text("offer");
    browser
        .find_element("[name=expiredUrl]")
        .fill_text(TARGET_URL);
    browser.find_element(".disclosure .primary").click();
    browser.find_element(".result");
    assert_eq!(get_link(&node, "offer")["expiredUrl"], TARGET_URL);
    let link_page = browser.run_script(
        "return document.querySelector('.card a[href^=\"/admin\"]').getAttribute('href')",
    );
    browser.open_page(node.address(), link_page.as_str().unwrap());
    browser.wait_for_text(TARGET_URL);
    assert_no_console_errors(&browser);
}

#[test]
fn file_is_validated_imported_and_exported() {
    let (node, sandbox) = (Node::start(), Sandbox::default());
    let file = sandbox.path("links.csv");
    fs::write(
        &file,
        format!("code,url\ngood,{TARGET_URL}\nbad,no scheme\n"),
    )
    .unwrap();
    let browser = sign_in(&node, "/admin/files");
    browser
        .find_element("[type=file]")
        .fill_text(file.to_str().unwrap());

    browser.find_element("[name=dryRun]").click();
    browser.wait_for_text("Dry run: nothing was stored");
    assert!(
        browser
            .find_element("#import-result tbody tr")
            .text()
            .starts_with('3')
    );
    node.get("/good").expect_status(404);

    browser.find_element("#import .primary").click();
    browser.wait_for_text("The import is done");
    assert_eq!(node.get("/good").location(), Some(TARGET_URL));
    let export =
        browser.run_script("return fetch('/admin/files/export?format=csv').then(it => it.text())");
    assert!(export.as_str().unwrap().contains("\ngood,"));
    assert_no_console_errors(&browser);
}

#[test]
fn admin_monitors_node_and_manages_keys_domains_and_reports() {
    let node = Node::start();
    node.api_client()
        .create_link_with(&json!({ "url": TARGET_URL, "alias": "x" }));
    let browser = sign_in(&node, "/admin/live");
    node.get("/x").expect_status(302);
    wait_until("the page refreshes and shows the request", || {
        browser.run_script("return document.querySelectorAll('.lines path[d^=M]').length") != 0
    });

    browser.find_element("nav [href$=keys]").click();
    browser.find_element("[name=owner]").fill_text("acme");
    browser.find_element(".inline-form .primary").click();
    let key = browser.find_element(".result").get_property("value");
    let acme_client = node.anonymous_client().with_api_key(key.as_str().unwrap());
    acme_client.get("/api/v1/me").expect_status(200);
    browser.find_element(".card > button").click();
    browser.find_element(":popover-open .danger").click();
    browser.wait_for_text("The key is revoked.");
    acme_client.get("/api/v1/me").expect_status(401);

    browser.find_element("nav [href$=domains]").click();
    browser
        .find_element("[name=host]")
        .fill_text("go.example.com");
    browser.find_element(".inline-form .primary").click();
    browser.wait_for_text("The domain is added.");
    (browser.find_element("section [name=rootUrl]"))
        .fill_text(&format!("{TARGET_URL}{}", Browser::ENTER));
    browser.wait_for_text("Your changes are saved.");
    let root_response = node
        .public_client()
        .with_header("Host", "go.example.com")
        .get("/");
    assert_eq!(root_response.location(), Some(TARGET_URL));

    submit_form(&node.public_client(), "/x+", &[("category", "spam")]).expect_status(200);
    browser.find_element("nav [href$=safety]").click();
    browser.find_element(".flags [popovertarget]").click();
    type_into_focused(&browser, "[name=reason]", "It is spam");
    browser.wait_for_text("The link is blocked.");
    node.get("/x").expect_status(410);
    browser.find_element(".flags [formaction*=dismiss]").click();
    browser.wait_for_text("No reported links");
    browser.find_element(".tabs [href$=blocked]").click();
    browser.find_element(".flags [formaction*=unblock]").click();
    browser.wait_for_text("No blocked links");
    node.get("/x").expect_status(302);

    browser.set_viewport(360, 700);
    for path in ["", "/link?code=x", "/link/edit?code=x", "/live", "/domains"] {
        browser.open_page(node.address(), &format!("/admin{path}"));
        let width = browser.run_script("return document.documentElement.scrollWidth");
        assert!(width.as_u64().unwrap() <= 360, "{path} is {width} wide");
    }
    assert_no_console_errors(&browser);
}

#[test]
fn anonymous_client_shortens_url_on_public_root_page() {
    let node = Node::builder().args(["--public"]).start();
    let browser = Browser::start();
    browser.open_page(node.address(), "/");
    type_into_focused(&browser, "[name=url]", TARGET_URL);
    type_into_focused(&browser, "[data-copy]", "");
    browser.wait_for_text("Copied.");
    let short_url = browser.find_element(".result").get_property("value");
    let code = short_url.as_str().unwrap().rsplit('/').next().unwrap();
    assert_eq!(get_link(&node, code)["owner"], "anonymous");
    assert_no_console_errors(&browser);
}
