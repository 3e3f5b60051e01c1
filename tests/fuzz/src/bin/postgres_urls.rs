//! Postgres URLs, which are only parsed: the displayed form is one line and omits the password.
#![no_main]

use carom::store::postgres::connect::PostgresAddress;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

fn format_address(url: &str) -> Result<String, String> {
    let formatted = PostgresAddress::parse(url)
        .map(|address| address.to_string())
        .map_err(|error| error.to_string());
    let (Ok(text) | Err(text)) = &formatted;
    assert!(!text.contains(char::is_control), "{text:?}");
    formatted
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    drop(format_address(text));
    drop(format_address(&format!("postgres://{text}")));
    assert_eq!(
        format_address(&format!("postgres://u:one@h{text}"))
            .ok()
            .filter(|_| !text.contains('@')),
        format_address(&format!("postgres://u:two@h{text}"))
            .ok()
            .filter(|_| !text.contains('@')),
    );
    if !text.contains('\0') {
        let password = utf8_percent_encode(text, NON_ALPHANUMERIC);
        for url in [
            format!("postgres://u:{password}@h/d"),
            format!("postgres://u@h/d?password={password}"),
        ] {
            assert_eq!(format_address(&url).as_deref(), Ok("postgres://u@h:5432/d"));
        }
    }
});
