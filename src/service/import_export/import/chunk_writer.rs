//! Stores each chunk of an import, and reports its rows.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::io::Write;
use std::mem;

use crossbeam::channel::Sender;
use foldhash::quality::FixedState;

use super::validation::{get_chain_keys, resolve_chain_targets, validate_imported_link};
use super::{ImportOptions, ImportRemark, ImportSinks, ImportSummary, PendingRow};
use crate::auth::Principal;
use crate::model::Title;
use crate::service::import_export::reader::FileLayout;
use crate::service::import_export::row_writer::{OutputWriter, RejectsWriter};
use crate::service::import_export::{DateOrder, Error, Result, quote_input};
use crate::service::{
    self, ImportOutcome, ImportedLink, Importer, PassThrough, Services, StoredImport, ValidatedLink,
};

/// Rows that target a short link defined later in the file are deferred to the end of the import.
const MAX_DEFERRED_ROWS: usize = 20_000;
const MAX_DEFERRED_BYTES: usize = 8 << 20;
/// The maximum length of a chain of rows that target one another.
const MAX_CHAIN_ROWS: usize = 32;
/// Bounds memory use, because a short row may resolve to a URL of the maximum length.
const CHAIN_BATCH_SIZE: usize = 500;
const UNRESOLVED_CHAIN_MESSAGE: &str = "url is a short link of this installation that leads nowhere, or back to \
                        itself, or is not a plain redirect of yours";

/// The import state of one link of a row.
pub enum LinkImportState {
    Ready(Box<(ImportedLink, ValidatedLink)>),
    /// The target is a short link whose final URL is not resolved yet.
    Chained(Box<ImportedLink>),
    Stored(ImportOutcome, String),
    Rejected(String),
}

impl LinkImportState {
    pub fn from_imported_link(
        services: &Services,
        principal: &Principal,
        imported: ImportedLink,
    ) -> Self {
        match validate_imported_link(services, principal, &imported) {
            Ok(validated) => Self::Ready(Box::new((imported, validated))),
            Err(_) if !get_chain_keys(services, &imported).is_empty() => {
                Self::Chained(imported.into())
            }
            Err(error) => Self::Rejected(format_rejection(&error, &imported)),
        }
    }
}

pub struct ChunkWriter<'a, 's> {
    services: &'a Services,
    principal: &'a Principal,
    options: &'a ImportOptions,
    output: Option<OutputWriter<'a, &'s mut dyn Write>>,
    rejects: Option<RejectsWriter<'a, &'s mut dyn Write>>,
    on_remark: &'s mut dyn FnMut(ImportRemark),
    summary: &'s mut ImportSummary,
    importer: Importer<'a>,
    deferred_rows: Vec<PendingRow>,
    /// Sends values to another thread to be dropped. Freeing them here would leave the database
    /// idle.
    drop_sender: Sender<Box<dyn Send>>,
    /// The file's links by key hash. Used in a dry run and when overwriting, where the database
    /// cannot tell which links came from this import.
    seen_links: BTreeMap<u64, SeenLink>,
    /// A valid target, used as the placeholder final URL of chains in a dry run.
    placeholder_target: Option<String>,
}

struct SeenLink {
    /// A hash of its code, target, labels and expiry.
    content_hash: u32,
    pass_through: PassThrough,
}

impl<'a, 's> ChunkWriter<'a, 's> {
    pub fn new(
        services: &'a Services,
        principal: &'a Principal,
        options: &'a ImportOptions,
        (layout, date_order): (&'a FileLayout, Option<DateOrder>),
        sinks: ImportSinks<'s>,
        drop_sender: Sender<Box<dyn Send>>,
    ) -> Result<Self> {
        let output = sinks.output.map(|writer| OutputWriter::new(layout, writer));
        Ok(Self {
            importer: Importer::new(services, principal, options),
            deferred_rows: Vec::new(),
            seen_links: BTreeMap::new(),
            placeholder_target: None,
            services,
            principal,
            options,
            output: output.transpose().map_err(Error::Write)?,
            rejects: (sinks.rejects).map(|writer| RejectsWriter::new(layout, writer, date_order)),
            on_remark: sinks.on_remark,
            summary: sinks.summary,
            drop_sender,
        })
    }

    pub fn write_chunk(&mut self, (mut chunk, is_last): (Vec<PendingRow>, bool)) -> Result<()> {
        self.store_with_chains(&mut chunk)?;
        let mut deferred_bytes: usize = self.deferred_rows.iter().map(|row| row.text.len()).sum();
        let mut reported_rows = Vec::with_capacity(chunk.len());
        for row in chunk {
            let is_chained = row
                .link_states
                .iter()
                .any(|state| matches!(state, LinkImportState::Chained(_)));
            let has_capacity =
                self.deferred_rows.len() < MAX_DEFERRED_ROWS && deferred_bytes < MAX_DEFERRED_BYTES;
            // A single-chunk file keeps its row order: no later row could resolve its chains.
            if is_chained && has_capacity && !(is_last && self.deferred_rows.is_empty()) {
                deferred_bytes += row.text.len();
                self.deferred_rows.push(row);
            } else {
                self.report_row(&row)?;
                reported_rows.push(row);
            }
        }
        drop(self.drop_sender.send(Box::new(reported_rows)));
        Ok(())
    }

    pub fn finish(mut self) -> Result<ImportSummary> {
        let mut deferred_rows = mem::take(&mut self.deferred_rows);
        self.store_with_chains(&mut deferred_rows)?;
        deferred_rows
            .iter()
            .try_for_each(|row| self.report_row(row))?;
        (self.output.map_or(Ok(()), OutputWriter::finish))
            .and(self.rejects.map_or(Ok(()), RejectsWriter::finish))
            .map_err(Error::Write)?;
        self.importer.finish()?;
        Ok(*self.summary)
    }

    fn store_with_chains(&mut self, rows: &mut [PendingRow]) -> Result<()> {
        let mut link_states: Vec<_> = rows
            .iter_mut()
            .flat_map(|row| &mut row.link_states)
            .collect();
        self.store_ready_links(&mut link_states)?;
        for _ in 0..MAX_CHAIN_ROWS {
            link_states.retain(|state| matches!(state, LinkImportState::Chained(_)));
            let mut has_resolved_any = false;
            for batch in link_states.chunks_mut(CHAIN_BATCH_SIZE) {
                has_resolved_any |= self.resolve_chains(batch)?;
                self.store_ready_links(batch)?;
            }
            if !has_resolved_any {
                break;
            }
        }
        Ok(())
    }

    /// Returns whether any chain was resolved.
    fn resolve_chains(&self, link_states: &mut [&mut LinkImportState]) -> Result<bool> {
        let imported_links = link_states.iter().filter_map(|state| match state {
            LinkImportState::Chained(imported) => Some(&**imported),
            _ => None,
        });
        let final_urls = resolve_chain_targets(
            self.services,
            self.principal,
            &imported_links.collect::<Vec<_>>(),
        )?;
        let chained_states = link_states
            .iter_mut()
            .filter(|state| matches!(state, LinkImportState::Chained(_)));
        let mut has_resolved_any = false;
        for (state, final_url) in chained_states.zip(final_urls) {
            let LinkImportState::Chained(imported) = &**state else {
                continue;
            };
            let keys = get_chain_keys(self.services, imported);
            let final_url = match keys
                .iter()
                .find_map(|key| self.seen_links.get(&compute_hash(key)))
            {
                // A dry run has not stored the final link. Any valid target lets it validate the
                // other fields.
                Some(seen_link) if self.options.dry_run => (final_url
                    .or_else(|| self.placeholder_target.clone()))
                .filter(|_| seen_link.pass_through.allows_target(imported)),
                _ => final_url,
            };
            if let Some(url) = final_url {
                let mut imported = ImportedLink::clone(imported);
                imported.fields.url = Some(Some(url));
                **state =
                    LinkImportState::from_imported_link(self.services, self.principal, imported);
                has_resolved_any = true;
            }
        }
        Ok(has_resolved_any)
    }

    fn store_ready_links(&mut self, link_states: &mut [&mut LinkImportState]) -> Result<()> {
        if self.options.probes_targets {
            self.reject_unreachable_targets(link_states);
        }
        let (mut ready_indexes, mut ready_items) = (Vec::new(), Vec::new());
        for (index, state) in link_states.iter_mut().enumerate() {
            let LinkImportState::Ready(item) = &**state else {
                continue;
            };
            match self.check_duplicate(item) {
                Err(error) => {
                    **state = LinkImportState::Rejected(format_rejection(&error, &item.0))
                }
                Ok(is_repeat) => ready_indexes.push((index, is_repeat)),
            }
        }
        for &(index, _) in &ready_indexes {
            if let LinkImportState::Ready(item) = &*link_states[index] {
                ready_items.push((&item.0, &item.1));
            }
        }
        let outcomes = self.importer.import_links(&ready_items)?;
        let mut replaced_states = Vec::with_capacity(ready_indexes.len());
        for ((index, is_repeat), outcome) in ready_indexes.into_iter().zip(&outcomes) {
            let LinkImportState::Ready(item) = &*link_states[index] else {
                continue;
            };
            let identity_hash = self.compute_identity_hash(item).filter(|_| !is_repeat);
            let new_state = match outcome {
                Ok(StoredImport {
                    link,
                    outcome: import_outcome,
                }) => {
                    if let Some(seen_link) = identity_hash
                        .and_then(|identity_hash| self.seen_links.get_mut(&identity_hash))
                    {
                        seen_link.pass_through = PassThrough::from_link(link);
                        if seen_link.pass_through != PassThrough::Never {
                            self.placeholder_target
                                .get_or_insert_with(|| link.target.as_str().into());
                        }
                    }
                    let needs_short_url = self.output.is_some() && !link.code.as_str().is_empty();
                    let short_url =
                        needs_short_url.then(|| self.services.targets.build_short_url(link));
                    let import_outcome = match import_outcome {
                        ImportOutcome::Created if is_repeat && self.options.dry_run => {
                            ImportOutcome::Existing
                        }
                        &import_outcome => import_outcome,
                    };
                    LinkImportState::Stored(import_outcome, short_url.unwrap_or_default())
                }
                Err(error) => {
                    identity_hash.and_then(|identity_hash| self.seen_links.remove(&identity_hash));
                    LinkImportState::Rejected(format_rejection(error, &item.0))
                }
            };
            replaced_states.push(mem::replace(link_states[index], new_state));
        }
        drop(self.drop_sender.send(Box::new((replaced_states, outcomes))));
        Ok(())
    }

    fn reject_unreachable_targets(&self, link_states: &mut [&mut LinkImportState]) {
        let links = link_states.iter().filter_map(|state| match state {
            LinkImportState::Ready(item) => Some(&item.1.link),
            _ => None,
        });
        let Some(probe_results) = self.services.links.probe_imported_links(links) else {
            return;
        };
        for state in link_states {
            if let LinkImportState::Ready(item) = &**state
                && let Err(error) = probe_results.check_link(&item.1.link, false)
            {
                **state = LinkImportState::Rejected(error.to_string());
            }
        }
    }

    /// Returns the hash by which a later duplicate row is detected, if duplicates must be tracked.
    fn compute_identity_hash(
        &self,
        (_, ValidatedLink { link, .. }): &(ImportedLink, ValidatedLink),
    ) -> Option<u64> {
        if !self.options.dry_run && !self.options.overwrite {
            None
        } else if link.code.as_str().is_empty() {
            link.is_reusable().then(|| compute_hash(&link.digest))
        } else {
            Some(compute_hash(
                &link.case_folded_key().unwrap_or_else(|| link.key()),
            ))
        }
    }

    /// Returns whether an earlier row is the same link. Rejects a row that reuses a code for
    /// another link.
    fn check_duplicate(&mut self, item: &(ImportedLink, ValidatedLink)) -> service::Result<bool> {
        let Some(identity_hash) = self.compute_identity_hash(item) else {
            return Ok(false);
        };
        let link = &item.1.link;
        let labels = (link.title.as_ref().map(Title::as_str), link.tags.as_slice());
        let content_hash =
            compute_hash(&(&link.code, link.target.as_str(), labels, link.expires_at)) as u32;
        if let Some(earlier) = self.seen_links.get(&identity_hash) {
            let conflict = || service::Error::invalid_field("alias", "is in an earlier row too");
            return (earlier.content_hash == content_hash)
                .ok_or_else(conflict)
                .map(|()| true);
        }
        let seen_link = SeenLink {
            content_hash,
            pass_through: PassThrough::Never,
        };
        self.seen_links.insert(identity_hash, seen_link);
        Ok(false)
    }

    fn report_row(&mut self, row: &PendingRow) -> Result<()> {
        let Self {
            output,
            rejects,
            on_remark,
            summary,
            ..
        } = self;
        let mut emit_remark = |rejected, reason: &str| {
            on_remark(ImportRemark {
                line: row.line,
                rejected,
                reason: reason.to_owned(),
            });
        };
        let (mut rejection, mut first_url, mut is_changed) = (None, None, false);
        for state in &row.link_states {
            match state {
                LinkImportState::Stored(import_outcome, short_url) => {
                    *match import_outcome {
                        ImportOutcome::Created => &mut summary.created,
                        ImportOutcome::Existing => &mut summary.existing,
                        ImportOutcome::Overwritten => &mut summary.overwritten,
                    } += 1;
                    is_changed |= *import_outcome != ImportOutcome::Existing;
                    first_url.get_or_insert(&**short_url);
                }
                LinkImportState::Rejected(reason) => rejection = rejection.or(Some(&**reason)),
                LinkImportState::Ready(_) | LinkImportState::Chained(_) => {
                    rejection = rejection.or(Some(UNRESOLVED_CHAIN_MESSAGE))
                }
            }
        }
        for warning in row.warnings.iter().filter(|_| is_changed) {
            emit_remark(false, warning);
        }
        if let Some(reason) = rejection {
            summary.rejected += 1;
            emit_remark(true, reason);
            if let Some(writer) = rejects {
                (writer.write_row(&row.text, row.document.as_deref())).map_err(Error::Write)?;
            }
        }
        output.as_mut().map_or(Ok(()), |writer| {
            let short_url = first_url.unwrap_or_default();
            (writer.write_row(&row.text, row.padding, short_url)).map_err(Error::Write)
        })
    }
}

fn compute_hash(value: &impl std::hash::Hash) -> u64 {
    FixedState::default().hash_one(value)
}

/// Returns the API's error message, with "alias" replaced by the code.
fn format_rejection(error: &service::Error, imported: &ImportedLink) -> String {
    let text = error.to_string();
    match text
        .strip_prefix("alias ")
        .zip(imported.fields.alias.as_ref())
    {
        Some((suffix, code)) => format!("the code {} {suffix}", quote_input(code)),
        None => text,
    }
}
