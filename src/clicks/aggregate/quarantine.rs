//! Moves batches that cannot be counted to the table `click_quarantine`, so that they neither block
//! aggregation nor get lost.
//!
//! These are undecodable batches, and possible duplicates. A duplicate is normally dropped at
//! upload by its node instance's high-water mark, but idle marks are pruned. A batch that is old
//! enough to belong to a pruned mark is therefore never counted.

use crate::clicks::batch::BatchReader;
use crate::clicks::varint::DecodeError;
use crate::model::{Millis, now_ms};
use crate::store::{self, DbConnection, PendingBatch, QueryTimeout, Store};

/// How long a high-water mark is kept after its last upload.
const MARK_RETENTION_MS: Millis = 90 * 86_400_000;
/// Far more than the clocks of two nodes differ, since both follow the database's.
const HORIZON_MARGIN_MS: Millis = 60_000;

/// Quarantines the invalid `batches`. Returns the others, and the reason for each invalid one.
pub(super) fn quarantine_invalid_batches<'a>(
    db: &mut DbConnection,
    batches: &'a [PendingBatch],
) -> store::Result<(Vec<&'a PendingBatch>, Vec<&'static str>)> {
    let min_timestamp = (db.get_deduplication_horizon()?)
        .map_or(Millis::MIN, |horizon| horizon + HORIZON_MARGIN_MS);
    let (mut valid, mut invalid) = (Vec::new(), Vec::new());
    for batch in batches {
        let counts = &batch.counts[..];
        match validate_batch(counts) {
            Err(DecodeError) => invalid.push((counts, "undecodable")),
            Ok(timestamp) if timestamp < min_timestamp => {
                invalid.push((counts, "possible duplicate"))
            }
            Ok(_) => valid.push(batch),
        }
    }
    db.quarantine_batches(&invalid, now_ms())?;
    Ok((valid, invalid.iter().map(|&(_, reason)| reason).collect()))
}

/// Decodes all of `batch`, and returns its timestamp.
fn validate_batch(batch: &[u8]) -> Result<Millis, DecodeError> {
    let mut reader = BatchReader::new(batch)?;
    while reader.next_entry()?.is_some() {}
    Ok(reader.timestamp)
}

/// Returns false if another node has the aggregation lock.
pub(super) fn prune_high_water_marks(store: &Store) -> store::Result<bool> {
    store.write(QueryTimeout::Background, |db| {
        let (has_lock, now) = (db.try_lock_aggregation()?, now_ms());
        if has_lock {
            db.prune_high_water_marks(now - MARK_RETENTION_MS, now)?;
        }
        Ok(has_lock)
    })
}
