//! `carom keys`, `domains`, `certificates`, `plans`, `owners`, `teams` and `webhooks`.

pub mod certificates;
mod domain_files;
pub mod domains;
pub mod keys;
pub mod owners;
pub mod plans;
pub mod teams;
pub mod webhooks;

use clap::Subcommand;
use serde_json::json;

use super::output::{EscapedText, OutputArgs};
use super::{CommandResult, database};

/// A subcommand of a command group, with the flags that the whole group shares.
#[derive(clap::Args)]
pub struct Args<A: Subcommand> {
    #[command(subcommand)]
    action: A,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten, next_help_heading = "Database")]
    database: database::Args,
}

fn print_confirmation(output: &OutputArgs, message: &str) -> CommandResult {
    Ok(output.print(&json!({ "count": 1 }), || EscapedText::line(message))?)
}
