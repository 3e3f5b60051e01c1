//! Reserves blocks of ids, each id with a number from which its code is derived.
//!
//! Ids come from the database's counter, which a restored backup turns back. The numbers therefore
//! do not: each process starts at a random position of the code space and continues from there. If a
//! backup loses `m` codes and `n` are issued after the restore, the probability that any code is
//! issued twice is about (m + n) / 3 × 10¹² for each pair of process starts.

use std::ops::Range;

use crate::change_log::LogFollower;
use crate::model::LinkId;
use crate::model::permutation::{CODE_COUNT, Permutation};
use crate::store::{self, QueryTimeout, Store, generate_random_id};

/// Lower numbers are left to the codes of release 0.1.0, whose number is the link's id.
const MIN_CODE_NUMBER: i64 = CODE_COUNT / 16;

#[derive(Clone, Copy)]
pub struct ReservedId {
    pub id: LinkId,
    code_number: i64,
    /// As of the reservation. Importing a whole installation changes it.
    secret: [u8; 16],
}

impl ReservedId {
    pub(super) fn encode_code(&self) -> String {
        Permutation::new(self.secret).encode(self.code_number as u64)
    }
}

pub(super) struct IdBlock {
    ids: Range<LinkId>,
    /// The difference between each id and its code number.
    number_offset: i64,
    secret: [u8; 16],
}

impl IdBlock {
    pub fn remaining_count(&self) -> usize {
        (self.ids.end - self.ids.start) as usize
    }
}

impl Iterator for IdBlock {
    type Item = ReservedId;

    fn next(&mut self) -> Option<ReservedId> {
        self.ids.next().map(|id| ReservedId {
            id,
            code_number: id + self.number_offset,
            secret: self.secret,
        })
    }
}

#[derive(Default)]
pub struct BlockReserver {
    /// The code numbers that this process has reserved since its last random start.
    numbers: Option<Range<i64>>,
}

impl BlockReserver {
    /// Returns `None` if the database may have been restored to an earlier state; the follower then
    /// starts a new epoch.
    pub(super) fn reserve_block(
        &mut self,
        store: &Store,
        follower: &LogFollower,
        size: usize,
        timeout: QueryTimeout,
    ) -> store::Result<Option<IdBlock>> {
        let (size, highest_seen_id) = (size as i64, follower.max_seen_id());
        let reservation = store.write(timeout, |db| -> store::Result<_> {
            let Some((ids, secret)) = db.allocate_ids(size, highest_seen_id)? else {
                return Ok(None);
            };
            let mut extended =
                (self.numbers.as_ref()).map(|numbers| numbers.start..numbers.end + size);
            loop {
                let numbers = extended.take().unwrap_or_else(|| {
                    let start =
                        MIN_CODE_NUMBER + generate_random_id() % (CODE_COUNT - MIN_CODE_NUMBER);
                    start..start + size
                });
                if numbers.end <= CODE_COUNT && db.reserve_code_range(&numbers, ids.end)? {
                    return Ok(Some((ids, secret, numbers)));
                }
            }
        })?;
        Ok(reservation.map(|(ids, secret, numbers)| {
            follower.record_seen_id(ids.end);
            let number_offset = numbers.end - ids.end;
            self.numbers = Some(numbers);
            IdBlock {
                ids,
                number_offset,
                secret,
            }
        }))
    }
}
