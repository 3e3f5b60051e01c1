//! Queries for Snowflake node id leases and the ticks reserved under each id.

use crate::store::connection::Param;
use crate::store::{DbConnection, Result};

impl DbConnection<'_> {
    /// Acquires or renews `node_id` if it is free, leased to `holder`, or still at
    /// `stale_heartbeat_count`. Otherwise returns the heartbeat count of the current holder.
    pub fn acquire_node_id(
        &mut self,
        node_id: u16,
        holder: i64,
        stale_heartbeat_count: Option<i64>,
    ) -> Result<Option<i64>> {
        let params = [node_id.into(), holder, stale_heartbeat_count.unwrap_or(-1)].map(Param::Int);
        let acquire_sql = "INSERT INTO carom.node_ids AS it (node, holder) VALUES ($1, $2) \
                    ON CONFLICT (node) DO UPDATE SET holder = $2, beats = it.beats + 1 \
                    WHERE it.holder IS NULL OR it.holder = $2 OR it.beats = $3 RETURNING node";
        if self.query_exists(acquire_sql, &params)? {
            return Ok(None);
        }
        let sql = "SELECT beats FROM carom.node_ids WHERE node = $1";
        self.query_one(sql, &params[..1], |row| row.get_int(0).map(Some))
    }

    pub fn release_node_id(&mut self, node_id: u16, holder: i64) -> Result<()> {
        self.execute(
            "UPDATE carom.node_ids SET holder = NULL WHERE node = $1 AND holder = $2",
            &[node_id.into(), holder].map(Param::Int),
        )
    }

    /// Locks the row of `node_id` and returns its first unreserved tick.
    pub fn lock_reserved_ticks(&mut self, node_id: u16) -> Result<i64> {
        self.query_one(
            "INSERT INTO carom.node_ids AS it (node) VALUES ($1) \
             ON CONFLICT (node) DO UPDATE SET reserved = it.reserved RETURNING reserved",
            &[Param::Int(node_id.into())],
            |row| row.get_int(0),
        )
    }

    pub fn set_reserved_ticks(&mut self, node_id: u16, end_tick: i64) -> Result<()> {
        self.execute(
            "UPDATE carom.node_ids SET reserved = $2 WHERE node = $1",
            &[node_id.into(), end_tick].map(Param::Int),
        )
    }
}
