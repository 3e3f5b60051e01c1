//! A rolling upgrade from the previous release, under traffic. `tests/upgrade` builds that release.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use parking_lot::Mutex;
use serde_json::json;

use super::load_balancers::SetOnDrop;
use crate::support::{API_KEY, Backend, HttpClient, Node, ReservedPort, ReverseProxy, wait_until};

const CLIENT_COUNT: u64 = 3;
/// How many links are created with each combination of versions.
const LINKS_PER_PHASE: usize = 60;

struct CreatedLink {
    code: String,
    url: String,
    click_count: u64,
}

/// Creates a link, and follows it and an earlier one. The proxy alternates between the nodes.
fn create_and_follow_link(api: &HttpClient, links: &Mutex<Vec<CreatedLink>>, number: usize) {
    let url = format!("https://example.com/{number}");
    let code = api.create_link_with(&match number % 4 {
        0 => json!({ "url": url, "alias": format!("campaign/link-{number}"), "tags": ["upgrade"] }),
        1 => json!({ "url": url, "forwardQuery": true, "maxClicks": 1_000_000 }),
        _ => json!({ "url": url }),
    });
    let new_index = {
        let mut links = links.lock();
        links.push(CreatedLink {
            code,
            url,
            click_count: 0,
        });
        links.len() - 1
    };
    let visitor = api.with_header(
        "User-Agent",
        "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0",
    );
    for index in [new_index, new_index, new_index / 2] {
        let path = format!("/{}", links.lock()[index].code);
        let response = visitor.get(&path).expect_status(302);
        let link = &mut links.lock()[index];
        assert_eq!(response.location(), Some(&*link.url));
        link.click_count += 1;
    }
}

#[test]
#[ignore = "needs the previous release's binary: run tests/upgrade"]
fn rolling_upgrade_fails_no_request_and_loses_no_link_or_click() {
    let previous_binary = std::env::var_os("CAROM_PREVIOUS_BINARY").unwrap();
    let (backend, ports) = (
        Backend::start_fleet(),
        [(); 2].map(|()| ReservedPort::reserve()),
    );
    let addresses = ports.each_ref().map(ReservedPort::address);
    let mut nodes = addresses.map(|address| {
        let builder = backend.node_builder().program(&previous_binary);
        builder
            .args(["--listen", &address.to_string(), "--drain", "3s"])
            .start()
    });
    let proxy = ReverseProxy::start_haproxy_with_http1(addresses);
    let api = HttpClient::new(proxy.address()).with_api_key(API_KEY);

    let (links, next_number, should_stop) = (
        Mutex::default(),
        AtomicUsize::new(0),
        AtomicBool::new(false),
    );
    thread::scope(|scope| {
        let _stop_guard = SetOnDrop(&should_stop);
        for _ in 0..CLIENT_COUNT {
            scope.spawn(|| {
                let _stop_guard = SetOnDrop(&should_stop);
                while !should_stop.load(SeqCst) {
                    create_and_follow_link(&api, &links, next_number.fetch_add(1, SeqCst));
                }
            });
        }
        let wait_for_traffic = |node: &Node| {
            wait_until("the node receives requests", || {
                should_stop.load(SeqCst) || node.get_metric("carom_clicks_spooled_total") > 0.0
            });
            let target_count = links.lock().len() + LINKS_PER_PHASE;
            wait_until("links are created", || {
                should_stop.load(SeqCst) || links.lock().len() >= target_count
            });
        };
        nodes.iter().for_each(wait_for_traffic);
        for node in &mut nodes {
            node.upgrade();
            wait_for_traffic(node);
        }
    });

    nodes.iter_mut().for_each(Node::stop);
    let node = backend.start_node();
    for link in links.into_inner() {
        let path = format!("/api/v1/urls/{}", link.code.replace('/', "%2F"));
        let [stored, stats] = ["", "/stats"].map(|suffix| {
            node.api_client()
                .get(&format!("{path}{suffix}"))
                .expect_status(200)
                .json()
        });
        assert_eq!(
            (&stored["url"], &stats["clicks"]),
            (&json!(link.url), &json!(link.click_count))
        );
    }
}
