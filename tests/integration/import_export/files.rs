//! Import of hand-edited and spreadsheet files, and the output and rejects files that an import
//! writes.

use std::io::{Read, Write};
use std::process::Stdio;

use serde_json::json;

use super::Workspace;
use crate::support::open_pty;

#[test]
fn spreadsheet_encodings_and_delimiters_are_detected() {
    let sheet = "Our \"links;;;\n;;;\n Short code ;Long URL;Created (UTC);Clicks\n\
        café;https://example.org/a;20.11.2022 16:45;1.204\n;;;\n";
    let encode_utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    for file in [
        format!("\u{feff}{}", sheet.replace('\n', "\r\n")).into_bytes(),
        format!("sep=;\r{}", sheet.replace('\n', "\r")).into_bytes(),
        encode_utf16(&format!("\u{feff}{}", sheet.replace(';', "\t"))),
    ] {
        let workspace = Workspace::new_sqlite();
        workspace.run_import(file, "").assert_counts([1, 0, 0, 0]);
        workspace.assert_links(
            json!([{ "code": "café", "createdAt": "2022-11-20T16:45:00Z", "clicks": 1204 }]),
        );
    }
}

#[test]
fn unreadable_file_aborts_import_with_error_and_stores_nothing() {
    let workspace = Workspace::new_sqlite();
    let ambiguous_dates_csv =
        "url,created\nhttps://example.org/a,2020-01-01\nhttps://example.org/b,03/04/2021\n";
    let mixed_dates_csv = format!(
        "{ambiguous_dates_csv}https://example.org/,25/04/2021\nhttps://example.org/,04/25/2021\n"
    );
    let multi_host_csv = "short url,url\na.example.org/x,https://example.org/\nb.example.org/y,https://example.org/\n";
    for (file, expected_error) in [
        ("PK\x03\x04sheet", "save it as CSV"),
        ("name,place\nAda,here\n", "found no header"),
        (
            "url,title\nhttps://example.org/,a\nhttps://example.org/,\"b\nc\n",
            "line 3: a quote",
        ),
        ("[{\"url\": \"https://example.org/\"},", "ends before"),
        (
            ambiguous_dates_csv,
            "line 3: createdAt \"03/04/2021\" may have its day or its month first",
        ),
        (
            &mixed_dates_csv,
            "line 3: createdAt \"03/04/2021\" may have",
        ),
        (multi_host_csv, "carom domains add b.example.org"),
    ] {
        workspace
            .run_import(file, "")
            .assert_aborted(expected_error);
    }
    workspace.assert_links(json!([]));
    workspace
        .run_import(ambiguous_dates_csv, "--dates mdy")
        .assert_counts([2, 0, 0, 0]);
    let day_first_csv = format!("{ambiguous_dates_csv}https://example.org/c,25/04/2021\n")
        .replace(".org/b", ".org/d");
    workspace
        .run_import(day_first_csv, "")
        .assert_counts([2, 1, 0, 0]);
    workspace.run_text("domains add b.example.org");
    workspace
        .run_import(multi_host_csv, "")
        .assert_counts([2, 0, 0, 0]);
    workspace
        .run_import(multi_host_csv, "--domain default")
        .assert_counts([1, 1, 0, 0]);
    workspace.assert_links(json!([
        {}, { "createdAt": "2021-03-04T00:00:00Z" }, { "createdAt": "2021-04-03T00:00:00Z" }, {},
        { "code": "x", "domain": null }, { "code": "y", "domain": "b.example.org" },
        { "code": "y", "domain": null },
    ]));
}

#[test]
fn output_lists_short_url_per_row_and_rejects_can_be_reimported() {
    let workspace = Workspace::new_sqlite();
    let file = b"Name;code;URL\r\n\"Ada\nKing\";ada;https://example.org/a\r\n\r\nBo;bo;example.org/b\r\n\
        Cy;;https://example.org/c\r\nDi;di\r\nEd;ed;https://example.org/e;f\r\nFr\xe9d;fr;https://example.org/f\r\n";
    let result = workspace.run_import(file, "--output out --rejects rejects");
    let result = result
        .assert_counts([2, 0, 0, 4])
        .assert_line_message(5, "scheme")
        .assert_line_message(7, "url is missing");
    result
        .assert_line_message(8, "put quotes around")
        .assert_line_message(9, "not UTF-8");
    let read_file =
        |name| String::from_utf8_lossy(&std::fs::read(workspace.path(name)).unwrap()).into_owned();
    let get_short_url = |index: usize| {
        workspace.export_links()[index]["shortUrl"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let expected_prefix = format!(
        "Name;code;URL;shortUrl\n\"Ada\nKing\";ada;https://example.org/a;{}\nBo;bo;example.org/b;\n\
         Cy;;https://example.org/c;{}\nDi;di;;\n",
        get_short_url(0),
        get_short_url(1)
    );
    assert!(
        read_file("out").starts_with(&expected_prefix),
        "{}",
        read_file("out")
    );
    let fixed_rejects = read_file("rejects").replace(";example.org", ";https://example.org");
    workspace
        .run_import(fixed_rejects, "")
        .assert_counts([2, 0, 0, 2]);
    workspace
        .run_import(file, "--rejects input")
        .assert_aborted("name another file");
    assert_eq!(std::fs::read(workspace.path("input")).unwrap(), file);
}

#[test]
fn titles_and_comments_are_distinguished_from_headers_and_rows() {
    let workspace = Workspace::new_sqlite();
    let sheet =
        "URLs;;\nurl;code;name\n# a note; no more\nhttps://example.org/;a;Ada;;\n#N/A;;\n#7;b;Bo\n";
    let result = workspace
        .run_import(sheet, "--output out")
        .assert_counts([1, 0, 0, 2]);
    result
        .assert_line_message(5, "scheme")
        .assert_line_message(6, "scheme");
    let expected = "url;code;name;shortUrl\nhttps://example.org/;a;Ada;http://127.0.0.1:8080/a\n\
        #N/A;;;\n#7;b;Bo;\n";
    assert_eq!(
        std::fs::read_to_string(workspace.path("out")).unwrap(),
        expected
    );
    let rules = "# Redirect to\n/c https://example.org/ 302\n";
    workspace.run_import(rules, "").assert_counts([1, 0, 0, 0]);
    let list = "#ours\nhttps://example.org/\n#REF!\n";
    workspace.run_import(list, "").assert_counts([1, 0, 0, 1]);
}

#[test]
fn numeric_code_is_kept_unless_reformatted_by_spreadsheet() {
    let workspace = Workspace::new_sqlite();
    let file = "code,shortUrl,url\n456,s.example.org/123,~\n7,s.example.org/007,~\n\
        1.23E+14,s.example.org/123456789012345,~\n";
    (workspace.run_import(file.replace('~', "https://example.org/"), ""))
        .assert_counts([3, 0, 0, 0]);
    workspace
        .assert_links(json!([{ "code": "456" }, { "code": "007" }, { "code": "123456789012345" }]));
}

#[test]
fn added_password_applies_and_empty_password_keeps_link_protected() {
    let workspace = Workspace::new_sqlite();
    let file = "url,password\nhttps://example.org/,first\n";
    workspace.run_import(file, "").assert_counts([1, 0, 0, 0]);
    workspace.run_import(file, "").assert_counts([0, 1, 0, 0]);
    let hash = workspace.export_links()[0]["passwordHash"].take();
    let file = format!(
        "url,hasPassword,passwordHash,password\n~,true,,\n~,true,{hash},second\n~,true,{hash},\n"
    );
    (workspace.run_import(file.replace('~', "https://example.org/"), ""))
        .assert_counts([3, 0, 0, 0]);
    let unchanged_link = json!({ "passwordHash": hash, "disabled": null });
    workspace.assert_links(
        json!([unchanged_link, { "disabled": true }, { "hasPassword": true }, unchanged_link]),
    );
    assert_ne!(workspace.export_links()[2]["passwordHash"], hash);
}

#[test]
fn import_reads_stdin_and_writes_stdout() {
    let workspace = Workspace::new_sqlite();
    let mut command = workspace.build_command("import - --output -");
    let command = command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.stderr(Stdio::null()).spawn().unwrap();
    let row = br#"{"id": 7, "url": "https://example.org/", "alias": "p"}"#;
    child.stdin.take().unwrap().write_all(row).unwrap();
    let output = child.wait_with_output().unwrap();
    let expected =
        r#"{"id":7,"url":"https://example.org/","alias":"p","shortUrl":"http://127.0.0.1:8080/p"}"#;
    assert_eq!(String::from_utf8(output.stdout).unwrap().trim(), expected);
    assert!(output.status.success());
}

#[test]
fn terminal_output_has_progress_bar_and_escapes_user_input() {
    let workspace = Workspace::new_sqlite();
    let file =
        "code,url,title\na,https://example.org/,\x1b]0;hi\x07\n\x1b]0;b,https://example.org/,\n";
    std::fs::write(workspace.path("input"), file).unwrap();
    let run_on_terminal = |line| {
        let (pty_slave, mut pty_master) = open_pty();
        let mut command = workspace.build_command(line);
        command.env("TERM", "xterm").env_remove("NO_COLOR");
        command
            .stdout(pty_slave.try_clone().unwrap())
            .stderr(pty_slave);
        let mut child = command.spawn().unwrap();
        drop(command);
        let mut bytes = Vec::new();
        // Reading the pty master returns an error instead of EOF once the slave is closed.
        drop(pty_master.read_to_end(&mut bytes));
        child.wait().unwrap();
        let text = String::from_utf8(bytes).unwrap();
        assert!(
            text.contains("\\u{1b}]0;") && !text.contains("\x1b]"),
            "{text:?}"
        );
        text
    };
    assert!(run_on_terminal("import input").contains("100%"));
    run_on_terminal("export --format csv");
}
