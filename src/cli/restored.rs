//! `carom restored`.

use std::io::{self, Write};

use super::import::to_command_error;
use super::{CommandResult, database};
use crate::service::import_export::dump;

/// Run after restoring a backup: invalidates all caches and skips ids that may have been issued
#[derive(clap::Args)]
#[group(id = "restored")]
#[command(after_help = "Example:
  carom restored --data-dir /var/lib/carom")]
pub struct Args {
    #[command(flatten)]
    database: database::Args,
}

pub fn run(args: &Args) -> CommandResult {
    dump::start_new_epoch(&args.database.open_without_policy(false)?).map_err(to_command_error)?;
    let message =
        "Started a new epoch: all caches are invalidated, and new codes use unissued ids.";
    Ok(writeln!(io::stdout(), "{message}")?)
}
