//! curl and Chromium follow a link and sign in, with a renewed certificate.

use std::process::Command;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use x509_parser::pem::parse_x509_pem;

use super::*;
use crate::support::{API_KEY, Browser, MockServer, find_program};

on_both_backends!(curl_and_chromium_follow_a_link_and_sign_in);

fn curl_and_chromium_follow_a_link_and_sign_in(backend: &Backend) {
    let challenge = get_stores(backend).map_or(Challenge::Http, |_| Challenge::TlsAlpn);
    let testbed = Testbed::start(challenge, LONG_LIFETIME_SECONDS);
    let node = testbed.configure_node(backend.node_builder()).start();
    testbed.pebble.set_dns_failure(DOMAIN, true);
    add_domain(&node, DOMAIN);
    let first_leaf = testbed.wait_for_leaf(BASE_HOST);
    request_renewal(&node, BASE_HOST);
    let second_leaf = testbed.wait_for_new_leaf(BASE_HOST, &first_leaf);

    let target = MockServer::start();
    let code = node.create_link(&format!("http://{}/destination", target.address()));
    let base_url = testbed.base_url();
    let short_url = format!("{base_url}/{code}");

    let run_curl = |arguments: &[&str]| {
        let mut command = Command::new(find_program("curl", "curl"));
        command.args(["--silent", "--show-error", "--fail", "--location"]);
        command.args(["--noproxy", "*", "--cookie", "", "--resolve"]);
        command.arg(format!(
            "{BASE_HOST}:{}:127.0.0.1",
            testbed.tls_port.number()
        ));
        run_command((command.arg("--cacert").arg(testbed.pebble.root_path())).args(arguments))
    };
    assert!(run_curl(&[&short_url]).contains("/destination"));
    let home_page = run_curl(&[
        &format!("{base_url}/admin/sign-in"),
        "--header",
        &format!("Origin: {base_url}"),
        "--data",
        &format!("key={API_KEY}"),
    ]);
    assert!(home_page.contains(&code), "{home_page}");

    let browser = start_browser(&testbed.pebble);
    browser.open_url(&short_url);
    browser.wait_for_text("/destination");
    browser.open_url(&format!("{base_url}/admin"));
    browser.find_element("[name=key]").fill_text(API_KEY);
    browser.press_keys([Browser::ENTER]);
    browser.wait_for_text(&code);

    node.wait_for_log("TLS-ALPN-01 validation failed");
    browser.open_url(&format!("{base_url}/admin/domains"));
    browser.wait_for_text("Certificate failed");
    browser.wait_for_text("validation failed");
    browser.save_screenshot("domain-certificates");
    (browser.find_element("a[href='/admin/domains/certificates']")).click();
    browser.wait_for_text("Last error");
    browser.wait_for_text("validation failed");
    browser.save_screenshot("certificates");
    (browser.find_element(&format!("[value='{BASE_HOST}'] + button"))).click();
    browser.wait_for_text("will be ordered shortly");
    testbed.wait_for_new_leaf(BASE_HOST, &second_leaf);
}

/// Starts a browser that accepts only certificate chains with the intermediate of `pebble`.
fn start_browser(pebble: &Pebble) -> Browser {
    let intermediate = pebble.fetch_certificate("intermediates");
    let (_, pem) = parse_x509_pem(intermediate.as_bytes()).unwrap();
    let key_digest = digest(&SHA256, pem.parse_x509().unwrap().public_key().raw);
    let key_digest = BASE64_STANDARD.encode(key_digest);
    Browser::start_verifying(vec![
        format!("--ignore-certificate-errors-spki-list={key_digest}"),
        format!(
            "--host-resolver-rules=MAP {BASE_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        ),
    ])
}

#[test]
fn certificates_command_uses_the_api_with_the_server_flag() {
    let testbed = Testbed::start(Challenge::Http, LONG_LIFETIME_SECONDS);
    let node = testbed.configure_node(Node::builder()).start();
    let leaf = testbed.wait_for_leaf(BASE_HOST);
    let server_url = format!("http://{}", node.address());
    let run_on_server = |arguments: &[&str]| {
        let flags = ["--server", &server_url, "--api-key", API_KEY];
        run_command(build_carom_command().args(arguments).args(flags))
    };
    for arguments in [
        &["certificates", "list"][..],
        &["certificates", "list", "--json"],
    ] {
        let expected = run_cli(&Backend::Sqlite, &node, arguments);
        assert!(expected.contains(BASE_HOST), "{expected}");
        assert_eq!(run_on_server(arguments), expected);
    }
    run_on_server(&["certificates", "renew", BASE_HOST]);
    testbed.wait_for_new_leaf(BASE_HOST, &leaf);
}
