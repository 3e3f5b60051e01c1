//! Connection errors, formatted as one line and classified as transient or permanent.

use std::error::Error;
use std::{io, iter};

use postgres::error::SqlState;
use rustls::CertificateError;

use super::address::Host;

const REISSUE_INSTRUCTIONS: &str = "reissue it as version 3 with the host in subjectAltName: add \
    `-extfile FILE` to `openssl x509 -req`, where FILE contains `subjectAltName=DNS:HOST` (or \
    `IP:ADDRESS`), or add `-addext subjectAltName=DNS:HOST` to `openssl req -x509`";

/// Connecting failed on every host. The message never contains the password.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct ConnectError {
    message: String,
    is_permanent: bool,
    is_connection_limit: bool,
}

impl ConnectError {
    /// Whether every host failed because of the configuration: a rejected password, a missing
    /// database or an invalid certificate.
    pub fn is_permanent(&self) -> bool {
        self.is_permanent
    }

    /// Whether a host refused the connection because the server, the database or the role has too
    /// many.
    pub fn is_connection_limit(&self) -> bool {
        self.is_connection_limit
    }

    pub(super) fn from_invalid_settings(reason: String) -> Self {
        Self {
            message: format!("cannot connect to Postgres: {reason}"),
            is_permanent: true,
            is_connection_limit: false,
        }
    }

    pub(super) fn from_host_errors(errors: &[(&Host, AttemptError)]) -> Self {
        let lines: Vec<_> = errors
            .iter()
            .map(|(host, error)| format!("at {host}: {}", error.message))
            .collect();
        Self {
            message: format!("cannot connect to Postgres {}", lines.join("; ")),
            is_permanent: errors.iter().all(|(_, error)| error.is_permanent()),
            is_connection_limit: (errors.iter())
                .any(|(_, error)| error.kind == AttemptErrorKind::ConnectionLimit),
        }
    }
}

/// A call on an open connection failed.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("no response before the timeout")]
    Timeout,
    #[error("{}", format_error(.0))]
    Postgres(#[from] postgres::Error),
}

/// Formats `error` and its causes as one line. Its own `Display` output can be just "db error".
pub fn format_error(error: &postgres::Error) -> String {
    let message = match error.as_db_error() {
        // The detail is left out because it quotes the values of rows.
        Some(db_error) => format!(
            "{} (SQLSTATE {})",
            db_error.message(),
            db_error.code().code()
        ),
        None => {
            let messages: Vec<_> = iter_causes(error).map(ToString::to_string).collect();
            messages.join(": ")
        }
    };
    message.replace(char::is_control, " ")
}

/// The error of one connection attempt.
pub(super) struct AttemptError {
    message: String,
    kind: AttemptErrorKind,
}

#[derive(PartialEq)]
enum AttemptErrorKind {
    /// The server is unavailable, busy or read-only.
    Transient,
    /// The server, the database or the role has too many connections.
    ConnectionLimit,
    /// The server rejected the credentials, or the database does not exist.
    Login,
    /// TLS failed, or the server's access rules may require the opposite encryption setting.
    Encryption,
}

impl AttemptError {
    pub(super) fn tls_not_offered() -> Self {
        Self {
            message: "the server does not offer TLS, which sslmode requires".into(),
            kind: AttemptErrorKind::Encryption,
        }
    }

    pub(super) fn is_permanent(&self) -> bool {
        matches!(
            self.kind,
            AttemptErrorKind::Login | AttemptErrorKind::Encryption
        )
    }

    pub(super) fn is_encryption_error(&self) -> bool {
        self.kind == AttemptErrorKind::Encryption
    }
}

impl From<io::Error> for AttemptError {
    fn from(error: io::Error) -> Self {
        Self {
            message: error.to_string(),
            kind: AttemptErrorKind::Transient,
        }
    }
}

impl From<CallError> for AttemptError {
    fn from(error: CallError) -> Self {
        let kind = match &error {
            CallError::Timeout => AttemptErrorKind::Transient,
            CallError::Postgres(error) => classify_error(error),
        };
        let mut message = error.to_string();
        if let CallError::Postgres(error) = &error
            && let Some(defect) = find_tls_error(error).and_then(describe_certificate_defect)
        {
            message = format!("the server certificate {defect}; {REISSUE_INSTRUCTIONS}");
        }
        Self { message, kind }
    }
}

fn classify_error(error: &postgres::Error) -> AttemptErrorKind {
    if let Some(db_error) = error.as_db_error() {
        let message_contains = |substring: &str| db_error.message().contains(substring);
        return match *db_error.code() {
            SqlState::INVALID_AUTHORIZATION_SPECIFICATION => AttemptErrorKind::Encryption,
            SqlState::INVALID_PASSWORD
            | SqlState::INVALID_CATALOG_NAME
            | SqlState::INSUFFICIENT_PRIVILEGE => AttemptErrorKind::Login,
            SqlState::TOO_MANY_CONNECTIONS => AttemptErrorKind::ConnectionLimit,
            // PgBouncer has one code for all its errors, so only its message distinguishes them.
            SqlState::PROTOCOL_VIOLATION if message_contains("no more connections allowed") => {
                AttemptErrorKind::ConnectionLimit
            }
            SqlState::PROTOCOL_VIOLATION if message_contains("SSL required") => {
                AttemptErrorKind::Encryption
            }
            SqlState::PROTOCOL_VIOLATION
                if message_contains("authentication failed")
                    || message_contains("no such database") =>
            {
                AttemptErrorKind::Login
            }
            _ => AttemptErrorKind::Transient,
        };
    }
    match error.source() {
        _ if find_tls_error(error).is_some() => AttemptErrorKind::Encryption,
        // The client cannot authenticate: the password is missing, or the server lacks channel
        // binding or a supported mechanism.
        Some(cause) if !cause.is::<io::Error>() => AttemptErrorKind::Login,
        _ => AttemptErrorKind::Transient,
    }
}

/// Describes a server certificate that libpq accepts and rustls rejects.
fn describe_certificate_defect(error: &rustls::Error) -> Option<&'static str> {
    let rustls::Error::InvalidCertificate(error) = error else {
        return None;
    };
    match error {
        CertificateError::NotValidForNameContext { presented, .. } if presented.is_empty() => {
            Some("has no subjectAltName, and its common name (CN) is not used for verification")
        }
        CertificateError::Other(cause)
            if matches!(
                cause.0.downcast_ref(),
                Some(webpki::Error::UnsupportedCertVersion)
            ) =>
        {
            Some("is X.509 version 1, which is unsupported")
        }
        _ => None,
    }
}

fn find_tls_error(error: &postgres::Error) -> Option<&rustls::Error> {
    let io_error: &io::Error = error.source()?.downcast_ref()?;
    io_error.get_ref()?.downcast_ref()
}

fn iter_causes(error: &postgres::Error) -> impl Iterator<Item = &(dyn Error + 'static)> {
    iter::successors(Some(error as &dyn Error), |&cause| cause.source())
}
