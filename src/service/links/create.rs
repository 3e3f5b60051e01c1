//! Link creation. A batch of links shares one commit, and each link has its own result.

use foldhash::HashMap;

use super::create_batch::{CreateBatch, build_results};
use super::validation::{CodeSource, is_plain};
use crate::codes;
use crate::codes::ReservedId;
use crate::model::{Link, Owner};
use crate::service::{Error, LinkService, Result, ValidatedLink};
use crate::store::{self, AuditEntry, DatabaseLocation, QueryTimeout, SweepKind};
use crate::webhooks::Topic;

const MAX_CODE_ATTEMPTS: usize = 10;

pub struct CreatedLink {
    pub link: Link,
    /// False if the owner already had this link.
    pub is_new: bool,
}

/// How a batch is inserted into the database.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::service) enum InsertMode {
    /// An interactive request is waiting for the result.
    Request,
    /// An import's bulk load, which fails as a whole if any row collides.
    BulkLoad,
    /// An import that has encountered existing links. Each row gets its own outcome.
    PerRow,
}

impl LinkService {
    /// Stores the `Ok` entries of `validated_links` and returns all results in order. A returned
    /// link is durable. Takes seconds if reachability checks are enabled.
    pub fn create_links<E: From<Error>>(
        &self,
        mut validated_links: Vec<Result<ValidatedLink, E>>,
    ) -> Vec<Result<CreatedLink, E>> {
        self.probe_new_links(&mut validated_links);
        let valid_links: Vec<_> = validated_links.iter().flatten().collect();
        let mut results = self
            .store_validated_links(&valid_links, 0, InsertMode::Request, None)
            .into_iter();
        let to_result = |validated: Result<_, E>| {
            validated.and_then(|_| Ok(results.next().expect("one result per validated link")?))
        };
        validated_links.into_iter().map(to_result).collect()
    }

    /// `collision_count` is the number of times the generated codes of these links have collided so
    /// far. The new links are counted in `bulk_entry`, which requires a mode other than `Request`.
    pub(in crate::service) fn store_validated_links(
        &self,
        validated_links: &[&ValidatedLink],
        collision_count: usize,
        insert_mode: InsertMode,
        bulk_entry: Option<&AuditEntry>,
    ) -> Vec<Result<CreatedLink>> {
        if validated_links.is_empty() {
            return Vec::new();
        }
        let mut results =
            match self.commit_batch(validated_links, collision_count, insert_mode, bulk_entry) {
                Ok(results) => results,
                Err(store::Error::Conflict) if insert_mode == InsertMode::BulkLoad => {
                    return self.store_validated_links(
                        validated_links,
                        collision_count,
                        InsertMode::PerRow,
                        bulk_entry,
                    );
                }
                // Bisect the batch, so that one row rejected by the database does not fail the others.
                Err(store::Error::Rejected(_)) if validated_links.len() > 1 => {
                    let halves = validated_links.chunks(validated_links.len().div_ceil(2));
                    return halves
                        .flat_map(|half| {
                            self.store_validated_links(
                                half,
                                collision_count,
                                insert_mode,
                                bulk_entry,
                            )
                        })
                        .collect();
                }
                Err(error) => {
                    return validated_links
                        .iter()
                        .map(|_| Err(error.clone().into()))
                        .collect();
                }
            };
        let has_collided = |&index: &usize| matches!(results[index], Err(Error::NoFreeCode));
        let collided_indexes: Vec<_> = (0..validated_links.len()).filter(has_collided).collect();
        if self.codes.is_collision_unexpected(collision_count) {
            self.metrics
                .code_collisions
                .inc_by(collided_indexes.len() as u64);
        }
        if collision_count + 1 < MAX_CODE_ATTEMPTS {
            let retry_links: Vec<_> = collided_indexes
                .iter()
                .map(|&index| validated_links[index])
                .collect();
            for (index, result) in collided_indexes.into_iter().zip(self.store_validated_links(
                &retry_links,
                collision_count + 1,
                insert_mode,
                bulk_entry,
            )) {
                results[index] = result;
            }
        } else if !collided_indexes.is_empty() {
            tracing::error!(links = collided_indexes.len(), "{}", Error::NoFreeCode);
            self.metrics
                .codes_exhausted
                .inc_by(collided_indexes.len() as u64);
        }
        results
    }

    /// Returns the results that these links would have if their owners had `extra_link_counts` more
    /// links. Stores nothing, so new links get no id and no generated code.
    pub(in crate::service) fn dry_run_create(
        &self,
        validated_links: &[&ValidatedLink],
        extra_link_counts: &HashMap<Owner, i64>,
    ) -> store::Result<Vec<Result<CreatedLink>>> {
        if validated_links.is_empty() {
            return Ok(Vec::new());
        }
        let to_unsaved_link = |validated: &&ValidatedLink| Link {
            id: -1,
            ..validated.link.clone()
        };
        let links: Vec<_> = validated_links.iter().map(to_unsaved_link).collect();
        let outcomes = self
            .store
            .run_and_roll_back(QueryTimeout::Background, |db| {
                db.prefer_indexes()?;
                db.adjust_link_counts(
                    extra_link_counts
                        .iter()
                        .map(|(owner, &count)| (owner, count)),
                )?;
                let mut batch = self.new_batch(validated_links, &links);
                batch
                    .find_duplicates(db, |validated| validated.code_source != CodeSource::Alias)?;
                batch
                    .check_conflicts_and_quota(db, InsertMode::PerRow)
                    .map(|_| batch.outcomes)
            })?;
        Ok(build_results(links, outcomes))
    }

    fn new_batch<'a>(
        &'a self,
        validated_links: &'a [&'a ValidatedLink],
        links: &'a [Link],
    ) -> CreateBatch<'a> {
        CreateBatch {
            validated_links,
            links,
            codes: &self.codes,
            outcomes: validated_links.iter().map(|_| None).collect(),
        }
    }

    fn commit_batch(
        &self,
        validated_links: &[&ValidatedLink],
        collision_count: usize,
        insert_mode: InsertMode,
        bulk_entry: Option<&AuditEntry>,
    ) -> store::Result<Vec<Result<CreatedLink>>> {
        let ids = self.codes.allocate_ids(validated_links.len())?;
        let links: Vec<_> = validated_links
            .iter()
            .zip(ids)
            .map(|(validated, id)| self.assign_id_and_code(validated, id, collision_count))
            .collect::<store::Result<_>>()?;
        let results = match insert_mode {
            InsertMode::Request if self.needs_only_rows(validated_links) => {
                self.commit_rows(validated_links, links)?
            }
            InsertMode::Request if self.can_insert_optimistically(validated_links) => {
                self.commit_optimistically(validated_links, links)?
            }
            _ => self.commit_transaction(validated_links, links, insert_mode, bulk_entry)?,
        };
        let new_links = list_new_links(&results);
        self.recheck_blocklists(&new_links, insert_mode);
        self.metrics.links_created.inc_by(new_links.len() as u64);
        self.metrics.create_commits.inc();
        Ok(results)
    }

    pub(super) fn recheck_blocklists(&self, new_links: &[&Link], insert_mode: InsertMode) {
        if let Err(error) = self.request_sweep_if_blocked(new_links, insert_mode) {
            tracing::warn!("cannot recheck new links against the blocklists: {error}");
        }
    }

    /// Requests a sweep if a target of `new_links` was blocked between its validation and the
    /// commit, since the sweep for that block may have run before the commit.
    fn request_sweep_if_blocked(
        &self,
        new_links: &[&Link],
        insert_mode: InsertMode,
    ) -> store::Result<()> {
        if insert_mode != InsertMode::Request {
            // An import may run in a command, which does not poll the change log.
            self.follower.catch_up()?;
        }
        let mut urls = new_links.iter().flat_map(|link| link.urls());
        if !urls.any(|url| self.url_filter.find_block(url).is_some()) {
            return Ok(());
        }
        self.store.write(QueryTimeout::Interactive, |db| {
            db.request_sweeps(SweepKind::Blocks)?;
            db.log_block_change().map(drop)
        })
    }

    /// Whether no link needs a domain lock, an owner count, an idempotency key or an event.
    fn needs_no_locks(&self, validated_links: &[&ValidatedLink]) -> bool {
        let needs_no_lock = |validated: &&ValidatedLink| {
            validated.link.domain.host().is_none()
                && validated.idempotency.is_none()
                && validated.link.owner.is_built_in()
        };
        validated_links.iter().all(needs_no_lock)
            && !self.webhooks.has_subscribers(Topic::LinkCreated)
    }

    /// Whether, in addition, no link needs a tag or a change log entry. Their digests make the insert
    /// idempotent.
    fn needs_only_rows(&self, validated_links: &[&ValidatedLink]) -> bool {
        let needs_only_row = |validated: &&ValidatedLink| {
            validated.code_source == CodeSource::Generated
                && is_plain(&validated.link)
                && validated.link.digest.is_some()
        };
        validated_links.iter().all(needs_only_row)
            && !self.codes.must_log_codes()
            && self.needs_no_locks(validated_links)
    }

    /// Whether a conflict of any link can be ruled out by the absence of known keys. SQLite has no
    /// round trips to save.
    fn can_insert_optimistically(&self, validated_links: &[&ValidatedLink]) -> bool {
        matches!(self.store.location(), DatabaseLocation::Postgres(_))
            && !self.codes.can_repeat()
            && (validated_links.iter()).all(|validated| !validated.link.options.ignore_case)
            && self.needs_no_locks(validated_links)
    }

    fn commit_rows(
        &self,
        validated_links: &[&ValidatedLink],
        links: Vec<Link>,
    ) -> store::Result<Vec<Result<CreatedLink>>> {
        let position_before = self.get_log_position();
        let outcomes = self
            .store
            .write_statement(QueryTimeout::Interactive, |db| {
                let mut batch = self.new_batch(validated_links, &links);
                batch.insert_links(db).map(|()| batch.outcomes)
            })?;
        let results = build_results(links, outcomes);
        self.publish_changes(position_before, &[], &list_new_links(&results));
        Ok(results)
    }

    /// Inserts the links that have no conflict with one statement, and the others in a transaction.
    fn commit_optimistically(
        &self,
        validated_links: &[&ValidatedLink],
        links: Vec<Link>,
    ) -> store::Result<Vec<Result<CreatedLink>>> {
        let position_before = self.get_log_position();
        let batch = self.new_batch(validated_links, &links);
        let (_, sorted_links) = batch.sort_pending_links();
        let (shadowed_keys, logged_keys) = (batch.list_shadowed_keys(), batch.list_logged_keys());
        let mut attempt_count = 0;
        let mut insert = self
            .store
            .write_statement(QueryTimeout::Interactive, |db| {
                attempt_count += 1;
                db.insert_and_log_links(&sorted_links, &shadowed_keys, &logged_keys)
            })?;
        if attempt_count > 1 {
            // An earlier attempt may have committed, at an unknown log position.
            let ids = Vec::from_iter(links.iter().map(|link| link.id));
            let stored_ids = self
                .store
                .read(QueryTimeout::Interactive, |db| db.find_stored_ids(&ids))?;
            insert.inserted_ids.extend(stored_ids);
            insert.log_position = None;
            self.follower.catch_up()?;
        }
        let is_inserted = |link: &Link| insert.inserted_ids.contains(&link.id);
        let inserted_links = Vec::from_iter(links.iter().filter(|link| is_inserted(link)));
        match insert.log_position {
            Some(log_position) => self.publish_changes(log_position, &logged_keys, &inserted_links),
            None => self.publish_changes(position_before, &[], &inserted_links),
        }
        let (retried_validated_links, retried_links): (Vec<_>, Vec<_>) =
            (validated_links.iter().zip(&links))
                .filter(|(_, link)| !is_inserted(link))
                .map(|(&validated, link)| (validated, link.clone()))
                .unzip();
        let mut retry_results = self
            .commit_conflicting_links(&retried_validated_links, &retried_links)
            .into_iter();
        let to_result = |link| match is_inserted(&link) {
            true => Ok(CreatedLink { link, is_new: true }),
            false => retry_results.next().expect("one result per retried link"),
        };
        Ok(links.into_iter().map(to_result).collect())
    }

    /// Never fails as a whole, since the other links of the batch are committed.
    fn commit_conflicting_links(
        &self,
        validated_links: &[&ValidatedLink],
        links: &[Link],
    ) -> Vec<Result<CreatedLink>> {
        if links.is_empty() {
            return Vec::new();
        }
        match self.commit_transaction(validated_links, links.to_vec(), InsertMode::Request, None) {
            Ok(results) => results,
            Err(store::Error::Rejected(_)) if links.len() > 1 => {
                let half_size = links.len().div_ceil(2);
                (validated_links
                    .chunks(half_size)
                    .zip(links.chunks(half_size)))
                .flat_map(|(validated_links, links)| {
                    self.commit_conflicting_links(validated_links, links)
                })
                .collect()
            }
            Err(error) => links.iter().map(|_| Err(error.clone().into())).collect(),
        }
    }

    fn commit_transaction(
        &self,
        validated_links: &[&ValidatedLink],
        links: Vec<Link>,
        insert_mode: InsertMode,
        bulk_entry: Option<&AuditEntry>,
    ) -> store::Result<Vec<Result<CreatedLink>>> {
        let position_before = self.get_log_position();
        let timeout = if insert_mode == InsertMode::Request {
            QueryTimeout::Interactive
        } else {
            QueryTimeout::Background
        };
        let (outcomes, affected_keys, log_position) = self.store.write(timeout, |db| {
            let mut batch = self.new_batch(validated_links, &links);
            let affected_keys = batch.store_links(db, insert_mode)?;
            if let Some(entry) = bulk_entry {
                db.write_bulk_entry(
                    entry,
                    batch
                        .outcomes
                        .iter()
                        .filter(|outcome| outcome.is_none())
                        .count(),
                )?;
            }
            // An import migrates existing links, so it emits no creation events.
            if insert_mode == InsertMode::Request {
                let new_links = links
                    .iter()
                    .zip(&batch.outcomes)
                    .filter(|(_, outcome)| outcome.is_none());
                self.emit_link_events(
                    db,
                    Topic::LinkCreated,
                    new_links.map(|(link, _)| (link, ())),
                )?;
            }
            let log_position = (!affected_keys.is_empty())
                .then(|| db.log_link_changes(&affected_keys))
                .transpose()?;
            Ok::<_, store::Error>((batch.outcomes, affected_keys, log_position))
        })?;
        let results = build_results(links, outcomes);
        self.publish_changes(
            log_position.unwrap_or(position_before),
            &affected_keys,
            &list_new_links(&results),
        );
        Ok(results)
    }

    fn assign_id_and_code(
        &self,
        validated: &ValidatedLink,
        id: ReservedId,
        collision_count: usize,
    ) -> store::Result<Link> {
        let mut link = Link {
            id: id.id,
            ..validated.link.clone()
        };
        match validated.code_source {
            CodeSource::Alias => {}
            CodeSource::Generated => {
                link.code = self.codes.generate_code(&link, &id, collision_count)?
            }
            CodeSource::Random { length } => link.code = codes::generate_random_code(length),
        }
        Ok(link)
    }
}

fn list_new_links(results: &[Result<CreatedLink>]) -> Vec<&Link> {
    let created_links = results.iter().flatten().filter(|created| created.is_new);
    created_links.map(|created| &created.link).collect()
}
