//! Blocklists: any file is parsed or rejected with a one-line error, and an entry's host equals the
//! host that a browser parses.
#![no_main]

use carom::safety::{CanonicalUrl, FilterLists};
use url::Url;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = [std::env::temp_dir().join(format!("carom-list-{}", std::process::id()))];
    std::fs::write(&path[0], bytes).unwrap();
    if let Err(reason) = FilterLists::load(&path, &[]) {
        assert!(!reason.contains(char::is_control), "{reason}");
    }

    let text = String::from_utf8_lossy(bytes);
    // Browsers strip these characters, and list entries never contain them.
    if text.contains(|c: char| c.is_control() || c.is_whitespace()) {
        return;
    }
    let listed_url = format!("http://{text}");
    if let (Ok(parsed_url), Some(entry)) =
        (Url::parse(&listed_url), CanonicalUrl::parse(&listed_url))
    {
        assert_eq!(
            CanonicalUrl::parse(parsed_url.as_str()).unwrap().host(),
            entry.host()
        );
    }
});
