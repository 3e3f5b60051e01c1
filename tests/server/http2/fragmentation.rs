//! Responses do not depend on how the input stream is split into reads.

use carom::server::ListenerKind;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::frames::*;
use crate::client_address::{PROXY_V1_HEADER, make_proxy_config};
use crate::engine_harness::EngineHarness;

/// A request's path, the value that it adds to the HPACK table, its fragment size and its body.
type RequestPlan = (&'static str, String, usize, Vec<String>);

fn generate_request() -> impl Strategy<Value = RequestPlan> {
    let path = select(vec![
        "/hit?a",
        "/miss",
        "/body",
        "/header?a",
        "/client",
        "/empty",
        "/locked",
    ]);
    (
        path,
        "[a-z]{0,900}",
        select(vec![7, 1 << 14]),
        vec("[a-z]{0,20}", 0..3),
    )
}

fn build_frames(stream_id: u32, (path, value, fragment_bytes, chunks): &RequestPlan) -> Vec<u8> {
    // The previous request's entry, a new one, and a reference to that.
    let previous_entry = if stream_id > 1 {
        vec![0x80 | 62]
    } else {
        vec![]
    };
    let head = encode_head("POST", path, &[]);
    let block = [
        head,
        previous_entry,
        vec![0x40],
        encode_string("a"),
        encode_string(value),
        vec![0x80 | 62],
    ]
    .concat();
    let mut frames =
        build_header_frames(stream_id, chunks.is_empty().into(), &block, *fragment_bytes);
    for (index, chunk) in chunks.iter().enumerate() {
        frames.extend(build_frame(
            DATA,
            (index + 1 == chunks.len()).into(),
            stream_id,
            chunk,
        ));
    }
    frames
}

fn run_reads<'a>(reads: impl IntoIterator<Item = &'a [u8]>) -> Output {
    let mut harness =
        EngineHarness::with_config(&make_proxy_config(), "10.0.0.1", ListenerKind::Public);
    for read in reads {
        harness.send(read);
    }
    while harness.handler.try_resume_request("found") {}
    harness.run_until_idle().take_frames()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_split_gives_same_responses(
        requests in vec(generate_request(), 1..40),
        corruption in any::<Option<(Index, u8)>>(),
        read_bytes in 2..3000usize,
    ) {
        let stream_ids = (1..).step_by(2);
        let mut frames: Vec<u8> = stream_ids.zip(&requests).flat_map(|(id, plan)| build_frames(id, plan)).collect();
        if let Some((position, byte)) = corruption {
            *position.get_mut(&mut frames) = byte;
        }
        let bytes = [PROXY_V1_HEADER.as_ref(), PREFACE, &build_frame(SETTINGS, 0, 0, []), &frames].concat();
        let expected = run_reads([&bytes[..]]);
        if corruption.is_none() {
            prop_assert_eq!(expected.get_statuses().len(), requests.len());
        }
        prop_assert_eq!(&run_reads(bytes.chunks(1)), &expected);
        prop_assert_eq!(&run_reads(bytes.chunks(read_bytes)), &expected);
    }
}
