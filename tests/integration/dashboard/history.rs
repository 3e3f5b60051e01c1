//! The history, audit log and deleted links pages.

use serde_json::json;

use super::browser_flows::{assert_no_console_errors, sign_in};
use super::*;
use crate::support::Browser;
use crate::support::helpers::{assert_redirects_to, create_alias, make_link_path, make_target};

#[test]
fn edit_is_reverted_and_link_is_transferred_restored_and_purged() {
    let node = Node::start();
    let (api, path) = (node.api_client(), make_link_path("sale"));
    create_alias(&node, "sale");
    api.patch(
        &path,
        &json!({ "url": make_target("new"), "title": "<b>text</b>" }),
    )
    .expect_status(200);
    let browser = sign_in(&node, "/admin/audit");
    browser.find_element("a.name").click();
    browser.wait_for_text("History of sale");
    browser.wait_for_text("<b>text</b>");
    browser.save_screenshot("history");
    browser.find_element("[name=revision]").click();
    browser.wait_for_text("The edit is reverted.");
    assert_redirects_to(&node, "sale", &make_target("sale"));

    browser.open_page(node.address(), "/admin");
    browser.find_element(".card summary").click();
    browser
        .find_element(".menu-items [popovertarget^=transfer]")
        .click();
    browser
        .find_element(".dialog [name=owner]")
        .fill_text(&format!("bob{}", Browser::ENTER));
    browser.wait_for_text("The link is transferred.");
    assert_eq!(get_link(&node, "sale")["owner"], "bob");

    api.delete(&path).expect_status(204);
    browser.find_element("[href='/admin/deleted']").click();
    let restore_button = browser.find_element("[action*=restore] button");
    browser.save_screenshot("deleted-links");
    restore_button.click();
    browser.wait_for_text("The link is restored.");
    assert_redirects_to(&node, "sale", &make_target("sale"));

    api.delete(&path).expect_status(204);
    browser.open_page(node.address(), "/admin?state=deleted");
    browser.find_element(".card > .error").click();
    browser.find_element(".dialog .danger").click();
    browser.wait_for_text("No deleted links");
    assert_no_console_errors(&browser);
}

#[test]
fn pages_omit_links_of_other_owners() {
    let node = Node::start();
    create_alias(&node, "hidden");
    node.api_client()
        .delete(&make_link_path("hidden"))
        .expect_status(204);
    let client = sign_in_client(&node, get_secret(&issue_key(&node, "bob", "write")));
    for path in ["/admin/audit", "/admin/deleted"] {
        assert!(
            !client
                .get(path)
                .expect_status(200)
                .text()
                .contains("/hidden")
        );
    }
    client
        .get("/admin/link/history?code=hidden")
        .expect_status(404);
    for (action, expected_status) in [("restore", 404), ("purge", 404), ("transfer", 403)] {
        let path = format!("/admin/link/{action}?code=hidden");
        submit_form(&client, &path, &[("owner", "bob")]).expect_status(expected_status);
    }
}
