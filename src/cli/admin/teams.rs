//! `carom teams`.

use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::{Args, print_confirmation};
use crate::auth::Principal;
use crate::cli::CommandResult;
use crate::cli::output::EscapedText;
use crate::model::Role;
use crate::service::{TeamRole, TeamSettings, TeamView};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Make a group of the identity provider a team, or change its role
    #[command(after_help = "Examples:
  carom teams set marketing --role write
  carom teams set agency --role read --owner marketing")]
    Set {
        /// A value of the groups claim
        group: String,

        /// What the group's members may do with the team's links
        #[arg(long, value_parser = build_role_parser())]
        role: TeamRole,

        /// The team's name, which owns its links [default: unchanged, or the group's name]
        #[arg(long, value_name = "NAME")]
        owner: Option<String>,
    },

    /// List the groups that are teams
    #[command(after_help = "Example:\n  carom teams list")]
    List,

    /// End a group's access; the team's links remain
    #[command(after_help = "Example:\n  carom teams remove agency")]
    Remove {
        /// A value of the groups claim
        group: String,
    },
}

fn build_role_parser() -> impl TypedValueParser<Value = TeamRole> {
    PossibleValuesParser::new(["read", "write"]).map(|name| match &*name {
        "read" => TeamRole::Read,
        _ => TeamRole::Write,
    })
}

pub fn run(args: Args<Action>) -> CommandResult {
    let output = &args.output;
    let may_initialize = matches!(args.action, Action::Set { .. });
    let accounts = args.database.open_without_policy(may_initialize)?.accounts;
    match args.action {
        Action::Set { group, role, owner } => {
            let settings = TeamSettings { owner, role };
            let team = accounts.put_team(&Principal::ADMIN, &group, &settings)?;
            Ok(output.print(&team, || format_table([&team]))?)
        }
        Action::List => {
            let list = accounts.list_teams(&Principal::ADMIN)?;
            Ok(output.print(&list, || format_table(&list.teams))?)
        }
        Action::Remove { group } => {
            accounts.remove_team(&Principal::ADMIN, &group)?;
            print_confirmation(output, "Removed the group's access.")
        }
    }
}

fn format_table<'a>(teams: impl IntoIterator<Item = &'a TeamView>) -> EscapedText {
    let format_row = |team: &TeamView| {
        let role = if team.role == Role::Read {
            "read"
        } else {
            "write"
        };
        [team.group.clone(), team.owner.clone(), role.into()]
    };
    EscapedText::from_table(
        ["GROUP", "OWNER", "ROLE"],
        teams.into_iter().map(format_row),
    )
}
