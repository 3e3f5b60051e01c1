//! A reference model of the links, which determines the valid responses.
//!
//! A link has numbered versions. Each is either a URL that contains the version number, or a
//! deletion. A node may serve any version that was ever sent, but none older than one it had served
//! or acknowledged before the request began.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::{HttpClient, HttpResponse, Node, wait_until};

#[derive(Clone, Default)]
pub struct ReferenceModel(Arc<Mutex<Vec<LinkState>>>);

#[derive(Default)]
struct LinkState {
    code: String,
    latest_version: usize,
    deleted_versions: Vec<usize>,
    /// The oldest version that each node may still serve.
    min_versions: HashMap<SocketAddr, usize>,
}

/// The outcome of a request that did not violate the model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RequestOutcome {
    Redirect,
    Gone,
    Unavailable,
    /// No process was listening.
    ConnectionRefused,
    /// The connection closed before the response, so the click may or may not have been counted.
    ConnectionLost,
}

/// A change that can be retried until it is acknowledged.
pub struct PlannedWrite {
    link_index: usize,
    version: usize,
    method: &'static str,
    path: String,
    body: Value,
}

pub fn build_versioned_url(link_index: usize, version: usize) -> String {
    format!("https://example.com/{link_index}/{version}")
}

impl ReferenceModel {
    pub fn with_links(node: &Node, count: usize) -> Self {
        let model = Self::default();
        model.add_links(node, count);
        model
    }

    pub fn add_links(&self, node: &Node, count: usize) {
        let rows = (self.len()..).take(count);
        let rows: Vec<_> = rows
            .map(|link_index| json!({ "url": build_versioned_url(link_index, 0) }))
            .collect();
        let response = node
            .api_client()
            .post("/api/v1/urls/batch", &json!({ "urls": rows }));
        for row in response.expect_status(200).json()["results"]
            .as_array()
            .unwrap()
        {
            self.record_link(row["code"].as_str().unwrap());
        }
    }

    /// Records a link that was created with the URL `build_versioned_url(self.len(), 0)`.
    pub fn record_link(&self, code: &str) {
        let mut links = self.0.lock();
        let is_new = links.iter().all(|link| link.code != code);
        assert!(is_new, "{code} was issued twice");
        links.push(LinkState {
            code: code.into(),
            ..LinkState::default()
        });
    }

    pub fn len(&self) -> usize {
        self.0.lock().len()
    }

    pub fn get_code(&self, link_index: usize) -> String {
        self.0.lock()[link_index].code.clone()
    }

    /// Plans the link's next version: a deletion if `should_delete`, otherwise a new URL. A deleted
    /// link is recreated instead.
    pub fn plan_write(&self, link_index: usize, should_delete: bool) -> PlannedWrite {
        let state = &mut self.0.lock()[link_index];
        let is_deleted = state.deleted_versions.contains(&state.latest_version);
        state.latest_version += 1;
        let (version, code) = (state.latest_version, &state.code);
        let (path, url) = (
            format!("/api/v1/urls/{code}"),
            build_versioned_url(link_index, version),
        );
        let (method, path, body) = if is_deleted {
            let body = json!({ "url": url, "alias": code });
            ("POST", "/api/v1/urls".into(), body)
        } else if should_delete {
            state.deleted_versions.push(version);
            ("DELETE", path, Value::Null)
        } else {
            ("PATCH", path, json!({ "url": url }))
        };
        PlannedWrite {
            link_index,
            version,
            method,
            path,
            body,
        }
    }

    /// Returns the response status, or `None` on a transport error.
    pub fn send_write(&self, write: &PlannedWrite, api: &HttpClient) -> Option<u16> {
        let response = match &write.body {
            Value::Null => api.send_request(write.method, &write.path, None),
            body => api.send_json(write.method, &write.path, body),
        };
        let status = response.ok()?.status;
        if status < 300 {
            self.raise_min_version(write.link_index, api, write.version);
        }
        Some(status)
    }

    #[track_caller]
    pub fn apply_change(&self, node: &Node, link_index: usize, should_delete: bool) {
        let status = self.send_write(
            &self.plan_write(link_index, should_delete),
            &node.api_client(),
        );
        assert!(
            matches!(status, Some(..300)),
            "unexpected status {status:?}"
        );
    }

    #[track_caller]
    pub fn edit_link(&self, node: &Node, link_index: usize) {
        self.apply_change(node, link_index, false);
    }

    /// Edits the link, retrying while the node responds with 503.
    #[track_caller]
    pub fn edit_with_retry(&self, node: &Node, link_index: usize) {
        let write = self.plan_write(link_index, false);
        wait_until("an edit is acknowledged", || {
            let status = self.send_write(&write, &node.api_client());
            assert!(
                matches!(status, Some(200 | 503)),
                "unexpected status {status:?}"
            );
            status == Some(200)
        });
    }

    /// Requests the link with `method`: `GET` counts as a click, `HEAD` does not. Panics if the
    /// response violates the model.
    pub fn request_link(
        &self,
        client: &HttpClient,
        method: &str,
        link_index: usize,
    ) -> RequestOutcome {
        let (code, min_version) = (
            self.get_code(link_index),
            self.get_min_version(link_index, client),
        );
        let response = match client.send_request(method, &format!("/{code}"), None) {
            Ok(response) => response,
            Err(ureq::Error::Io(error))
                if error.kind() == std::io::ErrorKind::ConnectionRefused =>
            {
                return RequestOutcome::ConnectionRefused;
            }
            Err(_) => return RequestOutcome::ConnectionLost,
        };
        if response.status == 503 {
            assert!(response.header("retry-after").is_some());
            return RequestOutcome::Unavailable;
        }
        let Some(version) = self.find_served_version(&response, link_index, min_version) else {
            let (node, status, location) = (client.address(), response.status, response.location());
            panic!(
                "{node} returned {status} {location:?} for link {link_index}, after version {min_version}"
            );
        };
        self.raise_min_version(link_index, client, version);
        match response.status {
            302 => RequestOutcome::Redirect,
            _ => RequestOutcome::Gone,
        }
    }

    /// Sends one `HEAD` request, which counts no click, and returns whether the node serves the
    /// latest version.
    pub fn is_up_to_date(&self, client: &HttpClient, link_index: usize) -> bool {
        let outcome = self.request_link(client, "HEAD", link_index);
        let min_version = self.get_min_version(link_index, client);
        let state = &self.0.lock()[link_index];
        match outcome {
            RequestOutcome::Redirect => min_version == state.latest_version,
            // Two deletions are indistinguishable on a node that never served the version between
            // them.
            RequestOutcome::Gone => state.deleted_versions.contains(&state.latest_version),
            _ => false,
        }
    }

    /// Waits until each node serves the latest version of every link.
    #[track_caller]
    pub fn wait_for_convergence(&self, nodes: &[Node]) {
        for (node, link_index) in nodes
            .iter()
            .flat_map(|node| (0..self.len()).map(move |link_index| (node, link_index)))
        {
            let description = format!(
                "{} serves the latest version of link {link_index}",
                node.address()
            );
            wait_until(&description, || {
                self.is_up_to_date(&node.public_client(), link_index)
            });
        }
    }

    fn find_served_version(
        &self,
        response: &HttpResponse,
        link_index: usize,
        min_version: usize,
    ) -> Option<usize> {
        let state = &self.0.lock()[link_index];
        (min_version..=state.latest_version).find(|version| {
            match state.deleted_versions.contains(version) {
                true => response.status == 410,
                false => {
                    response.status == 302
                        && response.location() == Some(&build_versioned_url(link_index, *version))
                }
            }
        })
    }

    fn get_min_version(&self, link_index: usize, client: &HttpClient) -> usize {
        let min_versions = &self.0.lock()[link_index].min_versions;
        min_versions.get(&client.address()).copied().unwrap_or(0)
    }

    fn raise_min_version(&self, link_index: usize, client: &HttpClient, version: usize) {
        let min_versions = &mut self.0.lock()[link_index].min_versions;
        let min_version = min_versions.entry(client.address()).or_default();
        *min_version = version.max(*min_version);
    }
}
