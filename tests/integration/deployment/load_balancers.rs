//! Two nodes behind the HAProxy and nginx configurations in `deploy/`.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use serde_json::json;

use super::{TARGET_URL, build_longest_target, raw_http};
use crate::support::{API_KEY, Backend, HttpClient, Node, ReservedPort, ReverseProxy, wait_until};

type StartProxy = fn([SocketAddr; 2]) -> ReverseProxy;

const CLIENT_COUNT: usize = 4;
const REQUEST_INTERVAL: Duration = Duration::from_millis(2);

/// Sets the stop flag on drop, so that the traffic also stops when the test panics.
pub(super) struct SetOnDrop<'a>(pub &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// Restarts each node in sequence while clients request a link and `extra_request` runs repeatedly.
fn run_rolling_restart(
    start_proxy: StartProxy,
    drain_period: &str,
    extra_request: impl Fn(&HttpClient) + Sync,
) {
    let (backend, ports) = (
        Backend::start_fleet(),
        [ReservedPort::reserve(), ReservedPort::reserve()],
    );
    let addresses = ports.each_ref().map(ReservedPort::address);
    let mut nodes = addresses.map(|address| {
        backend
            .node_builder()
            .args(["--listen", &address.to_string(), "--drain", drain_period])
            .start()
    });
    let proxy = start_proxy(addresses);
    let api = HttpClient::new(proxy.address()).with_api_key(API_KEY);
    let code = api.create_link(TARGET_URL);
    let wait_for_traffic = |node: &Node| {
        wait_until("the node receives requests", || {
            node.get_metric("carom_clicks_spooled_total") > 0.0
        });
    };

    let should_stop = AtomicBool::new(false);
    let repeat_until_stopped = |step: &dyn Fn()| {
        let iterations = (0..).take_while(|_| !should_stop.load(SeqCst));
        iterations.map(|_| step()).fold(0, |count, ()| {
            thread::sleep(REQUEST_INTERVAL);
            count + 1
        })
    };
    let redirect_count: u64 = thread::scope(|scope| {
        let run_client = || {
            let keep_alive_client = HttpClient::new(proxy.address());
            2 * repeat_until_stopped(&|| {
                assert_eq!(
                    keep_alive_client
                        .get(&format!("/{code}"))
                        .expect_status(302)
                        .location(),
                    Some(TARGET_URL)
                );
                assert_eq!(
                    raw_http::read_status(raw_http::connect_and_send(
                        proxy.address(),
                        &raw_http::build_redirect_request(&code)
                    )),
                    302
                );
            })
        };
        let stop_guard = SetOnDrop(&should_stop);
        let client_threads = [(); CLIENT_COUNT].map(|()| scope.spawn(run_client));
        scope.spawn(|| repeat_until_stopped(&|| extra_request(&api)));
        nodes.iter().for_each(wait_for_traffic);
        for node in &mut nodes {
            node.restart();
            wait_for_traffic(node);
        }
        drop(stop_guard);
        client_threads
            .map(|handle| handle.join().unwrap())
            .iter()
            .sum()
    });

    // A clean shutdown uploads and aggregates all clicks, so none is pending.
    nodes.iter_mut().for_each(Node::stop);
    let stats = backend
        .start_node()
        .api_client()
        .get(&format!("/api/v1/urls/{code}/stats"))
        .json();
    assert_eq!(stats["clicks"], redirect_count);
}

#[test]
fn rolling_restart_behind_haproxy_fails_no_request_and_counts_every_click() {
    run_rolling_restart(ReverseProxy::start_haproxy, "2s", |api| {
        api.create_link_with(&json!({ "url": TARGET_URL, "dedupe": false }));
    });
}

/// nginx routes to a node until its port closes, and correctly does not retry a write.
#[test]
fn rolling_restart_behind_nginx_fails_no_read_and_counts_every_click() {
    run_rolling_restart(ReverseProxy::start_nginx, "300ms", |api| {
        drop(api.get("/unknown").expect_status(404))
    });
}

#[test]
fn proxies_forward_longest_target_large_batch_and_escaped_slash() {
    let node = Node::start();
    for start_proxy in [ReverseProxy::start_haproxy, ReverseProxy::start_nginx] {
        let proxy = start_proxy([node.address(); 2]);
        let api = HttpClient::new(proxy.address()).with_api_key(API_KEY);
        let (target, alias) = (
            build_longest_target(),
            format!("by/{}", proxy.address().port()),
        );
        api.create_link_with(&json!({ "url": target, "alias": alias }));
        assert_eq!(
            api.get(&format!("/{alias}")).expect_status(302).location(),
            Some(&*target)
        );
        api.get(&format!("/api/v1/urls/{}", alias.replace('/', "%2F")))
            .expect_status(200);

        let batch = json!({ "urls": vec![json!({ "url": target }); 40] });
        let batch_response = api
            .post("/api/v1/urls/batch", &batch)
            .expect_status(200)
            .json();
        assert_eq!(batch_response["results"][39]["url"], target);
    }
}

#[test]
fn proxies_allow_sign_in_on_non_default_port() {
    let node = Node::start();
    for start_proxy in [ReverseProxy::start_haproxy, ReverseProxy::start_nginx] {
        let proxy = start_proxy([node.address(); 2]);
        let origin = format!("http://{}", proxy.address());
        let browser = HttpClient::new(proxy.address()).with_header("Origin", &origin);
        let form = format!("key={API_KEY}");
        let response = browser.send_request("POST", "/admin/sign-in", Some(form.as_bytes()));
        response.unwrap().expect_status(303);
    }
}

#[test]
fn proxies_reuse_upstream_connections() {
    let node = Node::start();
    let request = raw_http::build_redirect_request(&node.create_link(TARGET_URL));
    let get_accepted_count = || node.get_metric("carom_connections_accepted_total");
    for start_proxy in [ReverseProxy::start_haproxy, ReverseProxy::start_nginx] {
        let (proxy, initial_count) = (start_proxy([node.address(); 2]), get_accepted_count());
        for _ in 0..400 {
            assert_eq!(
                raw_http::read_status(raw_http::connect_and_send(proxy.address(), &request)),
                302
            );
        }
        // Health checks use separate connections.
        assert!(get_accepted_count() - initial_count < 200.0);
    }
}
