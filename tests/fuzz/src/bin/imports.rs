//! Imports in every format: either the whole file is rejected or each rejected row has a line
//! number and a reason, and a repeated import creates no link.
#![no_main]

use carom_fuzz::node::send_request;
use serde_json::Value;

const FORMATS: [&str; 13] = [
    "",
    "format=csv",
    "format=json",
    "format=jsonl",
    "format=urls",
    "format=nginx",
    "format=netlify",
    "format=cloudflare",
    "format=sql",
    "format=apache",
    "format=vercel",
    "format=redirects",
    "columns=a=url,b=code",
];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&selector, file)) = bytes.split_first() else {
        return;
    };
    let format = FORMATS[usize::from(selector) % FORMATS.len()];
    let run_import = || {
        let response = send_request(
            &format!("POST /api/v1/import?output=true&{format}"),
            "",
            file,
        );
        assert!(
            matches!(response.status, 200 | 400 | 503),
            "{}",
            response.body
        );
        (response.status == 200).then(|| serde_json::from_str::<Value>(&response.body).unwrap())
    };
    let Some(report) = run_import() else {
        return;
    };
    let remarks = report["remarks"].as_array().unwrap();
    let rejections = remarks.iter().filter(|remark| remark["rejected"] == true);
    assert_eq!(report["rejected"], rejections.count(), "{report}");
    for remark in remarks {
        let (line, reason) = (remark["line"].as_u64(), remark["reason"].as_str());
        assert!((1..=file.len() as u64).contains(&line.unwrap()), "{report}");
        assert!(!reason.unwrap().contains(char::is_control), "{report}");
    }
    if let (true, Some(second_report)) = (report["rejected"] == 0, run_import()) {
        assert_eq!(second_report["created"], 0, "{report} {second_report}");
    }
});
