//! Supplements and visitor sketches: any bytes decode or fail, and sketch segments round-trip.
#![no_main]

use carom::clicks::supplement::Supplement;
use carom::clicks::visitors::segment::{SketchWriter, decode_entries};
use carom::clicks::visitors::sketch::Sketch;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(mut supplement) = Supplement::decode(bytes) {
        while let Ok(Some(_)) = supplement.sketches.next_entry() {}
    }
    if let Ok(entries) = decode_entries(bytes) {
        let mut writer = SketchWriter::default();
        entries.iter().for_each(|&entry| writer.add_entry(entry));
        assert_eq!(decode_entries(&writer.finish()), Ok(entries));
    }
    let (mut sketch, mut copy) = (Sketch::default(), Sketch::default());
    sketch.add_encoded(bytes);
    copy.add_encoded(sketch.as_encoded());
    assert_eq!(copy.estimate_cardinality(), sketch.estimate_cardinality());
});
