//! Search, pagination and the live page, in a browser.

use serde_json::json;

use super::browser_flows::sign_in;
use super::*;
use crate::support::{Backend, wait_until};

on_both_backends!(search_matches_short_url_tags_and_separate_words);

const TARGET_URL: &str = "https://example.com/page";

#[test]
fn live_page_is_stale_while_node_is_suspended() {
    let mut node = Node::start();
    let browser = sign_in(&node, "/admin/live");
    node.process().suspend();
    browser.wait_for_text("These figures are stale");
    node.process().resume();
    browser.find_element("#live:not(.stale)");
    assert!(!browser.page_text().contains("These figures are stale"));
}

fn search_matches_short_url_tags_and_separate_words(backend: &Backend) {
    let node = backend.start_node();
    let link =
        json!({ "url": TARGET_URL, "alias": "offer", "title": "Big red sale", "tags": ["Spring"] });
    node.api_client().create_link_with(&link);
    node.api_client()
        .create_link_with(&json!({ "url": TARGET_URL, "alias": "other", "title": "Big" }));
    let browser = sign_in(&node, "/admin");
    for text in [
        get_link(&node, "offer")["shortUrl"].as_str().unwrap(),
        "spring",
        "sale big",
    ] {
        let query = serde_urlencoded::to_string([("q", text)]).unwrap();
        browser.open_page(node.address(), &format!("/admin?{query}"));
        assert_eq!(browser.find_elements(".card").len(), 1, "{text}");
        assert!(
            browser
                .find_element(".card .name")
                .text()
                .ends_with("/offer")
        );
    }
    browser.open_page(node.address(), "/admin/analytics");
    browser.find_element("[name=tag]").click();
    browser.find_element("datalist [value=Spring]");
}

#[test]
fn list_keeps_scroll_position_and_has_previous_page() {
    let node = Node::start();
    for index in 0..51 {
        node.api_client()
            .create_link_with(&json!({ "url": TARGET_URL, "title": format!("Title {index}") }));
    }
    let browser = sign_in(&node, "/admin");
    browser.set_viewport(360, 700);
    browser.wait_for_text("Title 50");
    browser.find_element("[rel=next]").click();
    browser.find_element("[rel=prev]").click();
    browser.find_element("li:nth-child(30) summary").click();
    browser
        .find_element("li:nth-child(30) [formaction*=disable]")
        .click();
    browser.find_element("li:nth-child(30) [formaction*=enable]");
    wait_until("the scroll position is restored", || {
        browser.run_script("return scrollY > 1000") == true
    });
}
