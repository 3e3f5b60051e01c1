//! Link options beyond a plain redirect. Stored as JSON, with default values omitted.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};

use super::{Block, Millis, PasswordHash, Rules, Target};

const REDIRECT_STATUSES: [u16; 4] = [301, 302, 307, 308];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct LinkOptions {
    #[serde(skip_serializing_if = "is_default")]
    pub kind: Kind,
    #[serde(skip_serializing_if = "is_default")]
    pub starts_at: Option<Millis>,
    #[serde(skip_serializing_if = "is_default")]
    pub status: Status,
    #[serde(skip_serializing_if = "is_default")]
    pub forward_query: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub forward_path: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub ignore_case: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub max_clicks: Option<i64>,
    #[serde(skip_serializing_if = "is_default")]
    pub confirm: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub password: Option<PasswordHash>,
    #[serde(skip_serializing_if = "is_default")]
    pub rules: Rules,
    /// Where requests go once the link has expired or reached its click limit. Stored in a column of
    /// its own, because nodes of schema version 1 reject unknown JSON fields.
    #[serde(skip)]
    pub expired_url: Option<Target>,
    /// The owner cannot set or clear this.
    #[serde(skip_serializing_if = "is_default")]
    pub block: Option<Box<Block>>,
    /// Set on a tombstone that only reserves its code. Lookups skip it.
    #[serde(skip_serializing_if = "is_default")]
    pub is_placeholder: bool,
    /// The stored options that this release cannot parse. Any of them may be a restriction, so a
    /// link that has some is neither served nor editable, and they are written back unchanged.
    #[serde(skip)]
    pub unknown: Option<Box<Map<String, Value>>>,
}

impl LinkOptions {
    /// Parses the stored form. Fails only if `json` is not a JSON object.
    pub fn from_stored(json: &str) -> serde_json::Result<Self> {
        serde_json::from_str(json).or_else(|_| {
            let is_known =
                |(name, value): &(String, Value)| Self::deserialize(json!({ name: value })).is_ok();
            let fields: Map<String, Value> = serde_json::from_str(json)?;
            let (known, unknown): (Map<_, _>, _) = fields.into_iter().partition(is_known);
            Ok(Self {
                unknown: Some(Box::new(unknown)),
                ..Self::deserialize(Value::Object(known))?
            })
        })
    }

    pub fn to_stored(&self) -> String {
        let mut fields = self.unknown.as_deref().cloned().unwrap_or_default();
        if let Value::Object(known) = json!(self) {
            fields.extend(known);
        }
        Value::Object(fields).to_string()
    }

    pub fn is_default(&self) -> bool {
        is_default(self)
    }
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Sends the browser to the target
    #[default]
    Redirect,
    /// Has the proxy serve a local path in its place, so that the browser's address stays
    Route,
}

/// The status of a link's redirects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u16")]
pub struct Status(u16);

impl Status {
    pub fn as_u16(self) -> u16 {
        self.0
    }

    pub fn is_permanent(self) -> bool {
        matches!(self.0, 301 | 308)
    }

    /// Whether a client repeats its method and body at the target.
    pub fn preserves_method(self) -> bool {
        matches!(self.0, 307 | 308)
    }
}

impl utoipa::ToSchema for Status {}

impl utoipa::PartialSchema for Status {
    fn schema() -> RefOr<Schema> {
        let integer = ObjectBuilder::new().schema_type(Type::Integer);
        integer.enum_values(Some(REDIRECT_STATUSES)).into()
    }
}

impl Default for Status {
    fn default() -> Self {
        Self(302)
    }
}

impl TryFrom<u16> for Status {
    type Error = &'static str;

    fn try_from(status: u16) -> Result<Self, Self::Error> {
        let valid_status = REDIRECT_STATUSES.contains(&status).then_some(Self(status));
        valid_status.ok_or("must be 301, 302, 307 or 308")
    }
}
