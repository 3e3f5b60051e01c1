//! Why an order failed, and what that implies for the next attempt.

use instant_acme::Problem;

use crate::store;

const PROBLEM_TYPE_PREFIX: &str = "urn:ietf:params:acme:error:";
const MAX_MESSAGE_CHARS: usize = 500;

#[derive(Debug, thiserror::Error)]
pub enum OrderError {
    #[error("{challenge_name} validation failed: {}", format_problem(problem))]
    Validation {
        challenge_name: &'static str,
        problem: Problem,
    },
    #[error("the certificate authority rejected a request: {}", format_problem(.0))]
    Rejected(Problem),
    #[error("a request to the certificate authority failed: {0}")]
    Request(instant_acme::Error),
    #[error("the certificate authority returned {0}")]
    InvalidResponse(String),
    #[error("cannot create the certificate signing request: {0}")]
    SigningRequest(#[from] rcgen::Error),
    #[error("cannot start the ACME client: {0}")]
    Runtime(#[from] std::io::Error),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error("another node took over the order, or the domain was removed")]
    ClaimLost,
}

impl From<instant_acme::Error> for OrderError {
    fn from(error: instant_acme::Error) -> Self {
        match error {
            instant_acme::Error::Api(problem) => Self::Rejected(problem),
            error => Self::Request(error),
        }
    }
}

impl OrderError {
    /// Whether the order may still be valid, so that the next attempt should continue it.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Request(_) => true,
            Self::Rejected(problem) => {
                matches!(problem.status, Some(429 | 500..)) || get_type(problem) == "badNonce"
            }
            _ => false,
        }
    }

    pub fn is_unknown_account(&self) -> bool {
        matches!(self, Self::Rejected(problem) if get_type(problem) == "accountDoesNotExist")
    }

    /// Returns one bounded line. The text may quote a response of the domain's current server.
    pub fn format_message(&self) -> String {
        (self.to_string().chars().take(MAX_MESSAGE_CHARS))
            .map(|character| match character.is_control() {
                true => ' ',
                false => character,
            })
            .collect()
    }
}

fn get_type(problem: &Problem) -> &str {
    let problem_type = problem.r#type.as_deref().unwrap_or("no problem type");
    problem_type.trim_start_matches(PROBLEM_TYPE_PREFIX)
}

fn format_problem(problem: &Problem) -> String {
    let detail = problem.detail.as_deref().unwrap_or("no detail");
    format!("{detail} ({})", get_type(problem))
}
