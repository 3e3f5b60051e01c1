//! A keep-alive HTTP client for one address. It does not follow redirects or treat any status code
//! as an error.

use std::net::SocketAddr;
use std::sync::Arc;

use serde_json::{Value, json};
use ureq::Agent;
use ureq::http::{HeaderMap, Request};

use super::TEST_TIMEOUT;
use super::http2_clients::{Http2Client, send_with_curl, send_with_h2, send_with_nghttp};

/// Clones share their connections, and can be moved to other threads.
#[derive(Clone)]
pub struct HttpClient {
    agent: Agent,
    http2: Option<Arc<Http2Client>>,
    address: SocketAddr,
    headers: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct HttpResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl HttpClient {
    pub fn new(address: SocketAddr) -> Self {
        let config = Agent::config_builder()
            .max_redirects(0)
            .http_status_as_error(false)
            .proxy(None)
            .timeout_recv_response(Some(TEST_TIMEOUT))
            .timeout_recv_body(Some(TEST_TIMEOUT));
        Self {
            agent: config.build().into(),
            http2: None,
            address,
            headers: Vec::new(),
        }
    }

    /// A client that uses HTTP/2 through one of `HTTP2_CLIENT_NAMES`.
    pub fn with_http2(address: SocketAddr, client_name: &str) -> Self {
        let http2 = Some(Arc::new(Http2Client::new(client_name, address)));
        Self {
            http2,
            ..Self::new(address)
        }
    }

    /// Uses HTTP/1.1 unless `CAROM_TEST_CLIENT` names an HTTP/2 client.
    pub fn for_node(address: SocketAddr) -> Self {
        match std::env::var("CAROM_TEST_CLIENT") {
            Ok(client_name) => Self::with_http2(address, &client_name),
            Err(_) => Self::new(address),
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns a clone that also sends the header `name` with `value`.
    pub fn with_header(&self, name: &str, value: &str) -> Self {
        let mut client = self.clone();
        client
            .headers
            .retain(|(existing_name, _)| !existing_name.eq_ignore_ascii_case(name));
        client.with_repeated_header(name, value)
    }

    /// Like [`Self::with_header`], but keeps the header's other values.
    pub fn with_repeated_header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    pub fn with_api_key(&self, key: &str) -> Self {
        self.with_header("Authorization", &format!("Bearer {key}"))
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> HttpResponse {
        self.send_request("GET", path, None).unwrap()
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: &Value) -> HttpResponse {
        self.send_json("POST", path, body).unwrap()
    }

    #[track_caller]
    pub fn patch(&self, path: &str, body: &Value) -> HttpResponse {
        self.send_json("PATCH", path, body).unwrap()
    }

    #[track_caller]
    pub fn delete(&self, path: &str) -> HttpResponse {
        self.send_request("DELETE", path, None).unwrap()
    }

    /// Creates a plain link to `url` and returns its code.
    #[track_caller]
    pub fn create_link(&self, url: &str) -> String {
        self.create_link_with(&json!({ "url": url }))
    }

    #[track_caller]
    pub fn create_link_with(&self, link: &Value) -> String {
        let link = self.post("/api/v1/urls", link).expect_status(201).json();
        link["code"].as_str().unwrap().into()
    }

    pub fn send_json(
        &self,
        method: &str,
        path: &str,
        body: &Value,
    ) -> Result<HttpResponse, ureq::Error> {
        let client = self.with_header("Content-Type", "application/json");
        client.send_request(method, path, Some(body.to_string().as_bytes()))
    }

    /// Sends an arbitrary request and returns transport errors, for tests in which the connection
    /// may fail.
    pub fn send_request(
        &self,
        method: &str,
        path: &str,
        body: Option<&[u8]>,
    ) -> Result<HttpResponse, ureq::Error> {
        let http2 = self.http2.as_deref();
        let mut request = Request::builder().method(method);
        let mut authority = self.address.to_string();
        for (name, value) in &self.headers {
            match http2 {
                Some(Http2Client::H2(_)) if name.eq_ignore_ascii_case("host") => {
                    authority = value.clone()
                }
                _ => request = request.header(name, value),
            }
        }
        if let Some(Http2Client::Haproxy(proxy)) = http2 {
            if !request
                .headers_ref()
                .is_some_and(|headers| headers.contains_key("host"))
            {
                request = request.header("host", authority);
            }
            authority = proxy.address().to_string();
        }
        let request = request.uri(format!("http://{authority}{path}"));
        match http2 {
            Some(Http2Client::H2(connection)) => {
                Ok(send_with_h2(connection, self.address, request.body(body)?)?)
            }
            Some(Http2Client::Curl) => Ok(send_with_curl(self.address, request.body(body)?)?),
            Some(Http2Client::Nghttp) => Ok(send_with_nghttp(self.address, request.body(body)?)?),
            Some(Http2Client::Haproxy(_)) | None => self.send_with_ureq(request, body),
        }
    }

    fn send_with_ureq(
        &self,
        request: http::request::Builder,
        body: Option<&[u8]>,
    ) -> Result<HttpResponse, ureq::Error> {
        let response = match body {
            Some(body) => self.agent.run(request.body(body)?),
            None => self.agent.run(request.body(())?),
        };
        let (head, mut body) = response?.into_parts();
        Ok(HttpResponse {
            status: head.status.as_u16(),
            headers: head.headers,
            body: body.with_config().read_to_vec()?,
        })
    }
}

impl HttpResponse {
    #[track_caller]
    pub fn expect_status(self, expected_status: u16) -> Self {
        assert_eq!(
            self.status,
            expected_status,
            "response body: {}",
            self.text()
        );
        self
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        Some(self.headers.get(name)?.to_str().unwrap())
    }

    pub fn location(&self) -> Option<&str> {
        self.header("location")
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_slice(&self.body) {
            Ok(value) => value,
            Err(error) => panic!("{error} in the {} response {}", self.status, self.text()),
        }
    }
}
