//! `carom show`.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::backend_args::BackendArgs;
use super::link_reference::LinkReference;
use super::output::{EscapedText, OutputArgs, format_timestamp};
use super::{CommandResult, link_backend};
use crate::model::Kind;
use crate::service::field_table::{FieldInput, LINK_FIELDS};

/// Show a link and its options
#[derive(clap::Args)]
#[command(after_help = "Examples:
  carom show sale
  carom show https://s.example.com/sale --json")]
pub struct ShowArgs {
    /// The link's code or short URL
    code: String,

    #[command(flatten)]
    link_reference: LinkReference,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

/// The fields of a `LinkView` that `LINK_FIELDS` does not describe how to display.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LinkDetails {
    short_url: String,
    url: String,
    owner: String,
    kind: Kind,
    created_at: Timestamp,
    /// A node of release 0.1.0 omits it.
    updated_at: Option<Timestamp>,
    starts_at: Option<Timestamp>,
    expires_at: Option<Timestamp>,
    tags: Vec<String>,
    status: u16,
    max_clicks: Option<i64>,
    spent_clicks: Option<i64>,
    has_password: bool,
    rules: Vec<Box<RawValue>>,
    disabled: bool,
    blocked: Option<String>,
}

pub fn run(args: &ShowArgs) -> CommandResult {
    let backend = link_backend::open_without_policy(&args.backend)?;
    let link = backend.get_link(&args.link_reference.parse_selector(&args.code))?;
    print_link(&args.output, &link)
}

pub fn print_link(output: &OutputArgs, link: &RawValue) -> CommandResult {
    let view: LinkDetails = serde_json::from_str(link.get())?;
    let values: Value = serde_json::from_str(link.get())?;
    let (mut flags, mut text_rows) = (Vec::new(), Vec::new());
    flags.extend(view.disabled.then_some("disabled"));
    flags.extend((view.kind == Kind::Route).then_some("route"));
    for field in LINK_FIELDS {
        match (field.input, &values[field.name]) {
            (FieldInput::Flag { cli_name, .. }, Value::Bool(true)) => flags.push(cli_name),
            (FieldInput::Text { label, .. }, Value::String(text)) => {
                text_rows.push((label, Some(text.clone())))
            }
            _ => {}
        }
    }
    flags.extend(view.has_password.then_some("password"));
    let non_empty = |text: String| Some(text).filter(|text| !text.is_empty());
    let leading_rows = [
        ("Short URL", Some(view.short_url)),
        ("URL", Some(view.url)),
        ("Blocked", view.blocked),
    ];
    let trailing_rows = [
        ("Tags", non_empty(view.tags.join(", "))),
        ("Owner", Some(view.owner)),
        ("Created", Some(format_timestamp(view.created_at))),
        (
            "Updated",
            view.updated_at
                .filter(|&time| time != view.created_at)
                .map(format_timestamp),
        ),
        ("Starts", view.starts_at.map(format_timestamp)),
        ("Expires", view.expires_at.map(format_timestamp)),
        ("Status", Some(view.status.to_string())),
        (
            "Max clicks",
            view.max_clicks.map(|max_clicks| match view.spent_clicks {
                Some(spent_clicks) => format!("{max_clicks} ({spent_clicks} spent)"),
                None => max_clicks.to_string(),
            }),
        ),
        ("Options", non_empty(flags.join(", "))),
    ];
    let rules = (view.rules.iter()).map(|rule| ("Rule", Some(rule.to_string())));
    let rows = leading_rows
        .into_iter()
        .chain(text_rows)
        .chain(trailing_rows)
        .chain(rules);
    Ok(output.print(&link, || EscapedText::from_fields(rows))?)
}
