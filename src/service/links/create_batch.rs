//! The statements that insert one transaction's links, and the outcome of each link.

use std::collections::BTreeMap;

use foldhash::HashSet;

use super::code_conflicts::{self, CodeAvailability, CodeReuse};
use super::create::{CreatedLink, InsertMode};
use super::validation::CodeSource;
use crate::model::{Link, LinkKey, now_ms};
use crate::service::{Error, Result, ValidatedLink};
use crate::store::{self, DbConnection, LinkInsertResult};
use crate::{clicks, codes};

/// Why a link is not inserted: it is a duplicate (`Ok`) or it is rejected (`Err`).
pub(super) type InsertOutcome = Option<Result<Box<Link>>>;

pub(super) fn build_results(
    links: Vec<Link>,
    outcomes: Vec<InsertOutcome>,
) -> Vec<Result<CreatedLink>> {
    let to_result = |(link, outcome): (Link, InsertOutcome)| match outcome {
        None => Ok(CreatedLink { link, is_new: true }),
        Some(duplicate) => duplicate.map(|link| CreatedLink {
            link: *link,
            is_new: false,
        }),
    };
    links.into_iter().zip(outcomes).map(to_result).collect()
}

/// The links of one transaction. Each step processes only links that have no outcome yet and skips
/// its query if there are none, so plain links cost one statement.
pub(super) struct CreateBatch<'a> {
    pub validated_links: &'a [&'a ValidatedLink],
    pub links: &'a [Link],
    pub codes: &'a codes::CodeAllocator,
    pub outcomes: Vec<InsertOutcome>,
}

impl<'a> CreateBatch<'a> {
    /// Rejects all that can be rejected without inserting. Returns the tombstones to purge.
    pub fn check_conflicts_and_quota(
        &mut self,
        db: &mut DbConnection,
        insert_mode: InsertMode,
    ) -> store::Result<Vec<CodeReuse>> {
        let mut remaining_quotas =
            db.adjust_link_counts(self.links.iter().map(|link| (&link.owner, 0)))?;
        // An existing link is returned even where a new one would be rejected.
        self.find_duplicates(db, |validated| {
            validated.code_source == CodeSource::Alias
                || remaining_quotas.contains_key(&validated.link.owner)
        })?;
        // A link that exists must not be counted against a quota.
        let tombstones = self.check_aliases(
            db,
            insert_mode == InsertMode::BulkLoad && remaining_quotas.is_empty(),
        )?;
        for (index, link) in self.get_pending_links(|_| true) {
            if remaining_quotas
                .get_mut(&link.owner)
                .is_some_and(|remaining_quota| {
                    std::mem::replace(remaining_quota, *remaining_quota - 1) < 1
                })
            {
                self.outcomes[index] = Some(Err(Error::QuotaExceeded));
            }
        }
        let tombstones = tombstones
            .into_iter()
            .filter(|(index, links)| self.outcomes[*index].is_none() && !links.is_empty());
        Ok(tombstones
            .map(|(index, links)| (self.links[index].id, links))
            .collect())
    }

    /// Returns the keys whose cache entries may be stale.
    pub fn store_links(
        &mut self,
        db: &mut DbConnection,
        insert_mode: InsertMode,
    ) -> store::Result<Vec<LinkKey>> {
        if insert_mode != InsertMode::Request {
            db.prefer_indexes()?;
        }
        self.reject_removed_domains(db)?;
        self.claim_idempotency_keys(db)?;
        self.reject_case_collisions(db)?;
        let mut reuses = self.check_conflicts_and_quota(db, insert_mode)?;
        let mut affected_keys = code_conflicts::purge_tombstones(db, &reuses)?;
        if insert_mode == InsertMode::BulkLoad {
            db.bulk_load_links(&Vec::from_iter(
                self.get_pending_links(|_| true)
                    .into_iter()
                    .map(|(_, link)| link),
            ))?;
        } else {
            self.insert_links(db)?;
        }
        if !reuses.is_empty() {
            let inserted_ids = HashSet::from_iter(
                self.get_pending_links(|_| true)
                    .iter()
                    .map(|(_, link)| link.id),
            );
            reuses.retain(|(id, _)| inserted_ids.contains(id));
            code_conflicts::inherit_reports(db, &reuses)?;
        }
        db.add_link_counts(
            self.get_pending_links(|_| true)
                .into_iter()
                .map(|(_, link)| (&link.owner, 1)),
        )?;
        let imported_totals = self
            .get_pending_links(|validated| validated.totals.clicks > 0)
            .into_iter();
        let imported_totals =
            imported_totals.map(|(index, link)| (link.id, self.validated_links[index].totals));
        clicks::record_imported_clicks(db, &imported_totals.collect::<Vec<_>>())?;
        affected_keys.extend(self.list_logged_keys());
        Ok(affected_keys)
    }

    /// Returns the keys that the key filter cannot derive, of the links that have no outcome yet.
    pub fn list_logged_keys(&self) -> Vec<LinkKey> {
        let logged_links = self.get_pending_links(|validated| {
            validated.code_source != CodeSource::Generated
                || self.codes.must_log_codes()
                || validated.link.options.ignore_case
        });
        Vec::from_iter(logged_links.into_iter().flat_map(|(_, link)| link.keys()))
    }

    /// Returns the keys that must not exist if the aliases are inserted without [`Self::check_aliases`].
    pub fn list_shadowed_keys(&self) -> Vec<LinkKey> {
        let aliases =
            self.get_pending_links(|validated| validated.code_source == CodeSource::Alias);
        code_conflicts::list_shadowed_keys(aliases.into_iter().map(|(_, link)| link))
    }

    /// Validation uses the cached domain table, which may still contain a removed domain.
    fn reject_removed_domains(&mut self, db: &mut DbConnection) -> store::Result<()> {
        let missing_hosts = db.lock_domains(self.links.iter().map(|link| &link.domain))?;
        for (link, outcome) in self.links.iter().zip(&mut self.outcomes) {
            if link
                .domain
                .host()
                .is_some_and(|host| missing_hosts.contains(host))
            {
                *outcome = Some(Err(Error::invalid_field("domain", "is not registered")));
            }
        }
        Ok(())
    }

    fn claim_idempotency_keys(&mut self, db: &mut DbConnection) -> store::Result<()> {
        // Sorted and deduplicated; the first request with a key claims it.
        let claims = self
            .validated_links
            .iter()
            .rev()
            .filter_map(|validated| validated.idempotency);
        let claims: BTreeMap<_, _> = claims.map(|claim| (claim.key, claim.request)).collect();
        let requests =
            db.claim_idempotency_keys(&claims.into_iter().collect::<Vec<_>>(), now_ms())?;
        for (validated, outcome) in self.validated_links.iter().zip(&mut self.outcomes) {
            if validated
                .idempotency
                .is_some_and(|claim| requests.get(&claim.key) != Some(&claim.request))
            {
                *outcome = Some(Err(Error::IdempotencyKeyReused));
            }
        }
        Ok(())
    }

    /// A hash-based code can be crafted, so it must not shadow a case-insensitive link.
    fn reject_case_collisions(&mut self, db: &mut DbConnection) -> store::Result<()> {
        if !self.codes.can_repeat() {
            return Ok(());
        }
        let generated_links =
            self.get_pending_links(|validated| validated.code_source == CodeSource::Generated);
        let to_folded_key =
            |(_, link): &(usize, &Link)| LinkKey::new_case_folded(&link.domain, &link.code);
        let keys: Vec<_> = generated_links.iter().map(to_folded_key).collect();
        let existing_links = db.get_links_by_keys(&keys)?;
        let taken_keys: HashSet<_> = existing_links
            .iter()
            .filter_map(Link::case_folded_key)
            .collect();
        for ((index, _), key) in generated_links.into_iter().zip(keys) {
            if taken_keys.contains(&key) {
                self.outcomes[index] = Some(Err(Error::NoFreeCode));
            }
        }
        Ok(())
    }

    pub fn find_duplicates(
        &mut self,
        db: &mut DbConnection,
        filter: impl Fn(&ValidatedLink) -> bool,
    ) -> store::Result<()> {
        let (indexes, links): (Vec<_>, Vec<_>) = self.get_pending_links(filter).into_iter().unzip();
        let duplicates = db.find_duplicates(&links)?;
        for (index, link) in indexes.into_iter().zip(links) {
            self.outcomes[index] = link
                .digest
                .and_then(|digest| duplicates.get(&digest))
                .map(|duplicate| Ok(duplicate.clone().into()));
        }
        Ok(())
    }

    /// Rejects aliases that are taken. Returns the tombstones to purge for each other alias.
    fn check_aliases(
        &mut self,
        db: &mut DbConnection,
        assume_new: bool,
    ) -> store::Result<Vec<(usize, Vec<Link>)>> {
        let aliases =
            self.get_pending_links(|validated| validated.code_source == CodeSource::Alias);
        let (indexes, links): (Vec<_>, Vec<_>) = aliases.into_iter().unzip();
        let mut tombstones = Vec::new();
        let availabilities = match assume_new {
            true => code_conflicts::check_codes_assuming_new(db, &links)?,
            false => code_conflicts::check_codes(db, &links)?,
        };
        for (index, availability) in indexes.into_iter().zip(availabilities) {
            match availability {
                CodeAvailability::Available(deleted_links) => {
                    tombstones.push((index, deleted_links))
                }
                CodeAvailability::Taken => self.outcomes[index] = Some(Err(Error::AliasTaken)),
            }
        }
        Ok(tombstones)
    }

    /// Returns the links that have no outcome yet in insertion order, with their batch indexes.
    pub fn sort_pending_links(&self) -> (Vec<usize>, Vec<&'a Link>) {
        // Two transactions that insert the same keys in different orders would deadlock. Links that
        // can collide have the same sort key: an alias, a hashed URL, or a digest.
        let mut pending = self.get_pending_links(|_| true);
        pending.sort_by_key(
            |&(index, link)| match self.validated_links[index].code_source {
                CodeSource::Alias => (0, link.code.as_str(), None),
                CodeSource::Generated if self.codes.must_log_codes() => {
                    (1, link.target.as_str(), link.digest)
                }
                _ if link.digest.is_some() => (2, "", link.digest),
                _ => (3, link.code.as_str(), None),
            },
        );
        pending.into_iter().unzip()
    }

    pub fn insert_links(&mut self, db: &mut DbConnection) -> store::Result<()> {
        let (indexes, links) = self.sort_pending_links();
        for (index, inserted) in indexes.into_iter().zip(db.insert_links(&links)?) {
            self.outcomes[index] = match inserted {
                LinkInsertResult::Inserted => None,
                // An earlier attempt stored it, and the database's response was lost.
                LinkInsertResult::Duplicate(duplicate) if duplicate.id == self.links[index].id => {
                    None
                }
                LinkInsertResult::Duplicate(duplicate) => Some(Ok(duplicate)),
                LinkInsertResult::CodeTaken
                    if self.validated_links[index].code_source == CodeSource::Alias =>
                {
                    Some(Err(Error::AliasTaken))
                }
                LinkInsertResult::CodeTaken => Some(Err(Error::NoFreeCode)),
            };
        }
        Ok(())
    }

    /// Returns the links that have no outcome yet and pass `filter`, with their batch indexes.
    fn get_pending_links(&self, filter: impl Fn(&ValidatedLink) -> bool) -> Vec<(usize, &'a Link)> {
        let is_pending = |&(index, _): &(usize, &Link)| {
            self.outcomes[index].is_none() && filter(self.validated_links[index])
        };
        self.links.iter().enumerate().filter(is_pending).collect()
    }
}
