//! Bounds the size of SQLite's write-ahead log (WAL).
//!
//! SQLite restarts the WAL only when no reader uses it, so overlapping reads make it grow without
//! bound (checkpoint starvation). Above `MAX_WAL_BYTES`, new long reads therefore wait until the
//! running ones have finished and a checkpoint has truncated the WAL. Writes continue until that
//! checkpoint, so the WAL can exceed the limit by what is written during one read.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::{RwLock, RwLockReadGuard};

use crate::store::QueryTimeout;

const MAX_WAL_BYTES: u64 = 64 << 20;
/// After a checkpoint fails, as when another process is reading, the WAL grows by this much before
/// the next attempt.
const RETRY_AFTER_BYTES: u64 = 32 << 20;
/// Blocks writers, and waits up to 500 ms for the short reads that are in progress.
pub(in crate::store) const TRUNCATE_WAL_SQL: &str =
    "PRAGMA busy_timeout = 500; PRAGMA carom.wal_checkpoint(TRUNCATE)";

pub(in crate::store) struct WalLimiter {
    wal_path: PathBuf,
    /// Shared by long reads, and exclusive during a checkpoint.
    long_reads: RwLock<()>,
    retry_at_bytes: AtomicU64,
}

impl WalLimiter {
    pub fn new(database_path: &Path) -> Self {
        // SQLite resolves symbolic links, and puts the WAL beside their target.
        let mut wal_path = (database_path.canonicalize())
            .unwrap_or_else(|_| database_path.to_owned())
            .into_os_string();
        wal_path.push("-wal");
        Self {
            wal_path: wal_path.into(),
            long_reads: RwLock::default(),
            retry_at_bytes: AtomicU64::new(0),
        }
    }

    /// Calls `truncate_wal` if the WAL is too large. The caller keeps the result until its read has
    /// finished. An interactive read never waits for a long one.
    pub fn admit_read(
        &self,
        timeout: QueryTimeout,
        truncate_wal: impl FnOnce(),
    ) -> Option<RwLockReadGuard<'_, ()>> {
        let is_long_read = timeout != QueryTimeout::Interactive;
        if self.is_checkpoint_due() {
            let lock_timeout = match is_long_read {
                true => QueryTimeout::Background.statement_timeout(),
                false => Duration::ZERO,
            };
            let exclusive_lock = self.long_reads.try_write_for(lock_timeout);
            if (exclusive_lock.is_some() || is_long_read) && self.is_checkpoint_due() {
                if exclusive_lock.is_some() {
                    truncate_wal();
                }
                let retry_at_bytes = self.get_wal_bytes() + RETRY_AFTER_BYTES;
                self.retry_at_bytes.store(retry_at_bytes, Ordering::Relaxed);
            }
        }
        is_long_read.then(|| self.long_reads.read())
    }

    fn is_checkpoint_due(&self) -> bool {
        let wal_bytes = self.get_wal_bytes();
        if wal_bytes <= MAX_WAL_BYTES {
            self.retry_at_bytes.store(0, Ordering::Relaxed);
            return false;
        }
        wal_bytes >= self.retry_at_bytes.load(Ordering::Relaxed)
    }

    fn get_wal_bytes(&self) -> u64 {
        fs::metadata(&self.wal_path).map_or(0, |metadata| metadata.len())
    }
}
