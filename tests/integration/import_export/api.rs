//! Import and export over HTTP.

use std::io::Read;

use serde_json::{Value, json};

use super::parse_json_lines;
use crate::support::helpers::{
    assert_problem, assert_redirects_to, get_code, get_stores, make_target, read_until_closed,
    send_raw_request,
};
use crate::support::{API_KEY, Backend, HttpClient, HttpResponse, create_client};

const EXPORT_PATH: &str = "/api/v1/export";

on_both_backends!(
    owner_imports_and_exports_only_own_links,
    large_export_is_streamed_in_chunks
);

pub fn post_import(api: &HttpClient, query: &str, file: &str) -> HttpResponse {
    let path = format!("/api/v1/import?{query}");
    api.send_request("POST", &path, Some(file.as_bytes()))
        .unwrap()
}

fn fetch_export(api: &HttpClient, query: &str) -> Vec<Value> {
    parse_json_lines(
        &api.get(&format!("{EXPORT_PATH}?{query}"))
            .expect_status(200)
            .text(),
    )
}

fn owner_imports_and_exports_only_own_links(backend: &Backend) {
    let node = backend.start_node();
    let [ann, bob] = ["ann", "bob"].map(|owner| create_client(&node, owner, "write"));
    node.get("/mine").expect_status(404);
    let file = "code,url,tags,password\nmine,https://example.com/ann,t,\nsafe,https://example.com/,,hush\n";
    let report = post_import(&ann, "output=true", file)
        .expect_status(200)
        .json();
    assert!(
        report["output"].as_str().unwrap().contains("/mine\n"),
        "{report}"
    );
    assert_redirects_to(&node, "mine", &make_target("ann"));
    assert_eq!(node.get("/safe").location(), None);

    let file = format!(
        "code,url,owner,tags,kind,clicks\nmine,{},ann,,,9\nmine.,{0},,,,\npeek,http://{}/mine,,,,\n\
         route,/admin,,,route,\nbobs,{0},ann,t,,\n",
        make_target("ann"),
        node.address()
    );
    for query in ["dryRun=true", "overwrite=true"] {
        let report = post_import(&bob, query, &file).expect_status(200).json();
        assert!(
            report["created"] == 1 && report["rejected"] == 4,
            "{report}"
        );
        assert_eq!(report["remarks"][0]["reason"], "the code \"mine\" is taken");
        assert_eq!(report["rejects"].as_str().unwrap().lines().count(), 5);
    }
    for query in ["", "tag=t", "owner=bob"] {
        assert_eq!(
            Vec::from_iter(fetch_export(&bob, query).iter().map(get_code)),
            ["bobs"]
        );
    }
    let links = fetch_export(&ann, "");
    assert!(links.len() == 2 && links[0]["clicks"] != 9 && links[1]["passwordHash"].is_string());
    assert_eq!(fetch_export(&node.api_client(), "tag=t").len(), 2);

    let read_only_client = create_client(&node, "ann", "read");
    let protected_link = &fetch_export(&read_only_client, "")[1];
    assert!(protected_link["hasPassword"] == true && protected_link["passwordHash"].is_null());
    assert_problem(post_import(&read_only_client, "", &file), 403, None);
    assert_problem(post_import(&bob, "owner=ann", &file), 403, None);
    assert_problem(bob.get(&format!("{EXPORT_PATH}?owner=ann")), 403, None);
    assert_problem(bob.get(&format!("{EXPORT_PATH}?tag=%00")), 400, Some("tag"));
    assert_problem(node.anonymous_client().get(EXPORT_PATH), 401, None);
    assert_problem(
        post_import(&node.api_client(), "", "{\"caromSchema\":1}\n"),
        400,
        None,
    );

    let build_multi_code_csv = |count| {
        let codes = Vec::from_iter((0..count).map(|index| format!("m{index}")));
        format!(
            "url,custom links\nhttps://example.com/,{}\n",
            codes.join(" ")
        )
    };
    assert_eq!(
        post_import(&bob, "", &build_multi_code_csv(33)).json()["rejected"],
        1
    );
    let plan = json!({ "createsPerMinute": 2 });
    node.api_client()
        .send_json("PUT", "/api/v1/plans/default", &plan)
        .unwrap()
        .expect_status(200);
    post_import(&bob, "", &"https://example.com/\n".repeat(3)).expect_status(413);
    post_import(&bob, "", &build_multi_code_csv(3)).expect_status(413);
}

fn large_export_is_streamed_in_chunks(backend: &Backend) {
    const LINK_COUNT: usize = 600;
    let node = backend.start_node();
    // The export far exceeds the socket buffer and one page of rows.
    let url = make_target("x".repeat(12_000));
    let file = format!("url,tags\n{}", format!("{url},big\n").repeat(LINK_COUNT));
    assert_eq!(
        post_import(&node.api_client(), "", &file).json()["created"],
        LINK_COUNT
    );
    let build_request = |version, extra_headers| {
        format!(
            "GET {EXPORT_PATH}?tag=big HTTP/{version}\r\nHost: a\r\nAuthorization: Bearer {API_KEY}\r\n{extra_headers}\r\n"
        )
    };
    let start_export = |request: &str| {
        let mut stream = send_raw_request(&node, request);
        stream.read_exact(&mut [0; 12]).unwrap();
        stream
    };

    // More clients than worker threads stop reading, without blocking other requests.
    let stalled_streams =
        [(); 3].map(|()| start_export(&build_request("1.1", "Connection: close\r\n")));
    let csv = node
        .api_client()
        .get(&format!("{EXPORT_PATH}?format=csv"))
        .expect_status(200);
    assert_eq!(csv.header("content-type"), Some("text/csv; charset=utf-8"));
    assert_eq!(csv.text().lines().count(), 1 + LINK_COUNT);
    assert!(
        node.api_client()
            .send_request("HEAD", EXPORT_PATH, None)
            .unwrap()
            .expect_status(200)
            .body
            .is_empty()
    );

    let http10_response = read_until_closed(send_raw_request(&node, &build_request("1.0", "")));
    assert_eq!(
        parse_json_lines(http10_response.split_once("\r\n\r\n").unwrap().1).len(),
        LINK_COUNT
    );
    let pipelined_request = "GET /healthz HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n";
    let pipelined_responses = read_until_closed(send_raw_request(
        &node,
        &(build_request("1.1", "") + pipelined_request),
    ));
    assert!(pipelined_responses.contains("}\n\r\n0\r\n\r\nHTTP/1.1 200 OK\r\n"));

    let [complete_stream, truncated_stream, _] = stalled_streams;
    assert!(read_until_closed(complete_stream).ends_with("\r\n0\r\n\r\n"));
    if let Some((postgres, _)) = get_stores(backend) {
        postgres.execute("ALTER TABLE carom.link_tags RENAME TO lost");
        assert!(read_until_closed(truncated_stream).ends_with("}\n\r\n"));
        node.wait_for_log("a streamed response was cut short");
    }
}
