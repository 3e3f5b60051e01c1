//! Moves clicks from the event loops to the database: per-loop buffer, disk spool, uploader.

pub(super) mod buffer;
pub(crate) mod referrer;
pub(super) mod spool;
pub mod spool_segment;
pub(super) mod uploader;
