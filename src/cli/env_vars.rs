//! Every flag is also an environment variable: `--dry-run` is `CAROM_DRY_RUN`.
//!
//! If a flag's meaning depends on the command, its variable includes the command name, so that
//! `CAROM_ROLE` for `serve` does not set a new key's role, and `CAROM_TAG` for `shorten` does not
//! select links to delete.

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, Command};

/// Flags whose variables are prefixed with the command name, except in `serve` and `shorten`.
const AMBIGUOUS_FLAGS: [&str; 7] = ["all", "domain", "host", "output", "owner", "role", "tag"];

pub fn bind_env_vars(command: Command) -> Command {
    command.mut_subcommands(|subcommand| bind_subcommand("", subcommand))
}

fn bind_subcommand(parent_path: &str, command: Command) -> Command {
    let path = format!("{parent_path}{}_", command.get_name());
    command
        .mut_args(|arg| bind_flag(&path, arg))
        .mut_subcommands(|subcommand| bind_subcommand(&path, subcommand))
}

fn bind_flag(path: &str, mut arg: Arg) -> Arg {
    if let (Some(flag), None) = (arg.get_long(), arg.get_env()) {
        let is_unprefixed = match (path, flag) {
            ("serve_" | "shorten_", _) => true,
            // Defaults for new links must not apply to `edit`, nor the export format to `qr`.
            ("edit_", _) | ("qr_", "format") => false,
            _ => !AMBIGUOUS_FLAGS.contains(&flag),
        };
        let prefix = if is_unprefixed { "" } else { path };
        let name = format!("CAROM_{prefix}{flag}");
        let name = name.to_uppercase().replace('-', "_");
        // clap requires a `'static` name. The leak is bounded, because a process binds the
        // variables once.
        arg = arg.env(&*name.leak()).hide_env_values(true);
    }
    if matches!(arg.get_action(), ArgAction::SetTrue) {
        arg = arg.value_parser(BoolishValueParser::new());
    }
    // Compose files and systemd units often use an empty value to mean unset.
    match arg.get_env().and_then(std::env::var_os) {
        Some(value) if value.is_empty() => arg.env(None),
        _ => arg,
    }
}
