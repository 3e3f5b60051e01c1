//! Registered domains: per-domain codes, and redirects for the root path and for unknown codes.

use super::*;
use crate::support::{Backend, wait_until};

on_both_backends!(links_are_scoped_to_their_domain);

const DOMAINS_PATH: &str = "/api/v1/domains";
const CUSTOM_HOST: &str = "go.example.org";

fn make_host_client(node: &Node, host: &str) -> HttpClient {
    node.public_client().with_header("Host", host)
}

fn links_are_scoped_to_their_domain(backend: &Backend) {
    let nodes = start_nodes(backend);
    let node = &nodes[0];
    create_alias(node, "a");
    create_alias(node, "only-default");
    assert_eq!(
        get_location(&make_host_client(node, CUSTOM_HOST), "/a"),
        make_target("a")
    );
    let add_response = node
        .api_client()
        .post(DOMAINS_PATH, &json!({ "host": CUSTOM_HOST }));
    add_response.expect_status(201);

    assert_code_is_resolved_by_host(node);
    assert_domain_redirects_root_and_unknown_codes(node);
    let other_node_client = make_host_client(nodes.last().unwrap(), CUSTOM_HOST);
    wait_until("every node has loaded the domain", || {
        other_node_client.get("/").status == 302
    });
    assert_eq!(get_location(&other_node_client, "/a"), make_target("go"));
    assert_link_moves_between_domains(node);
    assert_new_domain_cannot_create_redirect_loop(node);
}

fn assert_new_domain_cannot_create_redirect_loop(node: &Node) {
    let (api, host, port) = (node.api_client(), "new.example.org", node.address().port());
    let make_domain_url = |path| format!("http://{host}:{port}/{path}");
    create_link(node, "plain", json!({ "url": make_domain_url("plain") }));
    create_link(
        node,
        "ruled",
        json!({ "rules": [{ "url": make_domain_url("ruled") }] }),
    );
    let (domain_path, new_domain) = (
        format!("{DOMAINS_PATH}/{CUSTOM_HOST}"),
        json!({ "host": host }),
    );
    for field in ["rootUrl", "notFoundUrl"] {
        api.patch(&domain_path, &json!({ field: make_domain_url("x") }))
            .expect_status(200);
        assert!(
            assert_problem(api.post(DOMAINS_PATH, &new_domain), 400, Some("host"))
                .contains(CUSTOM_HOST)
        );
        api.patch(&domain_path, &json!({ field: null }))
            .expect_status(200);
    }
    api.post(DOMAINS_PATH, &new_domain).expect_status(201);

    for code in ["plain", "ruled"] {
        let move_response = api.patch(&make_link_path(code), &json!({ "domain": host }));
        assert_problem(move_response, 400, Some("domain"));
        update_link(node, code, json!({ "title": "It still leads one way" }));
        assert_redirects_to(node, code, &make_domain_url(code));
    }
    let root_url = format!("http://{}/", node.address());
    let forwarding_link = json!({ "url": root_url, "domain": host, "forwardPath": true });
    assert_create_rejected(node, &forwarding_link, "forwardPath");
    let patch = json!({ "domain": host, "url": make_target("free") });
    update_link(node, "plain", patch);
}

fn assert_code_is_resolved_by_host(node: &Node) {
    make_host_client(node, CUSTOM_HOST)
        .get("/a")
        .expect_status(404);
    let fields =
        json!({ "url": make_target("go"), "domain": "Go.Example.org", "ignoreCase": true });
    let link = create_link(node, "a", fields);
    let port = node.address().port();
    assert_eq!(link["shortUrl"], format!("http://{CUSTOM_HOST}:{port}/a"));
    assert_create_rejected(node, &json!({ "url": link["shortUrl"] }), "url");

    for host in [
        CUSTOM_HOST,
        "GO.EXAMPLE.ORG",
        "go.example.org:8443",
        "go.example.org.",
    ] {
        assert_eq!(
            get_location(&make_host_client(node, host), "/a"),
            make_target("go"),
            "{host}"
        );
    }
    for host in ["other.example.org", "[::1]:80"] {
        assert_eq!(
            get_location(&make_host_client(node, host), "/a"),
            make_target("a"),
            "{host}"
        );
    }
    assert_eq!(
        get_location(&make_host_client(node, CUSTOM_HOST), "/A"),
        make_target("go")
    );
    make_host_client(node, CUSTOM_HOST)
        .get("/only-default")
        .expect_status(404);
    for path in ["/A", "/a@go.example.org", "/a%40go.example.org"] {
        node.get(path).expect_status(404);
    }
    wait_for_clicks(node, "a", 3);
    let path = format!("{URLS_PATH}/a/stats?domain={CUSTOM_HOST}");
    wait_until("the domain's link has its own clicks", || {
        node.api_client().get(&path).json()["clicks"] == 5
    });
    let resolve_response = node
        .api_client()
        .get(&format!("/api/v1/resolve/a?domain={CUSTOM_HOST}"));
    assert_eq!(resolve_response.json()["url"], make_target("go"));
}

fn assert_domain_redirects_root_and_unknown_codes(node: &Node) {
    let (api, domain_client) = (node.api_client(), make_host_client(node, CUSTOM_HOST));
    domain_client.get("/").expect_status(200);
    let targets = json!({ "rootUrl": make_target("home"), "notFoundUrl": make_target("lost") });
    api.patch(&format!("{DOMAINS_PATH}/{CUSTOM_HOST}"), &targets)
        .expect_status(200);
    let fields = json!({ "domain": CUSTOM_HOST, "startsAt": "2999-01-01T00:00:00Z" });
    create_link(node, "later", fields);
    create_link(
        node,
        "off",
        json!({ "domain": CUSTOM_HOST, "disabled": true }),
    );
    for (path, name) in [("/", "home"), ("/none", "lost"), ("/later", "lost")] {
        assert_eq!(
            get_location(&domain_client, path),
            make_target(name),
            "{path}"
        );
    }
    domain_client.get("/off").expect_status(410);
    domain_client.get("/healthz").expect_status(200);
    node.get("/").expect_status(200);
    node.get("/none").expect_status(404);

    // Registering the base URL's host keeps its codes, and applies its `notFoundUrl` to every
    // unknown host.
    let default_domain = json!({ "host": "127.0.0.1", "notFoundUrl": make_target("search") });
    api.post(DOMAINS_PATH, &default_domain).expect_status(201);
    let unknown_host_client = make_host_client(node, "other.example.org");
    assert_eq!(
        get_location(&unknown_host_client, "/none"),
        make_target("search")
    );
    assert_redirects_to(node, "only-default", &make_target("only-default"));
}

fn assert_link_moves_between_domains(node: &Node) {
    let (path, domain_patch) = (make_link_path("a"), json!({ "domain": CUSTOM_HOST }));
    node.api_client()
        .patch(&path, &domain_patch)
        .expect_status(409);
    update_link(node, "only-default", domain_patch);
    node.get("/only-default").expect_status(410);
    let location = get_location(&make_host_client(node, CUSTOM_HOST), "/only-default");
    assert_eq!(location, make_target("only-default"));
}
