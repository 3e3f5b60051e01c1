//! `carom keys`.

use serde_json::json;

use super::{Args, print_confirmation};
use crate::auth::Principal;
use crate::cli::CommandResult;
use crate::cli::output::{EscapedText, format_or_dash, format_timestamp, print_to_stderr};
use crate::model::Role;
use crate::service::{KeyView, NewKey};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Create an API key and print it; it cannot be shown again
    #[command(after_help = "Examples:
  carom keys create --owner marketing --name newsletter
  carom keys create --role admin")]
    Create {
        /// Owner of the links that the key reads and creates [default: admin]
        #[arg(long)]
        owner: Option<String>,

        /// The key's role, which sets its permissions [default: write]
        #[arg(long)]
        role: Option<Role>,

        /// A description of the key's purpose
        #[arg(long, value_name = "TEXT")]
        name: Option<String>,
    },

    /// List the active keys, without their secrets
    #[command(after_help = "Example:\n  carom keys list")]
    List,

    /// Revoke a key; takes effect on every node within a second
    #[command(after_help = "Example:\n  carom keys revoke 3f9c2a7be01d4c55")]
    Revoke {
        /// The key's id, from `carom keys list`
        id: String,

        /// Revoke it even if it is the last admin key
        #[arg(long)]
        force: bool,
    },
}

pub fn run(args: Args<Action>) -> CommandResult {
    let output = &args.output;
    let may_initialize = matches!(args.action, Action::Create { .. });
    let accounts = args.database.open_without_policy(may_initialize)?.accounts;
    match args.action {
        Action::Create { owner, role, name } => {
            let issued_key =
                accounts.create_key(&Principal::ADMIN, &NewKey { owner, role, name })?;
            let [id, owner, role, ..] = format_row(&issued_key.view);
            print_to_stderr(format_args!(
                "The {role} key {id} of {owner} is shown only this once."
            ));
            Ok(output.print(&issued_key, || EscapedText::line(&issued_key.key))?)
        }
        Action::List => {
            let keys = accounts.list_keys(&Principal::ADMIN)?;
            let format_table = || {
                EscapedText::from_table(
                    ["ID", "OWNER", "ROLE", "CREATED", "NAME"],
                    keys.iter().map(format_row),
                )
            };
            Ok(output.print(&json!({ "keys": keys }), format_table)?)
        }
        Action::Revoke { id, force } => {
            accounts.revoke_key(&Principal::ADMIN, &id, force)?;
            print_confirmation(output, "Revoked the key.")
        }
    }
}

fn format_row(key: &KeyView) -> [String; 5] {
    [
        key.id.clone(),
        key.owner.clone(),
        format!("{:?}", key.role).to_lowercase(),
        format_timestamp(key.created_at),
        format_or_dash(key.name.as_ref()),
    ]
}
