//! What the plain port serves when TLS is on.

use serde_json::json;

use super::*;
use crate::support::{API_KEY, Browser, wait_until};

#[test]
fn links_respond_in_one_hop_and_forms_move_to_https() {
    let authority = Authority::new();
    let node = authority.start_node(&["--base-url", "https://go.test"]);
    let client = node.public_client().with_header("Host", "go.test:80");
    let code = node.create_link(TARGET_URL);
    assert_eq!(client.get(&format!("/{code}")).location(), Some(TARGET_URL));
    let protected_link = json!({ "url": TARGET_URL, "password": "correct horse" });
    let protected_path = format!("/{}", node.api_client().create_link_with(&protected_link));
    for path in ["/admin/links?q=a%20b", &protected_path] {
        for (method, body) in [
            ("GET", None),
            ("POST", Some(&b"password=correct+horse"[..])),
        ] {
            let response = client.send_request(method, path, body).unwrap();
            assert_eq!(
                response.location(),
                Some(&*format!("https://go.test{path}"))
            );
        }
    }
}

#[test]
fn trusted_proxy_is_assumed_to_terminate_tls() {
    let authority = Authority::new();
    let node = authority.start_node(&["--trusted-proxy", "127.0.0.1"]);
    let get_location = |protocol| {
        let client = node
            .public_client()
            .with_header("X-Forwarded-Proto", protocol);
        client
            .get("/admin")
            .location()
            .unwrap_or_default()
            .to_owned()
    };
    assert!(!get_location("https").starts_with("https://"));
    assert_eq!(
        get_location("http"),
        format!("https://{}/admin", get_tls_address(&node))
    );
}

#[test]
fn api_rejects_remote_plaintext_requests() {
    let authority = Authority::new();
    authority.issue_certificate("server", &["localhost"]);
    let node = (authority.configure_node(&["server"]).skip_ready_wait())
        .args([
            "--proxy-protocol",
            "--trusted-proxy",
            "127.0.0.1,10.0.0.0/8",
        ])
        .start();
    let build_proxy_header = |source| format!("PROXY TCP4 {source} 127.0.0.1 1234 80\r\n");
    let headers = format!("HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {API_KEY}\r\n");
    let list_request = format!("GET /api/v1/urls {headers}\r\n");
    let yourls_request = build_request(&format!(
        "yourls-api.php?action=db-stats&signature={API_KEY}"
    ));
    let upload_request =
        format!("POST /api/v1/urls {headers}Expect: 100-continue\r\nContent-Length: 9\r\n\r\n");
    for (source, request, expected_status) in [
        ("203.0.113.7", &list_request, "403"),
        ("203.0.113.7", &upload_request, "403"),
        ("203.0.113.7", &build_request("healthz"), "200"),
        ("203.0.113.7", &yourls_request, "403"),
        ("10.0.0.1", &yourls_request, "200"),
        ("10.0.0.1", &list_request, "200"),
        ("127.0.0.2", &upload_request, "100"),
    ] {
        let mut socket = TcpStream::connect(node.address()).unwrap();
        let head = exchange_request(&mut socket, &(build_proxy_header(source) + request));
        assert_eq!(&head[9..12], expected_status, "{source} {request}");
    }
    let mut stream = authority.connect(&node, "localhost");
    stream
        .sock
        .write_all(build_proxy_header("203.0.113.7").as_bytes())
        .unwrap();
    assert!(exchange_request(&mut stream, &list_request).starts_with("HTTP/1.1 200"));
}

#[test]
fn browser_signs_in_and_follows_a_link_over_https() {
    let authority = Authority::new();
    let node = authority.start_node(&[]);
    let origin = format!("https://{}", get_tls_address(&node));
    let browser = Browser::start();
    browser.open_page(node.address(), "/admin");
    (browser.find_element("[name=key]")).fill_text(&format!("{API_KEY}{}", Browser::ENTER));
    browser.find_element(".sidebar");
    assert!(browser.current_url().starts_with(&origin));

    let target_url = format!("http://{}/healthz", node.address());
    let code = node.create_link(&target_url);
    browser.run_script(&format!("location = '{origin}/{code}'"));
    wait_until("the browser follows the link", || {
        browser.current_url() == target_url
    });

    let sign_in = format!("key={API_KEY}");
    let mut curl = authority.build_curl_command();
    curl.args([
        "--include",
        "--data",
        &sign_in,
        &format!("{origin}/admin/sign-in"),
    ]);
    let response = crate::support::run_command(&mut curl);
    assert!(
        response.contains("HttpOnly; SameSite=Lax; Secure"),
        "{response}"
    );
}
