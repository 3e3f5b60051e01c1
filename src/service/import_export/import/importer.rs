//! Stores the links of an import. An existing link is unchanged, unless overwriting was requested
//! and the principal is allowed to edit it.

use foldhash::{HashMap, HashSet};

use super::ImportOptions;
use super::differences::find_differing_field;
use crate::auth::Principal;
use crate::clicks;
use crate::model::{ClickTotals, Link, LinkId, LinkKey, LinkState, Millis, Owner, Tags, now_ms};
use crate::service::field_table::Column;
use crate::service::import_export::interface::{Interface, Remedy};
use crate::service::links::create::InsertMode;
use crate::service::{
    CodeSource, CreatedLink, Error, ImportedLink, NewDomain, Result, Services, ValidatedLink,
    require_visible,
};
use crate::store::{self, AuditEntry, QueryTimeout};

const OVERWRITES_PER_COMMIT: usize = 1_000;
/// After this many new links, the query planner's statistics are stale and must be refreshed.
const ANALYZE_THRESHOLD_LINKS: usize = 10_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ImportOutcome {
    Created,
    Existing,
    Overwritten,
}

pub struct StoredImport {
    /// In a dry run, a new link has no id and no generated code.
    pub link: Link,
    pub outcome: ImportOutcome,
}

/// Writes the links of one import to the database.
pub struct Importer<'a> {
    services: &'a Services,
    principal: &'a Principal,
    is_dry_run: bool,
    should_overwrite: bool,
    added_tags: Vec<String>,
    interface: Interface,
    /// Whether the database had links before this import. `None` until the first chunk.
    had_links: Option<bool>,
    /// A failed bulk load is wasted work, so one is attempted only while chunks contain only new
    /// links.
    insert_mode: InsertMode,
    /// The number of links created so far, per owner.
    created_counts: HashMap<Owner, i64>,
    /// Counts the created and overwritten links.
    audit_entry: AuditEntry,
}

type ImportItem<'a> = (&'a ImportedLink, &'a ValidatedLink);

impl<'a> Importer<'a> {
    pub fn new(services: &'a Services, principal: &'a Principal, options: &ImportOptions) -> Self {
        Self {
            services,
            principal,
            audit_entry: principal.build_bulk_entry("import", principal.owner.as_str()),
            is_dry_run: options.dry_run,
            should_overwrite: options.overwrite,
            added_tags: options
                .tags
                .iter()
                .map(|tag| tag.trim().to_owned())
                .collect(),
            interface: options.interface,
            had_links: None,
            insert_mode: InsertMode::BulkLoad,
            created_counts: HashMap::default(),
        }
    }

    /// Returns each link's result, in order. An outer error is a database error and aborts the
    /// import.
    pub fn import_links(&mut self, items: &[ImportItem]) -> Result<Vec<Result<StoredImport>>> {
        let reformatted_links = self.find_reformatted_rows(items)?;
        let mut validated_links: Vec<_> = items.iter().map(|&(_, validated)| validated).collect();
        for (index, validated) in &reformatted_links {
            validated_links[*index] = validated;
        }
        self.register_domains(&validated_links)?;
        let mut create_results = self.create_links(&validated_links)?;
        // An alias whose URL digest matches an existing link keeps its own code: retry it without
        // the digest.
        let is_duplicate_alias = |&index: &usize| {
            validated_links[index].code_source == CodeSource::Alias
                && create_results[index]
                    .as_ref()
                    .is_ok_and(|result| !result.is_new)
        };
        let duplicate_indexes: Vec<_> = (0..validated_links.len())
            .filter(is_duplicate_alias)
            .collect();
        let mut retry_links: Vec<_> = duplicate_indexes
            .iter()
            .map(|&index| validated_links[index].clone())
            .collect();
        retry_links
            .iter_mut()
            .for_each(|validated| validated.link.digest = None);
        for (index, result) in duplicate_indexes
            .into_iter()
            .zip(self.create_links(&Vec::from_iter(&retry_links))?)
        {
            create_results[index] = result;
        }
        let get_existing_key = |(index, result): (usize, &Result<CreatedLink>)| match result {
            Err(Error::AliasTaken) => Some((index, validated_links[index].link.key())),
            // A link that is reused for its URL does not belong to the row.
            Ok(CreatedLink {
                link,
                is_new: false,
            }) if !link.is_reusable() => Some((index, link.key())),
            _ => None,
        };
        let existing_keys = Vec::from_iter(
            create_results
                .iter()
                .enumerate()
                .filter_map(get_existing_key),
        );
        let to_stored_import = |CreatedLink { link, is_new }| StoredImport {
            link,
            outcome: if is_new {
                ImportOutcome::Created
            } else {
                ImportOutcome::Existing
            },
        };
        let mut results: Vec<_> = create_results
            .into_iter()
            .map(|result| result.map(to_stored_import))
            .collect();
        for batch in existing_keys.chunks(OVERWRITES_PER_COMMIT) {
            let (items, keys): (Vec<_>, Vec<_>) = (batch
                .iter()
                .map(|(index, key)| (items[*index], key.clone())))
            .unzip();
            for ((index, _), result) in batch
                .iter()
                .zip(self.resolve_existing_links(&items, &keys)?)
            {
                results[*index] = result;
            }
        }
        Ok(results)
    }

    pub fn finish(self) -> Result<()> {
        if !self.is_dry_run
            && self.created_counts.values().sum::<i64>() as usize >= ANALYZE_THRESHOLD_LINKS
        {
            self.services
                .store
                .read(QueryTimeout::Maintenance, |db| db.analyze_link_tables())?;
        }
        Ok(())
    }

    /// Finds the rows without a code that are stored under an alternate identity. Returns the index
    /// of each, and its link with the stored digest.
    fn find_reformatted_rows(
        &mut self,
        items: &[ImportItem],
    ) -> Result<Vec<(usize, ValidatedLink)>> {
        let store = &self.services.store;
        if self.had_links.is_none() {
            let links = store.read(QueryTimeout::Background, |db| {
                db.list_links_after((Millis::MIN, -1), (None, None), 1, 1)
            })?;
            self.had_links = Some(!links.is_empty());
        }
        let mut candidates = Vec::new();
        for (index, (imported, validated)) in items.iter().enumerate() {
            if self.had_links == Some(true)
                && !imported.alternate_identities.is_empty()
                && !validated.link.is_reusable()
            {
                let alternates = (imported.alternate_identities.iter())
                    .map(|&identity| imported.compute_row_digest(&validated.link, identity));
                let digests = validated.link.digest.into_iter().chain(alternates);
                candidates.extend(digests.map(|digest| (index, digest)));
            }
        }
        if candidates.is_empty() {
            return Ok(Vec::new());
        }
        let stored_links = store.read(QueryTimeout::Background, |db| {
            db.find_links_by_digests(candidates.iter().map(|(_, digest)| digest))
        })?;
        candidates.retain(|(_, digest)| stored_links.contains_key(digest));
        candidates.dedup_by_key(|(index, _)| *index);
        let apply_digest = |(index, digest): (usize, _)| {
            let mut validated = items[index].1.clone();
            validated.link.digest = Some(digest);
            (index, validated)
        };
        Ok(candidates.into_iter().map(apply_digest).collect())
    }

    fn register_domains(&self, validated_links: &[&ValidatedLink]) -> Result<()> {
        let hosts: HashSet<_> = validated_links
            .iter()
            .filter_map(|validated| validated.link.domain.host())
            .collect();
        let is_new = |host: &&str| self.services.targets.resolve_domain(Some(host)).is_err();
        for host in hosts
            .into_iter()
            .filter(is_new)
            .filter(|_| !self.is_dry_run)
        {
            let request = NewDomain {
                host: host.to_owned(),
                ..NewDomain::default()
            };
            match self.services.domains.add_domain(self.principal, &request) {
                Ok(_) | Err(Error::Conflict(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn create_links(
        &mut self,
        validated_links: &[&ValidatedLink],
    ) -> Result<Vec<Result<CreatedLink>>> {
        let links = &self.services.links;
        let results = match self.is_dry_run {
            true => links.dry_run_create(validated_links, &self.created_counts)?,
            false => links.store_validated_links(
                validated_links,
                0,
                self.insert_mode,
                Some(&self.audit_entry),
            ),
        };
        if !results.is_empty() {
            let is_new =
                |result: &Result<CreatedLink>| result.as_ref().is_ok_and(|result| result.is_new);
            self.insert_mode = if results.iter().all(is_new) {
                InsertMode::BulkLoad
            } else {
                InsertMode::PerRow
            };
        }
        for result in &results {
            match result {
                Ok(CreatedLink { link, is_new: true }) => {
                    match self.created_counts.get_mut(&link.owner) {
                        Some(count) => *count += 1,
                        None => drop(self.created_counts.insert(link.owner.clone(), 1)),
                    }
                }
                Err(Error::Store(error)) if !matches!(error, store::Error::Rejected(_)) => {
                    return Err(error.clone().into());
                }
                _ => {}
            }
        }
        Ok(results)
    }

    /// Handles rows for which `keys` are taken: by the same link, by a link to overwrite, or by a
    /// conflicting one.
    fn resolve_existing_links<'i>(
        &self,
        items: &[ImportItem<'i>],
        keys: &[LinkKey],
    ) -> Result<Vec<Result<StoredImport>>> {
        let existing_links = self.services.links.load_links_by_keys(keys)?;
        let stored_clicks = self.load_click_counts(items, &existing_links)?;
        let (mut changes, mut target_totals) = (HashMap::default(), HashMap::default());
        let resolve_conflict = |(&(imported, validated), key): (&ImportItem<'i>, &LinkKey)| {
            let link = require_visible(self.principal, existing_links.get(key).cloned()).ok();
            let link = link.filter(|existing| {
                imported
                    .owner
                    .as_ref()
                    .is_none_or(|owner| *owner == existing.owner)
            });
            let mut link = link.ok_or(Error::AliasTaken)?;
            let has_more_clicks = stored_clicks
                .get(&link.id)
                .is_some_and(|&clicks| imported.totals.clicks > clicks);
            if !self.should_overwrite {
                let field =
                    find_differing_field(imported, (&validated.link, &link), &self.added_tags);
                if let Some(field) = field.or(has_more_clicks.then_some("clicks")) {
                    return Err(self.build_difference_error(imported, &link, field));
                }
            }
            let mut outcome = ImportOutcome::Existing;
            if self.should_overwrite {
                if has_more_clicks {
                    target_totals.insert(link.id, imported.totals);
                    outcome = ImportOutcome::Overwritten;
                }
                let new = self.apply_overwrite((imported, validated), link.clone())?;
                if new != link {
                    changes.insert(link.id, ((imported, validated), key.clone()));
                    (link, outcome) = (new, ImportOutcome::Overwritten);
                }
            }
            Ok(StoredImport { link, outcome })
        };
        let mut results: Vec<_> = items.iter().zip(keys).map(resolve_conflict).collect();

        if !self.is_dry_run {
            let ids: Vec<_> = changes.keys().copied().collect();
            for (id, error) in self.overwrite_links(&ids, &changes)? {
                target_totals.remove(&id);
                let link_results = results
                    .iter_mut()
                    .filter(|result| result.as_ref().is_ok_and(|result| result.link.id == id));
                link_results.for_each(|result| *result = Err(error.clone()));
            }
            self.raise_click_totals(target_totals)?;
        }
        Ok(results)
    }

    /// Returns the click count of each link, unless no row has clicks to compare it with.
    fn load_click_counts(
        &self,
        items: &[ImportItem],
        links: &HashMap<LinkKey, Link>,
    ) -> store::Result<HashMap<LinkId, u64>> {
        if items
            .iter()
            .all(|(imported, _)| imported.totals.clicks == 0)
        {
            return Ok(HashMap::default());
        }
        let mut ids = Vec::from_iter(links.values().map(|link| link.id));
        ids.sort_unstable();
        let totals = (self.services.store).read_snapshot(QueryTimeout::Background, |db| {
            clicks::get_link_totals(db, &ids)
        })?;
        Ok(ids
            .into_iter()
            .zip(totals.iter().map(|totals| totals.clicks))
            .collect())
    }

    fn build_difference_error(&self, imported: &ImportedLink, link: &Link, field: &str) -> Error {
        let difference = match field {
            "target" => "with another target".to_owned(),
            field => format!("that differs in {field}"),
        };
        let control = self.interface.describe_remedy(Remedy::Overwrite);
        let reason = format!("a link {difference}, which {control} would change");
        match imported.fields.alias {
            Some(_) => Error::invalid_field("alias", format!("is taken by {reason}")),
            None => Error::Conflict(format!("the row was imported as {}, {reason}", link.key())),
        }
    }

    /// Like an edit, changes only the fields that the row contains.
    fn apply_overwrite(&self, (imported, validated): ImportItem, mut link: Link) -> Result<Link> {
        let keeps_tags =
            !self.added_tags.is_empty() && !imported.present_columns.contains(Column::Tags);
        let merged_tags = keeps_tags.then(|| [link.tags.as_slice(), &self.added_tags].concat());
        if validated.link.options.password.is_some() {
            link.options
                .password
                .clone_from(&validated.link.options.password);
        }
        self.services
            .links
            .apply_fields(self.principal, &imported.fields, &mut link, now_ms())?;
        if let Some(tags) = merged_tags {
            link.tags = Tags::parse(&tags).map_err(|error| Error::invalid_field("tags", error))?;
        }
        imported.apply_import_attributes(&mut link).map(|()| link)
    }

    /// Returns the ids of the links that could not be updated, with their errors.
    fn overwrite_links(
        &self,
        ids: &[LinkId],
        changes: &HashMap<LinkId, (ImportItem, LinkKey)>,
    ) -> Result<Vec<(LinkId, Error)>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let result = self.services.links.commit_link_updates(|db| {
            let mut old = db.lock_links(ids)?;
            // It may have been deleted, moved or transferred since it was read.
            old.retain(|existing| {
                existing.state != LinkState::Deleted
                    && existing.key() == changes[&existing.id].1
                    && (self.principal.owner_scope()).is_none_or(|owner| existing.owner == *owner)
            });
            if old.len() < ids.len() {
                return Err(Error::AliasTaken);
            }
            self.services.links.update_locked_links(
                db,
                &self.principal.actor,
                &self.audit_entry,
                old,
                |link| {
                    self.apply_overwrite(changes[&link.id].0, link.clone())
                        .map(|new| *link = new)
                },
            )
        });
        match (result, ids) {
            (Ok(_), _) => Ok(Vec::new()),
            (Err(error @ Error::Store(_)), _) => Err(error),
            (Err(error), &[id]) => Ok(vec![(id, error)]),
            (Err(_), _) => {
                let (first_half, second_half) = ids.split_at(ids.len() / 2);
                let mut failures = self.overwrite_links(first_half, changes)?;
                failures.extend(self.overwrite_links(second_half, changes)?);
                Ok(failures)
            }
        }
    }

    /// Raises each link's click totals to those in the file, so that a repeated import counts no
    /// click twice.
    fn raise_click_totals(&self, mut totals: HashMap<LinkId, ClickTotals>) -> store::Result<()> {
        totals.retain(|_, totals| totals.clicks > 0);
        if totals.is_empty() {
            return Ok(());
        }
        let ids: Vec<_> = totals.keys().copied().collect();
        self.services.store.write(QueryTimeout::Background, |db| {
            db.lock_aggregation()?;
            let compute_deficit = |(&id, current): (&LinkId, ClickTotals)| {
                let mut deficit = totals[&id];
                deficit.clicks = deficit.clicks.saturating_sub(current.clicks);
                deficit.bots = (deficit.bots.saturating_sub(current.bots)).min(deficit.clicks);
                (id, deficit)
            };
            let current_totals = ids.iter().zip(clicks::get_link_totals(db, &ids)?);
            let deficits: Vec<_> = current_totals.map(compute_deficit).collect();
            clicks::record_imported_clicks(db, &deficits)
        })
    }
}
