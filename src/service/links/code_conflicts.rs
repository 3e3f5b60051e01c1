//! Detects conflicts between a requested code and existing links.

use std::ops::ControlFlow;

use foldhash::HashMap;

use crate::model::{FlagKind, KeyCandidates, Link, LinkId, LinkKey, LinkState};
use crate::service::moderation::MAX_REPORTS_PER_LINK;
use crate::store::{self, DbConnection};

pub enum CodeAvailability {
    /// Available once these tombstones, which belong to the same owner, are purged.
    Available(Vec<Link>),
    /// A link has the key, or the code would shadow a blocked link or another owner's link:
    /// `spring.` shadows `spring`, `docs/x` a path-forwarding `docs`, and `Sale` a case-insensitive
    /// `sale`.
    Taken,
}

/// Returns one result per link, in order. A link never conflicts with itself.
pub fn check_codes(db: &mut DbConnection, links: &[&Link]) -> store::Result<Vec<CodeAvailability>> {
    find_conflicts(db, links, 0)
}

/// Like [`check_codes`], but ignores a link with exactly the same key. For bulk loads, where the
/// unique index detects that case; this halves the reads.
pub fn check_codes_assuming_new(
    db: &mut DbConnection,
    links: &[&Link],
) -> store::Result<Vec<CodeAvailability>> {
    find_conflicts(db, links, 1)
}

/// Returns the keys, other than their own, under which a stored link could conflict with the
/// case-sensitive `links`.
pub fn list_shadowed_keys<'a>(links: impl IntoIterator<Item = &'a Link>) -> Vec<LinkKey> {
    let mut candidates = KeyCandidates::default();
    (links.into_iter())
        .flat_map(|link| {
            collect_candidate_keys(&mut candidates, link)
                .into_iter()
                .skip(1)
        })
        .map(|(key, _)| key)
        .collect()
}

/// Returns each candidate key of the code of `link`, and whether it is a prefix of that code.
fn collect_candidate_keys(candidates: &mut KeyCandidates, link: &Link) -> Vec<(LinkKey, bool)> {
    let mut keys = Vec::new();
    let _ = candidates.for_each_candidate::<()>(&link.domain, link.code.as_str(), |candidate| {
        keys.push((
            LinkKey::new_unchecked(candidate.key),
            candidate.path_suffix.is_some(),
        ));
        ControlFlow::Continue(())
    });
    keys
}

/// Skips the first `skip_count` candidate keys of each link. The first candidate is the link's own
/// key.
fn find_conflicts(
    db: &mut DbConnection,
    links: &[&Link],
    skip_count: usize,
) -> store::Result<Vec<CodeAvailability>> {
    let mut candidates = KeyCandidates::default();
    let candidate_keys = Vec::from_iter(
        links
            .iter()
            .map(|link| collect_candidate_keys(&mut candidates, link)),
    );
    let existing_links = db.get_links_by_keys(
        &candidate_keys
            .iter()
            .flat_map(|keys| keys.iter().skip(skip_count))
            .map(|(key, _)| key.clone())
            .collect::<Vec<_>>(),
    )?;
    let existing_links: HashMap<_, _> = existing_links
        .iter()
        .flat_map(|link| link.keys().map(move |key| (key, link)))
        .collect();
    // A case-insensitive `DOCS/x` shadows a case-sensitive `docs` that forwards paths.
    let folded_prefixes: Vec<_> = (links.iter().zip(&candidate_keys))
        .filter(|(link, _)| link.options.ignore_case)
        .flat_map(|(_, keys)| keys)
        .filter_map(|(key, is_prefix)| (*is_prefix && key.is_case_folded()).then_some(key))
        .collect();
    let mut forwarding_links = HashMap::<LinkKey, Vec<Link>>::default();
    for link in db.find_forwarding_links(&folded_prefixes)? {
        let key = LinkKey::new_case_folded(&link.domain, &link.code);
        forwarding_links.entry(key).or_default().push(link);
    }
    let check_availability = |(link, candidate_keys): (&&Link, Vec<(LinkKey, bool)>)| {
        let find_other_link = |key: &LinkKey| {
            existing_links
                .get(key)
                .filter(|other_link| other_link.id != link.id)
        };
        let shadows_other_link = candidate_keys.iter().any(|(key, is_prefix)| {
            let is_folded_prefix = *is_prefix && link.options.ignore_case;
            let case_variants = forwarding_links.get(key).filter(|_| is_folded_prefix);
            (case_variants
                .into_iter()
                .flatten()
                .filter(|other| other.id != link.id))
            .chain(find_other_link(key).copied())
            .filter(|other| !other.violates_reservation())
            .filter(|other| other.owner != link.owner || other.options.block.is_some())
            .any(|other| !is_prefix || other.options.forward_path)
        });
        let same_key_links: Vec<_> = link
            .keys()
            .filter_map(|key| find_other_link(&key))
            .collect();
        // The code of a blocked link may still be in phishing emails after the link is deleted.
        let reserves_code = |existing: &&&Link| {
            existing.state != LinkState::Deleted
                || (existing.options.block.is_some() && !existing.violates_reservation())
        };
        match shadows_other_link || same_key_links.iter().any(reserves_code) {
            true => CodeAvailability::Taken,
            false => CodeAvailability::Available(
                same_key_links
                    .into_iter()
                    .map(|&tombstone| tombstone.clone())
                    .collect(),
            ),
        }
    };
    Ok(links
        .iter()
        .zip(candidate_keys)
        .map(check_availability)
        .collect())
}

/// A link's id, and the tombstones that have its keys.
pub type CodeReuse = (LinkId, Vec<Link>);

/// Purges the tombstones of `reuses` and returns their keys, which must be appended to the change log.
pub fn purge_tombstones(
    db: &mut DbConnection,
    reuses: &[CodeReuse],
) -> store::Result<Vec<LinkKey>> {
    let tombstones = || reuses.iter().flat_map(|(_, tombstones)| tombstones);
    db.purge_links(&Vec::from_iter(tombstones().map(|link| link.id)))?;
    Ok(tombstones().flat_map(Link::keys).collect())
}

/// Moves the abuse reports of each purged tombstone to the stored link that now has its code.
pub fn inherit_reports(db: &mut DbConnection, reuses: &[CodeReuse]) -> store::Result<()> {
    let tombstones = reuses.iter().flat_map(|(_, tombstones)| tombstones);
    let tombstone_ids = Vec::from_iter(tombstones.map(|link| link.id));
    if tombstone_ids.is_empty() {
        return Ok(());
    }
    let flags = db.get_flags(&tombstone_ids)?;
    for (id, tombstones) in reuses {
        if tombstones.iter().any(|link| flags.contains_key(&link.id)) {
            let ids = Vec::from_iter(tombstones.iter().map(|link| link.id).chain([*id]));
            let mut reports = db.get_reports(&ids)?;
            reports.truncate(MAX_REPORTS_PER_LINK);
            db.remove_flags(FlagKind::Reported, &ids)?;
            db.add_reports(*id, 0, &reports)?;
        }
    }
    Ok(())
}
