//! A client for Redis, Redis Cluster or Valkey, used as a cache that may become unavailable at any
//! time.
//!
//! Every call has a deadline. The first call that finds a server down or unresponsive opens that
//! server's circuit breaker: later commands for it fail immediately until a background probe
//! succeeds. A server that only rejects a command, because it is out of memory, a replica or
//! restricted by an ACL, does not open the breaker.

mod circuit_breaker;
mod cluster;
mod connection_pool;
mod error;
mod pipeline;

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use redis::{Script, Value};

use self::circuit_breaker::ErrorStats;
use self::connection_pool::ConnectionPool;
use self::pipeline::Pipeline;
use cluster::Cluster;
pub use error::Error;

/// The base timeout of a call, and the increments for its size.
const CALL_TIMEOUT: Duration = Duration::from_millis(250);
const TIMEOUT_PER_KEY: Duration = Duration::from_micros(100);
const TIMEOUT_PER_KIB_SENT: Duration = Duration::from_micros(50);

/// The probe timeout per server, including the time to connect.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

/// How long startup retries an unresponsive server, whose reply may reveal a wrong password.
const STARTUP_CHECK_TIMEOUT: Duration = Duration::from_millis(2_500);

/// Keys that are never written. They hash to two slots, so reading both detects a cluster.
const PROBE_KEYS: [&[u8]; 2] = [b"carom:probe:a", b"carom:probe:b"];
/// The keys that [`RedisClient::check_commands`] writes. Both expire immediately.
const PROBE_ENTRY_KEY: &str = "carom:probe:entry";
const PROBE_BUCKET_KEY: &str = "carom:probe:bucket";

const TOKEN_BUCKET_SOURCE: &str = include_str!("token_bucket.lua");
static TOKEN_BUCKET_SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(TOKEN_BUCKET_SOURCE));

/// Does not implement `Debug`, because the URL contains the password.
#[derive(Clone)]
pub struct RedisConfig {
    /// `redis://`, `rediss://` or `redis+unix://`. For a cluster, any one of its nodes.
    pub url: String,
    pub is_cluster: bool,
    /// PEM root certificates to trust instead of the system's.
    pub ca_file: Option<PathBuf>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct RedisEntry {
    pub key: Vec<u8>,
    pub value: Vec<u8>,
    pub ttl: Duration,
}

/// The reply to one command. An error reply is `Err`.
type CommandResult = Result<Value, Error>;

/// Clones share their connection pools and their circuit breakers.
#[derive(Clone)]
pub struct RedisClient(Arc<ClientState>);

struct ClientState {
    /// The server that the URL names.
    server: Arc<ConnectionPool>,
    cluster: Option<Cluster>,
    errors: ErrorStats,
    /// Whether the last [`RedisClient::check_commands`] was rejected.
    rejects_commands: AtomicBool,
    /// The error count before the last check, or `u64::MAX` before the first one.
    checked_error_count: AtomicU64,
}

impl RedisClient {
    /// Validates `config`. Connections are opened on first use.
    pub fn new(config: RedisConfig) -> Result<Self, Error> {
        let server = Arc::new(ConnectionPool::from_config(&config)?);
        Ok(Self(Arc::new(ClientState {
            cluster: config.is_cluster.then(|| Cluster::new(Arc::clone(&server))),
            server,
            errors: ErrorStats::default(),
            rejects_commands: AtomicBool::new(false),
            checked_error_count: AtomicU64::new(u64::MAX),
        })))
    }

    /// Probes the servers at startup. A transient error is logged, and the client starts using that
    /// server automatically once it responds.
    pub fn check_connection(&self) -> Result<(), Error> {
        let (state, started_at) = (&self.0, Instant::now());
        let check_server = |server: &Arc<ConnectionPool>, probe: &dyn Fn() -> Result<(), Error>| loop {
            match probe() {
                Err(error)
                    if error.is_timeout() && started_at.elapsed() < STARTUP_CHECK_TIMEOUT => {}
                Err(error) if !error.is_permanent() => {
                    circuit_breaker::record_error(state, server, &error);
                    return Err(error);
                }
                result => return result,
            }
        };
        if let Some(cluster) = &state.cluster {
            check_server(&state.server, &|| {
                (cluster.refresh_slot_map(&state.server, Instant::now() + PROBE_TIMEOUT))
                    .map_err(|error| error.with_server(&state.server))
            })?;
        }
        (state.list_servers().iter())
            .try_for_each(|server| check_server(server, &|| state.probe_server(server)))
    }

    /// Runs each command that a node needs, and stores for [`Self::is_healthy`] whether one was
    /// rejected. Does nothing while Redis is down, or if no call has failed since the previous
    /// check began.
    pub fn check_commands(&self) {
        let (error_count, checked_count) = (self.error_count(), &self.0.checked_error_count);
        if !self.is_up() || checked_count.swap(error_count, Ordering::Relaxed) == error_count {
            return;
        }
        let entry = RedisEntry {
            key: PROBE_ENTRY_KEY.into(),
            value: Vec::new(),
            ttl: Duration::ZERO,
        };
        let result = (self.set_many(std::slice::from_ref(&entry)))
            .and_then(|()| self.get_many(&[entry.key]))
            .and_then(|_| self.take_tokens(PROBE_BUCKET_KEY, 1, 1.0, 0));
        let is_rejected = result.is_err_and(|error| error.is_rejection());
        self.0
            .rejects_commands
            .store(is_rejected, Ordering::Relaxed);
    }

    /// False while the circuit breakers of all servers are open.
    pub fn is_up(&self) -> bool {
        match &self.0.cluster {
            Some(cluster) => (cluster.list_masters().iter()).any(|master| master.breaker.is_up()),
            None => self.0.server.breaker.is_up(),
        }
    }

    /// Whether every server is up, and the last [`Self::check_commands`] was not rejected.
    pub fn is_healthy(&self) -> bool {
        !self.0.rejects_commands.load(Ordering::Relaxed)
            && (self.0.list_servers().iter()).all(|server| server.breaker.is_up())
    }

    /// The number of failed calls, excluding those rejected by a circuit breaker.
    pub fn error_count(&self) -> u64 {
        self.0.errors.error_count()
    }

    /// Returns the values of `keys`, in order, in one round trip. In a cluster, a key whose master
    /// fails has no value, and the call fails only if every key does.
    pub fn get_many(&self, keys: &[Vec<u8>]) -> Result<Vec<Option<Vec<u8>>>, Error> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let mut pipeline = Pipeline::default();
        // A cluster accepts MGET only for keys in one slot, so each key gets its own command there.
        let keys_per_command = self.0.cluster.as_ref().map_or(keys.len(), |_| 1);
        for group in keys.chunks(keys_per_command) {
            pipeline.push(&group[0], |cmd| {
                let keys = group.iter().map(Vec::as_slice);
                keys.fold(cmd.arg("MGET"), |cmd, key| cmd.arg(key))
            });
        }
        let (mut values, mut errors) = (Vec::with_capacity(keys.len()), Vec::new());
        for result in self.execute_pipeline(&pipeline, keys.len()) {
            match result {
                Ok(Value::Array(items)) if items.len() == keys_per_command => {
                    values.extend(items.into_iter().map(|item| match item {
                        Value::BulkString(bytes) => Some(bytes),
                        _ => None,
                    }));
                }
                result => {
                    errors.push(result.err().unwrap_or_else(Error::unexpected_reply));
                    values.resize(values.len() + keys_per_command, None);
                }
            }
        }
        self.record_rejection(&errors);
        if errors.len() == pipeline.len() {
            return Err(errors.swap_remove(0));
        }
        Ok(values)
    }

    /// Writes `entries` in one round trip. After an error, some of them may have been written.
    pub fn set_many(&self, entries: &[RedisEntry]) -> Result<(), Error> {
        if entries.is_empty() {
            return Ok(());
        }
        let mut pipeline = Pipeline::default();
        for RedisEntry { key, value, ttl } in entries {
            // Redis rejects a TTL of zero, and one that overflows its clock.
            let ttl_ms = ttl.as_millis().clamp(1, 1 << 53) as u64;
            pipeline.push(key, |cmd| cmd.arg("PSETEX").arg(key).arg(ttl_ms).arg(value));
        }
        let results = self.execute_pipeline(&pipeline, entries.len());
        let errors = Vec::from_iter(results.into_iter().filter_map(Result::err));
        self.record_rejection(&errors);
        errors.into_iter().next().map_or(Ok(()), Err)
    }

    /// Takes `cost` tokens from the bucket at `key`, or refunds them if `cost` is negative. Returns
    /// `None` if there were enough, or else how long to wait.
    pub fn take_tokens(
        &self,
        key: &str,
        capacity: u32,
        refill_per_second: f64,
        cost: i64,
    ) -> Result<Option<Duration>, Error> {
        let run_script = |command: &str, script: &str| {
            let mut pipeline = Pipeline::default();
            pipeline.push(key.as_bytes(), |cmd| {
                cmd.arg((command, script, 1, key, capacity, refill_per_second, cost))
            });
            self.execute_pipeline(&pipeline, 1).swap_remove(0)
        };
        let result = match run_script("EVALSHA", TOKEN_BUCKET_SCRIPT.get_hash()) {
            Err(error) if error.is_missing_script() => run_script("EVAL", TOKEN_BUCKET_SOURCE),
            result => result,
        };
        let retry_delay = result.and_then(|reply| match reply {
            Value::Int(0) => Ok(None),
            Value::Int(micros @ 1..) => Ok(Some(Duration::from_micros(micros as u64))),
            _ => Err(Error::unexpected_reply()),
        });
        retry_delay.inspect_err(|error| self.record_rejection([error]))
    }

    /// Returns one result per command, and opens the circuit breaker of each server that fails.
    fn execute_pipeline(&self, pipeline: &Pipeline, key_count: usize) -> Vec<CommandResult> {
        let size_kib = pipeline.bytes().len() / 1024;
        let timeout = CALL_TIMEOUT
            + TIMEOUT_PER_KEY * key_count as u32
            + TIMEOUT_PER_KIB_SENT * size_kib as u32;
        let record_error = |server: &Arc<ConnectionPool>, error: &Error| {
            circuit_breaker::record_error(&self.0, server, error);
        };
        if let Some(cluster) = &self.0.cluster {
            return cluster.execute_pipeline(pipeline, timeout, &record_error);
        }
        let server = &self.0.server;
        let replies = match server.breaker.is_up() {
            true => send_pipeline(server, pipeline, timeout)
                .and_then(|replies| Error::check_availability(&replies).map(|()| replies))
                .inspect_err(|error| record_error(server, error)),
            false => Err(Error::circuit_open()),
        };
        match replies {
            Ok(replies) => (replies.into_iter())
                .map(|reply| Error::check_reply(&reply).map(|()| reply))
                .collect(),
            Err(error) => vec![Err(error); pipeline.len()],
        }
    }

    /// Counts and logs the first rejection among the `errors` of one call.
    fn record_rejection<'a>(&self, errors: impl IntoIterator<Item = &'a Error>) {
        if let Some(error) = errors.into_iter().find(|error| error.is_rejection()) {
            circuit_breaker::record_error(&self.0, &self.0.server, error);
        }
    }
}

impl ClientState {
    /// Returns the servers that commands are routed to.
    fn list_servers(&self) -> Vec<Arc<ConnectionPool>> {
        let list_single_server = || vec![Arc::clone(&self.server)];
        (self.cluster.as_ref()).map_or_else(list_single_server, Cluster::list_masters)
    }

    /// Also reads keys, because a server can respond to PING while unable to serve data.
    fn probe_server(&self, server: &Arc<ConnectionPool>) -> Result<(), Error> {
        let keys = &PROBE_KEYS[..self.cluster.as_ref().map_or(PROBE_KEYS.len(), |_| 1)];
        let mut pipeline = Pipeline::default();
        pipeline.push(keys[0], |cmd| cmd.arg("PING"));
        pipeline.push(keys[0], |cmd| cmd.arg("MGET").arg(keys));
        send_pipeline(server, &pipeline, PROBE_TIMEOUT)
            .and_then(|replies| match self.cluster {
                Some(_) => cluster::check_node_availability(replies).map(drop),
                None => Error::check_availability(&replies),
            })
            .map_err(|error| error.with_server(server))
    }
}

fn send_pipeline(
    server: &Arc<ConnectionPool>,
    pipeline: &Pipeline,
    timeout: Duration,
) -> Result<Vec<Value>, Error> {
    let deadline = Instant::now() + timeout;
    (server.send_commands(pipeline.bytes(), pipeline.len(), deadline)?).read_replies()
}

impl fmt::Display for RedisClient {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.0.server, f)
    }
}

impl fmt::Debug for RedisClient {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
