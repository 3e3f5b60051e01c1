//! Imports into a database that is in use.

use std::fmt::Write as _;
use std::io::Write;
use std::process::Stdio;

use serde_json::json;

use super::Workspace;
use super::api::post_import;
use crate::support::helpers::{assert_redirects_to, make_link_path, make_target};
use crate::support::{Backend, Node, wait_until};

on_both_backends!(
    import_enforces_link_validation_rules,
    interrupted_import_creates_no_duplicates
);

fn import_enforces_link_validation_rules(backend: &Backend) {
    let node = backend.start_node();
    let workspace = Workspace::for_node(backend, &node);
    assert_cached_404_is_invalidated(&node, &workspace);
    assert_overwrite_requires_flag(&node, &workspace);
    assert_redirect_chains_are_resolved(&node, &workspace);
    assert_dry_run_matches_import(&workspace);
    assert_overwrite_keeps_blocks_and_click_limits(&node, &workspace);
}

fn assert_cached_404_is_invalidated(node: &Node, workspace: &Workspace) {
    node.get("/fresh").expect_status(404);
    let file = "code,url,title,clicks\nfresh,https://example.com/1,Kept,10\n";
    workspace.run_import(file, "").assert_counts([1, 0, 0, 0]);
    wait_until("the link redirects", || node.get("/fresh").status == 302);
}

fn assert_overwrite_requires_flag(node: &Node, workspace: &Workspace) {
    let file = "code,url,clicks\nfresh,https://example.com/2,500\nfresh,https://example.com/3,0\n";
    workspace
        .run_import(file, "")
        .assert_counts([0, 0, 0, 2])
        .assert_line_message(2, "--overwrite");
    workspace
        .run_import(file, "--overwrite --owner other")
        .assert_counts([0, 0, 0, 2])
        .assert_line_message(2, "is taken");
    workspace
        .run_import(file, "--overwrite --dry-run")
        .assert_counts([0, 0, 1, 1]);
    workspace.assert_links(json!([{ "url": make_target(1) }]));
    workspace
        .run_import(file, "--overwrite")
        .assert_counts([0, 0, 1, 1])
        .assert_line_message(3, "earlier row");
    workspace
        .run_import(file, "--overwrite")
        .assert_counts([0, 1, 0, 1]);
    let link = &workspace.export_links()[0];
    // The single click so far may be aggregated before or after the import raises the total.
    assert!(matches!(link["clicks"].as_u64(), Some(500 | 501)), "{link}");
    assert_eq!(link["title"], "Kept");
    wait_until("the new target is served", || {
        node.get("/fresh").location() == Some(&make_target(2))
    });
}

fn assert_redirect_chains_are_resolved(node: &Node, workspace: &Workspace) {
    let confirm_link = json!({ "url": make_target("secret"), "alias": "locked", "confirm": true });
    node.api_client().create_link_with(&confirm_link);
    let file = "code,url\nc1,~/c2#top\nc2,~/c3.\nc3,https://example.com/end\nold,~/fresh\n\
        round,~/about\nabout,~/round\nnowhere,~/missing\npeek,~/locked\n";
    let file = file.replace('~', &format!("http://{}", node.address()));
    workspace
        .run_import(&file, "--dry-run")
        .assert_counts([4, 0, 0, 4]);
    let result = workspace.run_import(&file, "").assert_counts([4, 0, 0, 4]);
    result
        .assert_line_message(6, "short link of this installation")
        .assert_line_message(9, "plain redirect");
    wait_until("the links redirect", || node.get("/c1").status == 302);
    assert_redirects_to(node, "c1", &make_target("end#top"));
    assert_redirects_to(node, "old", &make_target(2));
}

fn assert_dry_run_matches_import(workspace: &Workspace) {
    workspace.run_text("plans set small --max-links 3");
    workspace.run_text("owners set lee --plan small");
    std::fs::write(workspace.path("blocked"), "bad.example.net\n").unwrap();
    let file = "code,url\nfresh.,https://example.com/\napi/x,https://example.com/\n\
        js,javascript:alert(1)\nbad,https://bad.example.net/\nl1,https://example.com/\n\
        ,https://example.com/\n,https://example.com/\nl4,https://example.com/\n";
    let initial_count = workspace.export_links().len();
    for (flag, added_count) in [("--dry-run", 0), ("", 3)] {
        let result = workspace.run_import(file, &format!("--owner lee --blocklist blocked {flag}"));
        let result = result
            .assert_counts([3, 0, 0, 5])
            .assert_line_message(2, "is taken")
            .assert_line_message(3, "own routes");
        result
            .assert_line_message(4, "scheme")
            .assert_line_message(5, "block")
            .assert_line_message(9, "plan");
        assert_eq!(workspace.export_links().len(), initial_count + added_count);
    }
    let second_result = workspace.run_import(file, "--owner lee --blocklist blocked --dry-run");
    second_result.assert_counts([0, 3, 0, 5]);
}

fn assert_overwrite_keeps_blocks_and_click_limits(node: &Node, workspace: &Workspace) {
    let key_response =
        (node.api_client()).post("/api/v1/keys", &json!({ "owner": "max", "role": "write" }));
    let owner_client = node
        .api_client()
        .with_api_key(key_response.json()["key"].as_str().unwrap());
    for alias in ["phish", "few"] {
        owner_client.create_link_with(&json!({ "url": make_target("old"), "alias": alias }));
    }
    let (block_path, reason) = (
        format!("{}/block", make_link_path("phish")),
        json!({ "reason": "fraud" }),
    );
    node.api_client()
        .send_json("PUT", &block_path, &reason)
        .unwrap()
        .expect_status(200);
    for (file, expected_rejected) in [
        ("code,url\nphish,https://example.com/new\n", 1),
        (
            "code,url,disabled\nphish,https://example.com/old,false\n",
            1,
        ),
        (
            "code,url,title\nphish,https://example.com/old,Harmless\n",
            0,
        ),
    ] {
        for query in ["overwrite=true&dryRun=true", "overwrite=true"] {
            let report = post_import(&owner_client, query, file)
                .expect_status(200)
                .json();
            assert_eq!(report["rejected"], expected_rejected, "{report}");
        }
        assert_eq!(node.get("/phish").location(), None);
    }
    let exhausted_csv = "code,url,maxClicks,clicks\nfew,https://example.com/old,3,3\n";
    assert_eq!(
        post_import(&owner_client, "overwrite=true", exhausted_csv).json()["overwritten"],
        1
    );
    node.get("/few").expect_status(410);
    // An administrator may change the blocked link, as with an edit. The block stays until it is lifted.
    let fixed_csv = "code,url\nphish,https://example.com/new\n";
    workspace
        .run_import(fixed_csv, "--overwrite")
        .assert_counts([0, 0, 1, 0]);
    let link = node.api_client().get(&make_link_path("phish")).json();
    assert_eq!(link["url"], "https://example.com/new");
    node.get("/phish").expect_status(410);
    assert!(node.api_client().delete(&block_path).status < 300);
    wait_until("the link works", || node.get("/phish").status == 302);
}

#[test]
fn dry_run_resolves_earlier_rows_without_initialized_database() {
    let workspace = Workspace::new_sqlite();
    let file = "code,url,confirm,forwardQuery,forwardPath\nasks,@,true\npasses,@,,true\n\
        a,~/asks\nb,~/passes?x=1\nc,~/passes,,,true\n,@\n,@\n";
    let file = (file.replace('~', "http://127.0.0.1:8080")).replace('@', &make_target("end"));
    for flags in ["--dedupe --dry-run", "--dedupe"] {
        let result = workspace
            .run_import(&file, flags)
            .assert_counts([4, 1, 0, 2]);
        result
            .assert_line_message(4, "plain redirect")
            .assert_line_message(5, "plain redirect");
    }
}

fn interrupted_import_creates_no_duplicates(backend: &Backend) {
    const ROW_COUNT: u64 = 6_000;
    let workspace = Workspace::new(backend, "data".as_ref());
    // The input exceeds the importer's read-ahead on a pipe. A third of the rows have no code and
    // are identical.
    let (mut file, padding) = (String::from("code,url,clicks,notes\n"), "x".repeat(800));
    writeln!(file, "first,http://127.0.0.1:8080/last,0,").unwrap();
    for row_index in 2..ROW_COUNT {
        let code = if row_index % 3 == 0 {
            String::new()
        } else {
            format!("c{row_index}")
        };
        writeln!(file, "{code},https://example.com/same,2,{padding}").unwrap();
    }
    workspace.run_import("", "").assert_counts([0; 4]);
    let mut command = workspace.build_command("import -");
    let mut child = command
        .stdin(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let mut pipe = child.stdin.take().unwrap();
    pipe.write_all(file.as_bytes()).unwrap();
    wait_until("a chunk is stored", || {
        workspace.run_text("list --limit 1").contains("same")
    });
    child.kill().unwrap();
    child.wait().unwrap();
    writeln!(file, "last,https://example.com/end,0,").unwrap();
    let second_result = workspace.run_import(&file, "");
    let [created, existing, ..] = second_result.counts;
    assert!(
        created > 0 && existing > 0 && second_result.exit_code == 0,
        "{second_result:?}"
    );
    let links = workspace.export_links();
    let clicks: u64 = links
        .iter()
        .map(|link| link["clicks"].as_u64().unwrap())
        .sum();
    assert_eq!(
        (links.len() as u64, clicks),
        (ROW_COUNT, 2 * (ROW_COUNT - 2))
    );
    assert_eq!(links.last().unwrap()["url"], make_target("end"));
}
