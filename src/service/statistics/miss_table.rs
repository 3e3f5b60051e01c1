//! A bounded heavy-hitters table of unknown paths, in memory and as a persistent format.
//!
//! Trimming keeps the most requested paths, so a scan of distinct paths cannot evict them, and as
//! many of the most recent, so that a new path can accumulate a count. An evicted path restarts at
//! zero, so a count is a lower bound.

use std::cmp::Reverse;

use foldhash::HashMap;

use crate::clicks::varint::{DecodeError, read_bytes, read_varint, write_bytes, write_varint};
use crate::model::Millis;

const VERSION: u8 = 1;
/// A longer path, including its retained query parameters, is not recorded.
pub(super) const MAX_MISS_PATH_BYTES: usize = 512;
const MAX_REFERRERS_PER_PATH: usize = 4;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MissStats {
    pub count: u64,
    pub last_seen_at: Millis,
    /// Hosts with their estimated counts, by the Space-Saving algorithm.
    referrers: Vec<(String, u64)>,
}

impl MissStats {
    /// Returns the statistics of a single request.
    pub fn new(now: Millis, referrer_host: Option<String>) -> Self {
        let referrers = Vec::from_iter(referrer_host.map(|host| (host, 1)));
        Self {
            count: 1,
            last_seen_at: now,
            referrers,
        }
    }

    pub fn find_top_referrer(&self) -> Option<&str> {
        let (host, _) = self.referrers.iter().max_by_key(|(_, count)| count)?;
        Some(host)
    }

    fn merge_stats(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.last_seen_at = self.last_seen_at.max(other.last_seen_at);
        let referrers = &mut self.referrers;
        for (host, count) in other.referrers {
            if let Some((_, sum)) = referrers.iter_mut().find(|(existing, _)| *existing == host) {
                *sum = sum.saturating_add(count);
            } else if referrers.len() < MAX_REFERRERS_PER_PATH {
                referrers.push((host, count));
            } else if let Some(rarest) = referrers.iter_mut().min_by_key(|(_, count)| *count) {
                *rarest = (host, rarest.1.saturating_add(count));
            }
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MissTable(HashMap<String, MissStats>);

impl MissTable {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains_path(&self, path: &str) -> bool {
        self.0.contains_key(path)
    }

    pub fn add_stats(&mut self, path: &str, stats: MissStats) {
        match self.0.get_mut(path) {
            Some(existing) => existing.merge_stats(stats),
            None => _ = self.0.insert(path.to_owned(), stats),
        }
    }

    pub fn merge_table(&mut self, other: &Self) {
        for (path, stats) in &other.0 {
            self.add_stats(path, stats.clone());
        }
    }

    pub fn remove_path(&mut self, path: &str) {
        self.0.remove(path);
    }

    pub fn into_entries(self) -> impl Iterator<Item = (String, MissStats)> {
        self.0.into_iter()
    }

    /// Keeps `max_len` entries: half by highest count, and half by latest request.
    pub fn trim_to(&mut self, max_len: usize) {
        if self.0.len() <= max_len {
            return;
        }
        let mut entries = Vec::from_iter(self.0.drain());
        let half = max_len / 2;
        entries.select_nth_unstable_by_key(half, |(_, stats)| {
            Reverse((stats.count, stats.last_seen_at))
        });
        entries[half..].select_nth_unstable_by_key(half, |(_, stats)| {
            Reverse((stats.last_seen_at, stats.count))
        });
        entries.truncate(max_len);
        self.0.extend(entries);
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let read_text = |input: &mut &[u8]| {
            String::from_utf8(read_bytes(input)?.to_vec()).map_err(|_| DecodeError)
        };
        let remaining = &mut bytes.strip_prefix(&[VERSION]).ok_or(DecodeError)?;
        let mut table = Self::default();
        while !remaining.is_empty() {
            let path = read_text(remaining)?;
            let stats = MissStats {
                count: read_varint(remaining)?,
                last_seen_at: read_varint(remaining)? as Millis,
                referrers: (0..read_varint(remaining)?)
                    .map(|_| Ok((read_text(remaining)?, read_varint(remaining)?)))
                    .collect::<Result<_, DecodeError>>()?,
            };
            table.0.insert(path, stats);
        }
        Ok(table)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = vec![VERSION];
        for (path, stats) in &self.0 {
            write_bytes(&mut out, path.as_bytes());
            for field in [
                stats.count,
                stats.last_seen_at as u64,
                stats.referrers.len() as u64,
            ] {
                write_varint(&mut out, field);
            }
            for (host, count) in &stats.referrers {
                write_bytes(&mut out, host.as_bytes());
                write_varint(&mut out, *count);
            }
        }
        out
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scan_evicts_neither_frequent_path_nor_new_recurring_path() {
        let mut table = MissTable::default();
        for index in 0..50 * 3 {
            table.add_stats(
                &format!("/frequent/{}", index % 50),
                MissStats::new(0, None),
            );
        }
        for now in 1..=10_000 {
            table.add_stats(&format!("/scan/{now}"), MissStats::new(now, None));
            if now > 9_000 && now % 20 == 0 {
                table.add_stats("/recurring", MissStats::new(now, None));
            }
            table.trim_to(100);
            assert!(table.len() <= 100);
        }
        assert_eq!(table.0["/recurring"].count, 50);
        assert_eq!(
            table.0.values().filter(|stats| stats.count == 3).count(),
            49
        );
    }

    #[test]
    fn top_referrer_survives_many_rare_referrers_and_encoding() {
        let mut table = MissTable::default();
        for index in 0..300 {
            let host = match index % 3 {
                1 => "news.example".to_owned(),
                _ => format!("rare{index}.example"),
            };
            table.add_stats("/a", MissStats::new(index, Some(host)));
        }
        assert_eq!(table.0["/a"].referrers.len(), MAX_REFERRERS_PER_PATH);
        assert_eq!(table.0["/a"].find_top_referrer(), Some("news.example"));
        assert_eq!(MissTable::decode(&table.encode()), Ok(table));
    }
}
