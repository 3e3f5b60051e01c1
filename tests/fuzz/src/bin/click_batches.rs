//! Click batches: any bytes decode to sorted link ids or an error, and encoded clicks are counted
//! exactly.
#![no_main]

use std::collections::BTreeMap;

use carom::clicks::batch::{BatchReader, BatchWriter};
use carom::clicks::client_info::UserAgentClassifier;
use carom::clicks::{Click, ClickChunk};
use carom::model::Country;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(mut reader) = BatchReader::new(bytes) {
        let mut previous_link = 0;
        while let Ok(Some(entry)) = reader.next_entry() {
            assert!(
                entry.link >= previous_link
                    && entry
                        .profile
                        .value_indices()
                        .all(|index| index < reader.names.len())
            );
            previous_link = entry.link;
        }
    }

    let mut classifier = UserAgentClassifier::new();
    let (mut writer, mut click_buffer) = (BatchWriter::new(true), ClickChunk::default());
    let (mut expected, mut actual) = (BTreeMap::new(), BTreeMap::new());
    for line in bytes.split(|&byte| byte == 0xff) {
        let Some((&prefix, text)) = line.split_first_chunk() else {
            continue;
        };
        let link = (u64::from_le_bytes(prefix) >> 1) as i64;
        let user_agent = classifier.classify_user_agent(if prefix[0] & 1 == 1 {
            text
        } else {
            b"Firefox/1"
        });
        *expected.entry((link, user_agent.is_bot)).or_insert(0) += 1;
        if !click_buffer.push(
            Click::new(link, user_agent, Country::parse(&prefix[1..3])),
            text,
        ) {
            writer.add_clicks(&std::mem::take(&mut click_buffer));
        }
    }
    writer.add_clicks(&click_buffer);
    let batch = writer.finish(bytes.len() as i64);
    let mut reader = BatchReader::new(&batch.counts).unwrap();
    while let Some(entry) = reader.next_entry().unwrap() {
        *actual
            .entry((entry.link, entry.profile.is_bot))
            .or_insert(0) += entry.clicks;
    }
    assert_eq!((reader.timestamp, actual), (bytes.len() as i64, expected));
});
