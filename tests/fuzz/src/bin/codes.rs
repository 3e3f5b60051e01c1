//! Aliases and request paths: every alias resolves from its short URL as a browser sends it, and a
//! path yields a bounded number of candidate keys, none for another domain.
#![no_main]

use std::ops::ControlFlow;

use carom::model::{BaseUrl, Code, Domain, KeyCandidates};
use url::Url;

fn collect_keys(path: &str) -> Vec<String> {
    let mut keys = Vec::new();
    let _ =
        KeyCandidates::default().for_each_candidate::<()>(&Domain::default(), path, |candidate| {
            assert!(
                candidate
                    .path_suffix
                    .is_none_or(|suffix| path.ends_with(suffix))
            );
            keys.push(candidate.key.to_owned());
            ControlFlow::Continue(())
        });
    keys
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let keys = collect_keys(text);
    assert!(keys.len() <= 18);
    for key in keys {
        match key.strip_prefix('@') {
            Some(case_folded_key) => assert!(!case_folded_key.contains('@')),
            None => assert_eq!(Code::parse(&key).unwrap().as_str(), key),
        }
    }
    if let Ok(code) = Code::parse(text) {
        assert_eq!(Code::parse(code.as_str()).as_ref(), Ok(&code));
        let base_url: BaseUrl = "https://s.example.com".parse().unwrap();
        let browser_url = Url::parse(&base_url.build_short_url(&Domain::default(), &code)).unwrap();
        for path in [&browser_url.path()[1..], text] {
            assert_eq!(collect_keys(path)[0], code.as_str());
        }
    }
});
