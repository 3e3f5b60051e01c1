//! `carom plans`.

use serde_json::json;

use super::{Args, print_confirmation};
use crate::auth::Principal;
use crate::cli::CommandResult;
use crate::cli::output::{EscapedText, format_or_dash};
use crate::service::{Limits, PlanView};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Add a plan, or replace all its limits; the plan "default" applies to owners without a plan
    #[command(
        after_help = "Example:\n  carom plans set free --max-links 1000 --creates-per-minute 60"
    )]
    Set {
        /// The plan's name
        name: String,

        /// Maximum number of links per owner [default: no limit]
        #[arg(long, value_name = "N")]
        max_links: Option<i64>,

        /// Rate limit per owner on links created through the API [default: no limit]
        #[arg(long, value_name = "N")]
        creates_per_minute: Option<i64>,
    },

    /// List the plans
    #[command(after_help = "Example:\n  carom plans list")]
    List,

    /// Remove a plan that is not assigned to any owner
    #[command(after_help = "Example:\n  carom plans remove free")]
    Remove {
        /// The plan's name
        name: String,
    },
}

pub fn run(args: Args<Action>) -> CommandResult {
    let output = &args.output;
    let may_initialize = matches!(args.action, Action::Set { .. });
    let accounts = args.database.open_without_policy(may_initialize)?.accounts;
    match args.action {
        Action::Set {
            name,
            max_links,
            creates_per_minute,
        } => {
            let limits = Limits {
                max_links,
                creates_per_minute,
            };
            let plan = accounts.put_plan(&Principal::ADMIN, &name, limits)?;
            Ok(output.print(&plan, || format_table([&plan]))?)
        }
        Action::List => {
            let plans = accounts.list_plans(&Principal::ADMIN)?;
            Ok(output.print(&json!({ "plans": plans }), || format_table(&plans))?)
        }
        Action::Remove { name } => {
            accounts.remove_plan(&Principal::ADMIN, &name)?;
            print_confirmation(output, "Removed the plan.")
        }
    }
}

fn format_table<'a>(plans: impl IntoIterator<Item = &'a PlanView>) -> EscapedText {
    let format_row = |plan: &PlanView| {
        [
            plan.name.clone(),
            format_or_dash(plan.max_links),
            format_or_dash(plan.creates_per_minute),
        ]
    };
    EscapedText::from_table(
        ["PLAN", "MAX LINKS", "CREATES A MINUTE"],
        plans.into_iter().map(format_row),
    )
}
