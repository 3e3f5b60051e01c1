//! The limits of a redirect map.

pub const MAX_RULES: usize = 2_000_000;
/// Rules whose source is a template or a regular expression.
pub const MAX_PATTERNS: usize = 50_000;
pub const MAX_REGEXES: usize = 2_000;
/// The size of a map's stored format.
pub const MAX_MAP_BYTES: usize = 256 << 20;
/// A rule's path and query conditions together.
pub const MAX_SOURCE_BYTES: usize = 2 << 10;
pub const MAX_QUERY_CONDITIONS: usize = 32;
/// A rule's target, and a `Location` after captures are inserted.
pub const MAX_LOCATION_BYTES: usize = crate::model::MAX_TARGET_BYTES;

pub const MAX_REGEX_GROUPS: usize = 64;
/// The size of one compiled regular expression.
pub const MAX_REGEX_BYTES: usize = 256 << 10;
/// The size of all compiled regular expressions of a map.
pub const MAX_TOTAL_REGEX_BYTES: usize = 16 << 20;

/// A request with a longer path matches no rule, which bounds the time of a match.
pub const MAX_REQUEST_PATH_BYTES: usize = 8 << 10;
/// Later parameters of a request are forwarded, but satisfy no query condition.
pub const MAX_REQUEST_PARAMETERS: usize = 128;
