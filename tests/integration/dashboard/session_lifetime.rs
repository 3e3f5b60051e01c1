//! Expiry and sign-out of the sessions of keys and of users, and the cookie behind an HTTPS proxy.

use jiff::Timestamp;

use super::oidc_provider::OidcProvider;
use super::security::is_signed_in;
use super::single_sign_on::{ORIGIN, sign_in_user, start_oidc_nodes};
use super::*;
use crate::support::helpers::{execute_sql, query_integer};
use crate::support::{API_KEY, Backend, Browser, Certificates, ReverseProxy, wait_until};

on_both_backends!(sessions_end_on_every_node_at_sign_out_and_at_expiry);

fn sessions_end_on_every_node_at_sign_out_and_at_expiry(backend: &Backend) {
    let provider = OidcProvider::start(ORIGIN);
    let nodes = start_oidc_nodes(backend, &provider);
    let sign_in_key = || {
        let cookie = get_session_cookie(&nodes[0], API_KEY);
        Vec::from_iter(
            nodes
                .iter()
                .map(|node| make_same_origin_client(node).with_header("Cookie", &cookie)),
        )
    };
    let sign_in_root = || sign_in_user(&provider, &nodes, "root");
    let get_time_ms = || Timestamp::now().as_millisecond();
    let kinds: [(&dyn Fn() -> Vec<HttpClient>, _, i64); 2] = [
        (&sign_in_key, "sign_ins", 7 * 24),
        (&sign_in_root, "user_sessions", 12),
    ];
    for (sign_in, table, ttl_hours) in kinds {
        let [signed_out_clients, expiring_clients] = [(); 2].map(|()| sign_in());
        assert!(signed_out_clients.iter().all(is_signed_in));
        submit_form(signed_out_clients.last().unwrap(), "/admin/sign-out", &[]).expect_status(303);
        wait_until("every node rejects the session", || {
            !signed_out_clients.iter().any(is_signed_in)
        });
        assert!(expiring_clients.iter().all(is_signed_in));

        let expires_at = query_integer(
            backend,
            &nodes[0],
            &format!("SELECT expires_at FROM carom.{table}"),
        );
        assert_eq!(
            (expires_at - get_time_ms() + 1_800_000) / 3_600_000,
            ttl_hours
        );
        let expires_at = get_time_ms() + 1_000;
        execute_sql(
            backend,
            &nodes[0],
            &format!("UPDATE carom.{table} SET expires_at = {expires_at}"),
        );
        // Makes every node reload the session.
        issue_key(&nodes[0], "acme", "read");
        wait_until("the session expires", || {
            !expiring_clients.iter().any(is_signed_in)
        });
    }
}

#[test]
fn session_cookie_is_secure_behind_an_https_proxy() {
    let node = Node::builder()
        .args(["--admin-listen", "127.0.0.1:0"])
        .start();
    let (certificates, browser) = (Certificates::generate(), Browser::start());
    for start_proxy in [
        ReverseProxy::start_haproxy_with_tls,
        ReverseProxy::start_nginx_with_tls,
    ] {
        let proxy = start_proxy(
            [node.address(); 2],
            [node.admin_address(); 2],
            &certificates,
        );
        browser.open_url(&format!("https://{}/admin", proxy.get_tls_addresses()[1]));
        browser
            .find_element("[name=key]")
            .fill_text(&format!("{API_KEY}{}", Browser::ENTER));
        let sign_out_button = browser.find_element(".current-user button");
        let cookie = browser.get_cookie("carom_session");
        assert_eq!([&cookie["secure"], &cookie["httpOnly"]], [true, true]);
        sign_out_button.click();
        browser.wait_for_text("You are signed out.");
    }
}
