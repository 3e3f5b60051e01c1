//! The domain types shared by all other modules, valid by construction.

mod actor;
mod clock;
mod code;
mod flag;
mod key;
mod key_candidates;
mod labels;
mod link;
mod options;
mod owner;
mod password;
mod path_traversal;
pub mod permutation;
mod record;
mod reserved_path;
mod resolution;
mod rule;
mod target;

pub use self::key_candidates::{Candidate, KeyCandidates, MAX_FORWARDING_SEGMENTS};
pub use actor::{Actor, KEY_ID_BYTES};
pub use clock::{get_time_at, now_ms, synchronize_clock};
pub use code::{Code, CodeError};
pub use flag::{Block, BlockSource, Flag, FlagKind};
pub use key::{Domain, LinkKey, is_nested};
pub use labels::{LabelError, Tags, Title};
pub use link::{ClickTotals, Digest, Link, LinkId, LinkState, LogPosition, Millis};
pub use options::{Kind, LinkOptions, Status};
pub use owner::{Owner, Role};
pub use password::PasswordHash;
pub use path_traversal::TraversalDetector;
pub use record::{CacheRecord, ExtendedLink, RecordSource};
pub use reserved_path::{YOURLS_PATH, is_reserved_path, may_serve_code};
pub use resolution::Resolution;
pub use rule::{Choice, ClientAttributes, Country, Device, PackedRules, Rule, Rules, System};
pub use target::{BaseUrl, MAX_TARGET_BYTES, Schemes, Target, TargetError};
