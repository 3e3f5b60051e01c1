//! `carom history`, `audit`, `revert` and `undelete`.

use super::backend_args::BackendArgs;
use super::link_reference::LinkReference;
use super::list::PaginationArgs;
use super::output::{
    EscapedText, OutputArgs, format_or_dash, format_timestamp, truncate_with_ellipsis,
};
use super::{CommandResult, link_backend, show};
use crate::service::{AuditEntryView, AuditFilter, AuditPage};

/// `--json` prints whole values.
const MAX_VALUE_CHARS: usize = 100;

/// List who changed a link, when, and how
#[derive(clap::Args)]
#[command(after_help = "Example:\n  carom history sale")]
pub struct HistoryArgs {
    /// The link's code or short URL
    code: String,

    #[command(flatten)]
    link_reference: LinkReference,
    #[command(flatten)]
    pagination: PaginationArgs,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

/// List the changes to links, keys, domains, maps, blocks and plans
#[derive(clap::Args)]
#[command(after_help = "Examples:
  carom audit --action link.delete
  carom audit --actor deploy-key --all --json")]
pub struct AuditArgs {
    /// Only changes to this owner's links
    #[arg(long)]
    owner: Option<String>,

    /// Only changes by this key name, token subject or user
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    actor: Option<String>,

    /// Only this action, such as link.edit, or those with this first part, such as key
    #[arg(long)]
    action: Option<String>,

    /// Only changes to this code, code@host, tag, host, key id, plan or owner
    #[arg(long)]
    subject: Option<String>,

    #[command(flatten)]
    pagination: PaginationArgs,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

/// Undo one edit of a link
#[derive(clap::Args)]
#[command(after_help = "Example:\n  carom revert sale 3")]
pub struct RevertArgs {
    /// The link's code or short URL
    code: String,

    /// The revision to undo, from `carom history`
    revision: u32,

    #[command(flatten)]
    link_reference: LinkReference,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

/// Restore a link that was deleted in the last 30 days, with its clicks
#[derive(clap::Args)]
#[command(after_help = "Examples:
  carom list --state deleted
  carom undelete sale")]
pub struct UndeleteArgs {
    /// The link's code or short URL
    code: String,

    #[command(flatten)]
    link_reference: LinkReference,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

pub fn run_history(args: HistoryArgs) -> CommandResult {
    let backend = link_backend::open_without_policy(&args.backend)?;
    let selector = args.link_reference.parse_selector(&args.code);
    args.pagination.for_each_page(&args.output, |pagination| {
        let page = backend.get_history(&selector, pagination)?;
        print_page(&args.output, page, "REVISION", |entry| {
            format_or_dash(entry.revision)
        })
    })
}

pub fn run_audit(args: AuditArgs) -> CommandResult {
    let backend = link_backend::open_without_policy(&args.backend)?;
    let filter = AuditFilter {
        owner: args.owner,
        actor: args.actor,
        action: args.action,
        subject: args.subject,
    };
    args.pagination.for_each_page(&args.output, |pagination| {
        let page = backend.list_audit_entries(&filter, pagination)?;
        print_page(
            &args.output,
            page,
            "SUBJECT",
            AuditEntryView::format_subject,
        )
    })
}

pub fn run_revert(args: &RevertArgs) -> CommandResult {
    let backend =
        link_backend::open_backend(&args.backend, |database| database.open_service(false))?;
    let selector = args.link_reference.parse_selector(&args.code);
    show::print_link(
        &args.output,
        &backend.revert_edit(&selector, args.revision.into())?,
    )
}

pub fn run_undelete(args: &UndeleteArgs) -> CommandResult {
    let backend =
        link_backend::open_backend(&args.backend, |database| database.open_service(false))?;
    let selector = args.link_reference.parse_selector(&args.code);
    show::print_link(&args.output, &backend.restore_link(&selector)?)
}

/// `format_key` returns the cell of the first column. Returns the cursor of the next page.
fn print_page(
    output: &OutputArgs,
    page: AuditPage,
    key_header: &str,
    format_key: fn(&AuditEntryView) -> String,
) -> CommandResult<Option<String>> {
    let format_row = |entry: &AuditEntryView| {
        [
            format_key(entry),
            format_timestamp(entry.at),
            entry.actor.clone(),
            entry.action.clone(),
            format_changes(entry),
        ]
    };
    let header = [key_header, "TIME", "ACTOR", "ACTION", "CHANGES"];
    output.print(&page, || {
        EscapedText::from_table(header, page.entries.iter().map(format_row))
    })?;
    Ok(page.next_cursor)
}

fn format_changes(entry: &AuditEntryView) -> String {
    let format_value =
        |value: Option<String>| truncate_with_ellipsis(&format_or_dash(value), MAX_VALUE_CHARS);
    let changes = entry.list_changes().into_iter().map(|(name, old, new)| {
        match entry.old.is_some() && entry.new.is_some() {
            true => format!("{name}: {} -> {}", format_value(old), format_value(new)),
            false => format!("{name}: {}", format_value(old.or(new))),
        }
    });
    let link_count = entry.links.map(|count| format!("links: {count}"));
    Vec::from_iter(link_count.into_iter().chain(changes)).join("; ")
}
