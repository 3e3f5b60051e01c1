//! A domain's pages: its redirect map, misses and files.

use std::collections::BTreeSet;

use super::browser_flows::{assert_no_console_errors, sign_in};
use super::*;
use crate::support::helpers::execute_sql;
use crate::support::{API_KEY, Backend, Browser, Sandbox, wait_until};

const HOST: &str = "www.example.org";
const TABS: [&str; 5] = ["rules", "upload", "versions", "misses", "files"];
const FIRST_LIST: &str = "/about /company 301\n/pricing /plans 301\n/retired /archive 302\n";
const SECOND_LIST: &str =
    "/about /company 301\n/pricing /store 302\n/blog/* https://blog.example.com/:splat 301\n";

fn make_page_path(page: &str) -> String {
    format!("/admin/domains/{page}?host={HOST}")
}

fn start_node_with_domain() -> (Node, HttpClient) {
    let node = Node::start();
    (node
        .api_client()
        .post("/api/v1/domains", &json!({ "host": HOST })))
    .expect_status(201);
    let visitor = node.public_client().with_header("Host", HOST);
    (node, visitor)
}

fn apply_list(node: &Node, list: &str) {
    let path = format!("/api/v1/domains/{HOST}/redirects?format=netlify");
    let response = node
        .api_client()
        .send_request("PUT", &path, Some(list.as_bytes()));
    response.unwrap().expect_status(200);
}

fn select_file(browser: &Browser, sandbox: &Sandbox, name: &str, content: &str) {
    let path = sandbox.write_file(name, content);
    browser
        .find_element("[type=file]")
        .fill_text(path.to_str().unwrap());
}

/// Returns the text of each element that matches `selector`, with whitespace collapsed.
fn get_texts(browser: &Browser, selector: &str) -> Vec<String> {
    let elements = browser.find_elements(selector);
    (elements.iter())
        .map(|element| Vec::from_iter(element.text().split_whitespace()).join(" "))
        .collect()
}

/// Saves a screenshot at desktop width and one at phone width, where the page must not overflow.
fn check_layout(browser: &Browser, name: &str) {
    browser.set_viewport(360, 1400);
    browser.save_screenshot(&format!("domain-{name}-phone"));
    let width = browser.run_script("return document.documentElement.scrollWidth");
    assert!(width.as_u64().unwrap() <= 360, "{name} is {width} wide");
    browser.set_viewport(1280, 1000);
    browser.save_screenshot(&format!("domain-{name}"));
}

#[test]
fn map_is_uploaded_reviewed_applied_and_rolled_back() {
    let ((node, visitor), sandbox) = (start_node_with_domain(), Sandbox::default());
    let browser = sign_in(&node, "/admin/domains");
    browser.find_element("[href*='/rules']").click();
    browser.find_element(".empty .button").click();
    select_file(&browser, &sandbox, "first", FIRST_LIST);
    browser.find_element("#import .primary").click();
    browser.wait_for_text("Not applied yet");
    visitor.get("/pricing").expect_status(404);
    browser.find_element("[name=reviewToken]").click();
    browser.wait_for_text("Version 1 is active");
    assert_eq!(visitor.get("/pricing").location(), Some("/plans"));

    select_file(
        &browser,
        &sandbox,
        "invalid",
        &format!("{SECOND_LIST}/loop /loop 301!\n"),
    );
    browser.find_element("#import .primary").click();
    browser.wait_for_text("The file cannot be applied");
    assert!(get_texts(&browser, "[aria-label=Diagnostics] tbody tr")[0].starts_with("Error 4 "));
    assert!(browser.find_elements("[name=reviewToken]").is_empty());
    browser.find_element("[name=skipInvalid]").click();
    browser.find_element("#import .primary").click();
    browser.wait_for_text("Not applied yet");
    assert_eq!(
        get_texts(&browser, "[aria-label=Changes] tbody tr"),
        [
            "Removed 3 /retired 302 /archive",
            "Before 2 /pricing 301 /plans",
            "After 2 /pricing 302 /store",
            "Added 3 /blog/* 301 https://blog.example.com/:splat",
        ]
    );
    check_layout(&browser, "upload");

    select_file(&browser, &sandbox, "second", SECOND_LIST);
    browser.find_element("[name=reviewToken]").click();
    browser.wait_for_text("changed after the review");
    assert_eq!(visitor.get("/pricing").location(), Some("/plans"));
    browser.find_element("[name=reviewToken]").click();
    browser.wait_for_text("Version 2 is active");
    assert_eq!(visitor.get("/pricing").location(), Some("/store"));

    browser.find_element(".tabs [href*=versions]").click();
    browser.wait_for_text("Roll back");
    check_layout(&browser, "versions");
    browser.find_element(".card > button").click();
    browser.find_element(":popover-open .danger").click();
    browser.wait_for_text("The version is active.");
    assert_eq!(visitor.get("/pricing").location(), Some("/plans"));
    assert_no_console_errors(&browser);

    browser.find_element(".tabs [href*=upload]").click();
    select_file(&browser, &sandbox, "empty", "");
    browser.find_element("#import .primary").click();
    wait_until("the error is beside the file field", || {
        browser
            .find_element("#file-error")
            .text()
            .starts_with("The file ")
    });
    select_file(&browser, &sandbox, "second", SECOND_LIST);
    browser.find_element("#import .primary").click();
    browser.wait_for_text("Not applied yet");
    assert_eq!(browser.find_element("#file-error").text(), "");
    apply_list(&node, "/pricing /concurrent\n");
    browser.find_element("[name=reviewToken]").click();
    browser.wait_for_text("The map has changed since the review");
    assert_eq!(visitor.get("/pricing").location(), Some("/concurrent"));
}

#[test]
fn rules_are_paged_and_searched_with_hits_and_misses() {
    let (node, visitor) = start_node_with_domain();
    let generated_rules =
        (0..60).map(|index| format!("/docs/{index}.html https://docs.example.com/{index}\n"));
    apply_list(
        &node,
        &(FIRST_LIST.to_owned() + &String::from_iter(generated_rules)),
    );
    for _ in 0..2 {
        visitor.get("/pricing").expect_status(301);
        let referred_visitor = visitor.with_header("Referer", "https://news.example.net/a");
        referred_visitor.get("/old-page").expect_status(404);
    }
    let browser = sign_in(&node, &make_page_path("rules"));
    wait_until("the hits are listed", || {
        browser.open_page(node.address(), &make_page_path("rules"));
        get_texts(&browser, "tbody tr:nth-child(2)")[0].starts_with("2 /pricing 301 /plans 2 ")
    });
    assert_eq!(
        get_texts(&browser, "tbody tr:first-child"),
        ["1 /about 301 /company 0 Never"]
    );
    check_layout(&browser, "rules");
    browser.find_element("[rel=next]").click();
    browser.wait_for_text("First page");
    assert_eq!(browser.find_elements("tbody tr").len(), 13);
    (browser.find_element("[name=q]")).fill_text(&format!("PLANS{}", Browser::ENTER));
    browser.wait_for_text("/pricing");
    assert_eq!(browser.find_elements("tbody tr").len(), 1);

    for (name, path) in [
        ("misses", &*make_page_path("misses")),
        ("all-misses", "/admin/domains/misses"),
    ] {
        wait_until("the miss is listed", || {
            browser.open_page(node.address(), path);
            (get_texts(&browser, "tbody tr").iter())
                .any(|row| row.contains("/old-page 2 ") && row.ends_with("news.example.net"))
        });
        check_layout(&browser, name);
    }
    assert_no_console_errors(&browser);
}

#[test]
fn file_is_stored_served_without_scripts_and_removed() {
    let (node, sandbox) = (Node::start(), Sandbox::default());
    let domain = json!({ "host": "127.0.0.1" });
    node.api_client()
        .post("/api/v1/domains", &domain)
        .expect_status(201);
    let page_path = "/admin/domains/files?host=127.0.0.1";
    let browser = sign_in(&node, page_path);
    let content = "<p>static</p><script>document.body.textContent = 'scripted'</script>";
    let submit_file = |field, value| {
        select_file(&browser, &sandbox, "page", content);
        browser.find_element(field).fill_text(value);
        browser.find_element(".editor .primary").click();
    };
    submit_file("[name=path]", ".well-known/page");
    browser.find_element("[name=contentType][aria-invalid]");
    assert!(
        browser
            .find_element("#contentType-error")
            .text()
            .starts_with("The content type is required")
    );
    check_layout(&browser, "files-error");
    submit_file("[name=contentType]", "text/html");
    browser.wait_for_text("The file is stored.");
    check_layout(&browser, "files");

    browser.open_page(node.address(), "/.well-known/page");
    assert_eq!(browser.page_text(), "static");
    assert_eq!(browser.run_script("return origin"), "null");

    browser.open_page(node.address(), page_path);
    browser.find_element(".card > button").click();
    browser.find_element(":popover-open .danger").click();
    browser.wait_for_text("The file is removed.");
    node.get("/.well-known/page").expect_status(404);
}

#[test]
fn pages_require_admin_same_origin_and_current_version() {
    let (node, visitor) = start_node_with_domain();
    apply_list(&node, FIRST_LIST);
    apply_list(&node, "/pricing /second\n/<b> /x\n");
    let admin = sign_in_client(&node, API_KEY);
    let writer = sign_in_client(&node, get_secret(&issue_key(&node, "acme", "write")));
    for tab in TABS {
        writer.get(&make_page_path(tab)).expect_status(403);
        let page = admin.get(&make_page_path(tab)).expect_status(200);
        assert!(!page.text().contains("/<b>"), "{tab}");
        admin
            .get(&format!("/admin/domains/{tab}?host=other.example"))
            .expect_status(404);
    }
    let cross_site_admin = admin.with_header("Sec-Fetch-Site", "cross-site");
    for action in ["upload", "rollback", "files", "files/remove"] {
        for client in [&writer, &cross_site_admin] {
            let fields = [("version", "1"), ("activeVersion", "2")];
            submit_form(client, &make_page_path(action), &fields).expect_status(403);
        }
    }
    let outdated_fields = [("version", "1"), ("activeVersion", "3")];
    submit_form(&admin, &make_page_path("rollback"), &outdated_fields).expect_status(409);
    assert_eq!(visitor.get("/pricing").location(), Some("/second"));
}

#[test]
fn host_lists_are_paginated_and_forms_return_to_their_page() {
    let node = Node::builder().start();
    let sql = "WITH RECURSIVE numbers (number) AS \
               (SELECT 100 UNION ALL SELECT number + 1 FROM numbers WHERE number < 219) \
               INSERT INTO carom.domains (host, is_default, created_at) \
               SELECT 'd' || number || '.test', 0, number FROM numbers; \
               INSERT INTO carom.acme_orders (host, next_order_at) SELECT host, 0 FROM carom.domains";
    execute_sql(&Backend::Sqlite, &node, sql);
    let client = sign_in_client(&node, API_KEY);
    for path in ["/admin/domains", "/admin/domains/certificates"] {
        let list_numbers = |query: &str| {
            let response = client.get(&format!("{path}?{query}")).expect_status(200);
            let html = response.text();
            Vec::from_iter((100..220).filter(|number| html.contains(&format!("d{number}.test"))))
        };
        let pages = ["", "page=2", "page=3"].map(list_numbers);
        assert_eq!(pages.each_ref().map(Vec::len), [50, 50, 20]);
        assert_eq!(BTreeSet::from_iter(pages.concat()).len(), 120);
        assert_eq!(list_numbers("page=99"), pages[2]);
        assert_eq!(list_numbers("q=D15"), Vec::from_iter(150..160));
        assert!(
            client
                .get(&format!("{path}?q=%3Cb%3E"))
                .text()
                .contains("No host matches")
        );
    }

    let browser = sign_in(&node, "/admin/domains");
    browser.find_element("[rel=next]").click();
    browser.wait_for_text("Page 2 of 3");
    let field = browser.find_element("[value='d169.test'] + label [name=rootUrl]");
    field.fill_text(&format!("https://example.com/{}", Browser::ENTER));
    wait_until("the form returns to its page", || {
        client
            .get("/admin/domains?page=2")
            .text()
            .contains("value=\"https://example.com/\"")
    });
    browser.wait_for_text("Page 2 of 3");
    browser.save_screenshot("domains-page-2");
    for path in ["/admin/domains/certificates", "/admin/domains/remove"] {
        let response = submit_form(
            &client,
            &format!("{path}?q=d&page=2"),
            &[("host", "d150.test")],
        );
        assert!(response.location().unwrap().contains("?q=d&page=2&done="));
    }
}
