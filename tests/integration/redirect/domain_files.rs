//! A domain's `robots.txt`, `favicon.ico` and `.well-known/*`.

use super::*;
use crate::support::{Backend, HttpResponse, wait_until};

on_both_backends!(files_reach_every_node_and_are_removed_with_their_domain);

const HOST: &str = "go.example.org";
const DOMAIN_PATH: &str = "/api/v1/domains/go.example.org";
const APP_LINKS_PATH: &str = "/.well-known/apple-app-site-association";

fn add_domain(node: &Node) {
    let domain = json!({ "host": HOST, "notFoundUrl": make_target("search") });
    node.api_client()
        .post("/api/v1/domains", &domain)
        .expect_status(201);
}

fn put_file(client: &HttpClient, path: &str, content: &[u8]) -> HttpResponse {
    let url = format!("{DOMAIN_PATH}/files{path}");
    client.send_request("PUT", &url, Some(content)).unwrap()
}

fn make_domain_client(node: &Node) -> HttpClient {
    node.public_client().with_header("Host", HOST)
}

fn list_files(node: &Node) -> Value {
    let response = node.api_client().get(&format!("{DOMAIN_PATH}/files"));
    response.expect_status(200).json()["files"].take()
}

fn files_reach_every_node_and_are_removed_with_their_domain(backend: &Backend) {
    let nodes = start_nodes(backend);
    let (node, api) = (&nodes[0], nodes[0].api_client());
    let visitor = make_domain_client(nodes.last().unwrap());
    add_domain(node);
    let icon = Vec::from_iter((0..=255).cycle().take(256 << 10));
    put_file(&api, "/favicon.ico", &icon).expect_status(200);
    for content in ["{}", r#"{"applinks":{}}"#] {
        put_file(&api, APP_LINKS_PATH, content.as_bytes()).expect_status(200);
        wait_until("the last node serves the new content", || {
            visitor.get(APP_LINKS_PATH).text() == content
        });
    }
    let response = visitor.get(APP_LINKS_PATH).expect_status(200);
    assert_eq!(response.header("content-type"), Some("application/json"));
    assert!(visitor.get("/favicon.ico?v=2").body == icon);
    node.get("/favicon.ico").expect_status(404);
    assert_eq!(list_files(node).as_array().unwrap().len(), 2);

    let encoded_path = format!("{DOMAIN_PATH}/files/.well-known%2Fapple-app-site-association");
    api.delete(&encoded_path).expect_status(204);
    assert_problem(api.delete(&encoded_path), 404, None);
    wait_until("the removed file is a 404, despite notFoundUrl", || {
        visitor.get(APP_LINKS_PATH).status == 404
    });

    api.delete(DOMAIN_PATH).expect_status(204);
    add_domain(node);
    assert_eq!(list_files(node), json!([]));
    make_domain_client(node)
        .get("/favicon.ico")
        .expect_status(404);
}

#[test]
fn redirect_only_node_serves_files_before_links() {
    let mut node = Node::start();
    add_domain(&node);
    create_link(&node, "robots.txt", json!({ "domain": HOST }));
    put_file(&node.api_client(), "/robots.txt", b"User-agent: *\n").expect_status(200);
    node.stop();
    let redirect_node = Node::builder()
        .args(["--role", "redirect"])
        .args(["--data-dir", node.data_dir().to_str().unwrap()])
        .start();
    let response = make_domain_client(&redirect_node).get("/robots.txt");
    assert_eq!(response.expect_status(200).text(), "User-agent: *\n");
}

#[test]
fn html_file_is_sandboxed_and_only_readable() {
    let node = Node::start();
    add_domain(&node);
    let (path, content) = (
        "/.well-known/page",
        "<script>document.title = 'ran'</script>",
    );
    let api = node.api_client().with_header("Content-Type", "text/html");
    put_file(&api, path, content.as_bytes()).expect_status(200);
    let visitor = make_domain_client(&node);
    let response = visitor.get(path).expect_status(200);
    assert_eq!(response.text(), content);
    assert_eq!(response.header("content-type"), Some("text/html"));
    assert_eq!(response.header("x-content-type-options"), Some("nosniff"));
    let policy = response.header("content-security-policy").unwrap();
    assert!(policy.ends_with("; sandbox"), "{policy}");
    let head_response = visitor
        .send_request("HEAD", path, None)
        .unwrap()
        .expect_status(200);
    assert_eq!(
        head_response.header("content-length"),
        Some(&*content.len().to_string())
    );
    visitor.post(path, &json!({})).expect_status(405);
}

#[test]
fn invalid_files_and_non_admin_keys_are_rejected() {
    let node = Node::start();
    let api = node.api_client();
    assert_problem(put_file(&api, "/robots.txt", b""), 404, None);
    add_domain(&node);
    let long_path = format!("/.well-known/{}.txt", "a".repeat(240));
    for path in [
        "/index.txt",
        "/Robots.txt",
        "/.well-known",
        "/.well-known%2F..%2Fa.txt",
        "/.well-known//a.txt",
        "/.well-known/a%20b.txt",
        "/.well-known/a%00.txt",
        &long_path,
    ] {
        assert_problem(put_file(&api, path, b""), 400, Some("path"));
    }
    for content_type in ["json", "text/*", "application/x-www-form-urlencoded"] {
        let api = api.with_header("Content-Type", content_type);
        assert_problem(
            put_file(&api, "/.well-known/a", b""),
            400,
            Some("contentType"),
        );
    }
    assert_problem(
        put_file(&api, "/robots.txt", &vec![0; (256 << 10) + 1]),
        400,
        Some("file"),
    );

    for index in 0..32 {
        put_file(&api, &format!("/.well-known/{index}.txt"), b"").expect_status(200);
    }
    assert_problem(put_file(&api, "/robots.txt", b""), 409, None);
    put_file(&api, "/.well-known/0.txt", b"replaced").expect_status(200);

    let writer = create_client(&node, "writer", "write");
    put_file(&writer, "/.well-known/0.txt", b"").expect_status(403);
    writer
        .get(&format!("{DOMAIN_PATH}/files"))
        .expect_status(403);
    writer
        .delete(&format!("{DOMAIN_PATH}/files/.well-known/0.txt"))
        .expect_status(403);
    assert_eq!(list_files(&node)[0]["sizeBytes"], 8);
}
