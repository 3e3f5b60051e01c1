//! Links with `maxClicks`: the database grants each redirect, so the limit is exact across all
//! nodes.
//!
//! A form submission that consumes a click stores a receipt in the same transaction. While the
//! receipt is valid and the link is unchanged, the same submission is granted again on any node,
//! and consumes nothing.

use foldhash::HashMap;

use crate::model::{Digest, Link, LinkId, Millis, RecordSource, now_ms};
use crate::resolver::Resolver;
use crate::store::{self, ClickReceipt, DbConnection, QueryTimeout};

/// Covers a double click, and a resubmission after a lost response.
const RECEIPT_TTL_MS: Millis = 60_000;

#[derive(Clone, Copy)]
pub struct ClickClaim {
    pub link_id: LinkId,
    /// Identifies the form submission, if the request is one.
    pub form_digest: Option<Digest>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ClickDecision {
    Granted,
    /// The same form submission was granted before, so this is not a new visit.
    Repeated,
    Denied,
}

/// Returns the decision for each of `claims`, in order. Uses one commit.
pub fn consume_click_limit(
    resolver: &Resolver,
    claims: &[ClickClaim],
) -> store::Result<Vec<ClickDecision>> {
    let link_ids: Vec<_> = claims.iter().map(|claim| claim.link_id).collect();
    let store = &resolver.tiers().store;
    let _priority = store.raise_priority();
    let (decisions, exhausted_links, log_entry) = store.write(QueryTimeout::Interactive, |db| {
        let mut links = db.lock_links(&link_ids)?;
        let old = links.clone();
        let decisions = decide_claims(db, &mut links, claims)?;
        let is_changed = |(old, new): &(Link, Link)| old.consumed_clicks != new.consumed_clicks;
        let (old, mut new): (Vec<_>, Vec<_>) =
            old.into_iter().zip(links).filter(is_changed).unzip();
        db.replace_links(&old, &new)?;
        // Once an exhausted link is in the change log, the caches serve its requests without the
        // database.
        new.retain(|link| link.as_record_source().is_gone());
        let keys: Vec<_> = new.iter().flat_map(Link::keys).collect();
        let log_position = (!keys.is_empty())
            .then(|| db.log_link_changes(&keys))
            .transpose()?;
        let log_entry = log_position.map(|log_position| (log_position, keys));
        Ok::<_, store::Error>((decisions, new, log_entry))
    })?;
    if let Some((log_position, keys)) = log_entry {
        resolver.publish_commit(
            log_position,
            &keys,
            &exhausted_links.iter().collect::<Vec<_>>(),
        );
    }
    Ok(decisions)
}

/// For each of `form_digests` that has a valid receipt, returns the encoded cache record that its
/// link would have without its consumed clicks.
pub fn find_granted_records(
    resolver: &Resolver,
    form_digests: &[Digest],
) -> store::Result<HashMap<Digest, Vec<u8>>> {
    let store = &resolver.tiers().store;
    let _priority = store.raise_priority();
    store.read(QueryTimeout::Interactive, |db| {
        let receipts = db.find_click_receipts(form_digests, now_ms(), RECEIPT_TTL_MS)?;
        let link_ids: Vec<_> = receipts.values().map(|receipt| receipt.link_id).collect();
        let links = db.get_links_by_ids(&link_ids)?;
        let encode_record = |(form_digest, receipt): (Digest, ClickReceipt)| {
            let link = links.iter().find(|link| is_receipt_valid(receipt, link))?;
            let mut record = Vec::new();
            ignore_consumed_clicks(link).encode(&mut record);
            Some((form_digest, record))
        };
        Ok(receipts.into_iter().filter_map(encode_record).collect())
    })
}

/// Adds the granted clicks to `links`, and stores their receipts. The caller has locked `links`, so
/// the receipts of concurrent transactions are visible.
fn decide_claims(
    db: &mut DbConnection,
    links: &mut [Link],
    claims: &[ClickClaim],
) -> store::Result<Vec<ClickDecision>> {
    let form_digests: Vec<_> = claims
        .iter()
        .filter_map(|claim| claim.form_digest)
        .collect();
    let old_receipts = db.find_click_receipts(&form_digests, now_ms(), RECEIPT_TTL_MS)?;
    let mut new_receipts = HashMap::default();
    let mut links_by_id: HashMap<_, _> = links.iter_mut().map(|link| (link.id, link)).collect();
    let decide_claim = |claim: &ClickClaim| {
        let Some(link) = links_by_id.get_mut(&claim.link_id) else {
            return ClickDecision::Denied;
        };
        if let Some(digest) = &claim.form_digest
            && let Some(&receipt) = new_receipts.get(digest).or(old_receipts.get(digest))
            && is_receipt_valid(receipt, link)
        {
            return ClickDecision::Repeated;
        }
        if link.as_record_source().is_gone() {
            return ClickDecision::Denied;
        }
        link.consumed_clicks += 1;
        new_receipts.extend(
            claim
                .form_digest
                .map(|digest| (digest, build_receipt(link))),
        );
        ClickDecision::Granted
    };
    let decisions = claims.iter().map(decide_claim).collect();
    db.save_click_receipts(&new_receipts, now_ms())?;
    Ok(decisions)
}

fn build_receipt(link: &Link) -> ClickReceipt {
    let options = serde_json::to_vec(&link.options).expect("link options serialize as JSON");
    ClickReceipt {
        link_id: link.id,
        link_digest: Digest::from_parts(&[link.target.as_str().as_bytes(), &options]),
    }
}

fn is_receipt_valid(receipt: ClickReceipt, link: &Link) -> bool {
    receipt.link_id == link.id
        && receipt == build_receipt(link)
        && !ignore_consumed_clicks(link).is_gone()
}

fn ignore_consumed_clicks(link: &Link) -> RecordSource<'_> {
    RecordSource {
        consumed_clicks: 0,
        ..link.as_record_source()
    }
}
