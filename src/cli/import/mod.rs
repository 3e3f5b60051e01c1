//! `carom import`.

mod output_files;

use std::error::Error;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;

use indicatif::{ProgressBar, ProgressStyle};
use ureq::http::Method;

use self::output_files::{OutputFiles, is_dash};
use super::CommandResult;
use super::api_client::ApiClient;
use super::backend_args::{BackendArgs, build_database_only_error};
use super::error::{IncompleteImportError, UsageError};
use super::output::{EscapedText, OutputArgs, print_to_stderr};
use crate::auth::Principal;
use crate::http_client;
use crate::management::get_max_body_bytes;
use crate::model::Owner;
use crate::service::Services;
use crate::service::import_export::{
    self, ColumnAssignment, DateOrder, FileLayout, Format, Import, ImportFindings, ImportOptions,
    ImportRemark, ImportReport, ImportSinks, ImportSummary, Interface, ProductClient,
    RejectsWriter, SourceProduct, dump,
};
use crate::text_input::quote_input;

/// Number of bytes of piped input that are scanned before the import starts.
const MAX_PREFIX_BYTES: u64 = 4 << 20;
const PRODUCT_KEY_VARIABLE: &str = "CAROM_IMPORT_KEY";
const DRY_RUN_SUFFIX: &str = " (a dry run: nothing was stored)";

/// Import links from a file, keeping their codes, dates, tags and click totals
#[derive(clap::Args)]
#[group(id = "import")]
#[command(after_help = "Examples:
  carom import shlink.csv --dry-run
  carom import recipients.csv --output with-links.csv --rejects rejects.csv
  carom import sheet.csv --column Website=url --column Short=code
  CAROM_IMPORT_KEY=... carom import --from shlink https://s.example.com
  gunzip -c links.jsonl.gz | carom import -

Running an import again is safe: it adds only what is missing.
The exit code is 6 if some rows were not imported, or the file is one page of a longer list.")]
pub struct Args {
    /// The file, or - for standard input; with --from, the product's URL
    file: PathBuf,

    /// Read the links from this product's API, with the key in CAROM_IMPORT_KEY
    #[arg(
        long,
        env = "CAROM_IMPORT_FROM",
        hide_env_values = true,
        value_name = "PRODUCT"
    )]
    from: Option<SourceProduct>,

    /// Read the column NAME as FIELD: url, code, another field of a link, or ignore; repeatable
    #[arg(long, value_name = "NAME=FIELD")]
    column: Vec<ColumnAssignment>,

    /// Add this tag to every link; repeatable
    #[arg(long, value_delimiter = ',')]
    tag: Vec<String>,

    /// The input format [default: detected from the file's first lines]
    #[arg(long)]
    format: Option<Format>,

    /// Validate every row without storing anything
    #[arg(long)]
    dry_run: bool,

    /// Write the input rows to this file, with shortUrl added; - is standard output
    #[arg(id = "output_file", long = "output", value_name = "FILE")]
    output: Option<PathBuf>,

    /// Write rejected rows to this file, so that they can be fixed and imported again
    #[arg(long, value_name = "FILE")]
    rejects: Option<PathBuf>,

    /// Overwrite existing links whose codes are in the file
    #[arg(long)]
    overwrite: bool,

    /// For a row without a code or options, reuse the owner's existing link to the same URL
    #[arg(long)]
    dedupe: bool,

    /// Assign every link to this owner [default: the owner in the file, or admin]
    #[arg(long)]
    owner: Option<Owner>,

    /// Create every link on this registered domain, or on "default"
    #[arg(long, value_name = "HOST")]
    domain: Option<String>,

    /// Day and month order of an ambiguous date such as 01/02/2030
    #[arg(long, value_name = "ORDER")]
    dates: Option<DateOrder>,

    #[command(flatten)]
    summary_output: OutputArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

/// An open input whose first bytes, `prefix`, have been read from `file`.
struct Input {
    file: File,
    prefix: Vec<u8>,
    layout: FileLayout,
    options: ImportOptions,
    /// What the download of `--from` found.
    findings: ImportFindings,
}

pub fn run(args: &Args) -> CommandResult {
    let to_read_error = |error| build_read_error(args, error);
    let mut findings = ImportFindings::default();
    let file = match args.from {
        Some(product) => Ok(download_links(args, product, &mut findings)?),
        None if is_dash(&args.file) => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        None => File::open(&args.file),
    }
    .map_err(to_read_error)?;
    let mut prefix = Vec::new();
    ((&file).take(MAX_PREFIX_BYTES).read_to_end(&mut prefix)).map_err(to_read_error)?;
    let options = ImportOptions {
        format: args.from.map(|_| Format::Jsonl).or(args.format),
        columns: args.column.clone(),
        dry_run: args.dry_run,
        overwrite: args.overwrite,
        dedupe: args.dedupe,
        owner: args.owner.clone(),
        domain: args.domain.clone(),
        date_order: args.dates,
        tags: args.tag.clone(),
        probes_targets: true,
        interface: Interface::CommandLine,
    };
    let input = Input {
        layout: FileLayout::detect_format(&prefix, &options).map_err(to_command_error)?,
        file,
        prefix,
        options,
        findings,
    };
    match args.backend.connect_to_server()? {
        Some(client) => import_through_server(args, &client, input),
        None => import_into_database(args, input),
    }
}

/// Downloads every page to a temporary file first, so that a failed request stores nothing.
fn download_links(
    args: &Args,
    product: SourceProduct,
    findings: &mut ImportFindings,
) -> CommandResult<File> {
    let url = http_client::parse_endpoint_url(&args.file.to_string_lossy())
        .map_err(|reason| UsageError(format!("the argument of --from {reason}")))?;
    let key = std::env::var(PRODUCT_KEY_VARIABLE).ok();
    let key = super::get_non_blank(&key).ok_or_else(|| {
        UsageError(format!(
            "--from needs the product's API key in {PRODUCT_KEY_VARIABLE}"
        ))
    })?;
    let mut file = tempfile::tempfile()?;
    let client = ProductClient::new(product, url, key.to_owned());
    *findings = client.download_links(&mut BufWriter::new(&file))?;
    file.rewind()?;
    Ok(file)
}

fn import_through_server(args: &Args, client: &ApiClient, input: Input) -> CommandResult {
    let Input {
        file,
        prefix,
        layout,
        options,
        mut findings,
    } = input;
    if layout.format == Format::All {
        return Err(build_database_only_error("a file from export --all"));
    }
    let (mut body, max_bytes) = (prefix, get_max_body_bytes(&Principal::ADMIN));
    let read_result = (&file).take(max_bytes as u64 + 1).read_to_end(&mut body);
    read_result.map_err(|error| build_read_error(args, error))?;
    if body.len() > max_bytes {
        let message = format!(
            "the file exceeds the API's limit of {} MiB: split it, or import it with --database or --data-dir instead of --server",
            max_bytes >> 20
        );
        return Err(UsageError(message).into());
    }
    let output_files = OutputFiles::open(args.output.as_deref(), args.rejects.as_deref(), &file)?;
    let join_list = |entries: Vec<String>| (!entries.is_empty()).then(|| entries.join(","));
    let call = (client.build_call(Method::POST, &["import"]))
        .with_enum_param("format", options.format)
        .with_param(
            "columns",
            join_list(options.columns.iter().map(ToString::to_string).collect()),
        )
        .with_param("tag", join_list(options.tags))
        .with_param("dryRun", Some(args.dry_run))
        .with_param("overwrite", Some(args.overwrite))
        .with_param("dedupe", Some(args.dedupe))
        .with_param("output", Some(args.output.is_some()))
        .with_param("owner", args.owner.as_ref().map(Owner::as_str))
        .with_param("domain", args.domain.as_ref())
        .with_enum_param("dates", args.dates);
    let report: ImportReport = call.send_file(&body)?.read_json()?;
    report.remarks.iter().for_each(print_remark);
    let listed_count = report
        .remarks
        .iter()
        .filter(|remark| remark.rejected)
        .count() as u64;
    if listed_count < report.summary.rejected {
        print_to_stderr("the API does not list every rejected row: --rejects writes all of them");
    }
    let write_result = write_report_rows(report.decode_files()?, &layout, output_files);
    findings.merge(report.findings);
    let import_result = write_result.map(|()| findings);
    report_summary(
        args,
        report.summary,
        import_result.map_err(import_export::Error::Write),
    )
}

fn write_report_rows(
    [output_rows, rejected_rows]: [Option<Vec<u8>>; 2],
    layout: &FileLayout,
    output_files: OutputFiles,
) -> io::Result<()> {
    let [output, rejects] = output_files.truncate_files()?;
    for (writer, rows) in [(output, output_rows), (rejects, rejected_rows)] {
        match (writer, rows) {
            (Some(mut writer), Some(rows)) => {
                writer.write_all(&rows).and_then(|()| writer.flush())?
            }
            (Some(writer), None) => RejectsWriter::new(layout, writer, None).finish()?,
            (None, _) => {}
        }
    }
    Ok(())
}

fn import_into_database(args: &Args, input: Input) -> CommandResult {
    let Input {
        mut file,
        prefix,
        layout,
        options,
        findings,
    } = input;
    let prefix = &prefix[..];
    let services = args.backend.database.open_service(true)?;
    let size_bytes = Some(file.metadata()?)
        .filter(|metadata| metadata.is_file())
        .map(|metadata| metadata.len());
    let progress = create_progress_bar(size_bytes)?;
    if layout.format == Format::All {
        let load_result = load_full_dump(args, &services, progress.wrap_read(prefix.chain(file)));
        progress.finish_and_clear();
        return load_result;
    }
    let mut import =
        Import::new(&services, &Principal::ADMIN, &options, &layout).map_err(to_command_error)?;
    if size_bytes.is_some() {
        let resume_offset = file.stream_position()?;
        (import.prescan_input(prefix.chain(&file), true)).map_err(to_command_error)?;
        file.seek(io::SeekFrom::Start(resume_offset))?;
    } else {
        let is_complete = prefix.len() < MAX_PREFIX_BYTES as usize;
        let last_newline_index = prefix
            .iter()
            .rposition(|&byte| byte == b'\n')
            .filter(|_| !is_complete);
        let lines = &prefix[..last_newline_index.unwrap_or(prefix.len())];
        (import.prescan_input(lines, is_complete)).map_err(to_command_error)?;
    }
    let [mut output, mut rejects] =
        OutputFiles::open(args.output.as_deref(), args.rejects.as_deref(), &file)?
            .truncate_files()?;
    let mut summary = ImportSummary::default();
    let sinks = ImportSinks {
        output: output.as_mut().map(|writer| writer as _),
        rejects: rejects.as_mut().map(|writer| writer as _),
        on_remark: &mut |remark| progress.suspend(|| print_remark(&remark)),
        summary: &mut summary,
    };
    let import_result = import.run(progress.wrap_read(prefix.chain(file)), sinks);
    progress.finish_and_clear();
    let merge_findings = |mut import_findings: ImportFindings| {
        import_findings.merge(findings);
        import_findings
    };
    report_summary(args, summary, import_result.map(merge_findings))
}

fn build_read_error(args: &Args, error: io::Error) -> UsageError {
    UsageError(format!("cannot read {}: {error}", args.file.display()))
}

fn print_findings(findings: &ImportFindings) {
    if !findings.unused_columns.is_empty() {
        let names =
            Vec::from_iter(findings.unused_columns.iter().map(|name| quote_input(name))).join(", ");
        print_to_stderr(format_args!("columns that are not imported: {names}"));
    }
    for note in &findings.notes {
        print_to_stderr(format_args!("note: {note}"));
    }
}

fn print_remark(remark: &ImportRemark) {
    let ImportRemark { line, reason, .. } = remark;
    let label = if remark.rejected { "" } else { "note: " };
    print_to_stderr(format_args!("line {line}: {label}{reason}"));
}

fn report_summary(
    args: &Args,
    summary: ImportSummary,
    import_result: import_export::Result<ImportFindings>,
) -> CommandResult {
    #[derive(serde::Serialize)]
    struct Report<'a> {
        #[serde(flatten)]
        summary: ImportSummary,
        #[serde(flatten)]
        findings: Option<&'a ImportFindings>,
    }
    let findings = import_result
        .as_ref()
        .ok()
        .inspect(|findings| print_findings(findings));
    let ImportSummary {
        created,
        existing,
        overwritten,
        rejected,
    } = summary;
    let suffix = if args.dry_run { DRY_RUN_SUFFIX } else { "" };
    let text = format!(
        "{created} created, {existing} there already, {overwritten} overwritten, {rejected} rejected{suffix}"
    );
    if import_result.is_ok() && created + existing + overwritten + rejected == 0 {
        print_to_stderr("the file contains no rows");
    }
    let is_stdout_in_use = [&args.output, &args.rejects]
        .into_iter()
        .flatten()
        .any(|path| is_dash(path));
    match is_stdout_in_use || import_result.is_err() {
        true => print_to_stderr(text),
        // A write error is ignored, so that the exit code reports the import even if stdout is
        // closed.
        false => drop(
            args.summary_output
                .print(&Report { summary, findings }, || EscapedText::line(text)),
        ),
    }
    match import_result {
        // Unlike in an export, a broken pipe is an error here: the import is incomplete.
        Err(error @ import_export::Error::Write(_)) => Err(error.into()),
        Err(error) => Err(to_command_error(error)),
        Ok(findings) if rejected > 0 || findings.partial => Err(IncompleteImportError.into()),
        Ok(_) => Ok(()),
    }
}

fn load_full_dump(args: &Args, services: &Services, input: impl Read) -> CommandResult {
    let flags = [
        ("--output", args.output.is_some()),
        ("--rejects", args.rejects.is_some()),
        ("--overwrite", args.overwrite),
        ("--owner", args.owner.is_some()),
        ("--domain", args.domain.is_some()),
        ("--column", !args.column.is_empty()),
        ("--tag", !args.tag.is_empty()),
    ];
    if let Some((flag, _)) = flags.into_iter().find(|&(_, is_set)| is_set) {
        return Err(UsageError(format!("{flag} cannot go with a file from export --all")).into());
    }
    let row_count = dump::load_dump(services, input, args.dry_run).map_err(to_command_error)?;
    let suffix = match args.dry_run {
        true => DRY_RUN_SUFFIX,
        false => " loaded: restart any node that uses this database",
    };
    let format_text = || EscapedText::line(format_args!("{row_count} rows{suffix}"));
    Ok(args
        .summary_output
        .print(&serde_json::json!({ "rows": row_count }), format_text)?)
}

/// Creates a progress bar, which is drawn only on a terminal.
fn create_progress_bar(size_bytes: Option<u64>) -> CommandResult<ProgressBar> {
    let (bar, template) = match size_bytes {
        Some(size_bytes) => (
            ProgressBar::new(size_bytes),
            "{wide_bar} {percent}%, {eta} left",
        ),
        None => (ProgressBar::no_length(), "{bytes} read"),
    };
    Ok(bar.with_style(ProgressStyle::with_template(template)?))
}

/// Returns the underlying error, whose type determines the exit code.
pub fn to_command_error(error: import_export::Error) -> Box<dyn Error> {
    match error {
        import_export::Error::Service(error) => error.into(),
        import_export::Error::Write(error) => error.into(),
        import_export::Error::ProductApi(_) => error.into(),
        import_export::Error::File(_)
        | import_export::Error::UnknownColumns { .. }
        | import_export::Error::Read(_) => UsageError(error.to_string()).into(),
    }
}
