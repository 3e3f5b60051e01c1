//! Snowflake codes: a timestamp, a node id and a sequence number of 41, 10 and 12 bits, encoded in
//! 11 characters that sort in numeric order.
//!
//! A tick is a millisecond with a sequence number. Before use, a range of ticks is reserved in the
//! database, after every earlier range of the node id. Uniqueness therefore does not depend on the
//! clock: if it steps back, even across a restart, codes only run ahead of it, and two processes
//! with one node id never share a tick.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::model::{Code, Millis, now_ms};
use crate::store::{self, QueryTimeout, Store};

const NODE_BITS: u32 = 10;
const SEQUENCE_BITS: u32 = 12;
const MAX_ELAPSED_MS: Millis = (1 << 41) - 1;
/// 2026-01-01T00:00:00Z. A stored format.
const EPOCH_MS: Millis = 1_767_225_600_000;
const CODE_LENGTH: usize = 11;
/// A reserved range extends this far beyond the current time.
const RESERVE_AHEAD_MS: Millis = 5_000;
/// The minimum size of a reserved range, for when ticks are already ahead of the clock.
const MIN_RESERVED_TICKS: i64 = 1 << 14;

pub const MAX_NODE_ID: u16 = (1 << NODE_BITS) - 1;

pub struct SnowflakeGenerator {
    store: Arc<Store>,
    node_id: u16,
    /// Reserved, and not used yet.
    ticks: Mutex<Range<i64>>,
}

impl SnowflakeGenerator {
    pub fn new(store: Arc<Store>, node_id: u16) -> Self {
        let ticks = Mutex::default();
        Self {
            store,
            node_id,
            ticks,
        }
    }

    pub fn next_code(&self) -> store::Result<Code> {
        Ok(encode_tick(self.next_tick(now_ms())?, self.node_id))
    }

    fn next_tick(&self, now: Millis) -> store::Result<i64> {
        let mut ticks = self.ticks.lock();
        ticks.start = ticks.start.max(compute_first_tick(now));
        if let Some(tick) = ticks.next() {
            return Ok(tick);
        }
        // A database restored to an earlier state may have lost reservations that this process
        // used.
        let min_start = ticks.start;
        drop(ticks);
        let reserved_range = self.store.write(QueryTimeout::Interactive, |db| {
            let start = db.lock_reserved_ticks(self.node_id)?.max(min_start);
            let end = (start + MIN_RESERVED_TICKS).max(compute_first_tick(now + RESERVE_AHEAD_MS));
            db.set_reserved_ticks(self.node_id, end)
                .map(|()| start..end)
        })?;
        let mut ticks = self.ticks.lock();
        // Another thread may have reserved a later range concurrently.
        if ticks.end <= reserved_range.start {
            *ticks = reserved_range.start + 1..reserved_range.end;
        }
        Ok(reserved_range.start)
    }
}

fn compute_first_tick(timestamp_ms: Millis) -> i64 {
    (timestamp_ms - EPOCH_MS).clamp(0, MAX_ELAPSED_MS) << SEQUENCE_BITS
}

fn encode_tick(tick: i64, node_id: u16) -> Code {
    let (time, sequence) = (tick >> SEQUENCE_BITS, tick % (1 << SEQUENCE_BITS));
    let number =
        ((time as u64) << NODE_BITS | u64::from(node_id)) << SEQUENCE_BITS | sequence as u64;
    Code::new_unchecked(&super::encode_base62(number, CODE_LENGTH))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::DatabaseLocation;

    #[test]
    fn codes_sort_by_time_then_node_then_sequence() {
        let last_tick = compute_first_tick(Millis::MAX);
        let codes = [
            (0, 0),
            (4095, 0),
            (0, 1),
            (4096, 0),
            (last_tick, MAX_NODE_ID),
        ];
        let codes = codes.map(|(tick, node_id)| encode_tick(tick, node_id));
        assert!(codes.is_sorted_by(|left, right| left < right), "{codes:?}");
        assert_eq!(codes[2].as_str(), "00000000144");
    }

    #[test]
    fn ticks_are_unique_across_processes_despite_clock_jumps() {
        let directory = tempfile::tempdir().unwrap();
        let store = Arc::new(Store::new(DatabaseLocation::Sqlite(
            directory.path().join("db"),
        )));
        store.migrate().unwrap();
        let start_process = || (SnowflakeGenerator::new(Arc::clone(&store), 7), 0);
        let (mut processes, mut rng) = (
            [start_process(), start_process()],
            fastrand::Rng::with_seed(41),
        );
        let (mut now, mut ticks) = (EPOCH_MS + 86_400_000, std::collections::HashSet::new());
        for _ in 0..60 {
            now += rng.i64(-8_000..8_000);
            let process = &mut processes[rng.usize(..2)];
            if rng.u8(..8) == 0 {
                *process = start_process();
            }
            let (generator, last_tick) = process;
            for _ in 0..rng.usize(..6_000) {
                let tick = generator.next_tick(now).unwrap();
                assert!(tick > *last_tick && tick >= compute_first_tick(now) && ticks.insert(tick));
                *last_tick = tick;
            }
        }
    }
}
