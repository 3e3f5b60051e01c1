//! Parameters of `/yourls-api.php` in a query, a form or a multipart body: no request returns 500,
//! no response contains the API key, and user input is never rendered as XML markup.
#![no_main]

use carom_fuzz::node::{API_KEY, send_request};
use serde_json::Value;

/// This tag is in the libFuzzer dictionary, and in no response of the API.
const INJECTED_TAG: &str = "<typed";
/// The empty content type selects the query.
const CONTENT_TYPES: [&str; 3] = [
    "",
    "application/x-www-form-urlencoded",
    "multipart/form-data; boundary=b",
];
const ACTIONS: [&str; 6] = [
    "shorturl",
    "expand",
    "url-stats",
    "stats",
    "db-stats",
    "version",
];
const FORMATS: [&str; 3] = ["json", "xml", "simple"];

fn select_item<'a>(items: &[&'a str], selector: u8) -> &'a str {
    items[usize::from(selector) % items.len()]
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&[type_selector, action_selector, format_selector], input)) =
        bytes.split_first_chunk()
    else {
        return;
    };
    let text = String::from_utf8_lossy(input);
    let params = format!(
        "signature={API_KEY}&action={}&format={}",
        select_item(&ACTIONS, action_selector),
        select_item(&FORMATS, format_selector)
    );
    let response = match select_item(&CONTENT_TYPES, type_selector) {
        // A newline in the query would start a second request.
        "" => send_request(
            &format!("GET /yourls-api.php?{}&{params}", text.replace('\n', "")),
            "",
            b"",
        ),
        content_type => send_request(
            &format!("POST /yourls-api.php?{params}"),
            &format!("Content-Type: {content_type}\r\n"),
            input,
        ),
    };
    // A link that contains the key would be listed in the responses to later inputs.
    if !text.contains(API_KEY) && !response.body.contains("link_1") {
        assert!(!response.body.contains(API_KEY), "{}", response.body);
    }
    let content_type = response.get_header("Content-Type").unwrap();
    if content_type.contains("json") {
        serde_json::from_str::<Value>(&response.body).unwrap();
    } else if content_type.contains("xml") {
        assert!(!response.body.contains(INJECTED_TAG), "{}", response.body);
    }
});
