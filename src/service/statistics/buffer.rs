//! A per-event-loop buffer of hits and misses. Recording either is an append to preallocated
//! memory; the collector thread does all hashing and counting.

use std::sync::Arc;

use crossbeam::channel::Sender;
use foldhash::{HashMap, HashMapExt};
use prometheus_client::metrics::counter::Counter;

use super::miss_table::MAX_MISS_PATH_BYTES;
use crate::clicks::referrer;
use crate::model::{Millis, now_ms};
use crate::resolver::domain_registry::{ActiveMap, DomainConfig};
use crate::server::message::Request;

const MAX_BUFFERED_HITS: usize = 1 << 14;
const MAX_BUFFERED_MISSES: usize = 1 << 11;
const MAX_BUFFERED_TEXT_BYTES: usize = 128 << 10;
const MAX_BUFFERED_MAPS: usize = 256;
/// A miss is recorded without a query that is longer.
const MAX_QUERY_BYTES: usize = 4 << 10;

#[derive(Clone, Copy)]
pub(super) struct Hit {
    /// An index into [`Chunk::maps`].
    pub map_index: u16,
    pub rule_index: u32,
}

#[derive(Clone, Copy)]
struct PackedMiss {
    /// An index into [`Chunk::maps`], if the miss has a query.
    map_index: Option<u16>,
    /// The lengths in [`Chunk::text`] of the domain, the path, the query and the referrer.
    lengths: [u16; 4],
}

pub(super) struct Miss<'a> {
    /// Empty for the default domain.
    pub domain: &'a str,
    pub path: &'a str,
    pub query: &'a str,
    /// The map that selects the parameters of `query` to keep.
    pub map: Option<&'a ActiveMap>,
    /// The authority of the `Referer` header, or empty.
    pub referrer: &'a [u8],
}

/// Hits and misses that are sent to the collector thread together.
#[derive(Clone)]
pub(super) struct Chunk {
    pub maps: Vec<Arc<ActiveMap>>,
    pub hits: Vec<Hit>,
    misses: Vec<PackedMiss>,
    text: Vec<u8>,
    /// At most one tick of the event loop after each request.
    pub sent_at: Millis,
}

impl Chunk {
    pub fn iter_misses(&self) -> impl Iterator<Item = Miss<'_>> {
        let mut remaining = &self.text[..];
        self.misses.iter().map(move |miss| {
            let [domain, path, query, referrer] = (miss.lengths).map(|length| {
                remaining
                    .split_off(..usize::from(length))
                    .expect("the lengths sum to that of the text")
            });
            let [domain, path, query] = [domain, path, query]
                .map(|text| str::from_utf8(text).expect("it was copied from a str"));
            let map = miss.map_index.map(|index| &*self.maps[usize::from(index)]);
            Miss {
                domain,
                path,
                query,
                map,
                referrer,
            }
        })
    }
}

pub struct StatisticsBuffer {
    chunk: Chunk,
    /// Indices into `chunk.maps`, by map id.
    map_indices: HashMap<i64, u16>,
    /// The id and the index of the last map used.
    recent_map: Option<(i64, u16)>,
    sender: Sender<Chunk>,
    dropped_counter: Counter,
}

impl StatisticsBuffer {
    pub(super) fn new(sender: Sender<Chunk>, dropped_counter: Counter) -> Self {
        let chunk = Chunk {
            maps: Vec::with_capacity(MAX_BUFFERED_MAPS),
            hits: Vec::with_capacity(MAX_BUFFERED_HITS),
            misses: Vec::with_capacity(MAX_BUFFERED_MISSES),
            text: Vec::with_capacity(MAX_BUFFERED_TEXT_BYTES),
            sent_at: 0,
        };
        let map_indices = HashMap::with_capacity(MAX_BUFFERED_MAPS);
        Self {
            chunk,
            map_indices,
            recent_map: None,
            sender,
            dropped_counter,
        }
    }

    #[inline]
    pub fn record_hit(&mut self, map: &Arc<ActiveMap>, rule_index: usize) {
        if self.chunk.hits.len() == MAX_BUFFERED_HITS {
            self.flush();
        }
        let map_index = self.get_map_index(map);
        self.chunk.hits.push(Hit {
            map_index,
            rule_index: rule_index as u32,
        });
    }

    pub fn record_miss(&mut self, domain_config: &DomainConfig, request: &Request) {
        if request.path.len() > MAX_MISS_PATH_BYTES {
            return;
        }
        let map = domain_config.map.as_ref();
        let map_and_query = map.zip(request.query.filter(|query| query.len() <= MAX_QUERY_BYTES));
        let authority = referrer::extract_authority(request.referrer);
        let fields = [
            domain_config.domain.host().unwrap_or_default().as_bytes(),
            request.path.as_bytes(),
            map_and_query.map_or(&[], |(_, query)| query.as_bytes()),
            if authority.len() <= referrer::MAX_AUTHORITY_BYTES {
                authority
            } else {
                &[]
            },
        ];
        let text_bytes =
            self.chunk.text.len() + fields.iter().map(|field| field.len()).sum::<usize>();
        if self.chunk.misses.len() == MAX_BUFFERED_MISSES || text_bytes > MAX_BUFFERED_TEXT_BYTES {
            self.flush();
        }
        let map_index = map_and_query.map(|(map, _)| self.get_map_index(map));
        for field in fields {
            self.chunk.text.extend_from_slice(field);
        }
        let lengths = fields.map(|field| field.len() as u16);
        self.chunk.misses.push(PackedMiss { map_index, lengths });
    }

    /// Sends the buffered hits and misses to the collector thread without blocking.
    #[inline(never)]
    pub fn flush(&mut self) {
        let chunk = &mut self.chunk;
        let request_count = chunk.hits.len() + chunk.misses.len();
        if request_count == 0 {
            return;
        }
        chunk.sent_at = now_ms();
        if self.sender.try_send(chunk.clone()).is_err() {
            self.dropped_counter.inc_by(request_count as u64);
        }
        chunk.maps.clear();
        chunk.hits.clear();
        chunk.misses.clear();
        chunk.text.clear();
        self.map_indices.clear();
        self.recent_map = None;
    }

    #[inline]
    fn get_map_index(&mut self, map: &Arc<ActiveMap>) -> u16 {
        match self.recent_map {
            Some((id, index)) if id == map.id => index,
            _ => self.select_map(map),
        }
    }

    /// Writes the map's shared reference count once per chunk.
    fn select_map(&mut self, map: &Arc<ActiveMap>) -> u16 {
        if self.chunk.maps.len() == MAX_BUFFERED_MAPS {
            self.flush();
        }
        let index = *self.map_indices.entry(map.id).or_insert_with(|| {
            self.chunk.maps.push(Arc::clone(map));
            self.chunk.maps.len() as u16 - 1
        });
        self.recent_map = Some((map.id, index));
        index
    }
}

impl Drop for StatisticsBuffer {
    fn drop(&mut self) {
        self.flush();
    }
}
