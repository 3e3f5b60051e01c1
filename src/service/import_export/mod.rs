//! Import and export: other products' files, carom's own export format, and whole-installation
//! dumps.
//!
//! Nothing is dropped or guessed silently: an import names what it does not use, and stops where a
//! file is ambiguous.
//!
//! An import has no business rules of its own: `Services` validates and stores
//! each row on behalf of the principal. It commits in chunks, and repeating it processes only the
//! remaining rows.

pub mod dump;
mod export;
mod findings;
pub(super) mod import;
mod interface;
mod product_api;
mod reader;
mod row_conversion;
mod row_writer;
mod upload;
mod values;

use std::io;

pub use self::export::{Export, ExportFormat, ExportSelection};
pub use self::findings::ImportFindings;
pub use self::import::{Import, ImportOptions, ImportRemark, ImportSinks, ImportSummary};
pub use self::interface::Interface;
pub use self::product_api::{ProductClient, SourceProduct};
pub use self::reader::{ColumnAssignment, FileLayout, Format};
pub use self::row_writer::RejectsWriter;
pub use self::upload::{ImportReport, UploadResult, WrittenFile, import_upload};
pub use self::values::DateOrder;
pub(super) use self::values::escape_formula;
use crate::model::Domain;
use crate::service::Services;
use crate::text_input::{InputError, quote_input};
use crate::{service, store};

/// An error that aborts a whole import or export. An error in a single row does not.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file is malformed or ambiguous.
    #[error("{0}")]
    File(String),
    /// The user must assign a field to one of the columns in `names`.
    #[error("{message}")]
    UnknownColumns { message: String, names: Vec<String> },
    /// Another product's API did not return its links.
    #[error("{0}")]
    ProductApi(String),
    #[error("cannot read the input: {0}")]
    Read(io::Error),
    #[error("cannot write: {0}")]
    Write(io::Error),
    #[error(transparent)]
    Service(#[from] service::Error),
}

impl Error {
    fn at_line(line: u64, reason: impl std::fmt::Display) -> Self {
        Self::File(format!("line {line}: {reason}"))
    }
}

impl From<InputError> for Error {
    fn from(error: InputError) -> Self {
        match error {
            InputError::Malformed(reason) => Self::File(reason),
            InputError::Read(error) => Self::Read(error),
        }
    }
}

impl From<store::Error> for Error {
    fn from(error: store::Error) -> Self {
        Self::Service(error.into())
    }
}

/// Resolves the value of a `domain` option: a registered host, or `default`.
fn resolve_domain_option(services: &Services, name: &str) -> service::Result<Domain> {
    (services.targets).resolve_domain(Some(name).filter(|name| *name != "default"))
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
