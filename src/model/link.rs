//! A link as stored in the database.

use aws_lc_rs::digest::{Context, SHA256};

use super::{Code, Domain, LinkKey, LinkOptions, Owner, RecordSource, Tags, Target, Title};

/// Milliseconds since 1970, UTC.
pub type Millis = i64;
/// Never reused, so clicks are counted by it.
pub type LinkId = i64;

/// The discriminants are stored in the database.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkState {
    Active = 0,
    Disabled = 1,
    /// A tombstone: only the code and its owner remain, so that no other owner can take the code.
    Deleted = 2,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub id: LinkId,
    pub domain: Domain,
    pub code: Code,
    pub owner: Owner,
    pub state: LinkState,
    pub target: Target,
    /// A later create request with the same digest returns this link.
    pub digest: Option<Digest>,
    pub created_at: Millis,
    pub expires_at: Option<Millis>,
    pub title: Option<Title>,
    pub tags: Tags,
    pub options: LinkOptions,
    /// How many of its `max_clicks` are used up. Not counted while it has no limit.
    pub consumed_clicks: i64,
    /// From [`super::Actor::to_stored`]. `None` if it is unknown, or the link was transferred.
    pub creator: Option<Box<str>>,
    /// The number of changes since it was created, and the time of the last one.
    pub revision: i64,
    pub updated_at: Option<Millis>,
}

impl Link {
    /// Creates an active link with an empty target and default options.
    pub fn new_empty(
        id: LinkId,
        domain: Domain,
        code: Code,
        owner: Owner,
        created_at: Millis,
    ) -> Self {
        Self {
            id,
            domain,
            code,
            owner,
            state: LinkState::Active,
            target: Target::default(),
            digest: None,
            created_at,
            expires_at: None,
            title: None,
            tags: Tags::default(),
            options: LinkOptions::default(),
            consumed_clicks: 0,
            creator: None,
            revision: 0,
            updated_at: None,
        }
    }

    pub fn key(&self) -> LinkKey {
        LinkKey::new_exact(&self.domain, &self.code)
    }

    /// The case-folded key, if the link is case-insensitive.
    pub fn case_folded_key(&self) -> Option<LinkKey> {
        self.options
            .ignore_case
            .then(|| LinkKey::new_case_folded(&self.domain, &self.code))
    }

    /// Every key under which the link may be cached.
    pub fn keys(&self) -> impl Iterator<Item = LinkKey> {
        std::iter::once(self.key()).chain(self.case_folded_key())
    }

    /// All target URLs: the link's own, then those of its rules.
    pub fn urls(&self) -> impl Iterator<Item = &str> {
        std::iter::once(self.target.as_str()).chain(self.options.rules.urls())
    }

    pub fn as_record_source(&self) -> RecordSource<'_> {
        let Self {
            id,
            state,
            expires_at,
            consumed_clicks,
            ..
        } = *self;
        RecordSource {
            id,
            state,
            expires_at,
            consumed_clicks,
            url: self.target.as_str(),
            options: &self.options,
        }
    }

    pub fn compute_url_digest(&self) -> Digest {
        let host = self.domain.host().unwrap_or_default();
        Digest::from_parts(
            &["url", self.owner.as_str(), host, self.target.as_str()].map(str::as_bytes),
        )
    }

    /// Whether a later create request for the same URL returns this link.
    pub fn is_reusable(&self) -> bool {
        self.digest
            .is_some_and(|digest| digest == self.compute_url_digest())
    }

    /// Returns what remains of this link after deletion: the paths that it matched, its owner, and
    /// any block.
    pub fn to_tombstone(&self) -> Self {
        let LinkOptions {
            ignore_case,
            forward_path,
            ..
        } = self.options;
        let (domain, code, owner) = (self.domain.clone(), self.code.clone(), self.owner.clone());
        Self {
            state: LinkState::Deleted,
            options: LinkOptions {
                ignore_case,
                forward_path,
                block: self.options.block.clone(),
                ..LinkOptions::default()
            },
            ..Self::new_empty(self.id, domain, code, owner, self.created_at)
        }
    }
}

/// A truncated SHA-256 hash that represents a long value in a unique index. A stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest(pub [u8; 20]);

impl Digest {
    pub fn from_parts(parts: &[&[u8]]) -> Self {
        let mut hasher = Context::new(&SHA256);
        for part in parts {
            hasher.update(&(part.len() as u32).to_le_bytes());
            hasher.update(part);
        }
        let hash = hasher.finish();
        Self(std::array::from_fn(|index| hash.as_ref()[index]))
    }
}

/// A position in the change log: what had been logged when a value was read or written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogPosition {
    /// Regenerated whenever the database may have been rolled back. Positions of different epochs
    /// cannot be compared.
    pub epoch: i64,
    pub position: i64,
}

/// The click totals of one or more links.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClickTotals {
    pub clicks: u64,
    /// How many of the clicks came from bots.
    pub bots: u64,
    /// Zero where there was no click.
    pub last_click_at: Millis,
}

impl std::ops::AddAssign for ClickTotals {
    fn add_assign(&mut self, other: Self) {
        self.clicks = self.clicks.saturating_add(other.clicks);
        self.bots = self.bots.saturating_add(other.bots);
        self.last_click_at = self.last_click_at.max(other.last_click_at);
    }
}
