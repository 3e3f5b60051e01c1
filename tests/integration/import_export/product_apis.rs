//! `carom import --from`, against mocks of each product's API. Each mock returns two links a page,
//! whatever size is requested.

use std::collections::HashMap;
use std::process::Output;

use serde_json::{Value, json};

use super::Workspace;
use crate::support::MockServer;

const KEY: &str = "product-key";
const TARGET: &str = "https://example.org/";

type Params = HashMap<String, String>;

/// `respond` receives the path, and the parameters of the query or the form.
fn start_mock(
    respond: impl Fn(&str, &Params) -> Option<Value> + Send + Sync + 'static,
) -> MockServer {
    MockServer::with_handler(move |request| {
        let target = request["target"].as_str().unwrap();
        let (path, params) = target
            .split_once('?')
            .unwrap_or((target, request["body"].as_str().unwrap()));
        let params: Params = serde_urlencoded::from_str(params).unwrap();
        let has_key = request["headers"]["x-api-key"] == KEY
            || params.get("signature").is_some_and(|key| key == KEY);
        match respond(path, &params) {
            _ if !has_key || target.contains(KEY) => ("401 ".into(), String::new()),
            Some(body) => ("200 ".into(), body.to_string()),
            None => ("500 ".into(), String::new()),
        }
    })
}

fn run_import(workspace: &Workspace, product: &str, server: &MockServer, key: &str) -> Output {
    let mut command =
        workspace.build_command(&format!("import --from {product} {}", server.url("/app/")));
    command.env("CAROM_IMPORT_KEY", key).output().unwrap()
}

fn get_page(links: &[Value], offset: usize) -> Vec<Value> {
    links.iter().skip(offset).take(2).cloned().collect()
}

#[test]
fn shlink_pages_and_rules_are_imported() {
    let links = [
        json!({ "shortCode": "a", "longUrl": TARGET, "meta": { "maxVisits": 9 }, "hasRedirectRules": false }),
        json!({ "shortCode": "b/c", "longUrl": TARGET, "hasRedirectRules": true }),
        json!({ "shortCode": "d", "longUrl": TARGET, "hasRedirectRules": true }),
    ];
    let server = start_mock(move |path, params| {
        let build_rules = |kind, value| {
            let conditions = json!([{ "type": kind, "matchKey": null, "matchValue": value }]);
            json!({ "redirectRules": [{ "longUrl": "https://example.org/r", "priority": 1, "conditions": conditions }] })
        };
        Some(match path.strip_prefix("/app/rest/v3/short-urls")? {
            "" => {
                let data = get_page(&links, 2 * (params["page"].parse::<usize>().ok()? - 1));
                json!({ "shortUrls": { "data": data, "pagination": { "totalItems": 3 } } })
            }
            "/b%2Fc/redirect-rules" => build_rules("device", "android"),
            "/d/redirect-rules" => build_rules("ip-address", "192.0.2.1"),
            _ => return None,
        })
    });
    let workspace = Workspace::new_sqlite();
    let output = run_import(&workspace, "shlink", &server, "wrong-key");
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(
        stderr.contains("401: check the key") && !stderr.contains("wrong-key"),
        "{stderr}"
    );
    assert!(
        run_import(&workspace, "shlink", &server, KEY)
            .status
            .success()
    );
    let rules = json!([{ "systems": ["android"], "url": "https://example.org/r" }]);
    workspace.assert_links(
        json!([{ "maxClicks": 9 }, { "rules": rules, "disabled": null }, { "disabled": true }]),
    );
}

#[test]
fn yourls_pages_are_imported_and_missing_links_are_reported() {
    let links = ["a", "b", "c"]
        .map(|code| json!({ "shorturl": format!("https://y.example.org/{code}"), "url": TARGET }));
    for (total, exit_code) in [(3, 0), (4, 6)] {
        let links = links.clone();
        let server = start_mock(move |path, params| {
            let page = get_page(&links, params["start"].parse().ok()?);
            let page: HashMap<_, _> = (1..)
                .map(|number| format!("link_{number}"))
                .zip(page)
                .collect();
            (path == "/app/yourls-api.php" && params["action"] == "stats")
                .then(|| json!({ "links": page, "stats": { "total_links": total.to_string() } }))
        });
        let workspace = Workspace::new_sqlite();
        assert_eq!(
            run_import(&workspace, "yourls", &server, KEY).status.code(),
            Some(exit_code)
        );
        workspace.assert_links(json!([{ "code": "a" }, { "code": "b" }, { "code": "c" }]));
    }
}

#[test]
fn kutt_pages_are_imported_only_if_all_succeed() {
    let workspace = Workspace::new_sqlite();
    workspace.run_import("", "").assert_counts([0; 4]);
    let links = ["a", "b", "c"]
        .map(|code| json!({ "address": code, "target": TARGET, "password": code == "c" }));
    for (is_healthy, expected) in [
        (false, json!([])),
        (true, json!([{ "code": "a" }, {}, { "disabled": true }])),
    ] {
        let links = links.clone();
        let server = start_mock(move |path, params| {
            let offset = params["skip"].parse().ok()?;
            (path == "/app/api/v2/links" && (is_healthy || offset == 0))
                .then(|| json!({ "total": 3, "data": get_page(&links, offset) }))
        });
        assert_eq!(
            run_import(&workspace, "kutt", &server, KEY)
                .status
                .success(),
            is_healthy
        );
        workspace.assert_links(expected);
    }
}
