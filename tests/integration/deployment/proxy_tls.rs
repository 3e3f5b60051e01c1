//! TLS termination and admin port routing in the HAProxy and nginx configurations in `deploy/`.

use std::net::SocketAddr;
use std::process::Command;

use super::TARGET_URL;
use crate::support::helpers::create_alias;
use crate::support::{API_KEY, Certificates, Node, ReverseProxy, find_program, run_command};

type StartProxy = fn([SocketAddr; 2], [SocketAddr; 2], &Certificates) -> ReverseProxy;

fn check_proxy(start_proxy: StartProxy) {
    let node = Node::builder()
        .args(["--admin-listen", "127.0.0.1:0"])
        .start();
    let certificates = Certificates::generate();
    let proxy = start_proxy(
        [node.address(); 2],
        [node.admin_address(); 2],
        &certificates,
    );
    let link_path = format!("/{}", node.create_link(TARGET_URL));
    let http = format!("http://{}", proxy.address());
    let [https, admin] = proxy
        .get_tls_addresses()
        .map(|address| format!("https://{address}"));
    let authorization = format!("Authorization: Bearer {API_KEY}");
    let yourls_path = format!("/yourls-api.php?action=db-stats&signature={API_KEY}");
    let key_flags = ["--header", &authorization];
    let sign_in_flags = [
        "--data",
        &format!("key={API_KEY}"),
        "--header",
        &format!("Origin: {admin}"),
    ];
    for (origin, path, flags, expected_output) in [
        (&http, &*link_path, &[][..], format!("1.1 302 {TARGET_URL}")),
        (&https, &link_path, &[], format!("2 302 {TARGET_URL}")),
        (
            &http,
            "/admin",
            &[],
            "1.1 302 https://127.0.0.1/admin".into(),
        ),
        (&http, "/api/v1/urls", &key_flags, "1.1 403 ".into()),
        (&http, &yourls_path, &[], "1.1 403 ".into()),
        (&admin, &yourls_path, &[], "2 200 ".into()),
        (&https, "/api/v1/urls", &key_flags, "2 404 ".into()),
        (&admin, "/api/v1/urls", &key_flags, "2 200 ".into()),
        (
            &admin,
            "/admin/sign-in",
            &sign_in_flags,
            format!("2 303 {admin}/admin"),
        ),
        (&admin, "/metrics", &[], "2 404 ".into()),
    ] {
        let mut curl = Command::new(find_program("curl", "curl"));
        // The configurations exempt 127.0.0.1 from their HTTPS rules.
        curl.args([
            "--silent",
            "--noproxy",
            "*",
            "--interface",
            "127.0.0.2",
            "--output",
            "/dev/null",
        ]);
        curl.args([
            "--write-out",
            "%{http_version} %{http_code} %{redirect_url}",
        ]);
        curl.arg("--cacert")
            .arg(certificates.certificate_path("ca"));
        let output = run_command(curl.args(flags).arg(format!("{origin}{path}")));
        assert_eq!(output, expected_output, "{origin}{path}");
    }
}

#[test]
fn haproxy_terminates_tls_and_routes_the_admin_port() {
    check_proxy(ReverseProxy::start_haproxy_with_tls);
}

#[test]
fn nginx_terminates_tls_and_routes_the_admin_port() {
    check_proxy(ReverseProxy::start_nginx_with_tls);
}

#[test]
fn image_default_base_url_allows_a_first_start_and_yields_to_a_stored_one() {
    let dockerfile = include_str!("../../../deploy/Dockerfile");
    let default_url = (dockerfile.split_whitespace())
        .find_map(|word| word.strip_prefix("CAROM_DEFAULT_BASE_URL="))
        .unwrap();
    let data_dir = tempfile::TempDir::new().unwrap();
    for (code, flags, expected_url) in [
        ("first", &[][..], default_url),
        (
            "second",
            &["--base-url", "https://go.test"],
            "https://go.test",
        ),
        ("third", &[], "https://go.test"),
    ] {
        let node = (Node::builder().env("CAROM_DEFAULT_BASE_URL", default_url))
            .args([
                "--listen",
                "0.0.0.0:0",
                "--data-dir",
                data_dir.path().to_str().unwrap(),
            ])
            .args(flags.to_vec())
            .start();
        create_alias(&node, code);
        let link = node
            .api_client()
            .get(&format!("/api/v1/urls/{code}"))
            .json();
        assert_eq!(link["shortUrl"], format!("{expected_url}/{code}"));
    }
}
