//! `carom owners`.

use serde_json::json;

use super::Args;
use crate::auth::Principal;
use crate::cli::CommandResult;
use crate::cli::list::PaginationArgs;
use crate::cli::output::{EscapedText, format_or_dash};
use crate::service::{OwnerChange, OwnerView};

#[derive(clap::Subcommand)]
pub enum Action {
    /// List the owners with their plans and link counts
    #[command(after_help = "Example:\n  carom owners list --all")]
    List(PaginationArgs),

    /// Show one owner
    #[command(after_help = "Example:\n  carom owners show marketing")]
    Show {
        /// The owner's name
        name: String,
    },

    /// Assign a plan to an owner, or suspend the owner
    #[command(after_help = "Examples:
  carom owners set marketing --plan free
  carom owners set marketing --plan=
  carom owners set marketing --suspended true")]
    Set {
        /// The owner's name
        name: String,

        /// The plan name; an empty value unassigns the owner's plan
        #[arg(long, required_unless_present = "suspended")]
        plan: Option<String>,

        /// Whether the owner's API keys and tokens are rejected. Its links keep redirecting
        #[arg(long, value_name = "BOOL")]
        suspended: Option<bool>,
    },
}

pub fn run(args: Args<Action>) -> CommandResult {
    let output = &args.output;
    let accounts = args.database.open_without_policy(false)?.accounts;
    let owner = match args.action {
        Action::List(pagination) => {
            return pagination.for_each_page(output, |paging| {
                let page = accounts.list_owners(&Principal::ADMIN, paging)?;
                let value = json!({ "owners": page.items, "nextCursor": page.next_cursor });
                output.print(&value, || format_table(&page.items))?;
                Ok(page.next_cursor)
            });
        }
        Action::Show { name } => accounts.get_owner(&Principal::ADMIN, &name)?,
        Action::Set {
            name,
            plan,
            suspended,
        } => {
            let plan = plan.map(|plan| Some(plan).filter(|plan| !plan.is_empty()));
            accounts.edit_owner(&Principal::ADMIN, &name, &OwnerChange { plan, suspended })?
        }
    };
    Ok(output.print(&owner, || format_table([&owner]))?)
}

fn format_table<'a>(owners: impl IntoIterator<Item = &'a OwnerView>) -> EscapedText {
    let format_row = |owner: &OwnerView| {
        let state = match owner.suspended {
            true => "suspended",
            false => "active",
        };
        [
            owner.name.clone(),
            format_or_dash(owner.plan.as_ref()),
            format_or_dash(owner.links),
            format_or_dash(owner.max_links),
            format_or_dash(owner.creates_per_minute),
            state.to_owned(),
        ]
    };
    let header = [
        "OWNER",
        "PLAN",
        "LINKS",
        "MAX LINKS",
        "CREATES A MINUTE",
        "STATE",
    ];
    EscapedText::from_table(header, owners.into_iter().map(format_row))
}
