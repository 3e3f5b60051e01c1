//! The identity that the audit log records for a change. It never affects authorization.

use std::sync::Arc;

/// The length of the digest prefix that identifies an API key.
pub const KEY_ID_BYTES: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Actor {
    /// A client without credentials.
    Anonymous,
    /// A command that accesses the database directly.
    CommandLine,
    /// A background job, such as a sweep.
    System,
    /// The key in a node's `--api-key`.
    ConfiguredKey,
    /// A stored API key, or a dashboard session that was opened with one.
    Key {
        id: [u8; KEY_ID_BYTES],
        name: Option<Arc<str>>,
    },
    /// The subject of a JWT.
    Token(Arc<str>),
    /// A user who signed in through an identity provider.
    User(Arc<str>),
}

impl Actor {
    /// Returns `type:key_id:name`, a stored format. Only a stored key has a `key_id`.
    pub fn to_stored(&self) -> String {
        match self {
            Self::Anonymous => "anonymous::anonymous".into(),
            Self::CommandLine => "cli::command line".into(),
            Self::System => "system::system".into(),
            Self::ConfiguredKey => "key::--api-key".into(),
            Self::Key { id, name } => {
                let id = hex::encode(id);
                format!("key:{id}:{}", name.as_deref().unwrap_or(&id))
            }
            Self::Token(subject) => format!("token::{subject}"),
            Self::User(name) => format!("user::{name}"),
        }
    }

    /// Returns the three parts of [`Self::to_stored`].
    pub fn split_stored(text: &str) -> [&str; 3] {
        let mut parts = text.splitn(3, ':');
        [(); 3].map(|()| parts.next().unwrap_or_default())
    }
}
