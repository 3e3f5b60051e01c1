//! `carom redirects`: the flags of each subcommand, and what it calls.

mod backend;
mod check;
mod format;

use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::json;

use self::backend::MapBackend;
use super::CommandResult;
use super::backend_args::BackendArgs;
use super::error::UsageError;
use super::output::{EscapedText, OutputArgs, print_to_stderr};
use crate::redirect_map::formats::MapFormat;
use crate::redirect_map::limits::MAX_MAP_BYTES;
use crate::service::redirect_maps::{
    ApplyOptions, ApplyOutcome, ApplyReport, Precondition, RollbackOptions,
};
use crate::service::{MAX_PAGE_ITEMS, Pagination};

/// Apply, check, show and roll back a domain's redirect map
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a file the domain's whole map, and register the domain if necessary
    #[command(
        after_help = "Example:\n  carom redirects apply _redirects --domain old.example.com --dry-run"
    )]
    Apply {
        #[command(flatten)]
        file: FileArgs,
        #[command(flatten)]
        change: ChangeArgs,
        /// Validate the file and print the diff, and change nothing
        #[arg(long)]
        dry_run: bool,
        /// Omit the rules that have errors, and apply the others
        #[arg(long)]
        skip_invalid: bool,
    },

    /// Report a file's invalid and unreachable rules, loops and chains; needs no database
    #[command(after_help = "Example:\n  carom redirects check _redirects --expect expected.csv")]
    Check(check::Args),

    /// List the rules of a domain's map
    #[command(
        after_help = "Example:\n  carom redirects show --domain old.example.com --search /blog"
    )]
    Show {
        /// The domain name
        #[arg(long, value_name = "HOST")]
        domain: String,
        /// Only rules whose source or target contains this text
        #[arg(long, value_name = "TEXT")]
        search: Option<String>,
        /// The number of rules to list [default: 50]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_PAGE_ITEMS)))]
        limit: Option<u32>,
        /// Continue where a previous page ended
        #[arg(long, allow_hyphen_values = true)]
        cursor: Option<String>,
    },

    /// List the stored versions of a domain's map
    #[command(after_help = "Example:\n  carom redirects versions --domain old.example.com")]
    Versions {
        /// The domain name
        #[arg(long, value_name = "HOST")]
        domain: String,
    },

    /// Activate the previous version, or a given one
    #[command(after_help = "Example:\n  carom redirects rollback --domain old.example.com --to 3")]
    Rollback {
        #[command(flatten)]
        change: ChangeArgs,
        /// The version to activate [default: the one that the active version replaced]
        #[arg(long, value_name = "N", env = "CAROM_REDIRECTS_ROLLBACK_TO")]
        to: Option<i64>,
    },

    /// Stop serving a domain's map; its versions are kept for a rollback
    #[command(after_help = "Example:\n  carom redirects remove --domain old.example.com")]
    Remove(ChangeArgs),

    /// Show which rule or link responds to a URL, and with what
    #[command(
        after_help = "Example:\n  carom redirects explain https://old.example.com/blog/post?id=4"
    )]
    Explain {
        /// The URL that a visitor requests
        url: String,
    },
}

#[derive(clap::Args)]
struct FileArgs {
    /// The redirect list, or - for standard input
    file: PathBuf,
    /// The file's format [default: detected from its content]
    #[arg(long, env = "CAROM_REDIRECTS_FORMAT")]
    format: Option<MapFormat>,
    /// The status of a rule that specifies none [default: that of the format, usually 301]
    #[arg(long, env = "CAROM_REDIRECTS_STATUS")]
    status: Option<u16>,
}

#[derive(clap::Args)]
struct ChangeArgs {
    /// The domain name
    #[arg(long, value_name = "HOST")]
    domain: String,
    /// Fail unless this version is active; 0 means that the domain has no map
    #[arg(long, value_name = "N")]
    if_version: Option<i64>,
}

pub fn run(
    Args {
        action,
        output,
        backend,
    }: Args,
) -> CommandResult {
    let database = &backend.database;
    // Only a change of the rules needs the blocklists, and only `apply` initializes a database.
    let open_backend = |needs_policy, may_initialize| {
        CommandResult::Ok(match backend.connect_to_server()? {
            Some(client) => MapBackend::Server(client.into()),
            None if needs_policy => {
                MapBackend::Database(database.open_service(may_initialize)?.redirect_maps.into())
            }
            None => MapBackend::Database(
                database
                    .open_without_policy(may_initialize)?
                    .redirect_maps
                    .into(),
            ),
        })
    };
    match action {
        Action::Apply {
            file,
            change,
            dry_run,
            skip_invalid,
        } => {
            let options = ApplyOptions {
                format: file.format,
                default_status: file.status,
                dry_run,
                skip_invalid,
                precondition: change.get_precondition(),
            };
            let contents = read_file(&file.file)?;
            print_report(
                &output,
                &open_backend(true, !dry_run)?.apply_file(&change.domain, &contents, &options)?,
            )
        }
        Action::Check(args) => check::run(&args, &database.parse_schemes()?, &output),
        Action::Show {
            domain,
            search,
            limit,
            cursor,
        } => {
            let page = open_backend(false, false)?.list_rules(
                &domain,
                search.as_deref(),
                &Pagination { cursor, limit },
            )?;
            output.print(&page, || format::format_rules(&page))?;
            if let Some(cursor) = page.next_cursor.filter(|_| !output.json) {
                print_to_stderr(format_args!("There are more rules: add --cursor {cursor}"));
            }
            Ok(())
        }
        Action::Versions { domain } => {
            let list = open_backend(false, false)?.list_versions(&domain)?;
            Ok(output.print(&list, || format::format_versions(&list))?)
        }
        Action::Rollback { change, to } => {
            let options = RollbackOptions {
                version: to,
                precondition: change.get_precondition(),
            };
            print_report(
                &output,
                &open_backend(true, false)?.roll_back_map(&change.domain, &options)?,
            )
        }
        Action::Remove(change) => {
            open_backend(false, false)?.remove_map(&change.domain, &change.get_precondition())?;
            Ok(output.print(&json!({ "count": 1 }), || {
                EscapedText::line("Removed the redirect map.")
            })?)
        }
        Action::Explain { url } => {
            let explanation = open_backend(true, false)?.explain_url(&url)?;
            Ok(output.print(&explanation, || format::format_explanation(&explanation))?)
        }
    }
}

impl ChangeArgs {
    fn get_precondition(&self) -> Precondition {
        self.if_version
            .map_or_default(|number| Precondition::Versions(vec![number]))
    }
}

fn print_report(output: &OutputArgs, report: &ApplyReport) -> CommandResult {
    output.print(report, || format::format_report(report))?;
    match report.outcome {
        ApplyOutcome::Rejected => Err(UsageError(report.format_rejection()).into()),
        _ => Ok(()),
    }
}

fn read_file(path: &Path) -> Result<Vec<u8>, UsageError> {
    let mut contents = Vec::new();
    let mut read_all = |input: &mut dyn Read| {
        input
            .take(MAX_MAP_BYTES as u64 + 1)
            .read_to_end(&mut contents)
    };
    let read_result = match path == "-" {
        true => read_all(&mut std::io::stdin()),
        false => std::fs::File::open(path).and_then(|mut file| read_all(&mut file)),
    };
    match read_result {
        Ok(..=MAX_MAP_BYTES) => Ok(contents),
        Ok(_) => Err(UsageError(format!(
            "{} is larger than {} MiB",
            path.display(),
            MAX_MAP_BYTES >> 20
        ))),
        Err(error) => Err(UsageError(format!(
            "cannot read {}: {error}",
            path.display()
        ))),
    }
}
