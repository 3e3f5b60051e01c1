//! Targets that no stored link contains are checked against the blocklist on each request.

use serde_json::json;

use super::*;
use crate::support::helpers::*;

#[test]
fn forwarded_path_or_query_cannot_reach_blocklisted_url() {
    let list = ListFile::new("https://example.com/docs/kit\nhttps://example.com/view?id=7\n");
    let node = Node::builder().args(["--blocklist", &list.path()]).start();
    for link in [
        json!({ "alias": "docs", "url": "https://example.com/docs", "forwardPath": true }),
        json!({ "alias": "view", "url": "https://example.com/view", "forwardQuery": true }),
        json!({ "alias": "once", "url": "https://example.com/", "forwardPath": true, "maxClicks": 1 }),
    ] {
        node.api_client().create_link_with(&link);
    }
    for path in [
        "/docs/kit",
        "/docs//%4Bit/login.php",
        "/view?id=7&a=1",
        "/once/docs/kit",
    ] {
        assert!(node.get(path).expect_status(410).text().contains("Warning"));
    }
    node.api_client()
        .get("/api/v1/resolve/docs/kit")
        .expect_status(410);
    node.api_client()
        .get("/api/v1/resolve/docs/kitchen")
        .expect_status(200);
    assert_redirects_to(&node, "docs/kitchen", "https://example.com/docs/kitchen");
    assert_redirects_to(&node, "view?id=70", "https://example.com/view?id=70");
    wait_for_clicks(&node, "docs", 1);
}

#[test]
fn domain_does_not_redirect_to_blocked_urls() {
    let list = ListFile::new("# Nothing yet\n");
    let node = Node::builder().args(["--blocklist", &list.path()]).start();
    let (root_url, not_found_url) = ("https://root.example/", "https://lost.example/");
    let domain =
        json!({ "host": "go.example.com", "rootUrl": root_url, "notFoundUrl": not_found_url });
    node.api_client()
        .post("/api/v1/domains", &domain)
        .expect_status(201);
    let client = node.public_client().with_header("Host", "go.example.com");
    let get_statuses = || ["/", "/unknown"].map(|path| client.get(path).status);
    assert_eq!(get_statuses(), [302, 302]);

    list.write("root.example\n");
    let blocked_domain_path = "/api/v1/blocked-domains/lost.example";
    send_put(&node.api_client(), blocked_domain_path, &json!({})).expect_status(200);
    for field in ["rootUrl", "notFoundUrl"] {
        let line = node.wait_for_log(&format!("{field} is blocked"));
        assert_eq!(line.fields["domain"], "go.example.com");
    }
    assert_eq!(get_statuses(), [410, 404]);

    list.write("# Nothing any more\n");
    node.api_client()
        .delete(blocked_domain_path)
        .expect_status(204);
    wait_until("both paths redirect again", || get_statuses() == [302, 302]);
}
