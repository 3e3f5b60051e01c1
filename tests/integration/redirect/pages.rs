//! The public HTML pages, rendered in a real browser.

use super::*;
use crate::support::{Browser, MockServer, ReservedPort};

#[test]
fn public_pages_work_in_browser() {
    let (node, browser) = (Node::start(), Browser::start());
    assert_password_and_confirm_forms_redirect(&node, &browser);
    assert_pages_are_responsive_and_support_dark_mode(&node, &browser);
}

fn assert_pages_are_responsive_and_support_dark_mode(node: &Node, browser: &Browser) {
    create_link(node, "asking", json!({ "confirm": true }));
    let closed_port = ReservedPort::reserve();
    let database_url = format!("postgres://carom@{}/carom", closed_port.address());
    let disconnected_node = Node::builder().args(["--database", &database_url]);
    let disconnected_node = disconnected_node
        .expect_error("database")
        .skip_ready_wait()
        .start();
    for (name, node, path, heading) in [
        ("root", node, "/", "Short links"),
        ("404", node, "/none", "There is no such link"),
        ("410", node, "/once", "This link is no longer active"),
        (
            "503",
            &disconnected_node,
            "/a",
            "This link cannot be opened right now",
        ),
        ("password", node, "/locked", "This link has a password"),
        ("confirm", node, "/asking", "Open this link?"),
    ] {
        browser.open_page(node.address(), path);
        assert_eq!(browser.find_element("h1").text(), heading);
        for (variant, width, is_dark) in [("light", 800, false), ("dark-phone", 320, true)] {
            browser.set_viewport(width, 560);
            browser.set_dark_mode(is_dark);
            let actual_style = browser.run_script(
                "const page = document.documentElement;
                 return [page.scrollWidth, getComputedStyle(page).color]",
            );
            let text_color = if is_dark { "255, 255, 255" } else { "0, 0, 0" };
            assert_eq!(
                actual_style,
                json!([width, format!("rgb({text_color})")]),
                "{name}"
            );
            browser.save_screenshot(&format!("{name}-{variant}"));
        }
    }
}

fn assert_password_and_confirm_forms_redirect(node: &Node, browser: &Browser) {
    let application = MockServer::start();
    let url = application.url("/report");
    let password = "grüne Äpfel & 100% = +";
    for link in [
        json!({ "url": url, "alias": "locked", "password": password, "forwardQuery": true }),
        json!({ "url": url, "alias": "once", "confirm": true, "maxClicks": 1 }),
    ] {
        node.api_client().create_link_with(&link);
    }

    browser.open_page(node.address(), "/locked?page=2");
    assert_eq!(browser.take_console_errors(), [""; 0]);
    browser.find_element("input").fill_text("a guess");
    browser.find_element("button").click();
    browser.wait_for_text("That password is wrong");
    assert_eq!(
        browser.find_element("input:focus").get_property("value"),
        ""
    );
    browser.press_keys(password.chars().chain([Browser::ENTER]));
    browser.wait_for_text(r#""method":"GET""#);
    assert_eq!(browser.current_url(), format!("{url}?page=2"));
    assert!(
        !browser.page_text().contains("pfel"),
        "{}",
        browser.page_text()
    );
    assert!(browser.take_console_errors()[0].contains("403"));

    browser.open_page(node.address(), "/once");
    browser.find_element("button").click();
    browser.wait_for_text(r#""target":"/report""#);
}

#[test]
fn protocol_limits_return_specific_statuses() {
    let node = Node::start();
    create_link(&node, "hook", json!({ "status": 307 }));
    let format_request = |request_line: &str, remainder: &str| {
        format!("{request_line} HTTP/1.1\r\nHost: h\r\nConnection: close\r\n{remainder}")
    };
    let format_post = |length: usize| {
        let remainder = format!("Content-Length: {length}\r\n\r\n{}", "a".repeat(length));
        format_request("POST /hook", &remainder)
    };
    let chunked_body = format!(
        "Transfer-Encoding: chunked\r\n\r\n4001\r\n{}\r\n0\r\n\r\n",
        "a".repeat(0x4001)
    );
    let long_request_line = format!("GET /{}", "a".repeat(64 << 10));
    // Each request is sent with one write, so that its body arrives with its head.
    let requests = [
        format_post(16 << 10),
        format_post((16 << 10) + 1),
        format_request("POST /hook", &chunked_body),
        format_request("CONNECT 127.0.0.1:1", "\r\n"),
        format_request("CONNECT /hook", "\r\n"),
        format_request(&long_request_line, "\r\n"),
    ];
    let get_status =
        |request: String| read_until_closed(send_raw_request(&node, &request))[9..12].to_owned();
    assert_eq!(
        requests.map(get_status),
        ["307", "413", "413", "501", "501", "414"]
    );
}
