//! Stored redirect maps and the matcher: an accepted map never panics, and every `Location` is a
//! valid header value on the origin that its rule names.
#![no_main]

use carom::redirect_map::limits::MAX_LOCATION_BYTES;
use carom::redirect_map::{
    MapRequest, MatchBuffers, RedirectMap, Rule, RuleList, SourcePart, SourcePath, TargetPart,
    diff, lint,
};
use url::Url;

const HOST: &str = "old.example";

// The input is a line with a request target, a line with a regular expression, and then pairs of a
// byte and an offset to write it at in a valid stored list.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut fields = bytes.splitn(3, |&byte| byte == b'\n');
    let [target, pattern, edits] = [(); 3].map(|()| fields.next().unwrap_or_default());
    let original = build_list(&String::from_utf8_lossy(pattern));
    let mut stored = original.as_bytes().to_vec();
    for &[byte, offset] in edits.as_chunks().0 {
        match stored.get_mut(usize::from(offset)) {
            Some(stored_byte) => *stored_byte = byte,
            None => stored.push(byte),
        }
    }
    let Ok(rules) = RuleList::from_bytes(stored) else {
        assert!(!edits.is_empty());
        return;
    };
    let difference = diff::diff_rules(&original, &rules);
    assert_eq!(
        original.len() + difference.added.len(),
        rules.len() + difference.removed.len()
    );
    let map = RedirectMap::compile(rules).unwrap();
    lint::check_map(&map, HOST);
    check_request(
        &map,
        MapRequest::from_target(HOST.as_bytes(), &[b"/", target].concat()),
    );
});

fn build_list(pattern: &str) -> RuleList {
    let build_prefix = |prefix: &'static str| {
        SourcePath::Template(vec![SourcePart::Literal(prefix.into()), SourcePart::Splat])
    };
    let mut list = RuleList::new();
    for (path, target) in [
        (SourcePath::Exact("/é".into()), "/exact?from="),
        (SourcePath::Regex(pattern.into()), ""),
        (build_prefix("/a"), "https://new.example"),
        (build_prefix("/"), "/"),
    ] {
        let capture = TargetPart::Capture(matches!(path, SourcePath::Template(_)).into());
        // An invalid regular expression is left out.
        let _ = list.push(&Rule::new(
            1,
            path,
            301,
            vec![TargetPart::Literal(target.into()), capture],
        ));
    }
    list
}

fn check_request(map: &RedirectMap, request: MapRequest) {
    let (mut buffers, mut exact_buffers) = (MatchBuffers::default(), MatchBuffers::default());
    let found = map.find_pattern(&mut buffers, request);
    let exact = map.find_exact(&mut exact_buffers, request);
    assert!(exact.is_none() || exact == found);
    let Some(found) = found.filter(|found| found.status < 400) else {
        return;
    };
    assert!(found.location.len() <= MAX_LOCATION_BYTES);
    assert!(found.location.iter().all(u8::is_ascii_graphic));
    let base = Url::parse("https://old.example/").unwrap();
    let expected = match &map.get_rule(found.rule_index).unwrap().target[0] {
        TargetPart::Literal(literal) => base.join(literal).unwrap(),
        _ => base.clone(),
    };
    let actual = base.join(str::from_utf8(found.location).unwrap()).unwrap();
    assert_eq!(
        (actual.scheme(), actual.authority()),
        (expected.scheme(), expected.authority())
    );
}
