//! Analytics as CSV, and a campaign's results, through the API, the CLI and the dashboard.

use serde_json::json;

use crate::support::analytics::{send_visit, wait_for_analytics};
use crate::support::helpers::*;
use crate::support::{
    API_KEY, Backend, Browser, Node, build_carom_command, create_client, run_command,
};

on_both_backends!(api_and_cli_return_same_csv);

/// Creates the link `a`, which one person clicks twice and a bot once, and the unclicked link `b`.
fn create_campaign(node: &Node) {
    let rules = json!([{ "url": make_target("rule") }]);
    let link =
        json!({ "alias": "a", "url": make_target("a"), "title": "=1+1, \"x\"", "rules": rules });
    node.api_client().create_link_with(&link);
    create_alias(node, "b");
    (0..2).for_each(|_| drop(send_visit(&node.public_client(), "/a", 1)));
    node.get("/a");
    wait_for_analytics(&node.api_client(), "/api/v1/analytics", 3);
}

fn api_and_cli_return_same_csv(backend: &Backend) {
    let node = backend.start_node();
    create_campaign(&node);
    let fetch_csv = |path: &str| {
        let response = node
            .api_client()
            .get(&format!("/api/v1/{path}&format=csv"))
            .expect_status(200);
        assert_eq!(
            response.header("content-type"),
            Some("text/csv; charset=utf-8")
        );
        response.text()
    };
    let run_cli = |command_line: &str| {
        let mut command = build_carom_command();
        command
            .args(command_line.split(' '))
            .arg(format!("--server=http://{}", node.address()));
        run_command(command.args(["--api-key", API_KEY]))
    };
    let empty_days = fetch_csv("analytics?from=2020-01-01&to=2020-01-02&tz=Asia/Tokyo");
    assert_eq!(
        empty_days,
        "start,clicks,bots,visitors\n2020-01-01T00:00:00+09:00,0,0,0\n2020-01-02T00:00:00+09:00,0,0,0\n"
    );
    let series = fetch_csv("urls/a/analytics?step=day");
    assert!(series.contains("T00:00:00+00:00,3,1,1\n"), "{series}");
    assert_eq!(run_cli("stats a --csv"), series);
    let targets = format!("name,clicks\n{},2\n(bots),1\n", make_target("rule"));
    assert_eq!(fetch_csv("urls/a/analytics?table=targets"), targets);
    assert_eq!(run_cli("stats a --csv --table targets"), targets);
    let top_links = fetch_csv("analytics?table=topLinks");
    assert!(
        top_links.ends_with(",\"'=1+1, \"\"x\"\"\",3\n"),
        "{top_links}"
    );
    assert_eq!(run_cli("stats --csv --table topLinks"), top_links);
    let stats = run_cli("stats a");
    assert!(
        stats.contains("Visitors") && stats.contains(&make_target("rule")),
        "{stats}"
    );
    let list_codes = |flags| {
        String::from_iter(
            run_cli(&format!("list {flags}"))
                .lines()
                .skip(1)
                .map(|line| &line[..1]),
        )
    };
    assert_eq!(
        [
            "--sort createdAt",
            "--sort clicks",
            "--clicked",
            "--clicked false"
        ]
        .map(list_codes),
        ["ba", "ab", "a", "b"]
    );

    assert_problem(
        node.api_client().get("/api/v1/analytics?format=xml"),
        400,
        Some("format"),
    );
    let other_owner = create_client(&node, "other", "read");
    other_owner
        .get("/api/v1/urls/a/analytics?format=csv")
        .expect_status(404);
    assert_eq!(
        other_owner
            .get("/api/v1/analytics?format=csv&table=devices")
            .text(),
        "name,clicks\n"
    );
}

#[test]
fn dashboard_shows_results_and_edits_utm_parameters() {
    let (node, browser) = (Node::start(), Browser::start());
    create_campaign(&node);
    browser.open_page(node.address(), "/admin/sign-in");
    browser
        .find_element("input[name=key]")
        .fill_text(&format!("{API_KEY}\n"));
    browser.wait_for_text("Shorten");

    browser.open_page(node.address(), "/admin/link?code=a&days=7");
    browser.wait_for_text("Visitors");
    assert!(
        browser
            .find_element("ol[aria-label=Targets]")
            .text()
            .contains("/rule")
    );
    browser.save_screenshot("campaign-results");
    let download_csv = |label: &str| {
        let script = format!(
            "return fetch(document.querySelector('a[aria-label*=\"{label}\"]').href).then(response => response.text())"
        );
        browser.run_script(&script).as_str().unwrap().to_owned()
    };
    assert_eq!(download_csv("over time").lines().count(), 1 + 7);
    assert!(download_csv("Targets").contains("/rule,2\n"));

    browser.open_page(node.address(), "/admin");
    browser.find_element(".toolbar summary").click();
    browser.find_element("option[value=clicks]").click();
    browser.find_element(".toolbar button.primary").click();
    browser.find_element(".chip");
    assert!(browser.find_element(".card .name").text().ends_with("/a"));
    browser.open_page(node.address(), "/admin?clicked=false");
    assert_eq!(browser.find_elements(".card").len(), 1);

    let edit_link = |fields: &[(&str, &str)]| {
        browser.open_page(node.address(), "/admin/link/edit?code=b");
        for (name, text) in fields {
            browser
                .find_element(&format!("input[name={name}]"))
                .fill_text(text);
        }
        let source = browser
            .find_element("input[name=utm_source]")
            .get_property("value");
        browser.save_screenshot("campaign-editor");
        browser.find_element(".sticky button.primary").click();
        browser.wait_for_text("In all");
        (source, node.get("/b").location().unwrap().to_owned())
    };
    let url = make_target("b?utm_source=mail&q=%7e");
    let edited = edit_link(&[
        ("url", &format!("{url}#top")),
        ("utm_campaign", "spring & more"),
    ]);
    assert_eq!(
        edited,
        (
            json!("mail"),
            format!("{url}&utm_campaign=spring+%26+more#top")
        )
    );
    assert_eq!(
        edit_link(&[("utm_campaign", "")]),
        (json!("mail"), format!("{url}#top"))
    );
    assert_eq!(browser.take_console_errors(), [""; 0]);
}
