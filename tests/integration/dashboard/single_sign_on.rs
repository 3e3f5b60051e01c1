//! Sign-in through OpenID Connect, against `oidc-provider`.

use super::oidc_provider::OidcProvider;
use super::security::is_signed_in;
use super::*;
use crate::support::helpers::*;
use crate::support::webhook_receiver::wait_for_change_log;
use crate::support::{Backend, Browser, ReservedPort, wait_until};

on_both_backends!(sessions_follow_teams_and_groups_on_every_node);

/// The dashboard's address behind a proxy. No test connects to it.
pub(super) const ORIGIN: &str = "https://carom.test";

#[track_caller]
pub(super) fn put_team(node: &Node, group: &str, owner: &str, role: &str) {
    let (path, team) = (
        format!("/api/v1/teams/{group}"),
        json!({ "owner": owner, "role": role }),
    );
    node.api_client()
        .send_json("PUT", &path, &team)
        .unwrap()
        .expect_status(200);
}

pub(super) fn add_teams(node: &Node) {
    put_team(node, "marketing", "marketing", "write");
    put_team(node, "sales", "sales", "write");
    put_team(node, "sales-readers", "sales", "read");
}

/// Returns the provider's authorization URL, and the cookie of the sign-in.
fn start_sign_in(node: &Node) -> (String, String) {
    let client = (node.anonymous_client().with_header("Origin", ORIGIN))
        .with_header("Sec-Fetch-Site", "same-origin");
    let response = submit_form(
        &client,
        "/admin/sign-in/provider",
        &[("back", "/admin/files")],
    )
    .expect_status(200);
    let url = response.header("refresh").unwrap().strip_prefix("0; url=");
    (url.unwrap().into(), get_secure_cookie(&response))
}

#[track_caller]
fn get_secure_cookie(response: &HttpResponse) -> String {
    let cookie = response.header("set-cookie").unwrap();
    assert!(
        cookie.ends_with("; HttpOnly; SameSite=Lax; Secure"),
        "{cookie}"
    );
    cookie.split(';').next().unwrap().into()
}

fn make_client(node: &Node, cookie: &str) -> HttpClient {
    make_same_origin_client(node).with_header("Cookie", cookie)
}

/// Starts a sign-in on the last of `nodes`, and finishes it on the first.
fn attempt_sign_in(provider: &OidcProvider, nodes: &[Node], user: &str) -> HttpResponse {
    let (url, cookie) = start_sign_in(nodes.last().unwrap());
    make_client(&nodes[0], &cookie).get(&provider.authorize_user(&url, user))
}

/// Returns a client of the session for each of `nodes`.
#[track_caller]
pub(super) fn sign_in_user(provider: &OidcProvider, nodes: &[Node], user: &str) -> Vec<HttpClient> {
    let response = attempt_sign_in(provider, nodes, user).expect_status(303);
    assert_eq!(response.location(), Some("/admin/files"));
    let cookie = get_secure_cookie(&response);
    nodes
        .iter()
        .map(|node| make_client(node, &cookie))
        .collect()
}

pub(super) fn start_oidc_nodes(backend: &Backend, provider: &OidcProvider) -> Vec<Node> {
    let node_count = if get_stores(backend).is_some() { 2 } else { 1 };
    let start_node = |_| provider.configure_node(backend.node_builder()).start();
    (0..node_count).map(start_node).collect()
}

fn sessions_follow_teams_and_groups_on_every_node(backend: &Backend) {
    let provider = OidcProvider::start(ORIGIN);
    let nodes = start_oidc_nodes(backend, &provider);
    add_teams(&nodes[0]);
    let denial = attempt_sign_in(&provider, &nodes, "eve").expect_status(403);
    assert!(
        denial.text().contains("of your groups is a team") && denial.header("set-cookie").is_none()
    );

    let clients = sign_in_user(&provider, &nodes, "ann");
    let (client, peer_client) = (&clients[0], clients.last().unwrap());
    let create_link = |path, alias| {
        submit_form(
            peer_client,
            path,
            &[("url", &make_target(alias)), ("alias", alias)],
        )
        .status
    };
    assert_eq!(create_link("/admin", "first"), 303);
    assert_eq!(get_link(&nodes[0], "first")["owner"], "marketing");
    client.get("/admin/teams").expect_status(403);
    submit_form(client, "/admin/switch-team", &[("team", "admin")]).expect_status(403);
    let response =
        submit_form(client, "/admin/switch-team", &[("team", "sales")]).expect_status(303);
    let page = peer_client
        .get(response.location().unwrap())
        .expect_status(200);
    assert!(!page.text().contains(&make_target("first")));
    assert_eq!(create_link("/admin", "second"), 403);

    put_team(&nodes[0], "sales-readers", "sales", "write");
    wait_for_change_log(&nodes);
    assert_eq!(create_link("/admin?formOwner=marketing", "second"), 409);
    assert_eq!(create_link("/admin?formOwner=sales", "second"), 303);
    assert_eq!(get_link(&nodes[0], "second")["owner"], "sales");

    let api = nodes[0].api_client();
    let bob_client = sign_in_user(&provider, &nodes, "bob").pop().unwrap();
    api.patch("/api/v1/owners/bob", &json!({ "suspended": true }))
        .expect_status(200);
    wait_until("the suspended user is signed out", || {
        !is_signed_in(&bob_client)
    });
    attempt_sign_in(&provider, &nodes, "bob").expect_status(403);

    api.delete("/api/v1/teams/sales-readers").expect_status(204);
    client.get("/admin/link?code=second").expect_status(404);
    client.get("/admin/link?code=first").expect_status(200);
    provider.set_groups(&json!({ "ann": [] }));
    attempt_sign_in(&provider, &nodes, "ann").expect_status(403);
    wait_until("the user without groups is signed out", || {
        !is_signed_in(peer_client)
    });
}

#[test]
fn callback_requires_its_own_state_nonce_verifier_and_an_unused_code() {
    let provider = OidcProvider::start(ORIGIN);
    let node = provider.configure_node(Node::builder()).start();
    let [(url, cookie), (other_url, other_cookie)] = [(); 2].map(|()| start_sign_in(&node));
    let get_param = |url: &str, name: &str| {
        let url = url::Url::parse(url).unwrap();
        url.query_pairs()
            .find(|pair| pair.0 == name)
            .unwrap()
            .1
            .into_owned()
    };
    let client = make_client(&node, &cookie);
    for (name, expected_status) in [("state", 400), ("code_challenge", 403), ("nonce", 503)] {
        let mixed_url = url.replace(&get_param(&url, name), &get_param(&other_url, name));
        let response = client.get(&provider.authorize_user(&mixed_url, "root"));
        assert!(
            response
                .expect_status(expected_status)
                .header("set-cookie")
                .is_none()
        );
    }
    node.wait_for_log("nonce mismatch");
    let denial_path = format!(
        "/admin/sign-in/callback?error=%3Cb%3Edenied&state={}",
        get_param(&url, "state")
    );
    let page = client.get(&denial_path).expect_status(403).text();
    assert!(page.contains("denied") && !page.contains("<b>denied"));

    let callback_path = provider.authorize_user(&url, "root");
    node.anonymous_client()
        .get(&callback_path)
        .expect_status(400);
    make_client(&node, &other_cookie)
        .get(&callback_path)
        .expect_status(400);
    client.get(&callback_path).expect_status(303);
    client.get(&callback_path).expect_status(403);
}

#[test]
fn sign_in_recovers_from_provider_outage_and_key_rotation() {
    let mut provider = OidcProvider::start(ORIGIN);
    provider.stop();
    let nodes = start_oidc_nodes(&Backend::Sqlite, &provider);
    submit_form(
        &make_same_origin_client(&nodes[0]),
        "/admin/sign-in/provider",
        &[],
    )
    .expect_status(503);
    for _ in 0..2 {
        provider.restart();
        let client = sign_in_user(&provider, &nodes, "root").remove(0);
        provider.stop();
        client.get("/admin/teams").expect_status(200);
    }
}

#[test]
fn browser_signs_in_adds_teams_and_switches_between_them() {
    let port = ReservedPort::reserve();
    let provider = OidcProvider::start(&format!("http://{}", port.address()));
    let builder = Node::builder().args(["--listen", &port.address().to_string()]);
    let (node, browser) = (provider.configure_node(builder).start(), Browser::start());
    provider.set_groups(&json!({ "ann": ["operators", "marketing"] }));

    browser.set_viewport(1280, 800);
    browser.open_page(node.address(), "/admin/teams");
    browser.save_screenshot("single-sign-on");
    browser
        .find_element("form[action$=provider] button")
        .click();
    browser.find_element("[name=login]").fill_text("ann");
    browser
        .find_element("[name=password]")
        .fill_text(&format!("any{}", Browser::ENTER));
    browser
        .find_element("form:has([value=consent]) button")
        .click();
    browser.wait_for_text("No teams");
    browser
        .find_element("[name=group]")
        .fill_text(&format!("marketing{}", Browser::ENTER));
    browser.wait_for_text("Group marketing");
    browser.save_screenshot("teams");

    browser
        .find_element(".team-switch [value=marketing]")
        .click();
    browser.find_element(".team-switch button").click();
    browser.wait_for_text("Write · ann@example.com");
    browser
        .find_element(".shorten [name=url]")
        .fill_text(&format!("{}{}", make_target("a"), Browser::ENTER));
    browser.find_element(".cards .card");
    let api = node.api_client();
    assert_eq!(
        api.get("/api/v1/urls").json()["urls"][0]["owner"],
        "marketing"
    );
    let entry = &api.get("/api/v1/audit?action=team.set").json()["entries"][0];
    assert_eq!(
        [&entry["actor"], &entry["actorType"]],
        ["ann@example.com", "user"]
    );
    browser.find_element(".current-user button").click();
    browser.wait_for_text("You are signed out.");
}
