//! Chooses between the database and a node's API, for the commands that can use either.
//!
//! `CAROM_SERVER` also configures `carom latency`, so the variable alone never overrides a
//! database. A flag on the command line that the choice makes ineffective is an error.

use clap::parser::ValueSource;
use clap::{ArgMatches, Command, FromArgMatches};

use super::api_client::{ApiClient, ServerArgs};
use super::error::UsageError;
use super::{CommandResult, database};
use crate::store::DatabaseLocation;

#[derive(clap::Args)]
pub struct BackendArgs {
    // Must be first, because parsing the other fields removes their values from the matches.
    #[command(flatten)]
    sources: ValueSources,
    #[command(flatten, next_help_heading = "Server")]
    server: ServerArgs,
    #[command(flatten, next_help_heading = "Database")]
    pub database: database::Args,
}

impl BackendArgs {
    /// Returns `None` if the command must use the database.
    pub fn connect_to_server(&self) -> CommandResult<Option<ApiClient>> {
        let sources = &self.sources;
        if !sources.has_server_flag && (sources.names_database || self.has_default_database()) {
            return Ok(None);
        }
        match (self.server.connect()?, &sources.database_flag) {
            (None, _) if sources.has_server_flag => Err(UsageError(
                "--server needs a URL, and --api-key needs --server, as does --team".into(),
            )
            .into()),
            (Some(_), Some(flag)) => Err(build_database_only_error(flag)),
            (client, _) => Ok(client),
        }
    }

    fn has_default_database(&self) -> bool {
        matches!(self.database.parse_location(), Ok(DatabaseLocation::Sqlite(path)) if path.exists())
    }
}

/// Builds the error for a flag or input, named by `feature`, that the API does not support.
pub fn build_database_only_error(feature: &str) -> Box<dyn std::error::Error> {
    UsageError(format!(
        "{feature} needs direct access to the database, and cannot go with --server"
    ))
    .into()
}

/// Distinguishes flags on the command line from environment variables. Defines no flags.
struct ValueSources {
    /// `--server`, `--api-key` or `--team` is on the command line.
    has_server_flag: bool,
    /// `--database` or `--data-dir` is set, as a flag or as a variable.
    names_database: bool,
    /// The first flag of `database::Args` that is on the command line.
    database_flag: Option<String>,
}

impl FromArgMatches for ValueSources {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let is_on_command_line =
            |id: &str| matches.value_source(id) == Some(ValueSource::CommandLine);
        let database_command =
            <database::Args as clap::Args>::augment_args(Command::new("database"));
        let database_flag = (database_command.get_arguments())
            .find(|arg| is_on_command_line(arg.get_id().as_str()))
            .and_then(|arg| Some(format!("--{}", arg.get_long()?)));
        Ok(Self {
            has_server_flag: ["server", "api_key", "team"]
                .into_iter()
                .any(is_on_command_line),
            names_database: matches.contains_id("database") || matches.contains_id("data_dir"),
            database_flag,
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl clap::Args for ValueSources {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}
