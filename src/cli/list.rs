//! `carom list`, and the pagination flags that it shares with other list commands.

use jiff::Timestamp;
use serde::Deserialize;

use super::backend_args::BackendArgs;
use super::output::{EscapedText, OutputArgs, print_to_stderr, truncate_with_ellipsis};
use super::{CommandResult, link_backend};
use crate::model::now_ms;
use crate::service::{LinkFilter, ListSort, ListState, MAX_PAGE_ITEMS, Pagination};

const MAX_URL_CHARS: usize = 60;
const MAX_LABEL_CHARS: usize = 40;
const MAX_REASON_CHARS: usize = 120;

/// List or search links, by default newest first
#[derive(clap::Args)]
#[group(id = "list")]
#[command(after_help = "Examples:
  carom list
  carom list pricing --state active
  carom list --tag spring --clicked true --sort lastClickAt
  carom list --tag spring --all --json | jq -r '.urls[].shortUrl'")]
pub struct Args {
    /// Case-insensitive substring of the code, URL or title
    text: Option<String>,

    /// Only links with this tag
    #[arg(long)]
    tag: Option<String>,

    /// Only codes with this prefix
    #[arg(long, value_name = "TEXT")]
    prefix: Option<String>,

    /// Only links whose target is on this host
    #[arg(long)]
    host: Option<String>,

    /// Only links on this domain
    #[arg(long, value_name = "HOST")]
    domain: Option<String>,

    /// Only this owner's links
    #[arg(long)]
    owner: Option<String>,

    /// Only links in this state
    #[arg(long)]
    state: Option<ListState>,

    /// Only links that a person, not a bot, has or has not clicked
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    clicked: Option<bool>,

    /// The order [default: createdAt]
    #[arg(long, value_name = "FIELD")]
    sort: Option<ListSort>,

    #[command(flatten)]
    pagination: PaginationArgs,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LinkPage {
    urls: Vec<LinkRow>,
    next_cursor: Option<String>,
}

/// The fields of a `ListedView` that the table shows.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LinkRow {
    code: String,
    short_url: String,
    url: String,
    domain: Option<String>,
    created_at: Timestamp,
    expires_at: Option<Timestamp>,
    title: Option<String>,
    tags: Vec<String>,
    disabled: bool,
    blocked: Option<String>,
    clicks: u64,
    flags: Vec<FlagReason>,
}

#[derive(Deserialize)]
struct FlagReason {
    reason: String,
}

pub fn run(args: Args) -> CommandResult {
    let backend = link_backend::open_without_policy(&args.backend)?;
    let filter = LinkFilter {
        q: args.text,
        tag: args.tag,
        prefix: args.prefix,
        host: args.host,
        domain: args.domain,
        state: args.state,
        owner: args.owner,
        clicked: args.clicked,
        sort: args.sort,
    };
    args.pagination.for_each_page(&args.output, |paging| {
        let value = backend.list_links(&filter, paging)?;
        let page = LinkPage::deserialize(&value)?;
        let header = [
            "CODE", "CLICKS", "CREATED", "STATE", "URL", "TAGS", "TITLE", "FLAGS",
        ];
        (args.output).print(&value, || {
            EscapedText::from_table(
                header,
                page.urls.iter().map(|link| format_row(link, filter.state)),
            )
        })?;
        Ok(page.next_cursor)
    })
}

fn format_row(link: &LinkRow, listed_state: Option<ListState>) -> [String; 8] {
    let reasons = Vec::from_iter(link.flags.iter().map(|flag| flag.reason.as_str()));
    let state = match link.expires_at {
        _ if listed_state == Some(ListState::Deleted) => "deleted",
        _ if link.blocked.is_some() => "blocked",
        _ if link.disabled => "disabled",
        Some(expires_at) if expires_at.as_millisecond() <= now_ms() => "expired",
        _ => "active",
    };
    [
        // Print a value that `carom show` accepts: a bare code would refer to the default domain.
        link.domain
            .as_ref()
            .map_or(&link.code, |_| &link.short_url)
            .to_owned(),
        link.clicks.to_string(),
        link.created_at.strftime("%F").to_string(),
        state.to_owned(),
        truncate_with_ellipsis(&link.url, MAX_URL_CHARS),
        truncate_with_ellipsis(&link.tags.join(","), MAX_LABEL_CHARS),
        truncate_with_ellipsis(link.title.as_deref().unwrap_or_default(), MAX_LABEL_CHARS),
        truncate_with_ellipsis(&reasons.join("; "), MAX_REASON_CHARS),
    ]
}

#[derive(clap::Args)]
pub struct PaginationArgs {
    /// Rows per page, up to 1000 [default: 50, or 1000 with --all]
    #[arg(long, value_name = "N")]
    limit: Option<u32>,

    /// Continue from this cursor, printed with the previous page
    #[arg(long, allow_hyphen_values = true)]
    cursor: Option<String>,

    /// Print every page
    #[arg(long)]
    all: bool,
}

impl PaginationArgs {
    /// `print_page` prints one page and returns the cursor of the next.
    pub fn for_each_page(
        self,
        output: &OutputArgs,
        mut print_page: impl FnMut(&Pagination) -> CommandResult<Option<String>>,
    ) -> CommandResult {
        let mut paging = Pagination {
            cursor: self.cursor,
            limit: self.limit.or(self.all.then_some(MAX_PAGE_ITEMS)),
        };
        while let Some(cursor) = print_page(&paging)? {
            if !self.all {
                if !output.json {
                    print_to_stderr(format_args!(
                        "There are more: add --all, or --cursor {cursor}"
                    ));
                }
                break;
            }
            paging.cursor = Some(cursor);
        }
        Ok(())
    }
}
