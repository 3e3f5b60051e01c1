//! Queries for sweeps: their leases, their progress, and the links that they scan.

use super::links::parse_options;
use crate::model::{Digest, LinkId, LinkOptions, LinkState, Millis};
use crate::store::connection::{Param, Row};
use crate::store::{DbConnection, Result};

const SWEEP_LOCK_ID: i64 = i64::from_be_bytes(*b"carom:sw");
const SWEEP_COLUMNS: &str = "kind, lists, is_wanted, after_id, lists_changed, started_at, finished_at, checked, flagged, cleared";

/// The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SweepKind {
    /// Compares targets with the blocklists and the blocked domains.
    Blocks = 0,
    /// Fetches targets.
    Reachability = 1,
}

/// The latest sweep of one kind by the nodes that share one set of blocklists.
#[derive(Clone)]
pub struct Sweep {
    pub kind: SweepKind,
    /// The blocklist paths, one per line.
    pub blocklist_paths: String,
    /// Whether another sweep was requested since this one started.
    pub is_requested: bool,
    /// The last processed link id, while the sweep is in progress.
    pub after_id: Option<LinkId>,
    /// A lower bound on the modification time of the blocklists that it used.
    pub blocklists_modified_at: Millis,
    pub started_at: Option<Millis>,
    pub finished_at: Option<Millis>,
    pub checked_count: i64,
    pub flagged_count: i64,
    pub cleared_count: i64,
}

impl Sweep {
    fn job_id(&self) -> Digest {
        compute_job_id(self.kind, &self.blocklist_paths)
    }
}

fn compute_job_id(kind: SweepKind, blocklist_paths: &str) -> Digest {
    Digest::from_parts(&[&[kind as u8], blocklist_paths.as_bytes()])
}

impl DbConnection<'_> {
    pub fn list_sweeps(&mut self) -> Result<Vec<Sweep>> {
        let sql = format!("SELECT {SWEEP_COLUMNS} FROM carom.sweeps ORDER BY kind, lists");
        self.query_all(&sql, &[], read_sweep)
    }

    /// Returns the sweep for `kind` and `blocklist_paths`, creating it as requested if it does not
    /// exist. Until the transaction ends, no other transaction can start or request any sweep.
    pub fn lock_sweep(&mut self, kind: SweepKind, blocklist_paths: &str) -> Result<Sweep> {
        self.execute(self.dialect().lock, &[Param::Int(SWEEP_LOCK_ID)])?;
        let sql = format!(
            "INSERT INTO carom.sweeps (job, kind, lists, is_wanted) VALUES ($1, $2, $3, 1) \
             ON CONFLICT (job) DO UPDATE SET kind = $2 RETURNING {SWEEP_COLUMNS}"
        );
        let job_id = compute_job_id(kind, blocklist_paths);
        let params = [
            Param::Blob(&job_id.0),
            Param::Int(kind as i64),
            Param::Text(blocklist_paths),
        ];
        self.query_one(&sql, &params, read_sweep)
    }

    pub fn request_sweeps(&mut self, kind: SweepKind) -> Result<()> {
        self.execute(self.dialect().lock, &[Param::Int(SWEEP_LOCK_ID)])?;
        let sql = "UPDATE carom.sweeps SET is_wanted = 1 WHERE kind = $1";
        self.execute(sql, &[Param::Int(kind as i64)])
    }

    /// Whether a node other than `holder` is running a sweep of this kind.
    pub fn is_sweeping(&mut self, kind: SweepKind, holder: i64, now: Millis) -> Result<bool> {
        let sql = "SELECT 1 FROM carom.sweeps WHERE kind = $1 AND holder <> $2 AND held_until > $3";
        let params = [kind as i64, holder, now].map(Param::Int);
        self.query_exists(sql, &params)
    }

    /// Leases the locked sweep to `holder`. [`Self::save_sweep`] sets the lease's expiry.
    pub fn acquire_sweep_lease(&mut self, sweep: &Sweep, holder: i64) -> Result<()> {
        let job_id = sweep.job_id();
        let [holder, is_requested] = [holder, sweep.is_requested.into()].map(Param::Int);
        self.execute(
            "UPDATE carom.sweeps SET holder = $2, is_wanted = $3 WHERE job = $1",
            &[Param::Blob(&job_id.0), holder, is_requested],
        )
    }

    /// Stores the sweep's progress, and returns whether `holder` still has the lease.
    pub fn save_sweep(
        &mut self,
        sweep: &Sweep,
        holder: i64,
        lease_expires_at: Millis,
    ) -> Result<bool> {
        let sql = "UPDATE carom.sweeps SET held_until = $3, after_id = nullif($4, -2), \
                   started_at = nullif($5, -2), finished_at = nullif($6, -2), lists_changed = $7, \
                   checked = $8, flagged = $9, cleared = $10 \
                   WHERE job = $1 AND holder = $2 RETURNING kind";
        let job_id = sweep.job_id();
        let optional_values = [sweep.after_id, sweep.started_at, sweep.finished_at];
        let numbers = [holder, lease_expires_at]
            .into_iter()
            .chain(optional_values.map(|number| number.unwrap_or(-2)))
            .chain([
                sweep.blocklists_modified_at,
                sweep.checked_count,
                sweep.flagged_count,
                sweep.cleared_count,
            ]);
        let mut params = vec![Param::Blob(&job_id.0)];
        params.extend(numbers.map(Param::Int));
        self.query_exists(sql, &params)
    }

    /// Deletes the sweeps of blocklist sets that no node uses any more. One that is still needed is
    /// recreated.
    pub fn delete_stale_sweeps(&mut self, started_before: Millis) -> Result<()> {
        let sql = "DELETE FROM carom.sweeps WHERE started_at < $1 AND held_until < $1";
        self.execute(sql, &[Param::Int(started_before)])
    }

    /// Calls `callback` with the id, target and options of the next `limit` non-deleted links.
    pub fn scan_targets(
        &mut self,
        after_id: LinkId,
        limit: i64,
        mut callback: impl FnMut(LinkId, &str, &LinkOptions),
    ) -> Result<()> {
        self.query_for_each(
            "SELECT id, url, options FROM carom.links WHERE id > $1 AND state <> $3 \
             ORDER BY id LIMIT $2",
            &[after_id, limit, LinkState::Deleted as i64].map(Param::Int),
            |row| {
                callback(
                    row.get_int(0)?,
                    row.get_text(1)?,
                    &parse_options(row.get_optional_text(2)?)?,
                );
                Ok(())
            },
        )
    }
}

fn read_sweep(row: &dyn Row) -> Result<Sweep> {
    Ok(Sweep {
        kind: match row.get_int(0)? {
            0 => SweepKind::Blocks,
            _ => SweepKind::Reachability,
        },
        blocklist_paths: row.get_text(1)?.to_owned(),
        is_requested: row.get_int(2)? != 0,
        after_id: row.get_optional_int(3)?,
        blocklists_modified_at: row.get_int(4)?,
        started_at: row.get_optional_int(5)?,
        finished_at: row.get_optional_int(6)?,
        checked_count: row.get_int(7)?,
        flagged_count: row.get_int(8)?,
        cleared_count: row.get_int(9)?,
    })
}
