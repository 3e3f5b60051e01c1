//! Records from Redis: an accepted record cannot inject a header, and round-trips through encoding.
#![no_main]

use carom::model::CacheRecord;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some(record) = CacheRecord::decode_checked(bytes) else {
        return;
    };
    let mut encoded = Vec::new();
    record.encode(&mut encoded);
    assert_eq!(CacheRecord::decode_checked(&encoded), Some(record));
    if let CacheRecord::Link { id, url, .. } = record {
        assert!(id >= 0 && !url.is_empty());
        assert!(url.iter().all(|byte| (b'!'..=b'~').contains(byte)));
        assert_eq!(encoded, bytes);
    }
});
