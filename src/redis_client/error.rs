//! Redis errors, classified by how the caller should react.

use std::error::Error as StdError;
use std::sync::Arc;
use std::{fmt, io};

use redis::{ErrorKind, RedisError, Value};

/// A one-line error that never contains the password.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: RedisErrorKind,
    message: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum RedisErrorKind {
    /// The URL, the password or a certificate is wrong.
    InvalidSettings,
    /// The server is unreachable, or cannot serve any command.
    Outage,
    /// The server did not respond before the deadline.
    Timeout,
    /// A signal interrupted the call. A read with a timeout is not restarted after a signal.
    Interrupted,
    /// The server is healthy, but rejected this command.
    Rejected,
    MissingScript,
}

impl Error {
    /// Whether the configuration is wrong, so that a retry cannot succeed.
    pub fn is_permanent(&self) -> bool {
        self.kind == RedisErrorKind::InvalidSettings
    }

    pub(super) fn is_rejection(&self) -> bool {
        matches!(
            self.kind,
            RedisErrorKind::Rejected | RedisErrorKind::MissingScript
        )
    }

    pub(super) fn is_timeout(&self) -> bool {
        self.kind == RedisErrorKind::Timeout
    }

    pub(super) fn is_interrupted(&self) -> bool {
        self.kind == RedisErrorKind::Interrupted
    }

    pub(super) fn is_missing_script(&self) -> bool {
        self.kind == RedisErrorKind::MissingScript
    }

    pub(super) fn invalid_settings(message: impl fmt::Display) -> Self {
        Self::new(RedisErrorKind::InvalidSettings, message)
    }

    pub(super) fn circuit_open() -> Self {
        Self::new(RedisErrorKind::Outage, "Redis is down")
    }

    pub(super) fn timeout() -> Self {
        Self::new(RedisErrorKind::Timeout, "no response before the timeout")
    }

    pub(super) fn unexpected_reply() -> Self {
        Self::new(
            RedisErrorKind::Rejected,
            "the server does not respond as Redis",
        )
    }

    pub(super) fn too_many_redirections() -> Self {
        Self::new(
            RedisErrorKind::Rejected,
            "the cluster keeps redirecting a key",
        )
    }

    pub(super) fn with_server(self, server: impl fmt::Display) -> Self {
        Self::new(self.kind, format!("cannot use Redis at {server}: {self}"))
    }

    /// Fails if `reply` is an error.
    pub(super) fn check_reply(reply: &Value) -> Result<(), Self> {
        match reply {
            Value::ServerError(error) => Err(RedisError::from(error.clone()).into()),
            _ => Ok(()),
        }
    }

    /// Fails if one of `replies` shows that the server cannot serve any command.
    pub(super) fn check_availability<'a>(
        replies: impl IntoIterator<Item = &'a Value>,
    ) -> Result<(), Self> {
        let results = replies.into_iter().map(Self::check_reply);
        let mut errors = results.filter_map(Result::err);
        errors
            .find(|error| !error.is_rejection())
            .map_or(Ok(()), Err)
    }

    fn new(kind: RedisErrorKind, message: impl fmt::Display) -> Self {
        let message = message.to_string().replace(char::is_control, " ");
        Self { kind, message }
    }

    fn from_server(code: &str, detail: &str) -> Self {
        let kind = match code {
            "NOAUTH" => return Self::invalid_settings("the server wants a password"),
            "MOVED" | "ASK" | "CROSSSLOT" => {
                return Self::invalid_settings(
                    "the server is part of a cluster: add --redis-cluster",
                );
            }
            "WRONGPASS" | "DENIED" => RedisErrorKind::InvalidSettings,
            "ERR" if detail.contains("cluster support disabled") => RedisErrorKind::InvalidSettings,
            "ERR" if detail.contains("DB index") || detail.contains("SELECT") => {
                RedisErrorKind::InvalidSettings
            }
            // The server still serves its own slots.
            "CLUSTERDOWN" if detail.contains("not served") => RedisErrorKind::Rejected,
            "LOADING" | "BUSY" | "CLUSTERDOWN" | "MASTERDOWN" => RedisErrorKind::Outage,
            "NOSCRIPT" => RedisErrorKind::MissingScript,
            _ => RedisErrorKind::Rejected,
        };
        Self::new(kind, format!("{code} {detail}"))
    }
}

impl From<RedisError> for Error {
    fn from(error: RedisError) -> Self {
        match (error.kind(), error.code()) {
            // This can be the reply to any first command, including AUTH.
            _ if error.to_string().contains("max number of clients") => {
                Self::new(RedisErrorKind::Outage, "the server has too many clients")
            }
            (ErrorKind::AuthenticationFailed, _) => {
                Self::invalid_settings("the password was refused")
            }
            (ErrorKind::InvalidClientConfig, _) => Self::invalid_settings(error),
            (_, Some(code)) => Self::from_server(code, error.detail().unwrap_or_default()),
            _ if error.is_timeout() => Self::timeout(),
            _ if is_interruption(&error) => Self::new(RedisErrorKind::Interrupted, error),
            _ if is_tls_failure(&error) => Self::invalid_settings(error),
            _ => Self::new(RedisErrorKind::Outage, error),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::new(RedisErrorKind::Outage, error)
    }
}

fn find_io_cause(error: &RedisError) -> Option<&io::Error> {
    let source: &Arc<dyn StdError + Send + Sync> = error.source()?.downcast_ref()?;
    source.downcast_ref()
}

fn is_interruption(error: &RedisError) -> bool {
    find_io_cause(error).is_some_and(|cause| cause.kind() == io::ErrorKind::Interrupted)
}

fn is_tls_failure(error: &RedisError) -> bool {
    let cause = find_io_cause(error).and_then(io::Error::get_ref);
    cause.is_some_and(|cause| cause.is::<rustls::Error>())
}
