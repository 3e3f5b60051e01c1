//! Error reporting for commands: one line on stderr, and an exit code for each error category.

use std::error::Error;
use std::io;
use std::process::ExitCode;

use super::api_client::ApiError;
use super::output::print_to_stderr;
use crate::{node, service, store};

/// Exit codes. Scripts depend on them; docs/cli.md documents them.
#[derive(Clone, Copy)]
enum ExitStatus {
    Failed = 1,
    BadInput = 2,
    NotFound = 3,
    Rejected = 4,
    Unavailable = 5,
    Incomplete = 6,
}

/// An invalid command-line argument.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub String);

/// An import that rejected some rows and imported the others.
#[derive(Debug, thiserror::Error)]
#[error("some rows were not imported")]
pub struct IncompleteImportError;

pub fn report_error(error: &(dyn Error + 'static)) -> ExitCode {
    // The reader closed the pipe early, as in `carom list | head`, which is not an error.
    if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    match error.downcast_ref() {
        Some(service::Error::Invalid { field, reason }) => {
            print_to_stderr(format_args!(
                "carom: {} {reason}",
                format_field_as_flag(field)
            ));
        }
        _ if let Some(ApiError::Problem {
            status: 400,
            field: Some(field),
            detail,
            ..
        }) = error.downcast_ref()
            && let Some(reason) = detail.strip_prefix(field) =>
        {
            print_to_stderr(format_args!(
                "carom: {}{reason}",
                format_field_as_flag(field)
            ));
        }
        _ => print_to_stderr(format_args!("carom: {error}")),
    }
    ExitCode::from(classify_error(error) as u8)
}

fn classify_error(error: &(dyn Error + 'static)) -> ExitStatus {
    use service::Error::*;
    match (
        error.downcast_ref(),
        error.downcast_ref(),
        error.downcast_ref(),
    ) {
        (Some(Invalid { .. }), ..) => ExitStatus::BadInput,
        (Some(NotFound | ResourceNotFound(_)), ..) => ExitStatus::NotFound,
        (Some(AliasTaken | QuotaExceeded | Conflict(_) | PreconditionFailed(_)), ..) => {
            ExitStatus::Rejected
        }
        (Some(Store(store::Error::Unavailable(_))), ..)
        | (_, Some(node::Error::Store(store::Error::Unavailable(_))), _)
        | (.., Some(store::Error::Unavailable(_))) => ExitStatus::Unavailable,
        _ if let Some(error) = error.downcast_ref() => classify_api_error(error),
        _ if error.is::<UsageError>() => ExitStatus::BadInput,
        _ if error.is::<IncompleteImportError>() => ExitStatus::Incomplete,
        _ => ExitStatus::Failed,
    }
}

fn classify_api_error(error: &ApiError) -> ExitStatus {
    match error {
        ApiError::Problem {
            status: 400 | 413 | 422,
            ..
        } => ExitStatus::BadInput,
        ApiError::Problem { status: 404, .. } => ExitStatus::NotFound,
        ApiError::Problem {
            status: 401 | 403 | 409 | 412 | 429,
            ..
        } => ExitStatus::Rejected,
        ApiError::Transport { .. }
        | ApiError::Problem {
            status: 502..=504, ..
        }
        | ApiError::UnexpectedResponse {
            status: 502..=504, ..
        } => ExitStatus::Unavailable,
        _ => ExitStatus::Failed,
    }
}

/// Returns the flag or argument name that corresponds to the API field `field`.
fn format_field_as_flag(field: &str) -> String {
    match field {
        "url" => "the URL".to_owned(),
        // These are positional arguments in some commands and flags in others.
        "q" => "the text".to_owned(),
        "code" | "domain" | "file" | "host" | "name" | "owner" | "path" => format!("the {field}"),
        "ttlSeconds" => "--ttl".to_owned(),
        "tags" => "--tag".to_owned(),
        _ => field.chars().fold("--".to_owned(), |mut flag, character| {
            flag.extend(character.is_ascii_uppercase().then_some('-'));
            flag.push(character.to_ascii_lowercase());
            flag
        }),
    }
}
