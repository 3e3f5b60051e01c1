//! Client headers: user agent classification is independent of earlier inputs, and the parsed
//! language is a subslice of its header.
#![no_main]

use std::sync::{LazyLock, Mutex};

use carom::clicks::client_info::{UserAgentClassifier, parse_preferred_language};

static SHARED_CLASSIFIER: LazyLock<Mutex<UserAgentClassifier>> = LazyLock::new(Mutex::default);

libfuzzer_sys::fuzz_target!(|header: &[u8]| {
    let expected = UserAgentClassifier::new().classify_user_agent(header);
    let mut shared_classifier = SHARED_CLASSIFIER.lock().unwrap();
    assert!(
        [
            shared_classifier.classify_user_agent(header),
            shared_classifier.classify_user_agent(header)
        ] == [expected; 2]
    );
    if let Some(language) = parse_preferred_language(header) {
        assert!(header.as_ptr_range().contains(&language.as_ptr()));
    }
});
