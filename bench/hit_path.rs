//! A browser request: parsing alone, and the full cache-hit path including click and latency
//! recording.

use std::hint::black_box;

use carom::model::permutation::Permutation;
use carom::server::http1::{new_header_slots, parse_complete_request};

use crate::harness::{report_scaling, report_time};
use crate::node::{Node, build_browser_request};
use crate::workload::generate_zipf_trace;

const LINK_COUNT: usize = 1_000_000;
const REQUEST_COUNT: usize = 1_000_000;

type Code = [u8; 7];

pub fn bench_parsing() {
    let full_request = build_browser_request("a1B2c3D");
    let minimal_request = b"GET /a1B2c3D HTTP/1.1\r\nHost: s.example.com\r\n\r\n";
    for (name, request) in [
        ("a browser's", &full_request[..]),
        ("a bare", minimal_request),
    ] {
        let name = format!("{name} request, {} bytes", request.len());
        report_time(&name, REQUEST_COUNT, |_| {
            let mut slots = new_header_slots();
            black_box(
                parse_complete_request(&mut black_box(request), &mut slots)
                    .expect("a complete request"),
            );
        });
    }
}

/// The click writer also runs, so on two cores it competes with the two benchmark threads.
pub fn bench_hit_path() {
    let (node, permutation) = (Node::start(&[]), Permutation::new([7; 16]));
    (0..LINK_COUNT as u64).for_each(|id| node.cache_link(&permutation.encode(id), id as i64, None));
    let make_code = |id| Code::try_from(permutation.encode(id).as_bytes()).unwrap();
    let zipf_trace = generate_zipf_trace(LINK_COUNT, 1.0, 2 * REQUEST_COUNT).into_iter();
    let zipf_trace: Vec<_> = zipf_trace
        .map(|key| make_code(u64::from_le_bytes(key)))
        .collect();
    let single_link_trace = vec![make_code(0); 2 * REQUEST_COUNT];
    for (name, trace) in [
        ("1M links, Zipf 1.0", &zipf_trace),
        ("one link", &single_link_trace),
    ] {
        let make_thread_step =
            |thread_index: usize| make_request_step(&node, &trace[thread_index * REQUEST_COUNT..]);
        report_time(
            &format!("one thread: {name}"),
            REQUEST_COUNT,
            make_thread_step(0),
        );
        report_scaling(
            &format!("two threads: {name}"),
            REQUEST_COUNT,
            make_thread_step,
        );
    }
    node.stop();
}

fn make_request_step(node: &Node, trace: &[Code]) -> impl FnMut(usize) {
    let (mut connection, mut request) = (node.connect(), build_browser_request("0000000"));
    move |request_index| {
        request["GET /".len()..][..size_of::<Code>()].copy_from_slice(&trace[request_index]);
        connection.serve_hit(&request);
    }
}
