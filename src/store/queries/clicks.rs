//! Queries for click batches pending aggregation and for the totals pages they are aggregated into.
//! Both are opaque bytes at this layer.

use crate::model::Millis;
use crate::store::connection::{Param, missing_value_error};
use crate::store::{DbConnection, Result};

const AGGREGATION_LOCK_ID: i64 = i64::from_be_bytes(*b"carom:fo");

/// A batch to upload.
pub struct ClickBatch<'a> {
    pub sequence: i64,
    pub counts: &'a [u8],
    pub supplement: Option<&'a [u8]>,
}

pub struct PendingBatch {
    pub counts: Vec<u8>,
    pub supplement: Option<Vec<u8>>,
}

impl DbConnection<'_> {
    /// Inserts the batches of `instance_id` whose sequence number is above its high-water mark. The
    /// mark outlives the batches, so a duplicate is dropped even after the original was aggregated.
    pub fn insert_click_batches(&mut self, instance_id: i64, batches: &[ClickBatch]) -> Result<()> {
        // The no-op update locks the row, which waits for any earlier attempt that is still open.
        let high_water_mark = self.query_one(
            "INSERT INTO carom.click_runs (run, shipped) VALUES ($1, 0) \
             ON CONFLICT (run) DO UPDATE SET run = excluded.run RETURNING shipped",
            &[Param::Int(instance_id)],
            |row| row.get_int(0),
        )?;
        let new_batches = || {
            batches
                .iter()
                .filter(|batch| batch.sequence > high_water_mark)
        };
        let Some(last_sequence) = new_batches().map(|batch| batch.sequence).max() else {
            return Ok(());
        };
        let columns = [
            Param::from_blobs(new_batches().map(|batch| batch.counts)),
            Param::from_blobs(new_batches().map(|batch| batch.supplement)),
        ];
        self.execute_insert("carom.click_batches (data, supplement)", &columns, "")?;
        self.execute(
            "UPDATE carom.click_runs SET shipped = $2 WHERE run = $1",
            &[Param::Int(instance_id), Param::Int(last_sequence)],
        )
    }

    /// Returns the ids and byte sizes of the oldest `limit` batches pending aggregation. A
    /// supplement counts an eighth, since it is much cheaper to aggregate.
    pub fn list_pending_batches(&mut self, limit: i64) -> Result<Vec<(i64, usize)>> {
        self.query_all(
            "SELECT id, CAST(length(data) + coalesce(length(supplement), 0) / 8 AS bigint) \
             FROM carom.click_batches ORDER BY id LIMIT $1",
            &[Param::Int(limit)],
            |row| Ok((row.get_int(0)?, row.get_int(1)? as usize)),
        )
    }

    /// Tries to take the cluster-wide aggregation lock for this transaction. Returns false if
    /// another transaction has it.
    pub fn try_lock_aggregation(&mut self) -> Result<bool> {
        self.query_exists(self.dialect().try_lock, &[Param::Int(AGGREGATION_LOCK_ID)])
    }

    /// Blocks until this transaction has the cluster-wide aggregation lock.
    pub fn lock_aggregation(&mut self) -> Result<()> {
        self.execute(self.dialect().lock, &[Param::Int(AGGREGATION_LOCK_ID)])
    }

    /// Deletes and returns the batches in `ids` that are still pending.
    pub fn take_batches(&mut self, ids: &[i64]) -> Result<Vec<PendingBatch>> {
        let in_array = self.dialect().in_array;
        let sql = format!(
            "DELETE FROM carom.click_batches WHERE id {in_array}($1) RETURNING data, supplement"
        );
        self.query_all(&sql, &[Param::from_ids(ids)], |row| {
            Ok(PendingBatch {
                counts: row.get_blob(0)?.to_vec(),
                supplement: row.get_optional_blob(1)?.map(Vec::from),
            })
        })
    }

    /// Stores batches that cannot be aggregated, each with the reason.
    pub fn quarantine_batches(&mut self, batches: &[(&[u8], &str)], now: Millis) -> Result<()> {
        let columns = [
            Param::from_blobs(batches.iter().map(|&(data, _)| data)),
            Param::from_texts(batches.iter().map(|&(_, reason)| reason)),
            Param::from_ints(batches.iter().map(|_| now)),
        ];
        let table_and_columns = "carom.click_quarantine (data, reason, quarantined_at)";
        self.execute_insert(table_and_columns, &columns, "")
    }

    /// Records when each high-water mark was first seen at its current value, deletes those first
    /// seen before `cutoff`, and advances the deduplication horizon past the deleted ones. Requires
    /// the aggregation lock.
    pub fn prune_high_water_marks(&mut self, cutoff: Millis, now: Millis) -> Result<()> {
        let observation_times = self.query_all(
            "DELETE FROM carom.click_runs WHERE observed_sequence = shipped AND observed_at < $1 \
             RETURNING observed_at",
            &[Param::Int(cutoff)],
            |row| row.get_int(0),
        )?;
        if let Some(horizon) = observation_times.into_iter().max() {
            let sql = "DELETE FROM carom.click_horizon WHERE pruned_until <= $1";
            self.execute(sql, &[Param::Int(horizon)])?;
            let sql = "INSERT INTO carom.click_horizon (pruned_until) VALUES ($1)";
            self.execute(sql, &[Param::Int(horizon)])?;
        }
        self.execute(
            "UPDATE carom.click_runs SET observed_sequence = shipped, observed_at = $1 \
             WHERE observed_sequence IS DISTINCT FROM shipped",
            &[Param::Int(now)],
        )
    }

    /// Returns the time by which all batches of the pruned high-water marks had been uploaded, if
    /// any mark was pruned.
    pub fn get_deduplication_horizon(&mut self) -> Result<Option<Millis>> {
        let sql = "SELECT max(pruned_until) FROM carom.click_horizon";
        self.query_one(sql, &[], |row| row.get_optional_int(0))
    }

    /// Returns each day that has a visitor key, with the key, sorted by day.
    pub fn list_visitor_keys(&mut self) -> Result<Vec<(i64, u128)>> {
        self.query_all(
            "SELECT day, secret FROM carom.visitor_keys ORDER BY day",
            &[],
            |row| {
                let secret = row
                    .get_blob(1)?
                    .try_into()
                    .map_err(|_| missing_value_error())?;
                Ok((row.get_int(0)?, u128::from_le_bytes(secret)))
            },
        )
    }

    /// Inserts those of `keys` whose day has none, and deletes the keys of days before the first.
    pub fn rotate_visitor_keys(&mut self, keys: &[(i64, u128); 2]) -> Result<()> {
        self.execute(
            "DELETE FROM carom.visitor_keys WHERE day < $1",
            &[Param::Int(keys[0].0)],
        )?;
        let secrets = keys.map(|(_, secret)| secret.to_le_bytes());
        let columns = [
            Param::from_ints(keys.map(|(day, _)| day)),
            Param::from_blobs(secrets.iter().map(|secret| &secret[..])),
        ];
        self.execute_insert(
            "carom.visitor_keys (day, secret)",
            &columns,
            "ON CONFLICT DO NOTHING",
        )
    }

    /// Returns the pages in `page_numbers` that exist, sorted by number.
    pub fn get_totals_pages(&mut self, page_numbers: &[i64]) -> Result<Vec<(i64, Vec<u8>)>> {
        let condition = format!("page {}($1) ORDER BY page", self.dialect().in_array);
        self.query_totals_pages(&condition, &[Param::from_ids(page_numbers)])
    }

    pub fn list_totals_pages_after(
        &mut self,
        page_number: i64,
        limit: i64,
    ) -> Result<Vec<(i64, Vec<u8>)>> {
        let params = [Param::Int(page_number), Param::Int(limit)];
        self.query_totals_pages("page > $1 ORDER BY page LIMIT $2", &params)
    }

    pub fn upsert_totals_pages(&mut self, pages: &[(i64, Vec<u8>)]) -> Result<()> {
        let columns = [
            Param::from_ints(pages.iter().map(|(page_number, _)| *page_number)),
            Param::from_blobs(pages.iter().map(|(_, data)| &data[..])),
        ];
        let sql_suffix = "ON CONFLICT (page) DO UPDATE SET data = excluded.data";
        self.execute_insert("carom.click_pages (page, data)", &columns, sql_suffix)
    }

    fn query_totals_pages(
        &mut self,
        condition: &str,
        params: &[Param],
    ) -> Result<Vec<(i64, Vec<u8>)>> {
        let sql = format!("SELECT page, data FROM carom.click_pages WHERE {condition}");
        self.query_all(&sql, params, |row| {
            Ok((row.get_int(0)?, row.get_blob(1)?.to_vec()))
        })
    }
}
