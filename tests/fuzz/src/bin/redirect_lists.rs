//! Redirect lists in every format: either the whole file is rejected, or each diagnostic has a line
//! of the file and a printable message, and the rules can be stored, compiled and matched.
#![no_main]

use carom::redirect_map::formats::{MapFormat, ParseOptions, parse};
use carom::redirect_map::{MapRequest, MatchBuffers, RedirectMap, RuleList};

const DOMAIN: &str = "old.test";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&selector, file)) = bytes.split_first() else {
        return;
    };
    let options = ParseOptions {
        // An index past the last format selects detection.
        format: MapFormat::ALL.get(usize::from(selector & 0x0f)).copied(),
        default_status: None,
        host: (selector & 0x10 == 0).then_some(DOMAIN),
    };
    let Ok(parsed) = parse(file, options) else {
        return;
    };
    for diagnostic in &parsed.diagnostics {
        assert!(
            (1..=file.len()).contains(&(diagnostic.line as usize)),
            "{diagnostic}"
        );
        assert!(
            !diagnostic.message.contains(char::is_control),
            "{diagnostic}"
        );
    }
    assert_eq!(
        RuleList::from_bytes(parsed.rules.as_bytes()).as_ref(),
        Ok(&parsed.rules)
    );
    let map = RedirectMap::compile(parsed.rules).unwrap();
    let mut buffers = MatchBuffers::default();
    for word in file.split(|byte| b" \t\r\n,;\"".contains(byte)).take(64) {
        let request = MapRequest::from_target(DOMAIN.as_bytes(), word);
        if let Some(found) = map.find(&mut buffers, request) {
            assert!(found.location.iter().all(u8::is_ascii_graphic), "{found:?}");
            assert!(
                !matches!(found.location, [b'/', b'/' | b'\\', ..]),
                "{found:?}"
            );
        }
    }
});
