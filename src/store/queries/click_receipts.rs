//! Queries for click receipts. A receipt is an idempotency key for a visit, so it is stored in the
//! same table, and deleted by the same cleanup.

use foldhash::HashMap;

use super::links::parse_digest;
use crate::model::{Digest, LinkId, Millis};
use crate::store::connection::{Param, Row};
use crate::store::{DbConnection, Error, Result};

/// Records that a form submission consumed a click of a link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ClickReceipt {
    pub link_id: LinkId,
    /// Covers the link's target and options at that time.
    pub link_digest: Digest,
}

impl DbConnection<'_> {
    /// Returns the receipts of `form_digests` that were stored within `max_age_ms` of `now`, in
    /// either direction, since the clocks of two nodes may differ.
    pub fn find_click_receipts(
        &mut self,
        form_digests: &[Digest],
        now: Millis,
        max_age_ms: Millis,
    ) -> Result<HashMap<Digest, ClickReceipt>> {
        if form_digests.is_empty() {
            return Ok(HashMap::default());
        }
        let sql = format!(
            "SELECT digest, request FROM carom.idempotency_keys \
             WHERE digest {}($1) AND at BETWEEN $2 AND $3",
            self.dialect().in_array
        );
        let params = [
            Param::from_blobs(form_digests.iter().map(|digest| &digest.0[..])),
            Param::Int(now - max_age_ms),
            Param::Int(now + max_age_ms),
        ];
        let receipts = self.query_all(&sql, &params, read_receipt)?;
        Ok(receipts.into_iter().collect())
    }

    pub fn save_click_receipts(
        &mut self,
        receipts: &HashMap<Digest, ClickReceipt>,
        now: Millis,
    ) -> Result<()> {
        if receipts.is_empty() {
            return Ok(());
        }
        let encode_receipt = |receipt: &ClickReceipt| {
            [&receipt.link_id.to_le_bytes()[..], &receipt.link_digest.0].concat()
        };
        let values: Vec<_> = receipts.values().map(encode_receipt).collect();
        let columns = [
            Param::from_blobs(receipts.keys().map(|digest| &digest.0[..])),
            Param::from_blobs(values.iter().map(Vec::as_slice)),
            Param::from_ints(values.iter().map(|_| now)),
        ];
        self.insert_rows(
            "carom.idempotency_keys (digest, request, at)",
            &columns,
            "ON CONFLICT (digest) DO UPDATE SET request = excluded.request, at = excluded.at",
            |_| Ok(()),
        )
    }
}

fn read_receipt(row: &dyn Row) -> Result<(Digest, ClickReceipt)> {
    let (link_id, link_digest) = (row.get_blob(1)?.split_first_chunk())
        .ok_or_else(|| Error::Rejected("a click receipt is shorter than a link id".into()))?;
    let receipt = ClickReceipt {
        link_id: LinkId::from_le_bytes(*link_id),
        link_digest: parse_digest(link_digest)?,
    };
    Ok((parse_digest(row.get_blob(0)?)?, receipt))
}
