//! The access log: one JSON line per request, written by a dedicated thread.
//!
//! Event loops submit batches without blocking: if the queue is full, the batch is dropped and
//! counted. Query strings and credentials are never logged.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, UNIX_EPOCH};

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded};
use serde::{Serialize, Serializer};

use super::ServerStats;
use super::limits::{LOG_BATCH_ENTRIES, LOG_FLUSH_TIMEOUT, MAX_LOG_FIELD_BYTES};
use crate::runtime::{self, threads};
use crate::server::message::ParsedRequest;

/// How soon an idle log is reopened, which releases the disk space of a rotated file.
const REOPEN_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The text fields are empty if the input could not be parsed as a request.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AccessLogEntry {
    #[serde(rename = "time", serialize_with = "as_rfc_3339")]
    time_ms: i64,
    client: IpAddr,
    method: String,
    host: String,
    path: String,
    status: u16,
    micros: u64,
    user_agent: String,
}

impl AccessLogEntry {
    pub fn new(time_ms: i64, client: IpAddr, parsed: Option<&ParsedRequest>) -> Box<Self> {
        let extract_field = |get_field: for<'a> fn(&ParsedRequest<'a>) -> &'a [u8]| {
            let bytes = parsed.map(get_field).unwrap_or_default();
            // JSON escapes only ASCII control characters, but terminals also interpret the others.
            String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_LOG_FIELD_BYTES)])
                .replace(char::is_control, " ")
        };
        Box::new(Self {
            time_ms,
            client,
            method: extract_field(|parsed| parsed.method_name.as_bytes()),
            host: extract_field(|parsed| parsed.request.host.unwrap_or_default()),
            path: extract_field(|parsed| parsed.request.path.as_bytes()),
            status: 0,
            micros: 0,
            user_agent: extract_field(|parsed| parsed.request.user_agent),
        })
    }
}

fn as_rfc_3339<S: Serializer>(time_ms: &i64, serializer: S) -> Result<S::Ok, S::Error> {
    let time = UNIX_EPOCH + Duration::from_millis(time_ms.unsigned_abs());
    serializer.collect_str(&humantime::format_rfc3339_millis(time))
}

/// One event loop's sending side of the access log queue.
#[derive(Clone)]
struct BatchSender {
    queue_sender: Sender<Vec<AccessLogEntry>>,
    stats: Arc<ServerStats>,
}

/// One event loop's access log, which buffers entries into a batch.
pub struct AccessLog {
    batch: Vec<AccessLogEntry>,
    sender: BatchSender,
}

impl AccessLog {
    pub fn record_request(&mut self, entry: AccessLogEntry, status: u16, latency: Duration) {
        let micros = latency.as_micros() as u64;
        self.batch.push(AccessLogEntry {
            status,
            micros,
            ..entry
        });
        if self.batch.len() >= LOG_BATCH_ENTRIES {
            self.flush();
        }
    }

    pub fn flush(&mut self) {
        let entry_count = self.batch.len() as u64;
        if entry_count > 0
            && self
                .sender
                .queue_sender
                .try_send(std::mem::take(&mut self.batch))
                .is_err()
        {
            self.sender
                .stats
                .access_log_dropped
                .fetch_add(entry_count, Relaxed);
        }
    }
}

pub struct AccessLogWriter {
    sender: BatchSender,
    finished_receiver: Receiver<()>,
    pub(super) should_reopen: Arc<AtomicBool>,
}

impl AccessLogWriter {
    pub fn start(path: &Path, stats: &Arc<ServerStats>) -> io::Result<Self> {
        let sink = open_sink(path).map_err(|error| {
            let message = format!("cannot open the access log {}: {error}", path.display());
            io::Error::new(error.kind(), message)
        })?;
        let (queue_sender, batches) = bounded(threads::MAX_QUEUED_ACCESS_LOG_BATCHES);
        let (finished_sender, finished_receiver) = bounded(0);
        let sender = BatchSender {
            queue_sender,
            stats: Arc::clone(stats),
        };
        let (path, stats) = (path.to_owned(), Arc::clone(stats));
        let should_reopen = Arc::<AtomicBool>::default();
        let reopen_flag = Arc::clone(&should_reopen);
        runtime::try_spawn(threads::ACCESS_LOG_WRITER, move || {
            write_batches(&batches, sink, &path, &reopen_flag, &stats);
            drop(finished_sender);
        })?;
        Ok(Self {
            sender,
            finished_receiver,
            should_reopen,
        })
    }

    pub fn create_loop_log(&self) -> AccessLog {
        let sender = self.sender.clone();
        AccessLog {
            batch: Vec::new(),
            sender,
        }
    }

    /// Waits up to `LOG_FLUSH_TIMEOUT` for queued entries to be written, since the sink may be
    /// blocked.
    pub fn flush_and_stop(self) {
        drop(self.sender);
        if self
            .finished_receiver
            .recv_timeout(LOG_FLUSH_TIMEOUT)
            .is_err_and(|error| error.is_timeout())
        {
            tracing::warn!("the access log is blocked; its last lines are lost");
        }
    }
}

fn open_sink(path: &Path) -> io::Result<Box<dyn Write + Send>> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdout()));
    }
    // The log contains client IP addresses, so it is not world-readable.
    Ok(Box::new(
        OpenOptions::new()
            .create(true)
            .append(true)
            .mode(0o640)
            .open(path)?,
    ))
}

fn write_batches(
    batches: &Receiver<Vec<AccessLogEntry>>,
    mut sink: Box<dyn Write + Send>,
    path: &Path,
    should_reopen: &AtomicBool,
    stats: &ServerStats,
) {
    let mut lines = Vec::new();
    let mut is_failing = false;
    loop {
        let received = batches.recv_timeout(REOPEN_POLL_INTERVAL);
        if should_reopen.swap(false, Relaxed) {
            match open_sink(path) {
                Ok(new_sink) => sink = new_sink,
                Err(error) => tracing::error!(
                    ?path,
                    "cannot reopen the access log, so the previous file stays open: {error}"
                ),
            }
        }
        let batch = match received {
            Ok(batch) => batch,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        lines.clear();
        for entry in &batch {
            serde_json::to_writer(&mut lines, entry).expect("strings and numbers always serialise");
            lines.push(b'\n');
        }
        let result = sink.write_all(&lines);
        if let Err(error) = &result {
            stats
                .access_log_dropped
                .fetch_add(batch.len() as u64, Relaxed);
            if !is_failing {
                tracing::warn!(%error, "cannot write the access log; dropping lines");
            }
        }
        is_failing = result.is_err();
    }
}
