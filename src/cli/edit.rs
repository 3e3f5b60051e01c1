//! `carom edit` and `carom delete`, for one link or for all links with a tag.

use std::io::{self, IsTerminal};

use serde_json::json;

use super::backend_args::BackendArgs;
use super::error::UsageError;
use super::link_args::LinkArgs;
use super::link_reference::LinkReference;
use super::output::{EscapedText, OutputArgs, print_to_stderr};
use super::{CommandResult, link_backend, show};
use crate::service::{Clearable, Fields};

/// Change a link, or all links that have a tag
#[derive(clap::Args)]
#[command(after_help = "Examples:
  carom edit sale --url https://example.com/summer --clear expiry
  carom edit sale --alias summer-sale --forward-query=false
  carom edit --tagged spring --disabled")]
pub struct EditArgs {
    /// The link's code or short URL
    #[arg(required_unless_present = "tagged")]
    code: Option<String>,

    #[command(flatten)]
    link_reference: LinkReference,

    /// Change every link that has this tag
    #[arg(long, value_name = "TAG", conflicts_with_all = ["code", "domain", "move_to", "alias"])]
    tagged: Option<String>,

    /// The new target URL
    #[arg(long)]
    url: Option<String>,

    /// Move the link, with its clicks, to this domain
    #[arg(long, value_name = "HOST")]
    move_to: Option<String>,

    /// Transfer the link, with its clicks, to this owner
    #[arg(long)]
    owner: Option<String>,

    /// Unset an option; repeatable
    #[arg(long, value_name = "OPTION", value_delimiter = ',')]
    clear: Vec<ClearableOption>,

    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    backend: BackendArgs,
    #[command(flatten)]
    options: LinkArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ClearableOption {
    Expiry,
    ExpiredUrl,
    StartsAt,
    Title,
    Tags,
    MaxClicks,
    Password,
    Rules,
}

pub fn run_edit(args: EditArgs) -> CommandResult {
    let mut fields = Fields {
        url: args.url.map(Some),
        domain: args.move_to.map(Some),
        owner: args.owner,
        ..args.options.into_fields()?
    };
    for option in args.clear {
        option.clear_field(&mut fields)?;
    }
    // An empty edit is rejected because it would still exclude the link from URL deduplication.
    if fields == Fields::default() {
        return Err(UsageError("say what to change, such as --url or --title".into()).into());
    }
    let backend =
        link_backend::open_backend(&args.backend, |database| database.open_service(false))?;
    if let Some(tag) = args.tagged {
        let count = backend.edit_links_by_tag(&tag, &fields)?;
        return print_count(&args.output, "Changed", count);
    }
    let code = args.code.unwrap_or_default();
    let selector = args.link_reference.parse_selector(&code);
    let link = backend.edit_link(&selector, &fields)?;
    show::print_link(&args.output, &link)
}

impl ClearableOption {
    fn clear_field(self, fields: &mut Fields) -> Result<(), UsageError> {
        fn set_to_null<T>(field: &mut Clearable<T>) -> bool {
            field.replace(None).flatten().is_some()
        }
        let was_set = match self {
            Self::Expiry => set_to_null(&mut fields.expires_at) || fields.ttl_seconds.is_some(),
            Self::ExpiredUrl => set_to_null(&mut fields.expired_url),
            Self::StartsAt => set_to_null(&mut fields.starts_at),
            Self::Title => set_to_null(&mut fields.title),
            Self::Tags => set_to_null(&mut fields.tags),
            Self::MaxClicks => set_to_null(&mut fields.max_clicks),
            Self::Password => set_to_null(&mut fields.password),
            Self::Rules => set_to_null(&mut fields.rules),
        };
        match was_set {
            true => Err(UsageError(
                "--clear names an option that another flag sets".into(),
            )),
            false => Ok(()),
        }
    }
}

/// Delete a link, or all links that have a tag; deleted codes respond with 410
#[derive(clap::Args)]
#[command(after_help = "Examples:
  carom delete sale
  carom delete --tag spring --yes")]
pub struct DeleteArgs {
    /// The link's code or short URL
    #[arg(required_unless_present = "tag")]
    code: Option<String>,

    #[command(flatten)]
    link_reference: LinkReference,

    /// Delete every link that has this tag
    #[arg(long, alias = "tagged", conflicts_with_all = ["code", "domain"])]
    tag: Option<String>,

    /// Erase the link, even if it is already deleted, so that it cannot be restored
    #[arg(long, conflicts_with = "tag")]
    purge: bool,

    /// Skip the confirmation prompt that --tag shows on a terminal
    #[arg(long, short)]
    yes: bool,

    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

pub fn run_delete(args: DeleteArgs) -> CommandResult {
    let backend = link_backend::open_without_policy(&args.backend)?;
    let Some(tag) = args.tag else {
        let code = args.code.unwrap_or_default();
        let selector = args.link_reference.parse_selector(&code);
        if args.purge {
            backend.purge_link(&selector)?;
            return print_count(&args.output, "Purged", 1);
        }
        backend.delete_link(&selector)?;
        return print_count(&args.output, "Deleted", 1);
    };
    if !args.yes && io::stdin().is_terminal() {
        let count =
            serde_json::from_value(backend.get_aggregate_totals(Some(&tag))?["links"].clone())?;
        print_to_stderr(format_args!(
            "Delete {} with the tag {tag}? [y/N]",
            format_link_count(count)
        ));
        let confirmation = io::stdin().lines().next().transpose()?.unwrap_or_default();
        if !matches!(&*confirmation.trim().to_lowercase(), "y" | "yes") {
            return Err("nothing was deleted".into());
        }
    }
    let count = backend.delete_links_by_tag(&tag)?;
    print_count(&args.output, "Deleted", count)
}

fn print_count(output: &OutputArgs, verb: &str, count: u64) -> CommandResult {
    let format_text = || EscapedText::line(format_args!("{verb} {}.", format_link_count(count)));
    Ok(output.print(&json!({ "count": count }), format_text)?)
}

fn format_link_count(count: u64) -> String {
    format!("{count} link{}", if count == 1 { "" } else { "s" })
}
