//! A per-event-loop click buffer. Recording a click is a push onto a vector and touches no per-link
//! memory; the writer thread sums the clicks.

use std::hash::BuildHasher;

use foldhash::{HashMap, HashMapExt};

use super::referrer::{self, MAX_AUTHORITY_BYTES};
use crate::clicks::ClickSender;
use crate::clicks::client_info::{UserAgentInfo, VisitorHash};
use crate::model::{Country, LinkId, Millis};

const MAX_BUFFERED_CLICKS: usize = 1 << 14;
const MAX_BUFFERED_REFERRERS: usize = 512;
/// A chunk is full once its keys and targets have this size.
const MAX_BUFFERED_TEXT_BYTES: usize = 192 << 10;
/// Also fits the click that exceeds that size, with a target of 32 KiB.
const TEXT_CAPACITY_BYTES: usize = MAX_BUFFERED_TEXT_BYTES + (64 << 10);

#[derive(Clone, Copy, Debug)]
pub struct Click {
    pub(in crate::clicks) link: LinkId,
    pub(in crate::clicks) agent: UserAgentInfo,
    pub(in crate::clicks) country: Option<Country>,
    /// The 1-based line number in [`ClickChunk::referrers`], or zero for no referrer.
    pub(in crate::clicks) referrer: u16,
    pub(in crate::clicks) visitor: VisitorHash,
}

impl Click {
    #[inline]
    pub fn new(link: LinkId, agent: UserAgentInfo, country: Option<Country>) -> Self {
        Self {
            link,
            agent,
            country,
            referrer: 0,
            visitor: VisitorHash::default(),
        }
    }

    #[inline]
    pub fn with_visitor(self, visitor: VisitorHash) -> Self {
        Self { visitor, ..self }
    }
}

/// The attributes of a click that are recorded only for a link with rules, or for click events.
#[derive(Clone, Copy)]
pub struct ClickDetails<'a> {
    pub timestamp: Millis,
    /// The matched key of the link.
    pub key: &'a str,
    /// The selected URL, without a forwarded path or query.
    pub target: &'a [u8],
    pub has_rules: bool,
}

/// [`ClickDetails`] whose key and target follow those of the previous click in their buffers.
#[derive(Clone, Copy)]
struct PackedDetails {
    timestamp: Millis,
    key_end: u32,
    target_end: u32,
    click_index: u32,
    has_rules: bool,
}

/// Buffered clicks that are sent to the writer thread together.
#[derive(Default)]
pub struct ClickChunk {
    pub(in crate::clicks) clicks: Vec<Click>,
    /// The raw authority of each distinct referrer, one per line.
    pub(in crate::clicks) referrers: Vec<u8>,
    /// Line numbers in `referrers`, by authority hash.
    line_by_hash: HashMap<u64, u16>,
    details: Vec<PackedDetails>,
    keys: String,
    targets: Vec<u8>,
}

impl ClickChunk {
    /// `referrer` is the `Referer` header, or empty. Returns false once the chunk is full.
    #[inline]
    pub fn push(&mut self, mut click: Click, referrer: &[u8]) -> bool {
        if !referrer.is_empty() && !click.agent.is_bot {
            let authority = referrer::extract_authority(referrer);
            let hash = self.line_by_hash.hasher().hash_one(authority);
            let existing_line = self.line_by_hash.get(&hash).copied();
            click.referrer = existing_line.unwrap_or_else(|| self.add_referrer(hash, authority));
        }
        self.clicks.push(click);
        self.clicks.len() < MAX_BUFFERED_CLICKS && self.line_by_hash.len() < MAX_BUFFERED_REFERRERS
    }

    /// Adds the details of the next click that is pushed. Returns false once the chunk is full.
    #[inline]
    pub fn push_details(&mut self, details: ClickDetails) -> bool {
        self.keys.push_str(details.key);
        self.targets.extend_from_slice(details.target);
        self.details.push(PackedDetails {
            timestamp: details.timestamp,
            key_end: self.keys.len() as u32,
            target_end: self.targets.len() as u32,
            click_index: self.clicks.len() as u32,
            has_rules: details.has_rules,
        });
        self.keys.len() + self.targets.len() < MAX_BUFFERED_TEXT_BYTES
    }

    /// Iterates over the clicks that have details.
    pub(in crate::clicks) fn iter_details(
        &self,
    ) -> impl Iterator<Item = (&Click, ClickDetails<'_>)> {
        let (mut key_start, mut target_start) = (0, 0);
        self.details.iter().map(move |packed| {
            let (key_end, target_end) = (packed.key_end as usize, packed.target_end as usize);
            let details = ClickDetails {
                timestamp: packed.timestamp,
                key: &self.keys[key_start..key_end],
                target: &self.targets[target_start..target_end],
                has_rules: packed.has_rules,
            };
            (key_start, target_start) = (key_end, target_end);
            (&self.clicks[packed.click_index as usize], details)
        })
    }

    #[cold]
    fn add_referrer(&mut self, hash: u64, authority: &[u8]) -> u16 {
        if authority.len() <= MAX_AUTHORITY_BYTES && !authority.contains(&b'\n') {
            self.referrers.extend_from_slice(authority);
        }
        self.referrers.push(b'\n');
        let line_number = self.line_by_hash.len() as u16 + 1;
        self.line_by_hash.insert(hash, line_number);
        line_number
    }
}

pub struct ClickBuffer {
    chunk: ClickChunk,
    click_sender: ClickSender,
}

impl ClickBuffer {
    /// Preallocates all memory that recording clicks needs.
    pub fn new(click_sender: ClickSender) -> Self {
        let chunk = ClickChunk {
            clicks: Vec::with_capacity(MAX_BUFFERED_CLICKS),
            referrers: Vec::with_capacity(MAX_BUFFERED_REFERRERS * (MAX_AUTHORITY_BYTES + 1)),
            line_by_hash: HashMap::with_capacity(MAX_BUFFERED_REFERRERS),
            details: Vec::with_capacity(MAX_BUFFERED_CLICKS),
            keys: String::with_capacity(TEXT_CAPACITY_BYTES),
            targets: Vec::with_capacity(TEXT_CAPACITY_BYTES),
        };
        Self {
            chunk,
            click_sender,
        }
    }

    /// `referrer` is the `Referer` header, or empty.
    #[inline]
    pub fn record_click(&mut self, click: Click, referrer: &[u8], details: ClickDetails) {
        let needs_details = details.has_rules || self.click_sender.has_event_sink;
        let has_text_capacity = !needs_details || self.chunk.push_details(details);
        if !(self.chunk.push(click, referrer) && has_text_capacity) {
            self.flush();
        }
    }

    /// Sends the buffered clicks to the writer thread without blocking.
    pub fn flush(&mut self) {
        let chunk = &mut self.chunk;
        if chunk.clicks.is_empty() {
            return;
        }
        let copy = ClickChunk {
            clicks: chunk.clicks.clone(),
            referrers: chunk.referrers.clone(),
            details: chunk.details.clone(),
            keys: chunk.keys.clone(),
            targets: chunk.targets.clone(),
            ..ClickChunk::default()
        };
        if self.click_sender.sender.try_send(copy).is_err() {
            let clicks = chunk.clicks.len() as u64;
            self.click_sender.metrics.clicks_dropped.inc_by(clicks);
            tracing::error!(clicks, "dropping clicks: the spool's disk does not keep up");
        }
        chunk.clicks.clear();
        chunk.referrers.clear();
        chunk.line_by_hash.clear();
        chunk.details.clear();
        chunk.keys.clear();
        chunk.targets.clear();
    }
}

impl Drop for ClickBuffer {
    fn drop(&mut self) {
        self.flush();
    }
}
