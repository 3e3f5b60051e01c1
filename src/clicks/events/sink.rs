//! Delivers JSON Lines to a file or a URL. Lines count as delivered once they are on disk, or once
//! the server has responded with a 2xx status.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ureq::Agent;
use url::Url;

use crate::http_client;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// The default limit of nginx is 1 MiB.
const MAX_REQUEST_BYTES: usize = 1_000_000;
const MAX_ERROR_BODY_BYTES: u64 = 300;

#[derive(Clone)]
pub enum EventSink {
    File(PathBuf),
    Url(Url),
}

impl EventSink {
    /// Parses a URL, or the path of a file, which it creates. The error never contains a URL, since
    /// that may contain a password.
    pub fn open(text: &str) -> Result<Self, String> {
        if text.contains("://") {
            return Ok(Self::Url(http_client::parse_endpoint_url(text)?));
        }
        open_for_append(text.as_ref())
            .map_err(|error| format!("{text} cannot be written: {error}"))?;
        Ok(Self::File(text.into()))
    }
}

pub(super) enum SinkClient {
    File(PathBuf),
    Http(Url, Agent),
}

impl SinkClient {
    pub fn new(sink: EventSink) -> Self {
        match sink {
            EventSink::File(path) => Self::File(path),
            EventSink::Url(url) => Self::Http(url, http_client::build_agent(REQUEST_TIMEOUT, 1)),
        }
    }

    /// Removes the delivered lines from the start of `lines`, which is empty on success.
    pub fn deliver_lines(&self, lines: &mut &[u8]) -> Result<(), String> {
        while !lines.is_empty() {
            let length = match self {
                Self::File(path) => append_lines(path, lines)
                    .map(|()| lines.len())
                    .map_err(|error| format!("{}: {error}", path.display()))?,
                Self::Http(url, agent) => {
                    let prefix = &lines[..lines.len().min(MAX_REQUEST_BYTES)];
                    let length =
                        memchr::memrchr(b'\n', prefix).map_or(lines.len(), |index| index + 1);
                    post_lines(agent, url, &lines[..length]).map(|()| length)?
                }
            };
            *lines = &lines[length..];
        }
        Ok(())
    }
}

fn open_for_append(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(path)
}

/// Opens `path` on each call, so that it can be rotated.
fn append_lines(path: &Path, lines: &[u8]) -> io::Result<()> {
    let mut file = open_for_append(path)?;
    if !file.metadata()?.is_file() {
        return file.write_all(lines);
    }
    // Other nodes may append to the same file.
    file.lock()?;
    let (length, mut last_byte) = (file.metadata()?.len(), *b"\n");
    if length > 0 {
        File::open(path)?.read_exact_at(&mut last_byte, length - 1)?;
    }
    // A crash can leave an incomplete line, which must not corrupt the next one.
    let separator: &[u8] = if last_byte == *b"\n" { b"" } else { b"\n" };
    (file.write_all(separator))
        .and_then(|()| file.write_all(lines))
        .and_then(|()| file.sync_data())
        .inspect_err(|_| drop(file.set_len(length)))
}

fn post_lines(agent: &Agent, url: &Url, lines: &[u8]) -> Result<(), String> {
    let request = agent
        .post(url.as_str())
        .content_type("application/x-ndjson");
    let response = request.send(lines).map_err(|error| error.to_string())?;
    let (status, mut body) = (response.status(), Vec::new());
    let mut reader = io::Read::take(response.into_body().into_reader(), MAX_ERROR_BODY_BYTES);
    // Only a connection whose response was read completely is reused.
    _ = io::copy(&mut reader, &mut body);
    match status.is_success() {
        true => Ok(()),
        false => Err(format!(
            "status {status}: {:?}",
            String::from_utf8_lossy(&body)
        )),
    }
}
