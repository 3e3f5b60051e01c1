//! The import page: its reports, its column picker and its downloads.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::browser_flows::sign_in;
use super::*;
use crate::import_export::samples::{LATIN1_CSV, UNKNOWN_HEADER_CSV, list_samples};
use crate::support::{API_KEY, Sandbox};

/// Returns the part of the page that shows the result.
fn upload_file(client: &HttpClient, tag: &str, file: &[u8]) -> String {
    let head = format!(
        "--x\r\nContent-Disposition: form-data; name=\"tag\"\r\n\r\n{tag}\r\n\
         --x\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a\"\r\n\r\n"
    );
    let body = [head.as_bytes(), file, b"\r\n--x--\r\n"].concat();
    let client = client.with_header("Content-Type", "multipart/form-data; boundary=x");
    let page = client
        .send_request("POST", "/admin/files", Some(&body))
        .unwrap()
        .text();
    page.split_once("id=\"import-result\"")
        .unwrap()
        .1
        .to_owned()
}

fn decode_download(page: &str, file_name: &str) -> Vec<u8> {
    let (_, suffix) = page
        .split_once(&format!("download=\"{file_name}\""))
        .unwrap();
    BASE64_STANDARD
        .decode(suffix.split([',', '"']).nth(2).unwrap())
        .unwrap()
}

#[test]
fn samples_are_imported_by_dashboard() {
    let node = Node::start();
    let client = sign_in_client(&node, API_KEY);
    for sample in list_samples() {
        let page = upload_file(&client, sample.name, &sample.build_file());
        sample.assert_result(&node, &page);
        let rejected_count = format!("Rejected</dt><dd>{}<", sample.counts[1]);
        assert!(
            page.contains(&rejected_count) && !page.contains(" --"),
            "{page}"
        );
    }
}

#[test]
fn import_page_names_its_controls_and_offers_downloads() {
    let node = Node::start();
    let client = sign_in_client(&node, API_KEY);
    let page = upload_file(&client, "", b"code,url\na,https://example.org/\n");
    let output = String::from_utf8(decode_download(&page, "rows-with-short-urls.csv")).unwrap();
    assert!(
        output.ends_with(&format!("{}/a\n", node.address())),
        "{output}"
    );
    let page = upload_file(&client, "", LATIN1_CSV);
    assert_eq!(decode_download(&page, "rejected-rows.csv"), LATIN1_CSV);
    for (file, expected_text) in [
        ("", "The file has no links"),
        (
            "code,url\na,https://example.org/b\n",
            "Overwrite existing links",
        ),
        ("url,date\nhttps://example.org/,1/2/2021\n", "Dates such as"),
        (
            "short url,url\na.example.org/a,~\nb.example.org/b,~\n",
            "Domain of every link",
        ),
    ] {
        let page = upload_file(&client, "", file.as_bytes());
        let is_misleading = page.contains(" --") || page.contains("is done");
        assert!(page.contains(expected_text) && !is_misleading, "{page}");
    }
    let export = client.get("/admin/files/export?format=csv");
    assert!(export.text().starts_with("\u{feff}code,"));
}

#[test]
fn column_picker_assigns_columns_and_lost_response_is_reported() {
    let (node, sandbox) = (Node::start(), Sandbox::default());
    let file = sandbox.path("links.csv");
    fs::write(&file, UNKNOWN_HEADER_CSV).unwrap();
    let browser = sign_in(&node, "/admin/files");
    browser
        .find_element("[type=file]")
        .fill_text(file.to_str().unwrap());
    browser.find_element("#import .primary").click();
    browser.find_element("[value='Page=url']").click();
    browser.find_element("[value='Handle=code']").click();
    browser.find_element("#columns [name=dryRun]").click();
    browser.wait_for_text("Dry run: nothing was stored");
    browser.find_element("#columns .primary").click();
    browser.wait_for_text("The import is done");
    browser.save_screenshot("import-columns");
    node.get("/jobs").expect_status(302);

    browser.run_script(
        "const send = fetch; fetch = (...args) => send(...args).then(() => Promise.reject())",
    );
    browser.find_element("#columns .primary").click();
    browser.wait_for_text("may have been processed");
    fs::remove_file(&file).unwrap();
    browser.find_element("#import .primary").click();
    browser.wait_for_text("The file was not sent");
}
