//! Detects harmful or dead targets, with blocklists and reachability probes.
//!
//! List entries and targets are compared as [`CanonicalUrl`]s, so that an equivalent notation
//! cannot bypass an entry. A list is replaced atomically, and checking a target never waits for a
//! reload.

mod adblock_rule;
mod address;
mod blocklist;
mod canonical;
mod list_parser;
mod list_state;
mod probe;
mod url_filter;

pub use self::address::is_private_target;
pub use self::blocklist::FilterLists;
pub use self::canonical::{CanonicalUrl, canonicalize_host};
pub use self::probe::{ProbeOutcome, Prober};
pub use self::url_filter::UrlFilter;
