//! Uploads spool segments to the database, oldest first, retrying each until it is committed.

use std::thread;
use std::time::Duration;

use super::spool::Spool;
use super::spool_segment::Frame;
use crate::store::{self, ClickBatch, QueryTimeout, Store};

const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// Returns once the spool is closed and either it is empty or the database is unreachable.
pub(in crate::clicks) fn run_uploader(spool: &Spool, store: &Store) {
    spool.consume_segments(|instance_id, frames| upload_frames(spool, store, instance_id, frames));
}

fn upload_frames(spool: &Spool, store: &Store, instance_id: i64, frames: &[Frame]) -> bool {
    let mut batches = Vec::new();
    for (index, frame) in frames
        .iter()
        .enumerate()
        .filter(|(_, frame)| frame.sequence > 0)
    {
        let supplement = frames
            .get(index + 1)
            .filter(|next| next.sequence == -frame.sequence);
        batches.push(ClickBatch {
            sequence: frame.sequence,
            counts: frame.batch,
            supplement: supplement.map(|frame| frame.batch),
        });
    }
    let mut has_logged_error = false;
    loop {
        // The next start uploads what remains, so shutdown does not wait for a known outage to end.
        let is_last_attempt = spool.is_closed();
        match store.write(QueryTimeout::Background, |db| {
            db.insert_click_batches(instance_id, &batches)
        }) {
            Ok(()) => return true,
            Err(_) if is_last_attempt && !store.is_up() => return false,
            Err(store::Error::Unavailable(_)) if !store.is_up() => {}
            Err(error) if !std::mem::replace(&mut has_logged_error, true) => {
                tracing::warn!("cannot upload clicks yet: {error}");
            }
            Err(_) => {}
        }
        thread::sleep(RETRY_INTERVAL);
    }
}
