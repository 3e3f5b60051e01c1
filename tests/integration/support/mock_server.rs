//! A mock HTTP server, used as a link target and as a proxy upstream. By default it echoes the
//! request.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Map, Value, json};

use super::Certificates;

/// Each response is `{method, target, headers, body}` in JSON, with lowercase header names. The
/// status is 404 if the request target contains `missing`, otherwise 200.
pub struct MockServer(Arc<SocketAddr>);

impl MockServer {
    pub fn start() -> Self {
        Self::with_handler(|request| {
            let is_missing = request["target"].as_str().unwrap().contains("missing");
            (
                if is_missing { "404 " } else { "200 " }.into(),
                request.to_string(),
            )
        })
    }

    /// Starts a server with a custom `handler`, which receives the request in the same JSON form
    /// and returns the status (followed by any header lines) and the body.
    pub fn with_handler(
        handler: impl Fn(Value) -> (String, String) + Send + Sync + 'static,
    ) -> Self {
        Self::spawn_listener(|stream| stream, handler)
    }

    /// Like `with_handler`, but over TLS with the certificate `certificate_name`.
    pub fn with_tls_handler(
        certificates: &Certificates,
        certificate_name: &str,
        handler: impl Fn(Value) -> (String, String) + Send + Sync + 'static,
    ) -> Self {
        let chain = vec![
            CertificateDer::from_pem_file(certificates.certificate_path(certificate_name)).unwrap(),
        ];
        let key = PrivateKeyDer::from_pem_file(certificates.key_path(certificate_name)).unwrap();
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let config = ServerConfig::builder_with_provider(provider.into());
        let config = config.with_safe_default_protocol_versions().unwrap();
        let config = config.with_no_client_auth().with_single_cert(chain, key);
        let config = Arc::new(config.unwrap());
        let new_tls_connection = move || ServerConnection::new(Arc::clone(&config)).unwrap();
        Self::spawn_listener(
            move |stream| StreamOwned::new(new_tls_connection(), stream),
            handler,
        )
    }

    fn spawn_listener<S: Read + Write + Send + 'static>(
        wrap_stream: impl Fn(TcpStream) -> S + Send + 'static,
        handler: impl Fn(Value) -> (String, String) + Send + Sync + 'static,
    ) -> Self {
        let handler = Arc::new(handler);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = Arc::new(listener.local_addr().unwrap());
        let weak_address = Arc::downgrade(&address);
        thread::spawn(move || {
            let streams = listener.incoming().flatten();
            for stream in streams.take_while(|_| weak_address.strong_count() > 0) {
                let (stream, handler) = (wrap_stream(stream), Arc::clone(&handler));
                thread::spawn(move || handle_connection(stream, &*handler));
            }
        });
        Self(address)
    }

    pub fn address(&self) -> SocketAddr {
        *self.0
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.0)
    }
}

impl Drop for MockServer {
    fn drop(&mut self) {
        // Drop the `Arc` that the accept thread watches, then connect to wake the thread so that it
        // exits.
        self.0 = Arc::new(self.address());
        drop(TcpStream::connect(self.address()));
    }
}

fn handle_connection(
    mut stream: impl Read + Write,
    handler: &dyn Fn(Value) -> (String, String),
) -> io::Result<()> {
    let mut reader = BufReader::new(&mut stream);
    let mut lines = (&mut reader).lines().map_while(Result::ok);
    let request_line = lines.next().unwrap_or_default();
    let [method, target, _] = Vec::from_iter(request_line.split(' '))[..] else {
        return Ok(());
    };
    let parse_header = |line: String| {
        let (name, value) = line.split_once(':')?;
        Some((name.to_lowercase(), value.trim().into()))
    };
    let headers: Map<_, _> = lines.map_while(parse_header).collect();
    let content_length = headers.get("content-length").and_then(Value::as_str);
    let content_length = content_length.map_or(0, |content_length| content_length.parse().unwrap());
    let body = io::read_to_string(reader.take(content_length))?;

    let request = json!({ "method": method, "target": target, "headers": headers, "body": body });
    let (status, body) = handler(request);
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; charset=utf-8\r\nContent-Length: {}\r\n\
         Connection: close\r\n\r\n",
        body.len()
    );
    stream.write_all((head + if method == "HEAD" { "" } else { &body }).as_bytes())
}
