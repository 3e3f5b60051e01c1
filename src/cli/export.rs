//! `carom export`.

use std::io::{self, BufWriter, IsTerminal, Write};

use indicatif::{ProgressBar, ProgressStyle};
use ureq::http::Method;

use super::CommandResult;
use super::api_client::ApiClient;
use super::backend_args::{BackendArgs, build_database_only_error};
use super::import::to_command_error;
use super::output::EscapedText;
use crate::auth::Principal;
use crate::model::Owner;
use crate::service::import_export::{Export, ExportFormat, ExportSelection, dump};

/// Write links and their click totals to standard output
#[derive(clap::Args)]
#[group(id = "export")]
#[command(after_help = "Examples:
  carom export > links.jsonl
  carom export --format csv --tag spring > spring.csv
  carom export --all --data-dir carom-data | carom import - --database postgres://db/carom")]
pub struct Args {
    #[arg(long, default_value = "jsonl")]
    format: ExportFormat,

    /// Only links with this tag
    #[arg(long)]
    tag: Option<String>,

    /// Only this owner's links
    #[arg(long)]
    owner: Option<Owner>,

    /// Only the links on this registered domain, or on "default"
    #[arg(long, value_name = "HOST")]
    domain: Option<String>,

    /// Export the whole installation, including secrets, for import into an empty SQLite or
    /// Postgres database
    #[arg(long, conflicts_with_all = ["format", "tag", "owner", "domain"])]
    all: bool,

    #[command(flatten)]
    backend: BackendArgs,
}

pub fn run(args: &Args) -> CommandResult {
    let (mut writer, progress): (Box<dyn Write>, _) = match io::stdout().is_terminal() {
        true => (Box::new(TerminalWriter(Vec::new())), ProgressBar::hidden()),
        false => (
            Box::new(BufWriter::with_capacity(64 << 10, io::stdout())),
            ProgressBar::no_length(),
        ),
    };
    progress.set_style(ProgressStyle::with_template("{human_pos} rows")?);
    let write_result = match args.backend.connect_to_server()? {
        Some(client) => export_from_server(args, &client, &mut writer, &progress),
        None => export_from_database(args, &mut writer, &progress),
    };
    progress.finish_and_clear();
    write_result
}

fn export_from_database(
    args: &Args,
    writer: &mut dyn Write,
    progress: &ProgressBar,
) -> CommandResult {
    let services = args.backend.database.open_without_policy(false)?;
    let write_result = if args.all {
        super::backup::restrict_stdout_permissions()?;
        dump::write_dump(&services, writer, || progress.inc(1))
    } else {
        let selection = ExportSelection {
            owner: args.owner.as_ref(),
            tag: args.tag.as_deref(),
            domain: args.domain.as_deref(),
        };
        let export = Export::new(&services, &Principal::ADMIN, selection, args.format)?;
        export.write_to(writer, |count| progress.inc(count))
    };
    write_result.map_err(to_command_error)
}

fn export_from_server(
    args: &Args,
    client: &ApiClient,
    writer: &mut dyn Write,
    progress: &ProgressBar,
) -> CommandResult {
    if args.all {
        return Err(build_database_only_error("--all"));
    }
    let call = (client.build_call(Method::GET, &["export"]))
        .with_enum_param("format", Some(args.format))
        .with_param("tag", args.tag.as_ref())
        .with_param("domain", args.domain.as_ref())
        .with_param("owner", args.owner.as_ref().map(Owner::as_str));
    let count_rows =
        |chunk: &[u8]| progress.inc(chunk.iter().filter(|&&byte| byte == b'\n').count() as u64);
    call.send()?.copy_body(writer, count_rows)
}

/// Writes to stdout line by line, with control characters escaped.
struct TerminalWriter(Vec<u8>);

impl Write for TerminalWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for chunk in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.0.extend(chunk);
            if self.0.pop_if(|byte| *byte == b'\n').is_some() {
                EscapedText::line(String::from_utf8_lossy(&self.0)).print()?;
                self.0.clear();
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}
