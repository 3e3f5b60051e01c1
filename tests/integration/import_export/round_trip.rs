//! Exports that are imported into another database.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{Workspace, parse_json_lines};
use crate::support::helpers::{
    URLS_PATH, assert_redirects_to, get_code, get_stores, make_link_path, make_target,
    wait_for_clicks,
};
use crate::support::{Backend, Node};

/// The tables that `export --all` omits. Every other table must be in the file.
const TRANSIENT_TABLES: [&str; 4] = ["changes", "history", "migrations", "visitor_keys"];
const SPECIAL_LABELS: [&str; 5] = ["=1+1", "'@SUM(A1)", "<script>", "\x1b[31m, \"b\"|c", "NULL"];

on_both_backends!(export_round_trip_preserves_links);

/// Returns the code of a plain link with one click, and an owner's API key.
fn populate_node(node: &Node) -> (String, String) {
    let api = node.api_client();
    api.post("/api/v1/domains", &json!({ "host": "go.example.org" }))
        .expect_status(201);
    let key_response = api.post("/api/v1/keys", &json!({ "owner": "-kim", "role": "write" }));
    let key = key_response.expect_status(201).json()["key"]
        .as_str()
        .unwrap()
        .to_owned();
    let rules = json!([{ "languages": ["de"], "url": make_target("de") }]);
    for link in [
        json!({ "alias": "007", "title": " two\r\nlines ", "tags": ["caromSchema"], "ttlSeconds": 9000, "status": 308 }),
        json!({ "alias": "007", "maxClicks": i64::MAX, "domain": "go.example.org", "forwardQuery": true, "forwardPath": true }),
        json!({ "alias": "-Ü/x", "ignoreCase": true, "confirm": true, "disabled": true, "rules": rules }),
        json!({ "alias": "locked", "password": "open sesame", "startsAt": "2021-01-01T00:00:00Z" }),
        json!({ "alias": "twice", "maxClicks": 2 }),
        json!({ "alias": "deleted" }),
    ]
    .into_iter()
    .chain(SPECIAL_LABELS.map(|label| json!({ "title": label, "tags": [label, "t"] })))
    {
        let mut link: Value = link;
        link["url"] = make_target("x?a=1,2").into();
        api.with_api_key(&key).create_link_with(&link);
    }
    api.create_link_with(&json!({ "url": "/users/kim", "alias": "kim", "kind": "route" }));
    api.delete(&make_link_path("deleted")).expect_status(204);
    let plain_code = node.create_link(&make_target("plain"));
    for code in [&*plain_code, "twice"] {
        node.public_client()
            .with_header(
                "User-Agent",
                "Mozilla/5.0 (X11; Linux x86_64) Gecko/20100101 Firefox/130.0",
            )
            .get(&format!("/{code}"))
            .expect_status(302);
    }
    wait_for_clicks(node, &plain_code, 1);
    wait_for_clicks(node, "twice", 1);
    (plain_code, key)
}

fn clear_short_urls(mut links: Vec<Value>) -> Vec<Value> {
    links
        .iter_mut()
        .for_each(|link| link["shortUrl"] = Value::Null);
    links
}

fn export_round_trip_preserves_links(backend: &Backend) {
    let node = backend.start_node();
    populate_node(&node);
    let source = Workspace::for_node(backend, &node);
    let links = clear_short_urls(source.export_links());
    assert_eq!(links.len(), 12);
    assert!(
        links[4]["spentClicks"] == 1 && links[11]["dedupe"] == true,
        "{links:?}"
    );
    let csv = source.run_text("export --format csv");
    for record in csv::Reader::from_reader(csv.as_bytes()).records() {
        let is_formula = |cell: &str| cell.starts_with(['=', '+', '-', '@']);
        assert!(!record.unwrap().iter().any(is_formula), "{csv}");
    }
    // A spreadsheet strips leading zeros from a number.
    for file in [source.run_text("export"), csv.replace("\n007,", "\n7,")] {
        let destination = Workspace::new_sqlite();
        destination
            .run_import(&file, "")
            .assert_counts([12, 0, 0, 0]);
        assert_eq!(clear_short_urls(destination.export_links()), links);
        source
            .run_import(&file, "--overwrite")
            .assert_counts([0, 12, 0, 0]);
    }
    assert_eq!(clear_short_urls(source.export_links()), links);
    assert_eq!(
        parse_json_lines(&source.run_text("export --tag t")).len(),
        SPECIAL_LABELS.len()
    );
    assert_eq!(
        parse_json_lines(&source.run_text("export --owner admin")).len(),
        2
    );

    let other_workspace = Workspace::new_sqlite();
    other_workspace.run_text(&format!("shorten {}", make_target("plain")));
    other_workspace
        .run_import(source.run_text("export"), "")
        .assert_counts([12, 0, 0, 0]);
}

/// Returns each table's rows as an unordered set, with column names.
fn parse_tables(file: &str) -> BTreeMap<String, BTreeSet<String>> {
    let (mut tables, mut table_header) = (BTreeMap::<_, BTreeSet<_>>::new(), Value::Null);
    for line in parse_json_lines(file) {
        if let Some(table) = line["table"].as_str() {
            tables.insert(table.to_owned(), BTreeSet::new());
            table_header = line;
        } else if let Some(values) = line.as_array() {
            let column_names = table_header["columns"]
                .as_array()
                .unwrap()
                .iter()
                .map(Value::to_string);
            let row: BTreeMap<_, _> = column_names.zip(values).collect();
            let rows = tables.get_mut(table_header["table"].as_str().unwrap());
            rows.unwrap().insert(json!(row).to_string());
        }
    }
    tables
}

on_both_backends!(import_merges_link_count_and_suspension_into_existing_owner);

fn import_merges_link_count_and_suspension_into_existing_owner(backend: &Backend) {
    let (source, destination) = (
        Workspace::new_sqlite(),
        Workspace::new(backend, "data".as_ref()),
    );
    source
        .run_import(make_target("kims"), "--owner kim")
        .assert_counts([1, 0, 0, 0]);
    source.run_text("owners set kim --suspended true");
    destination.run_import("", "").assert_counts([0; 4]);
    destination.run_text("plans set small --max-links 3");
    destination.run_text("owners set kim --plan small");
    destination
        .run_import(source.run_text("export --all"), "")
        .assert_counts([0; 4]);
    let owner: Value =
        serde_json::from_str(&destination.run_text("owners show kim --json")).unwrap();
    let is_merged = owner["links"] == 1 && owner["suspended"] == true && owner["plan"] == "small";
    assert!(is_merged, "{owner}");
}

#[test]
fn full_export_round_trips_between_sqlite_and_postgres() {
    let mut sqlite_node = Node::start();
    let (plain_code, key) = populate_node(&sqlite_node);
    let analytics_path = format!("{URLS_PATH}/{plain_code}/analytics");
    let browsers = sqlite_node
        .api_client()
        .get(&analytics_path)
        .expect_status(200)
        .json()["browsers"]
        .take();
    sqlite_node.stop();
    let file = Workspace::for_node(&Backend::Sqlite, &sqlite_node).run_text("export --all");

    let fleet = Backend::start_fleet();
    let (postgres_workspace, sqlite_workspace) =
        (Workspace::new(&fleet, "".as_ref()), Workspace::new_sqlite());
    postgres_workspace
        .run_import(&file[..file.rfind("{\"rows").unwrap()], "")
        .assert_aborted("cut short");
    postgres_workspace
        .run_import(&file, "--dry-run")
        .assert_counts([0; 4]);
    postgres_workspace.assert_links(json!([]));
    postgres_workspace
        .run_import(&file, "")
        .assert_counts([0; 4]);
    postgres_workspace
        .run_import(&file, "")
        .assert_aborted("has links already");
    sqlite_workspace
        .run_import(postgres_workspace.run_text("export --all"), "")
        .assert_counts([0; 4]);
    let [mut tables_before, mut tables_after] =
        [file, sqlite_workspace.run_text("export --all")].map(|file| parse_tables(&file));

    let sql = "SELECT array_agg(tablename::text) FROM pg_tables WHERE schemaname = 'carom'";
    let schema_tables: Vec<String> = get_stores(&fleet).unwrap().0.query_value(sql);
    let covered_tables = tables_before
        .keys()
        .cloned()
        .chain(TRANSIENT_TABLES.map(String::from));
    assert_eq!(
        BTreeSet::from_iter(covered_tables),
        BTreeSet::from_iter(schema_tables)
    );
    let [original_row, imported_row] = [&mut tables_before, &mut tables_after].map(|tables| {
        let row = tables.remove("installation").unwrap().pop_first().unwrap();
        serde_json::from_str::<Value>(&row).unwrap()
    });
    assert_eq!(original_row["\"secret\""], imported_row["\"secret\""]);
    assert!(
        original_row["\"next_id\""].as_i64().unwrap()
            < imported_row["\"next_id\""].as_i64().unwrap()
    );
    assert_eq!(tables_before, tables_after);

    let postgres_node = fleet.start_node();
    assert_eq!(
        postgres_node.api_client().get(&analytics_path).json()["browsers"],
        browsers
    );
    assert_redirects_to(&postgres_node, &plain_code, &make_target("plain"));
    wait_for_clicks(&postgres_node, &plain_code, 2);
    postgres_node.get("/deleted").expect_status(410);
    let duplicate_response = postgres_node
        .api_client()
        .post(URLS_PATH, &json!({ "url": make_target("plain") }));
    assert_eq!(
        get_code(&duplicate_response.expect_status(200).json()),
        plain_code
    );
    postgres_node
        .api_client()
        .with_api_key(&key)
        .create_link(&make_target("new"));
}
