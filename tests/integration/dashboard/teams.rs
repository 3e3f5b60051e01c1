//! Teams of tokens, isolation between teams, and domains that are restricted to some owners.

use jsonwebtoken::Algorithm;

use super::oidc_provider::OidcProvider;
use super::single_sign_on::{ORIGIN, add_teams, put_team, sign_in_user};
use super::*;
use crate::integrations::jwt::{MockIdentityProvider, Signer};
use crate::support::helpers::*;
use crate::support::{API_KEY, Backend, build_carom_command, create_client, run_command};

on_both_backends!(
    token_keeps_its_owner_unless_it_selects_a_team,
    no_route_reveals_or_changes_the_links_of_another_team,
    restricted_domain_rejects_other_owners_on_every_route,
);

fn run_cli(backend: &Backend, node: &Node, command_line: &str) -> Value {
    let mut command = build_carom_command();
    command.args(command_line.split(' ')).arg("--json");
    match get_stores(backend) {
        Some((postgres, _)) => command.args(["--database", &postgres.url()]),
        None => command.arg("--data-dir").arg(node.data_dir()),
    };
    serde_json::from_str(&run_command(&mut command)).unwrap()
}

fn token_keeps_its_owner_unless_it_selects_a_team(backend: &Backend) {
    let signer = Signer::new(Algorithm::EdDSA, "key");
    let provider = MockIdentityProvider::with_keys(&[&signer]);
    let node = provider.start_node(
        backend
            .node_builder()
            .args(["--oidc-groups-claim", "realm.roles"]),
    );
    let make_token_client = |subject: &str, groups: Value| {
        signer.make_client(
            &node,
            json!({ "sub": subject, "realm": { "roles": groups } }),
        )
    };
    let service_client = make_token_client("sales", Value::Null);
    let service_path = make_link_path(&service_client.create_link(&make_target("sales")));
    run_cli(
        backend,
        &node,
        "teams set /web/editors --role write --owner marketing",
    );
    add_teams(&node);
    assert_eq!(
        run_cli(backend, &node, "teams list")["teams"][0],
        json!({ "group": "/web/editors", "owner": "marketing", "role": "write" })
    );

    // The subject of a token keeps an owner that predates its team, and gains no other.
    service_client.get(&service_path).expect_status(200);
    make_token_client("marketing", json!([]))
        .get("/api/v1/urls")
        .expect_status(403);

    let client = make_token_client("ann", json!(["/web/editors", "sales-readers", 7]));
    let select_team = |team| client.with_header("Carom-Team", team);
    // The first request verifies the token, and the others find it in the cache.
    let code = select_team("marketing").create_link(&make_target("a"));
    assert_eq!(get_link(&node, &code)["owner"], "marketing");
    assert_eq!(
        get_link(&node, &client.create_link(&make_target("a")))["owner"],
        "ann"
    );
    assert_eq!(
        client.get("/api/v1/me").json()["teams"],
        json!([{ "owner": "marketing", "role": "write" }, { "owner": "sales", "role": "read" }])
    );
    select_team("sales").get(&service_path).expect_status(200);
    select_team("sales")
        .delete(&service_path)
        .expect_status(403);
    for team in ["admin", "anonymous", "unknown"] {
        select_team(team).get("/api/v1/urls").expect_status(403);
    }
    let key_client = create_client(&node, "acme", "write");
    key_client
        .with_header("Carom-Team", "sales")
        .get("/api/v1/urls")
        .expect_status(403);
    key_client.get("/api/v1/teams").expect_status(403);
    let token = signer.sign_token(json!({ "realm": { "roles": "marketing" } }));
    let server_url = format!("http://{}", node.address());
    let arguments = [
        "list",
        "--server",
        &server_url,
        "--api-key",
        &token,
        "--team",
        "marketing",
    ];
    assert!(run_command(build_carom_command().args(arguments)).contains(&code));

    let api = node.api_client();
    for (team, field) in [
        (json!({ "role": "admin" }), "role"),
        (json!({ "owner": "admin", "role": "read" }), "owner"),
    ] {
        assert_problem(
            api.send_json("PUT", "/api/v1/teams/sales", &team).unwrap(),
            400,
            Some(field),
        );
    }
    put_team(&node, "%2Fweb%2Feditors", "marketing", "read");
    select_team("marketing")
        .delete(&make_link_path(&code))
        .expect_status(403);
    let entry = &api.get("/api/v1/audit?action=team.set").json()["entries"][0];
    assert_eq!(
        [&entry["old"]["role"], &entry["new"]["role"]],
        ["write", "read"]
    );
    api.delete("/api/v1/teams/%2Fweb%2Feditors")
        .expect_status(204);
    select_team("marketing")
        .get("/api/v1/urls")
        .expect_status(403);
    api.patch("/api/v1/owners/ann", &json!({ "suspended": true }))
        .expect_status(200);
    select_team("sales").get("/api/v1/urls").expect_status(403);
}

/// Returns the method and path of every operation in the OpenAPI document.
fn list_api_operations(node: &Node) -> Vec<(String, String)> {
    let document = node.api_client().get("/api/v1/openapi.json").json();
    let mut operations = Vec::new();
    for (path, item) in document["paths"].as_object().unwrap() {
        let methods = item.as_object().unwrap().keys();
        operations.extend(methods.map(|method| (method.to_uppercase(), path.clone())));
    }
    operations
}

/// Returns the method and path of every dashboard route that keeps the session.
fn list_dashboard_routes() -> Vec<(String, String)> {
    let table = include_str!("../../../src/management/dashboard/routes.rs");
    let parse_route = |line: &str| {
        let method = line
            .trim()
            .strip_prefix("define_route(")?
            .split(',')
            .next()?;
        Some((method.to_uppercase(), line.split('"').nth(1)?.to_owned()))
    };
    let mut routes = Vec::from_iter(table.lines().filter_map(parse_route));
    routes.retain(|(_, path)| path.starts_with("/admin") && !path.starts_with("/admin/sign-"));
    routes.push(("GET".into(), "/admin/deleted".into()));
    routes
}

fn no_route_reveals_or_changes_the_links_of_another_team(backend: &Backend) {
    // In every value that only `marketing` may read, and in no request of `sales`.
    const MARKER: &str = "confidential";
    let (signer, oidc_provider) = (
        Signer::new(Algorithm::EdDSA, "key"),
        OidcProvider::start(ORIGIN),
    );
    let token_provider = MockIdentityProvider::with_keys(&[&signer]);
    let nodes = [token_provider.start_node(oidc_provider.configure_node(backend.node_builder()))];
    let node = &nodes[0];
    add_teams(node);
    let [marketing, sales] = ["marketing", "sales"].map(|team| {
        (signer.make_client(node, json!({ "groups": [team] }))).with_header("Carom-Team", team)
    });
    for alias in ["live", "gone"] {
        let link =
            json!({ "url": make_target(MARKER), "alias": alias, "tags": ["shared", MARKER] });
        marketing.create_link_with(&link);
        marketing
            .patch(&make_link_path(alias), &json!({ "title": MARKER }))
            .expect_status(200);
    }
    marketing.delete("/api/v1/urls/gone").expect_status(204);
    (node
        .public_client()
        .with_header("Referer", &format!("https://{MARKER}.example/")))
    .get("/live")
    .expect_status(302);
    wait_for_clicks(node, "live", 1);
    let read_own_state = || {
        [
            "/api/v1/urls/live",
            "/api/v1/urls/live/history",
            "/api/v1/urls?state=deleted",
        ]
        .map(|path| marketing.get(path).expect_status(200).text())
    };
    let expected_state = read_own_state();
    assert!(expected_state.iter().all(|text| text.contains(MARKER)));

    let [ann_session, bob_session] =
        ["ann", "bob"].map(|user| sign_in_user(&oidc_provider, &nodes, user).remove(0));
    for path in [
        "/admin",
        "/admin/deleted",
        "/admin/audit",
        "/admin/link/history?code=live",
    ] {
        assert!(
            ann_session
                .get(path)
                .expect_status(200)
                .text()
                .contains(MARKER),
            "{path}"
        );
    }
    let queries = [
        "",
        "owner=marketing",
        "tag=shared",
        "state=deleted",
        "purge=true",
        "subject=live",
        "format=csv",
    ];
    for (client, routes, body) in [
        (&sales, list_api_operations(node), r#"{"title": "changed"}"#),
        (
            &bob_session,
            list_dashboard_routes(),
            "title=changed&revision=1&owner=sales&team=marketing",
        ),
    ] {
        assert!(routes.len() > 40);
        for (method, pattern) in &routes {
            for (code, query) in ["live", "gone"]
                .into_iter()
                .flat_map(|code| queries.map(|query| (code, query)))
            {
                let path = (pattern
                    .replace("{code}", code)
                    .replace("{name}", "marketing"))
                .replace(['{', '}'], "");
                let path = match pattern.starts_with("/admin") {
                    true => format!("{path}?code={code}&{query}"),
                    false => format!("{path}?{query}"),
                };
                let body = if pattern.ends_with("/revert") && pattern.starts_with("/api") {
                    r#"{"revision": 1}"#
                } else {
                    body
                };
                let body = (method != "GET" && method != "DELETE").then_some(body.as_bytes());
                let response = client.send_request(method, &path, body).unwrap();
                assert!(!response.text().contains(MARKER), "{method} {path}");
                let is_about_link =
                    pattern.contains("{code}") || pattern.starts_with("/admin/link");
                assert!(!is_about_link || response.status >= 400, "{method} {path}");
            }
        }
    }
    let sales_key = issue_key(node, "sales", "write");
    for action in ["expand", "url-stats", "stats&filter=top&limit=10"] {
        let path = format!(
            "/yourls-api.php?signature={}&format=json&shorturl=live&action={action}",
            get_secret(&sales_key)
        );
        assert!(
            !node.anonymous_client().get(&path).text().contains(MARKER),
            "{action}"
        );
    }
    for path in [
        "/api/v1/stats",
        "/api/v1/stats?tag=shared",
        "/api/v1/analytics",
        "/api/v1/analytics?tag=shared",
    ] {
        let clicks = [&marketing, &sales]
            .map(|client| client.get(path).expect_status(200).json()["clicks"].take());
        assert_eq!(clicks, [1, 0], "{path}");
    }
    assert_eq!(read_own_state(), expected_state);
}

fn restricted_domain_rejects_other_owners_on_every_route(backend: &Backend) {
    const HOST: &str = "go.example.org";
    const RESTRICTED: &str = "is restricted to other owners";
    let node = backend.node_builder().args(["--public"]).start();
    let (api, url) = (node.api_client(), make_target("a"));
    let [marketing_key, sales_key] =
        ["marketing", "sales"].map(|owner| issue_key(&node, owner, "write"));
    let [marketing, sales] =
        [&marketing_key, &sales_key].map(|key| api.with_api_key(get_secret(key)));
    let sales_session = sign_in_client(&node, get_secret(&sales_key));
    run_cli(backend, &node, &format!("domains add {HOST}"));
    api.post("/api/v1/domains", &json!({ "host": "127.0.0.1" }))
        .expect_status(201);
    for alias in ["kept", "gone"] {
        sales.create_link_with(&json!({ "url": url, "domain": HOST, "alias": alias }));
    }
    let [kept_path, gone_path] =
        ["kept", "gone"].map(|code| format!("/api/v1/urls/{code}?domain={HOST}"));
    sales.delete(&gone_path).expect_status(204);
    let outside_path = make_link_path(&sales.create_link(&url));

    let domain = run_cli(
        backend,
        &node,
        &format!("domains edit {HOST} --owner marketing --owner press"),
    );
    assert_eq!(domain["owners"], json!(["marketing", "press"]));
    let fields = [("restricted", "127.0.0.1"), ("owners", "marketing\r\n\r\n")];
    submit_form(
        &sign_in_client(&node, API_KEY),
        "/admin/domains/owners",
        &fields,
    )
    .expect_status(303);
    let entry = &api.get("/api/v1/audit?action=domain.edit").json()["entries"][0];
    assert_eq!(entry["new"]["owners"], json!(["marketing"]));
    assert!(!sales.get("/api/v1/domains").text().contains("marketing"));
    assert!(
        !sales_session
            .get("/admin")
            .text()
            .contains(&format!(">{HOST}</option>"))
    );

    let link = json!({ "url": url, "domain": HOST });
    let import_file = format!("url,domain\n{url},{HOST}\n");
    let yourls_path = format!("/yourls-api.php?format=json&action=shorturl&url={url}");
    for response in [
        sales.post("/api/v1/urls", &link),
        sales.post("/api/v1/urls", &json!({ "url": url })),
        sales.patch(&outside_path, &json!({ "domain": HOST })),
        sales.patch(&kept_path, &json!({ "alias": "renamed" })),
        sales
            .send_request(
                "POST",
                &format!("/api/v1/urls/gone/restore?domain={HOST}"),
                None,
            )
            .unwrap(),
        node.anonymous_client()
            .post("/api/v1/urls", &json!({ "url": url })),
        node.anonymous_client().get(&yourls_path),
        node.anonymous_client().get(&format!(
            "{yourls_path}&signature={}",
            get_secret(&sales_key)
        )),
        submit_form(&sales_session, "/admin", &[("url", &url), ("domain", HOST)]),
        submit_form(&node.public_client(), "/", &[("url", &url)]),
    ] {
        assert!(response.expect_status(403).text().contains(RESTRICTED));
    }
    for response in [
        sales.post("/api/v1/urls/batch", &json!({ "urls": [link] })),
        sales
            .send_request("POST", "/api/v1/import", Some(import_file.as_bytes()))
            .unwrap(),
    ] {
        assert!(response.text().contains(RESTRICTED), "{}", response.text());
    }
    assert_eq!(api.get("/api/v1/stats").json()["links"], 2);

    sales
        .patch(&kept_path, &json!({ "title": "Still editable" }))
        .expect_status(200);
    marketing.create_link_with(&link);
    api.create_link_with(&link);
    let domain_path = format!("/api/v1/domains/{HOST}");
    assert_problem(
        api.patch(&domain_path, &json!({ "owners": [] })),
        400,
        Some("owners"),
    );
    let domain = run_cli(backend, &node, &format!("domains edit {HOST} --owner="));
    assert_eq!(domain["owners"], Value::Null);
    api.patch(&domain_path, &json!({ "owners": ["sales"] }))
        .expect_status(200);
    sales.create_link_with(&link);
}
