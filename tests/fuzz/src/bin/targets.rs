//! Target URLs: an accepted URL is a valid header value, normalizes idempotently, and has the same
//! host in a browser.
#![no_main]

use carom::model::{BaseUrl, Schemes, Target};
use url::Url;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let schemes = Schemes::with_extra(&["mailto".into(), "app".into()]).unwrap();
    let own_base_url: BaseUrl = "https://s.example.com".parse().unwrap();
    if let Ok(base_url) = text.parse::<BaseUrl>() {
        assert!(base_url.as_str().ends_with('/'));
        assert!(
            base_url
                .as_str()
                .bytes()
                .all(|byte| byte.is_ascii_graphic())
        );
    }
    let is_own = |url: &Url| {
        own_base_url
            .get_relative_path(url, |_| false)
            .is_some_and(|path| !path.is_empty())
    };
    if let Ok(local_target) = Target::parse_local(text) {
        assert!(local_target.as_str().starts_with('/') && !local_target.as_str().starts_with("//"));
        assert!(
            local_target
                .as_str()
                .bytes()
                .all(|byte| byte.is_ascii_graphic())
        );
    }
    let Ok(target) = Target::parse(text, &schemes, is_own) else {
        return;
    };
    assert!(target.as_str().bytes().all(|byte| byte.is_ascii_graphic()));
    let parsed_url = Url::parse(target.as_str()).unwrap();
    assert!(["http", "https", "mailto", "app"].contains(&parsed_url.scheme()));
    assert_eq!((parsed_url.username(), parsed_url.password()), ("", None));
    assert_eq!(parsed_url.host(), Url::parse(text.trim()).unwrap().host());
    assert!(
        target
            .as_str()
            .strip_prefix(own_base_url.as_str())
            .is_none_or(|suffix| { suffix.is_empty() || suffix.starts_with(['?', '#']) })
    );
    assert_eq!(Target::parse(target.as_str(), &schemes, is_own), Ok(target));
});
