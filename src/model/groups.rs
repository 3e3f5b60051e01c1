//! The groups that an identity provider reports for a user.

use std::sync::Arc;

use serde_json::{Map, Value};

const MAX_GROUP_NAME_BYTES: usize = 255;

/// Group names, one per line, which is also the stored format.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Groups(Option<Arc<str>>);

impl Groups {
    pub const NONE: Self = Self(None);

    /// Reads a list of strings or a single string, and skips invalid names. If no claim is named
    /// `claim_name`, its dots separate the keys of nested objects. Returns `None` if it is absent.
    pub fn from_claims(claims: &Map<String, Value>, claim_name: &str) -> Option<Self> {
        let claim = claims.get(claim_name).or_else(|| {
            let mut keys = claim_name.split('.');
            let root = claims.get(keys.next()?)?;
            keys.try_fold(root, |value, key| value.get(key))
        })?;
        let values = (claim.as_array()).map_or(std::slice::from_ref(claim), Vec::as_slice);
        let names = values.iter().filter_map(Value::as_str);
        let names = Vec::from_iter(names.filter(|name| Self::validate_name(name).is_ok()));
        Some(Self::from_stored(&names.join("\n")))
    }

    pub fn validate_name(name: &str) -> Result<(), &'static str> {
        if name.is_empty() || name.len() > MAX_GROUP_NAME_BYTES || name.contains(char::is_control) {
            return Err("must be 1 to 255 bytes, with no control character");
        }
        Ok(())
    }

    pub fn from_stored(text: &str) -> Self {
        Self((!text.is_empty()).then(|| text.into()))
    }

    pub fn as_stored(&self) -> &str {
        self.0.as_deref().unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.as_stored().lines()
    }
}
