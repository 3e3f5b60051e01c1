//! Dashboard queries, forms and uploads: none returns 500, and user input is never rendered as
//! markup.
#![no_main]

use std::sync::LazyLock;

use carom_fuzz::node::{API_KEY, create_link, send_request};

/// This tag is in the libFuzzer dictionary, and in no page template.
const INJECTED_TAG: &str = "<typed";
const FORM_PATHS: [&str; 4] = [
    "/admin",
    "/admin/link/edit?code=on",
    "/admin/files",
    "/admin/keys",
];
const PAGE_PATHS: [&str; 3] = ["/admin?", "/admin/link?code=on&", "/admin/analytics?"];

static SESSION_HEADERS: LazyLock<String> = LazyLock::new(|| {
    create_link(r#"{"alias": "on", "url": "https://example.com/"}"#);
    let sign_in = || {
        send_request(
            "POST /admin/sign-in",
            "",
            format!("key={API_KEY}").as_bytes(),
        )
    };
    let response = std::iter::repeat_with(sign_in)
        .find(|response| response.status != 503)
        .unwrap();
    let cookie = response.get_header("Set-Cookie").unwrap().split(';').next();
    format!(
        "Content-Type: multipart/form-data; boundary=b\r\nSec-Fetch-Site: same-origin\r\nCookie: {}\r\n",
        cookie.unwrap()
    )
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&selector, input)) = bytes.split_first() else {
        return;
    };
    let selector = usize::from(selector) % (FORM_PATHS.len() + PAGE_PATHS.len());
    let response = match FORM_PATHS.get(selector) {
        Some(path) => send_request(&format!("POST {path}"), &SESSION_HEADERS, input),
        None => {
            let (page, query) = (
                PAGE_PATHS[selector - FORM_PATHS.len()],
                String::from_utf8_lossy(input),
            );
            send_request(
                &format!("GET {page}{}", query.replace('\n', "")),
                &SESSION_HEADERS,
                b"",
            )
        }
    };
    if response
        .get_header("Content-Type")
        .is_some_and(|content_type| content_type.contains("html"))
    {
        assert!(!response.body.contains(INJECTED_TAG), "{}", response.body);
    }
});
