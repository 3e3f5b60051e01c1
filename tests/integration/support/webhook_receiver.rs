//! A mock webhook endpoint that records the requests it receives.

use std::sync::Arc;

use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};

use crate::support::{MockServer, Node, wait_for_value, wait_until};

pub const WEBHOOKS_PATH: &str = "/api/v1/webhooks";

pub struct WebhookReceiver {
    _server: MockServer,
    state: Arc<ReceiverState>,
    /// The API's response to the registration.
    pub webhook: Value,
}

#[derive(Default)]
struct ReceiverState {
    requests: Mutex<Vec<Value>>,
    /// The response status, followed by any header lines.
    response: Mutex<String>,
}

impl WebhookReceiver {
    /// Registers the endpoint with `settings`, and waits until every node has applied the change.
    pub fn register_endpoint(nodes: &[Node], mut settings: Value) -> Self {
        let state = Arc::<ReceiverState>::default();
        *state.response.lock() = "200 OK".into();
        let server = MockServer::with_handler({
            let state = Arc::clone(&state);
            move |request| {
                state.requests.lock().push(request);
                (state.response.lock().clone(), String::new())
            }
        });
        settings["url"] = server.url("/hook?from=carom").into();
        let webhook = nodes[0]
            .api_client()
            .post(WEBHOOKS_PATH, &settings)
            .expect_status(201)
            .json();
        wait_for_change_log(nodes);
        Self {
            _server: server,
            state,
            webhook,
        }
    }

    pub fn set_response(&self, response: &str) {
        *self.state.response.lock() = response.into();
    }

    /// Blocks all responses until the returned guard is dropped.
    pub fn stall_responses(&self) -> MutexGuard<'_, String> {
        self.state.response.lock()
    }

    pub fn make_path(&self, suffix: &str) -> String {
        format!(
            "{WEBHOOKS_PATH}/{}{suffix}",
            self.webhook["id"].as_str().unwrap()
        )
    }

    /// Waits until the webhook's API representation satisfies `predicate`, and returns it.
    #[track_caller]
    pub fn wait_for_state(&self, node: &Node, predicate: impl Fn(&Value) -> bool) -> Value {
        let get_webhook = || {
            node.api_client()
                .get(&self.make_path(""))
                .expect_status(200)
                .json()
        };
        wait_for_value("the webhook's state changes", || {
            Some(get_webhook()).filter(&predicate)
        })
    }

    pub fn request_count(&self) -> usize {
        self.state.requests.lock().len()
    }

    /// Waits for at least `count` events. Returns all received events with their `id`, sorted by
    /// it.
    #[track_caller]
    pub fn wait_for_events(&self, count: usize) -> Vec<Value> {
        wait_until("the events arrive", || self.request_count() >= count);
        let requests = self.state.requests.lock().clone();
        let mut events =
            Vec::from_iter(requests.iter().map(|request| self.verify_request(request)));
        events.sort_by_key(|event| event["id"].to_string());
        events
    }

    /// Waits until the webhook's outbox is empty, and returns all received events.
    #[track_caller]
    pub fn wait_for_all_events(&self, node: &Node) -> Vec<Value> {
        self.wait_for_state(node, |webhook| webhook["waiting"] == 0);
        self.wait_for_events(0)
    }

    fn verify_request(&self, request: &Value) -> Value {
        assert_eq!(
            [&request["method"], &request["target"]],
            ["POST", "/hook?from=carom"]
        );
        let get_header = |name: &str| request["headers"][name].as_str().unwrap();
        assert_eq!(get_header("content-type"), "application/json");
        let (id, sent_at) = (get_header("webhook-id"), get_header("webhook-timestamp"));
        let age_seconds = jiff::Timestamp::now().as_second() - sent_at.parse::<i64>().unwrap();
        assert!(
            (0..300).contains(&age_seconds) && !id.contains('.'),
            "{request}"
        );

        let decode_base64 = |text: &str, prefix| {
            BASE64_STANDARD
                .decode(text.strip_prefix(prefix).unwrap())
                .unwrap()
        };
        let secret = decode_base64(self.webhook["secret"].as_str().unwrap(), "whsec_");
        let body = request["body"].as_str().unwrap();
        let (key, signed_payload) = (
            hmac::Key::new(hmac::HMAC_SHA256, &secret),
            format!("{id}.{sent_at}.{body}"),
        );
        hmac::verify(
            &key,
            signed_payload.as_bytes(),
            &decode_base64(get_header("webhook-signature"), "v1,"),
        )
        .unwrap();
        let mut event: Value = serde_json::from_str(body).unwrap();
        event["id"] = json!(id);
        event
    }
}

/// Waits until the other nodes have read as much of the change log as the first.
pub fn wait_for_change_log(nodes: &[Node]) {
    let get_log_position = |node: &Node| node.get_metric("carom_change_log_position");
    let expected_position = get_log_position(&nodes[0]);
    wait_until("every node has applied the change log", || {
        nodes
            .iter()
            .all(|node| get_log_position(node) >= expected_position)
    });
}

pub fn get_event_types(events: &[Value]) -> Vec<&str> {
    Vec::from_iter(events.iter().map(|event| event["type"].as_str().unwrap()))
}

/// Builds the command `carom ARGUMENTS` for the database of `node`.
pub fn build_command(
    backend: &crate::support::Backend,
    node: &Node,
    arguments: &[&str],
) -> std::process::Command {
    let mut command = crate::support::build_carom_command();
    match crate::support::helpers::get_stores(backend) {
        Some((postgres, _)) => command
            .args(arguments)
            .args(["--database", &postgres.url()]),
        None => command
            .args(arguments)
            .arg("--data-dir")
            .arg(node.data_dir()),
    };
    command
}
