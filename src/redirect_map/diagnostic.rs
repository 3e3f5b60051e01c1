//! An error or a warning about one line of a redirect list.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Diagnostic {
    /// Starts at 1.
    pub line: u32,
    pub severity: Severity,
    pub message: String,
}

impl Diagnostic {
    pub fn error(line: u32, message: impl fmt::Display) -> Self {
        Self {
            line,
            severity: Severity::Error,
            message: message.to_string(),
        }
    }

    pub fn warning(line: u32, message: impl fmt::Display) -> Self {
        Self {
            line,
            severity: Severity::Warning,
            message: message.to_string(),
        }
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let severity = if self.is_error() { "error" } else { "warning" };
        write!(
            formatter,
            "line {}: {severity}: {}",
            self.line, self.message
        )
    }
}
