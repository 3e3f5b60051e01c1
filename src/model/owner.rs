//! Link owners and API key roles.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

const MAX_OWNER_BYTES: usize = 255;

/// An owner is only a name, and exists implicitly once a link, key or plan refers to it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
pub struct Owner(Cow<'static, str>);

impl Owner {
    /// Owns what is created without a key.
    pub const ANONYMOUS: Self = Self(Cow::Borrowed("anonymous"));
    pub const ADMIN: Self = Self(Cow::Borrowed("admin"));

    /// Skips validation, for a stored name.
    pub(crate) fn new_unchecked(name: &str) -> Self {
        let built_in_owner = [Self::ADMIN, Self::ANONYMOUS]
            .into_iter()
            .find(|owner| owner.0 == name);
        built_in_owner.unwrap_or_else(|| Self(name.to_owned().into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The two built-in owners have no plan, and their links are not counted.
    pub fn is_built_in(&self) -> bool {
        *self == Self::ADMIN || *self == Self::ANONYMOUS
    }
}

impl FromStr for Owner {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.trim();
        if name.is_empty() || name.len() > MAX_OWNER_BYTES || name.contains(char::is_control) {
            return Err("must be 1 to 255 bytes, with no control character");
        }
        Ok(Self::new_unchecked(name))
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Each role may do all that those before it may. The numbers are stored.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
    utoipa::ToSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Reads its owner's links
    Read = 0,
    /// Also creates, changes and deletes them
    Write = 1,
    /// Does anything, to everyone's links
    Admin = 2,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Read, Self::Write, Self::Admin];
}
