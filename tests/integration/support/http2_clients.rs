//! Clients that send the tests' requests over HTTP/2. `CAROM_TEST_CLIENT` selects one for every node.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::process::Command;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use h2::client::SendRequest;
use http::{HeaderMap, HeaderName, Method, Request};
use parking_lot::Mutex;
use tempfile::NamedTempFile;
use tokio::runtime::Runtime;

use super::{HttpResponse, ReverseProxy, TEST_TIMEOUT, find_program};

pub const HTTP2_CLIENT_NAMES: [&str; 4] = ["h2", "curl", "nghttp", "haproxy"];

/// Drives the connections of the `h2` crate.
static RUNTIME: LazyLock<Arc<Runtime>> = LazyLock::new(|| {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let runtime = Arc::new(runtime.unwrap());
    let driver = Arc::clone(&runtime);
    std::thread::spawn(move || driver.block_on(std::future::pending::<()>()));
    runtime
});

pub enum Http2Client {
    /// All requests share one connection.
    H2(Mutex<Option<SendRequest<Bytes>>>),
    Curl,
    Nghttp,
    /// Takes HTTP/1.1, and forwards it over HTTP/2.
    Haproxy(ReverseProxy),
}

impl Http2Client {
    pub fn new(name: &str, address: SocketAddr) -> Self {
        match name {
            "h2" => Self::H2(Mutex::default()),
            "curl" => Self::Curl,
            "nghttp" => Self::Nghttp,
            "haproxy" => Self::Haproxy(ReverseProxy::start_http2_gateway(address)),
            _ => panic!("the HTTP/2 client {name:?} is not one of {HTTP2_CLIENT_NAMES:?}"),
        }
    }
}

pub fn send_with_h2(
    connection: &Mutex<Option<SendRequest<Bytes>>>,
    address: SocketAddr,
    request: Request<Option<&[u8]>>,
) -> io::Result<HttpResponse> {
    let (head, body) = request.into_parts();
    let mut connection = connection.lock();
    let is_usable = |client: &SendRequest<Bytes>| RUNTIME.block_on(client.clone().ready()).is_ok();
    if !connection.as_ref().is_some_and(is_usable) {
        let socket = RUNTIME.block_on(tokio::net::TcpStream::connect(address))?;
        socket.set_nodelay(true)?;
        let (client, driver) = RUNTIME
            .block_on(h2::client::handshake(socket))
            .map_err(io::Error::other)?;
        RUNTIME.spawn(driver);
        *connection = Some(client);
    }
    let client = connection.clone().unwrap();
    drop(connection);
    let exchange = async {
        let request = Request::from_parts(head, ());
        let (response, mut request_body) = client
            .ready()
            .await?
            .send_request(request, body.is_none())?;
        if let Some(body) = body {
            // The response may reject the body before all of it is sent.
            _ = request_body.send_data(Bytes::copy_from_slice(body), true);
        }
        let (head, mut stream) = response.await?.into_parts();
        let mut body = Vec::new();
        while let Some(chunk) = stream.data().await.transpose()? {
            stream.flow_control().release_capacity(chunk.len())?;
            body.extend(chunk);
        }
        Ok::<_, h2::Error>(HttpResponse {
            status: head.status.as_u16(),
            headers: head.headers,
            body,
        })
    };
    (RUNTIME.block_on(async { tokio::time::timeout(TEST_TIMEOUT, exchange).await }))?
        .map_err(io::Error::other)
}

pub fn send_with_curl(
    address: SocketAddr,
    request: Request<Option<&[u8]>>,
) -> io::Result<HttpResponse> {
    let mut command = Command::new(find_program("curl", "curl"));
    command.args([
        "--disable",
        "--http2-prior-knowledge",
        "--silent",
        "--show-error",
        "--include",
    ]);
    command.args([
        "--noproxy",
        "*",
        "--path-as-is",
        "--globoff",
        "--max-time",
        "60",
    ]);
    if request.method() == Method::HEAD {
        command.arg("--head");
    } else {
        command.args(["--request", request.method().as_str()]);
    }
    if !request.headers().contains_key("content-type") {
        command.args(["--header", "content-type:"]);
    }
    let output = run_client(
        command,
        address,
        &request,
        &ClientSyntax {
            host_header: "host",
            body_flag: "--data-binary",
            file_prefix: "@",
        },
    )?;
    let head_length = memchr::memmem::find(&output, b"\r\n\r\n").ok_or(ErrorKind::UnexpectedEof)?;
    let head = String::from_utf8_lossy(&output[..head_length]).replace("HTTP/2 ", ":status: ");
    parse_response(head.lines(), output[head_length + 4..].to_vec())
}

pub fn send_with_nghttp(
    address: SocketAddr,
    request: Request<Option<&[u8]>>,
) -> io::Result<HttpResponse> {
    let mut command = Command::new(find_program("nghttp", "nghttp2-client"));
    command.args([
        "--verbose",
        "--timeout=60",
        "--header",
        &format!(":method: {}", request.method()),
    ]);
    let output = run_client(
        command,
        address,
        &request,
        &ClientSyntax {
            host_header: ":authority",
            body_flag: "--data",
            file_prefix: "",
        },
    )?;
    // A frame's payload is printed just before its log line, which starts with a bracketed time.
    let mut body = Vec::new();
    let marker = b"] recv DATA frame <length=";
    for index in memchr::memmem::find_iter(&output, marker) {
        let digits = output[index + marker.len()..]
            .split(|&byte| byte == b',')
            .next();
        let length: usize = str::from_utf8(digits.unwrap()).unwrap().parse().unwrap();
        let payload_end = memchr::memrchr(b'[', &output[..index]).unwrap();
        body.extend(&output[payload_end - length..payload_end]);
    }
    let log = String::from_utf8_lossy(&output);
    let fields =
        (log.lines()).filter_map(|line| line.split_once("] recv (stream_id=")?.1.split_once(") "));
    parse_response(fields.map(|(_, field)| field), body)
}

/// How the arguments of curl and nghttp differ.
struct ClientSyntax {
    host_header: &'static str,
    body_flag: &'static str,
    file_prefix: &'static str,
}

/// Adds the request's URL, headers and body to `command`, and returns its standard output.
fn run_client(
    mut command: Command,
    address: SocketAddr,
    request: &Request<Option<&[u8]>>,
    syntax: &ClientSyntax,
) -> io::Result<Vec<u8>> {
    for (name, value) in request.headers() {
        let value = String::from_utf8_lossy(value.as_bytes());
        let name = if name == "host" {
            syntax.host_header
        } else {
            name.as_str()
        };
        command.args(["--header", &format!("{name}: {value}")]);
    }
    let body_file = NamedTempFile::new()?;
    if let Some(body) = request.body() {
        std::fs::write(&body_file, body)?;
        command.args([
            syntax.body_flag,
            &format!("{}{}", syntax.file_prefix, body_file.path().display()),
        ]);
    }
    let target = request.uri().path_and_query().unwrap();
    let output = command.arg(format!("http://{address}{target}")).output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    if errors.contains("Failed to connect") || errors.contains("Could not connect") {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    match output.status.success() && errors.is_empty() {
        true => Ok(output.stdout),
        false => Err(io::Error::other(errors)),
    }
}

fn parse_response<'a>(
    lines: impl Iterator<Item = &'a str>,
    body: Vec<u8>,
) -> io::Result<HttpResponse> {
    let (mut status, mut headers) = (None, HeaderMap::new());
    for (name, value) in lines.filter_map(|line| line.split_once(": ")) {
        match name {
            ":status" => status = value.trim().parse().ok(),
            _ => _ = headers.append(name.parse::<HeaderName>().unwrap(), value.parse().unwrap()),
        }
    }
    Ok(HttpResponse {
        status: status.ok_or(ErrorKind::UnexpectedEof)?,
        headers,
        body,
    })
}
