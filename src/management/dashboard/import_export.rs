//! Import from an uploaded file, and export to a download.

use askama::Template;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::context::{HandlerResult, PageContext};
use super::format::{capitalize, format_count};
use super::page::PageError;
use crate::management::form::Form;
use crate::model::Owner;
use crate::server::message::Problem;
use crate::service::Error;
use crate::service::import_export::{
    self, ColumnAssignment, Export, ExportSelection, ImportFindings, ImportOptions, ImportRemark,
    Interface, UploadResult, WrittenFile,
};

const MAX_REMARKS: usize = 200;
const MAX_COLUMN_CHOICES: usize = 100;
const FORMAT_OPTIONS: [(&str, &str); 17] = [
    ("", "Detect it"),
    ("csv", "CSV or TSV: carom, Bitly, Shlink, YOURLS"),
    ("dub", "Dub"),
    ("cloudflare", "Cloudflare bulk redirects"),
    ("jsonl", "JSON Lines"),
    ("json", "JSON: Bitly, Chhoto, Kutt, Shlink, Sink, YOURLS"),
    ("sql", "MySQL dump: YOURLS"),
    ("urls", "One URL a line"),
    ("nginx", "nginx map or configuration"),
    ("netlify", "Netlify _redirects"),
    ("cloudflare-pages", "Cloudflare Pages _redirects"),
    ("apache", "Apache or .htaccess"),
    ("haproxy", "HAProxy map"),
    ("vercel", "vercel.json"),
    ("vercel-csv", "Vercel bulk redirects"),
    ("wordpress", "WordPress Redirection"),
    ("redirects", "Old and new URLs"),
];
const DATE_ORDER_OPTIONS: [(&str, &str); 3] = [
    ("", "Detect their order"),
    ("dmy", "Day first"),
    ("mdy", "Month first"),
];

#[derive(Template)]
#[template(
    path = "import_export.html",
    config = "src/management/dashboard/askama.toml"
)]
struct ImportExportPage<'a> {
    context: &'a PageContext<'a>,
    form: &'a Form,
    outcome: Option<ImportResult>,
    /// The name of each column in the picker, and its chosen field.
    column_choices: Vec<(String, &'static str)>,
    error: Option<&'a PageError>,
}

struct ImportResult {
    heading: &'static str,
    summary_stats: [(&'static str, String); 4],
    findings: ImportFindings,
    /// The rejected rows first.
    remarks: Vec<ImportRemark>,
    has_more: bool,
    downloads: Vec<Download>,
}

struct Download {
    label: &'static str,
    file_name: String,
    base64: String,
}

pub(super) fn show_import_export_page(context: &PageContext) -> HandlerResult {
    render_import_export_page(context, &Form::default(), None, Vec::new(), None)
}

pub(super) fn import_links(context: &PageContext) -> HandlerResult {
    let (form, file) = context.parse_upload()?;
    let (outcome, column_names, error) = match import_upload(context, &form, &file) {
        Ok(result) => {
            let names = result.findings.unused_columns.clone();
            (
                Some(ImportResult::new(result, form.has_field("dryRun"))),
                names,
                None,
            )
        }
        Err(import_export::Error::Service(error)) => (None, Vec::new(), Some(error.into())),
        Err(error) => {
            let problem = Problem::new(400, None, &error.to_string());
            match error {
                import_export::Error::UnknownColumns { names, .. } => {
                    (None, names, Some(problem.into()))
                }
                _ => (None, Vec::new(), Some(problem.into())),
            }
        }
    };
    render_import_export_page(context, &form, outcome, column_names, error.as_ref())
}

pub(super) fn export_links(context: &PageContext) -> HandlerResult {
    let query = &context.query;
    let (owner, tag) = (parse_owner(query)?, query.get_trimmed("tag"));
    let format = query.parse_variant("format")?.unwrap_or_default();
    let export = Export::new(
        context.services,
        &context.principal,
        ExportSelection {
            owner: owner.as_ref(),
            tag: tag.as_deref(),
            domain: query.get_trimmed("domain").as_deref(),
        },
        format,
    )?;
    Ok(export.with_bom().into_response()?)
}

fn parse_owner(form: &Form) -> Result<Option<Owner>, Error> {
    let owner = form.get_trimmed("owner").map(|name| name.parse());
    (owner.transpose()).map_err(|error| Error::invalid_field("owner", error))
}

fn parse_column_assignments(form: &Form) -> Result<Vec<ColumnAssignment>, Error> {
    let assignments: Result<_, String> = form.get_all("column").map(str::parse).collect();
    assignments.map_err(|reason| Error::invalid_field("column", reason))
}

fn import_upload(
    context: &PageContext,
    form: &Form,
    file: &[u8],
) -> import_export::Result<UploadResult> {
    let tags = form.get("tag").split(',').map(str::trim);
    let options = ImportOptions {
        format: form.parse_variant("format")?,
        columns: parse_column_assignments(form)?,
        dry_run: form.has_field("dryRun"),
        overwrite: form.has_field("overwrite"),
        dedupe: form.has_field("dedupe"),
        owner: parse_owner(form)?,
        domain: form.get_trimmed("domain"),
        date_order: form.parse_variant("dates")?,
        tags: tags
            .filter(|tag| !tag.is_empty())
            .map(String::from)
            .collect(),
        probes_targets: false,
        interface: Interface::Dashboard,
    };
    let requester = (&context.principal, context.request.client_ip);
    import_export::import_upload(
        context.services,
        requester,
        file,
        &options,
        !options.dry_run,
    )
}

/// The column picker lists the columns that `form` assigns, then the others of `column_names`.
fn render_import_export_page(
    context: &PageContext,
    form: &Form,
    outcome: Option<ImportResult>,
    mut column_names: Vec<String>,
    error: Option<&PageError>,
) -> HandlerResult {
    let assignments = parse_column_assignments(form).unwrap_or_default();
    column_names.retain(|name| {
        !assignments
            .iter()
            .any(|assignment| assignment.matches_name(name))
    });
    let column_choices = (assignments.into_iter())
        .map(|assignment| (assignment.name, assignment.field_name))
        .chain(column_names.into_iter().map(|name| (name, "")));
    let page = ImportExportPage {
        column_choices: column_choices.take(MAX_COLUMN_CHOICES).collect(),
        context,
        form,
        outcome,
        error,
    };
    context.render_page("Import and export", error, &page)
}

impl ImportResult {
    fn new(result: UploadResult, is_dry_run: bool) -> Self {
        let UploadResult {
            summary,
            mut findings,
            mut remarks,
            output,
            rejects,
        } = result;
        let has_more = remarks.len() > MAX_REMARKS;
        remarks.sort_by_key(|remark| !remark.rejected);
        remarks.truncate(MAX_REMARKS);
        // A note may start with a host or a product's name, whose letter case must stay.
        for note in findings
            .notes
            .iter_mut()
            .filter(|note| note.starts_with("the ") || note.starts_with("a "))
        {
            *note = capitalize(note);
        }
        let link_count = summary.created + summary.existing + summary.overwritten;
        let downloads = [
            (
                "Download the rows with their short URLs",
                "rows-with-short-urls",
                output.filter(|_| link_count > 0),
            ),
            ("Download the rejected rows", "rejected-rows", rejects),
        ];
        let build_download = |(label, name, file): (_, &str, Option<WrittenFile>)| {
            file.map(|WrittenFile { bytes, extension }| Download {
                label,
                file_name: format!("{name}.{extension}"),
                base64: BASE64_STANDARD.encode(bytes),
            })
        };
        Self {
            heading: match (link_count, summary.rejected) {
                (0, 0) => "The file has no links: nothing was imported",
                _ if is_dry_run => "Dry run: nothing was stored",
                (0, _) => "Every row was rejected: nothing was imported",
                _ if findings.partial => "The file is only a part of the list",
                (_, 0) => "The import is done",
                _ => "The import is done, except for the rejected rows",
            },
            summary_stats: [
                ("New", format_count(summary.created)),
                ("There already", format_count(summary.existing)),
                ("Overwritten", format_count(summary.overwritten)),
                ("Rejected", format_count(summary.rejected)),
            ],
            downloads: downloads.into_iter().filter_map(build_download).collect(),
            findings,
            remarks,
            has_more,
        }
    }
}
