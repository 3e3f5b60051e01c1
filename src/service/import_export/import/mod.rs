//! The import pipeline: one thread reads and validates rows while another stores the previous
//! chunk.

mod chunk_writer;
mod differences;
pub(in crate::service) mod importer;
pub(super) mod row_identity;
pub(in crate::service) mod validation;

use std::borrow::Cow;
use std::io::{Read, Write};
use std::sync::Arc;
use std::thread;

use crossbeam::channel;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use self::chunk_writer::{ChunkWriter, LinkImportState};
use self::row_identity::OccurrenceCounter;
use super::interface::{Interface, Remedy};
use super::reader::{Column, ColumnAssignment, FileLayout, Format, Row, Survey};
use super::row_conversion::{ConversionError, RowConverter, get_plaintext_password};
use super::{DateOrder, Error, ImportFindings, Result, quote_input};
use crate::auth::Principal;
use crate::model::{Owner, Role, Tags};
use crate::service::{self, Services};

/// A chunk is one transaction, so this bounds how long other writers can wait for it.
const MAX_CHUNK_LINKS: usize = 5_000;
const MAX_CHUNK_BYTES: usize = 2 << 20;

#[derive(Clone, Default)]
pub struct ImportOptions {
    /// `None` detects the format.
    pub format: Option<Format>,
    pub columns: Vec<ColumnAssignment>,
    /// Checks every row, against the database too, and stores nothing.
    pub dry_run: bool,
    /// Overwrites existing links whose codes are in the file.
    pub overwrite: bool,
    /// For a plain row without a code, reuses the owner's existing link with the same URL.
    pub dedupe: bool,
    /// Overrides the owner of every link in the file.
    pub owner: Option<Owner>,
    /// Overrides the domain of every link in the file: a registered host, or `default`.
    pub domain: Option<String>,
    pub date_order: Option<DateOrder>,
    /// Added to the tags of every link in the file.
    pub tags: Vec<String>,
    /// Probes every target, if the link policy has a prober. This is too slow for an HTTP request.
    pub probes_targets: bool,
    pub interface: Interface,
}

/// `rejected` counts rows, and the other fields count links.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = ImportSummary)]
pub struct ImportSummary {
    pub created: u64,
    /// Links that already existed.
    pub existing: u64,
    pub overwritten: u64,
    pub rejected: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = ImportRemark)]
pub struct ImportRemark {
    pub line: u64,
    /// False for a row that was imported with a warning.
    pub rejected: bool,
    pub reason: String,
}

pub struct ImportSinks<'a> {
    /// Receives every row, with its short URL.
    pub output: Option<&'a mut dyn Write>,
    /// Receives the rejected rows, in a format that can be imported again.
    pub rejects: Option<&'a mut dyn Write>,
    pub on_remark: &'a mut dyn FnMut(ImportRemark),
    /// Accurate even if the import stops with an error.
    pub summary: &'a mut ImportSummary,
}

/// The counts collected by a prescan.
#[derive(Default)]
pub struct PrescanCounts {
    pub link_count: u64,
    pub password_count: u64,
}

pub struct Import<'a> {
    services: &'a Services,
    principal: &'a Principal,
    options: &'a ImportOptions,
    layout: &'a FileLayout,
    converter: RowConverter<'a>,
    /// Whether the rows are a website's redirects, some of which may need a redirect map.
    is_redirect_list: bool,
}

/// A row that has been read and not yet reported.
struct PendingRow {
    line: u64,
    text: Vec<u8>,
    padding: isize,
    document: Option<Arc<[u8]>>,
    warnings: Vec<Cow<'static, str>>,
    link_states: Vec<LinkImportState>,
}

impl<'a> Import<'a> {
    pub fn new(
        services: &'a Services,
        principal: &'a Principal,
        options: &'a ImportOptions,
        layout: &'a FileLayout,
    ) -> Result<Self> {
        service::require_role(principal, Role::Write)?;
        service::scope_to_owner(principal, options.owner.as_ref())?;
        Tags::parse(&options.tags).map_err(|error| service::Error::invalid_field("tag", error))?;
        Ok(Self {
            converter: RowConverter::new(services, principal, options, layout.date_order)?,
            is_redirect_list: layout.format.to_map_format().is_some(),
            services,
            principal,
            options,
            layout,
        })
    }

    /// Reads ahead, so that an ambiguous file is rejected before any of it is imported. For a pipe,
    /// only the start can be read twice, and `is_complete_input` is false.
    pub fn prescan_input(
        &mut self,
        input: impl Read,
        is_complete_input: bool,
    ) -> Result<PrescanCounts> {
        let (mut counts, mut is_ambiguous) = (PrescanCounts::default(), false);
        let mut survey = Survey::new(self.options);
        let read_result = self.layout.for_each_row(input, &mut survey, &mut |row| {
            let Ok(cells) = &row.cells else { return Ok(()) };
            let prescan_result = self.converter.prescan_row(row.line, cells);
            let link_count = prescan_result.inspect_err(|_| is_ambiguous = true)?;
            counts.link_count += link_count;
            counts.password_count += get_plaintext_password(cells).map_or(0, |_| link_count);
            Ok(())
        });
        match read_result {
            Err(Error::UnknownColumns { message, mut names }) => {
                let unused_names = survey.findings.unused_columns.into_iter();
                names.extend(Vec::from_iter(
                    unused_names.filter(|name| !names.contains(name)),
                ));
                return Err(Error::UnknownColumns { message, names });
            }
            // The start of a file may end in the middle of a row.
            Err(error) if is_complete_input || is_ambiguous => return Err(error),
            _ => {}
        }
        if let Some(assignment) = survey.unmatched_assignments.first() {
            let name = quote_input(&assignment.name);
            return Err(Error::File(format!("the file has no column {name}")));
        }
        self.converter.finish_prescan().map(|()| counts)
    }

    /// After an error, committed chunks stay stored, and repeating the import processes the
    /// remaining rows.
    pub fn run(mut self, input: impl Read + Send, sinks: ImportSinks) -> Result<ImportFindings> {
        let ((sender, chunks), (drop_sender, drop_receiver)) =
            (channel::bounded(0), channel::bounded(2));
        let mut chunk_writer = ChunkWriter::new(
            self.services,
            self.principal,
            self.options,
            (self.layout, self.converter.get_date_order()),
            sinks,
            drop_sender,
        )?;
        let (mut findings, summary) = thread::scope(|scope| {
            scope.spawn(move || drop_receiver.into_iter().for_each(drop));
            let import = &mut self;
            let reader =
                scope.spawn(move || import.read_chunks(input, |chunk| sender.send(chunk).is_ok()));
            chunks
                .into_iter()
                .try_for_each(|chunk| chunk_writer.write_chunk(chunk))?;
            let summary = chunk_writer.finish()?;
            let findings = reader.join().expect("the import reader thread panicked")?;
            Ok::<_, Error>((findings, summary))
        })?;
        if self.is_redirect_list && summary.rejected > 0 {
            findings.add_note(&format!(
                "a list with patterns, query parameters, relative targets or status 410 needs a \
                 redirect map, not links: {}",
                self.options
                    .interface
                    .describe_remedy(Remedy::ApplyRedirectMap)
            ));
        }
        findings.merge(self.converter.into_findings());
        Ok(findings)
    }

    /// `send_chunk` receives a chunk and whether it is the last. It returns false once the receiver
    /// is gone.
    fn read_chunks(
        &mut self,
        input: impl Read,
        send_chunk: impl Fn((Vec<PendingRow>, bool)) -> bool,
    ) -> Result<ImportFindings> {
        let (mut chunk, mut link_count, mut byte_count) = (Vec::new(), 0, 0);
        let mut occurrences = OccurrenceCounter::default();
        let mut survey = Survey::new(self.options);
        let read_result = self.layout.for_each_row(input, &mut survey, &mut |row| {
            let pending_row = self.build_pending_row(row, &mut occurrences)?;
            link_count += pending_row.link_states.len();
            byte_count += pending_row.link_states.len() * pending_row.text.len();
            chunk.push(pending_row);
            if link_count >= MAX_CHUNK_LINKS || byte_count >= MAX_CHUNK_BYTES {
                (link_count, byte_count) = (0, 0);
                if !send_chunk((std::mem::take(&mut chunk), false)) {
                    return Err(Error::Write(std::io::ErrorKind::BrokenPipe.into()));
                }
            }
            Ok(())
        });
        send_chunk((chunk, true));
        read_result.map(|()| survey.findings)
    }

    fn build_pending_row(
        &mut self,
        row: Row,
        occurrences: &mut OccurrenceCounter,
    ) -> Result<PendingRow> {
        let cells = row
            .cells
            .as_ref()
            .map_err(|reason| ConversionError::Row(reason.clone()));
        if let Ok(cells) = cells {
            self.converter.check_code_column(row.line, cells)?;
            self.is_redirect_list |=
                (cells.get(Column::ShortUrl)).is_some_and(|text| text.starts_with('/'));
        }
        let (link_states, warnings) =
            match cells.and_then(|cells| self.converter.convert_row(cells)) {
                Err(ConversionError::File(reason)) => return Err(Error::at_line(row.line, reason)),
                Err(ConversionError::Row(reason)) => {
                    (vec![LinkImportState::Rejected(reason)], Vec::new())
                }
                Ok((mut imported_links, warnings)) => {
                    if let [imported] = &mut imported_links[..]
                        && imported.fields.alias.is_none()
                    {
                        let date_order = self.converter.get_date_order();
                        (imported.row_identity, imported.alternate_identities) = occurrences
                            .identify_row(self.layout.compute_fingerprints(&row, date_order));
                        imported.fields.dedupe.get_or_insert(self.options.dedupe);
                    }
                    let validate = |imported| {
                        LinkImportState::from_imported_link(self.services, self.principal, imported)
                    };
                    (imported_links.into_iter().map(validate).collect(), warnings)
                }
            };
        Ok(PendingRow {
            line: row.line,
            text: row.text.to_vec(),
            padding: row.padding,
            document: row.document.cloned(),
            warnings,
            link_states,
        })
    }
}
