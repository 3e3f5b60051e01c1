//! Moderation state of a link: blocks and flags.

use serde::{Deserialize, Serialize};

use super::Millis;

/// Why a link is blocked from redirecting, regardless of its owner's settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Block {
    /// Shown to the link's owner.
    pub reason: String,
    pub by: BlockSource,
    /// The URL that the target redirects to, if that URL is the blocked one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hop: Option<String>,
}

/// The origin of a block, which determines what can remove it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum BlockSource {
    Admin,
    /// The installation's blocked domains.
    Domains,
    /// A blocklist file and its modification time.
    List {
        path: String,
        changed: Millis,
    },
}

/// The discriminants are stored in the database.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum FlagKind {
    /// Stopped by a blocklist, a blocked domain or an administrator
    Blocked = 0,
    /// Its target has been failing for days
    Broken = 1,
    /// A visitor has reported it
    Reported = 2,
}

impl FlagKind {
    pub const ALL: [Self; 3] = [Self::Blocked, Self::Broken, Self::Reported];
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flag {
    pub kind: FlagKind,
    pub reason: String,
    pub created_at: Millis,
    /// For a report, the link's targets at that time: its own, then those of its rules.
    pub urls: Vec<String>,
}
