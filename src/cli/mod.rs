//! Subcommands and flags. Every flag is also an environment variable, and every error is one line.
//!
//! This module has no business rules: commands call the service layer as the administrator.

mod acme_args;
mod admin;
mod api_client;
mod backend_args;
mod backup;
mod completions;
mod database;
mod edit;
mod env_vars;
mod error;
mod export;
mod history;
mod import;
mod jwt_args;
mod latency;
mod link_args;
mod link_backend;
mod link_reference;
mod list;
mod logging;
mod misses;
mod oidc_args;
mod output;
mod qr;
mod redirects;
mod restored;
mod serve;
mod shorten;
mod show;
mod stats;
mod sweep_args;
mod tls_args;
mod value_enums;

use std::error::Error;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser};

use self::error::UsageError;
pub use self::serve::Args as ServeArgs;

type CommandResult<T = ()> = Result<T, Box<dyn Error>>;

#[derive(Parser)]
#[command(name = "carom", version, about)]
enum Command {
    Serve(Box<serve::Args>),
    Shorten(Box<shorten::Args>),
    List(list::Args),
    Show(show::ShowArgs),
    Edit(Box<edit::EditArgs>),
    Delete(edit::DeleteArgs),
    Undelete(history::UndeleteArgs),
    History(history::HistoryArgs),
    Revert(history::RevertArgs),
    Audit(history::AuditArgs),
    Stats(stats::StatsArgs),
    Qr(qr::Args),
    Import(import::Args),
    Export(export::Args),
    Redirects(redirects::Args),
    /// Create, list and revoke API keys
    Keys(admin::Args<admin::keys::Action>),
    /// Add, list, change and remove domains
    Domains(admin::Args<admin::domains::Action>),
    /// List and renew automatic certificates
    Certificates(admin::certificates::Args),
    /// Set, list and remove plans: quotas and create rates
    Plans(admin::Args<admin::plans::Action>),
    /// List owners, assign plans to them, and suspend them
    Owners(admin::Args<admin::owners::Action>),
    /// Choose which groups of the identity provider are teams, and their roles
    Teams(admin::Args<admin::teams::Action>),
    /// Add, list, test and remove the endpoints that events are sent to
    Webhooks(admin::Args<admin::webhooks::Action>),
    Misses(misses::Args),
    Latency(latency::Args),
    Backup(backup::BackupArgs),
    Restore(backup::RestoreArgs),
    Restored(restored::Args),
    Completions(completions::Args),
}

/// Builds the clap command tree, with an environment variable bound to every flag.
pub fn build_command() -> clap::Command {
    env_vars::bind_env_vars(Command::command())
}

pub fn main() -> ExitCode {
    let matches = build_command().try_get_matches();
    let result = match matches.and_then(|matches| Command::from_arg_matches(&matches)) {
        Ok(Command::Serve(args)) => serve::run(*args),
        Ok(Command::Shorten(args)) => shorten::run(*args),
        Ok(Command::List(args)) => list::run(args),
        Ok(Command::Show(args)) => show::run(&args),
        Ok(Command::Edit(args)) => edit::run_edit(*args),
        Ok(Command::Delete(args)) => edit::run_delete(args),
        Ok(Command::Undelete(args)) => history::run_undelete(&args),
        Ok(Command::History(args)) => history::run_history(args),
        Ok(Command::Revert(args)) => history::run_revert(&args),
        Ok(Command::Audit(args)) => history::run_audit(args),
        Ok(Command::Stats(args)) => stats::run(&args),
        Ok(Command::Qr(args)) => qr::run(&args),
        Ok(Command::Import(args)) => import::run(&args),
        Ok(Command::Export(args)) => export::run(&args),
        Ok(Command::Redirects(args)) => redirects::run(args),
        Ok(Command::Keys(args)) => admin::keys::run(args),
        Ok(Command::Domains(args)) => admin::domains::run(args),
        Ok(Command::Certificates(args)) => admin::certificates::run(args),
        Ok(Command::Plans(args)) => admin::plans::run(args),
        Ok(Command::Owners(args)) => admin::owners::run(args),
        Ok(Command::Teams(args)) => admin::teams::run(args),
        Ok(Command::Webhooks(args)) => admin::webhooks::run(args),
        Ok(Command::Completions(args)) => completions::run(&args),
        Ok(Command::Misses(args)) => misses::run(&args),
        Ok(Command::Latency(args)) => latency::run(args),
        Ok(Command::Backup(args)) => backup::run_backup(&args),
        Ok(Command::Restore(args)) => backup::run_restore(&args),
        Ok(Command::Restored(args)) => restored::run(&args),
        Err(help)
            if !help.use_stderr()
                || help.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            help.exit()
        }
        Err(error) => Err(UsageError(format_single_line(&error)).into()),
    };
    result.map_or_else(|error| error::report_error(&*error), |()| ExitCode::SUCCESS)
}

/// Formats a clap error's cause and tip as one line, without the usage text.
fn format_single_line(error: &clap::Error) -> String {
    let mut text = error.to_string();
    // Redact credentials: clap echoes a rejected argument, which may be a URL whose flag was
    // omitted.
    if let (Some(scheme_end), Some(at_sign_index)) = (text.find("://"), text.rfind('@'))
        && scheme_end < at_sign_index
    {
        text.replace_range(scheme_end..at_sign_index, "://***");
    }
    let is_footer = |line: &&str| line.starts_with("Usage:") || line.starts_with("For more");
    let words = text
        .lines()
        .take_while(|line| !is_footer(line))
        .flat_map(str::split_whitespace);
    words
        .skip_while(|word| *word == "error:")
        .collect::<Vec<_>>()
        .join(" ")
}

/// Returns the trimmed value, or `None` if it is blank, as from `--redis "$UNSET"`.
fn get_non_blank(value: &Option<String>) -> Option<&str> {
    value
        .as_deref()
        .map(str::trim)
        .filter(|value| !value.is_empty())
}
