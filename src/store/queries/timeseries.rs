//! Queries for click time series segments, which are opaque bytes at this layer, and for the queue
//! of links whose clicks must be reassigned to other rollups.

use std::fmt::Write;
use std::ops::Range;

use foldhash::HashMap;

use super::deleted_links::DELETED_LINKS_OWNER;
use super::links::parse_tags;
use crate::model::{Link, LinkId, LinkState, Owner, Tags};
use crate::store::connection::{Param, Row};
use crate::store::{DbConnection, Result, generate_random_id};

/// The series id of a segment shared by its whole partition. Some statements contain it as a
/// literal.
const SHARED_SERIES_ID: i64 = -1;
/// The condition matches the partial index on `subject`.
const DEDICATED_SEGMENTS_SQL: &str = "carom.click_history WHERE subject >= 0";

#[derive(Default)]
pub struct EncodedSegment {
    pub first_slot: i64,
    pub last_slot: i64,
    pub clicks: i64,
    /// The first slot that has visitor dimensions.
    pub detail_from: Option<i64>,
    pub data: Vec<u8>,
}

pub struct StoredSegment {
    pub partition: i64,
    /// `None` for a shared segment.
    pub series_id: Option<i64>,
    pub level: i64,
    pub id: i64,
    pub segment: EncodedSegment,
}

/// The shared segments of `partitions` and the dedicated ones of `series_ids` that overlap `slots`.
pub struct SegmentSelection {
    pub partitions: Vec<i64>,
    pub series_ids: Vec<i64>,
    pub slots: Range<i64>,
}

/// The partition, level and data of a deleted segment.
type RemovedSegment = (i64, i64, Vec<u8>);

impl DbConnection<'_> {
    pub fn insert_segments(&mut self, rows: &[StoredSegment]) -> Result<()> {
        let int_column =
            |column: fn(&StoredSegment) -> i64| Param::from_ints(rows.iter().map(column));
        let columns = [
            int_column(|row| row.partition),
            int_column(|row| row.series_id.unwrap_or(SHARED_SERIES_ID)),
            int_column(|row| row.level),
            int_column(|row| row.id),
            int_column(|row| row.segment.first_slot),
            int_column(|row| row.segment.last_slot),
            int_column(|row| row.segment.clicks),
            Param::from_ints(rows.iter().map(|row| row.segment.detail_from)),
            Param::from_blobs(rows.iter().map(|row| &row.segment.data[..])),
        ];
        let table_and_columns = "carom.click_history \
                    (shelf, subject, level, id, first_slot, last_slot, clicks, detail_from, data)";
        self.execute_insert(table_and_columns, &columns, "")
    }

    /// Calls `callback` with every segment that may contain the requested series and slots, from
    /// one snapshot. A dedicated segment is passed once per matching request, with its index in
    /// `requests`.
    pub fn for_each_segment(
        &mut self,
        partition: i64,
        requests: &[(i64, Range<i64>)],
        mut callback: impl FnMut(Option<usize>, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut sql = "SELECT CAST(NULL AS bigint), data FROM carom.click_history \
                       WHERE shelf = $1 AND subject = -1 AND last_slot >= $2 AND first_slot < $3"
            .to_owned();
        let start = requests.iter().map(|(_, slots)| slots.start).min();
        let end = requests.iter().map(|(_, slots)| slots.end).max();
        let mut params = vec![
            partition,
            start.unwrap_or_default(),
            end.unwrap_or_default(),
        ];
        for (request_index, (series_id, slots)) in requests.iter().enumerate() {
            let [series_param, start_param, end_param] =
                [1, 2, 3].map(|offset| params.len() + offset);
            _ = write!(
                sql,
                " UNION ALL SELECT {request_index}, data FROM {DEDICATED_SEGMENTS_SQL} \
                 AND subject = ${series_param} AND last_slot >= ${start_param} AND first_slot < ${end_param}"
            );
            params.extend([*series_id, slots.start, slots.end]);
        }
        let params: Vec<_> = params.into_iter().map(Param::Int).collect();
        self.query_for_each(&sql, &params, |row| {
            callback(
                row.get_optional_int(0)?
                    .map(|request_index| request_index as usize),
                row.get_blob(1)?,
            )
        })
    }

    /// Calls `callback` with the segments of `selection`, from one snapshot.
    pub fn for_each_selected_segment(
        &mut self,
        selection: &SegmentSelection,
        mut callback: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.query_selection("data", selection, |row| callback(row.get_blob(0)?))
    }

    pub fn measure_segment_bytes(&mut self, selection: &SegmentSelection) -> Result<i64> {
        let (column, mut bytes) = ("CAST(coalesce(sum(length(data)), 0) AS bigint)", 0);
        self.query_selection(column, selection, |row| {
            row.get_int(0).map(|sum| bytes += sum)
        })?;
        Ok(bytes)
    }

    fn query_selection(
        &mut self,
        column: &str,
        SegmentSelection {
            partitions,
            series_ids,
            slots,
        }: &SegmentSelection,
        callback: impl FnMut(&dyn Row) -> Result<()>,
    ) -> Result<()> {
        let (in_array, overlaps) = (
            self.dialect().in_array,
            "last_slot >= $3 AND first_slot < $4",
        );
        let sql = format!(
            "SELECT {column} FROM carom.click_history WHERE shelf {in_array}($1) AND subject = -1 AND {overlaps} \
             UNION ALL SELECT {column} FROM {DEDICATED_SEGMENTS_SQL} AND subject {in_array}($2) AND {overlaps}"
        );
        let params = [
            Param::from_ids(partitions),
            Param::from_ids(series_ids),
            Param::Int(slots.start),
            Param::Int(slots.end),
        ];
        self.query_for_each(&sql, &params, callback)
    }

    /// Returns the clicks in the series' dedicated segments that lie entirely within `slots`.
    /// Passes the other segments that may overlap `slots` to `callback`.
    pub fn sum_clicks_in_range(
        &mut self,
        partition: i64,
        series_id: i64,
        slots: &Range<i64>,
        mut callback: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<i64> {
        let overlaps = "last_slot >= $3 AND first_slot < $4";
        let is_contained = "first_slot >= $3 AND last_slot < $4";
        let sql = format!(
            "SELECT CAST(NULL AS bigint), data FROM carom.click_history \
             WHERE shelf = $1 AND subject = -1 AND {overlaps} \
             UNION ALL SELECT NULL, data FROM {DEDICATED_SEGMENTS_SQL} AND subject = $2 AND {overlaps} AND NOT ({is_contained}) \
             UNION ALL SELECT CAST(sum(clicks) AS bigint), NULL FROM {DEDICATED_SEGMENTS_SQL} \
             AND subject = $2 AND {overlaps} AND {is_contained}"
        );
        let mut clicks = 0;
        self.query_for_each(
            &sql,
            &[partition, series_id, slots.start, slots.end].map(Param::Int),
            |row| {
                clicks += row.get_optional_int(0)?.unwrap_or_default();
                row.get_optional_blob(1)?.map_or(Ok(()), &mut callback)
            },
        )?;
        Ok(clicks)
    }

    /// Returns the dedicated segments of `series_id`, or the partition's shared segments if it is
    /// `None`.
    pub fn get_segments(&mut self, partition: i64, series_id: Option<i64>) -> Result<Vec<Vec<u8>>> {
        self.query_all(
            "SELECT data FROM carom.click_history WHERE shelf = $1 AND subject = $2 ORDER BY first_slot",
            &[partition, series_id.unwrap_or(SHARED_SERIES_ID)].map(Param::Int),
            |row| Ok(row.get_blob(0)?.to_vec()),
        )
    }

    /// The result is sorted.
    pub fn find_series_with_dedicated_segments(
        &mut self,
        series_ids: impl Iterator<Item = i64>,
    ) -> Result<Vec<i64>> {
        let in_array = self.dialect().in_array;
        let sql = format!(
            "SELECT DISTINCT subject FROM {DEDICATED_SEGMENTS_SQL} AND subject {in_array}($1) ORDER BY subject"
        );
        self.query_all(&sql, &[Param::from_ints(series_ids)], |row| row.get_int(0))
    }

    pub fn delete_dedicated_segments(&mut self, partition: i64, series_ids: &[i64]) -> Result<()> {
        let in_array = self.dialect().in_array;
        let sql =
            format!("DELETE FROM carom.click_history WHERE shelf = $1 AND subject {in_array}($2)");
        self.execute(&sql, &[Param::Int(partition), Param::from_ids(series_ids)])
    }

    /// Deletes and returns the dedicated segments of `series_ids` that end at `last_slot`.
    pub fn take_dedicated_segments(
        &mut self,
        series_ids: impl Iterator<Item = i64>,
        last_slot: i64,
    ) -> Result<Vec<Vec<u8>>> {
        let condition = format!(
            "subject >= 0 AND subject {}($1) AND last_slot = $2",
            self.dialect().in_array
        );
        let segments = self.take_segments(
            &condition,
            &[Param::from_ints(series_ids), Param::Int(last_slot)],
        )?;
        Ok(segments.into_iter().map(|(.., data)| data).collect())
    }

    /// Returns `(partition, level, segment count)` for each level that has shared segments.
    pub fn count_shared_segments(&mut self, partitions: &[i64]) -> Result<Vec<(i64, i64, i64)>> {
        let sql = format!(
            "SELECT shelf, level, count(*) FROM carom.click_history \
             WHERE shelf {}($1) AND subject = -1 GROUP BY shelf, level",
            self.dialect().in_array
        );
        self.query_all(&sql, &[Param::from_ids(partitions)], |row| {
            Ok((row.get_int(0)?, row.get_int(1)?, row.get_int(2)?))
        })
    }

    pub fn take_shared_segments(
        &mut self,
        partitions: &[i64],
        levels: Range<i64>,
    ) -> Result<Vec<RemovedSegment>> {
        let in_array = self.dialect().in_array;
        let condition =
            format!("shelf {in_array}($1) AND subject = -1 AND level >= $2 AND level < $3");
        let partitions = Param::from_ids(partitions);
        self.take_segments(
            &condition,
            &[partitions, Param::Int(levels.start), Param::Int(levels.end)],
        )
    }

    pub fn has_detail_before(&mut self, slot: i64) -> Result<bool> {
        let sql = "SELECT min(detail_from) FROM carom.click_history WHERE detail_from IS NOT NULL";
        let first_slot = self.query_one(sql, &[], |row| row.get_optional_int(0))?;
        Ok(first_slot.is_some_and(|first_slot| first_slot < slot))
    }

    pub fn take_segments_with_detail(
        &mut self,
        before_slot: i64,
        limit: i64,
    ) -> Result<Vec<RemovedSegment>> {
        self.take_segments(
            "(shelf, subject, level, id) IN (SELECT shelf, subject, level, id \
             FROM carom.click_history WHERE detail_from < $1 ORDER BY detail_from LIMIT $2)",
            &[before_slot, limit].map(Param::Int),
        )
    }

    fn take_segments(&mut self, condition: &str, params: &[Param]) -> Result<Vec<RemovedSegment>> {
        let sql = format!(
            "DELETE FROM carom.click_history WHERE {condition} RETURNING shelf, level, data"
        );
        let read_row =
            |row: &dyn Row| Ok((row.get_int(0)?, row.get_int(1)?, row.get_blob(2)?.to_vec()));
        self.query_all(&sql, params, read_row)
    }

    /// Returns the links that exist, including deleted ones, in unspecified order.
    pub fn get_links_by_ids(&mut self, ids: &[LinkId]) -> Result<Vec<Link>> {
        let condition = format!("id {}($1)", self.dialect().in_array);
        self.query_links(&condition, &[Param::from_ids(ids)])
    }

    /// Groups the non-deleted links by owner and tags. `links` must be sorted.
    pub fn group_links_by_owner_and_tags(
        &mut self,
        links: &[LinkId],
    ) -> Result<Vec<(Owner, Tags, Vec<LinkId>)>> {
        let (Some(&first_id), Some(&last_id)) = (links.first(), links.last()) else {
            return Ok(Vec::new());
        };
        // Dense ids are read with one range scan, which is much cheaper than individual lookups.
        let mut params = vec![Param::Int(LinkState::Deleted as i64)];
        let condition = if last_id - first_id < 3 * links.len() as i64 {
            params.extend([first_id, last_id].map(Param::Int));
            "BETWEEN $2 AND $3".to_owned()
        } else {
            params.push(Param::from_ids(links));
            format!("{}($2)", self.dialect().in_array)
        };
        let sql = format!(
            "SELECT id, owner, tags FROM carom.links WHERE state <> $1 AND id {condition} \
             UNION ALL SELECT id, '{DELETED_LINKS_OWNER}', tags FROM carom.deleted_links WHERE id {condition}"
        );
        let (mut group_indices, mut groups, mut key) =
            (HashMap::default(), Vec::new(), String::new());
        self.query_for_each(&sql, &params, |row| {
            let (owner, tags_json) = (row.get_text(1)?, row.get_optional_text(2)?);
            key.clear();
            key.extend([owner, "\0", tags_json.unwrap_or_default()]);
            let group_index = group_indices.get(&key).copied().unwrap_or(groups.len());
            if group_index == groups.len() {
                group_indices.insert(key.clone(), group_index);
                groups.push((
                    Owner::new_unchecked(owner),
                    parse_tags(tags_json)?,
                    Vec::new(),
                ));
            }
            groups[group_index].2.push(row.get_int(0)?);
            Ok(())
        })?;
        Ok(groups)
    }

    /// Each call inserts distinct rows, so that an edit never blocks on the aggregator and is never
    /// masked by a row that the aggregator is about to delete.
    pub fn enqueue_reassignments(&mut self, links: impl Iterator<Item = LinkId>) -> Result<()> {
        let (links, nonce) = (Param::from_ints(links), generate_random_id());
        let nonces = Param::from_ints(std::iter::repeat_n(nonce, links.row_count()));
        self.execute_insert("carom.click_moves (link, mark)", &[links, nonces], "")
    }

    pub fn has_pending_reassignments(&mut self) -> Result<bool> {
        let sql = "SELECT min(link) FROM carom.click_moves";
        self.query_one(sql, &[], |row| Ok(row.get_optional_int(0)?.is_some()))
    }

    /// The result is sorted.
    pub fn list_queued_reassignments(&mut self) -> Result<Vec<LinkId>> {
        let sql = "SELECT DISTINCT link FROM carom.click_moves ORDER BY link";
        self.query_all(sql, &[], |row| row.get_int(0))
    }

    /// Removes up to `limit` links from the queue and returns their sorted ids.
    pub fn dequeue_reassignments(&mut self, limit: i64) -> Result<Vec<LinkId>> {
        let sql = "DELETE FROM carom.click_moves WHERE link <= (SELECT max(link) FROM \
                   (SELECT link FROM carom.click_moves ORDER BY link LIMIT $1) AS lowest) RETURNING link";
        let mut links = self.query_all(sql, &[Param::Int(limit)], |row| row.get_int(0))?;
        links.sort_unstable();
        links.dedup();
        Ok(links)
    }
}
