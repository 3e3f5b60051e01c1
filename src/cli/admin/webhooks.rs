//! `carom webhooks`.

use serde_json::json;

use super::{Args, print_confirmation};
use crate::auth::Principal;
use crate::cli::CommandResult;
use crate::cli::output::{EscapedText, format_or_dash, format_timestamp, print_to_stderr};
use crate::webhooks::{EndpointView, NewEndpoint};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Add an endpoint and print its signing secret; it cannot be shown again
    #[command(after_help = "Examples:
  carom webhooks add https://crm.example.com/hooks --events link.created,link.deleted
  carom webhooks add https://pager.example.com/carom --events 'alert.*'")]
    Add {
        /// The URL that receives events as POST requests
        url: String,
        /// Event types such as link.created, or patterns such as 'alert.*' [default: all]
        #[arg(long, value_name = "TYPES", value_delimiter = ',')]
        events: Vec<String>,
        /// Only events about this owner's links
        #[arg(long, value_name = "NAME")]
        owner: Option<String>,
    },
    /// List the endpoints with their pending message counts
    #[command(after_help = "Example:\n  carom webhooks list")]
    List,
    /// Show an endpoint with its latest failures
    #[command(after_help = "Example:\n  carom webhooks show wh_1f0c9a7be2d44c03")]
    Show {
        /// The endpoint id, from `carom webhooks list`
        id: String,
    },
    /// Send a test event from this process; fails unless the endpoint accepts it
    #[command(after_help = "Example:\n  carom webhooks test wh_1f0c9a7be2d44c03")]
    Test {
        /// The endpoint id, from `carom webhooks list`
        id: String,
    },
    /// Re-enable an endpoint and retry its pending messages immediately
    #[command(after_help = "Example:\n  carom webhooks resume wh_1f0c9a7be2d44c03")]
    Resume {
        /// The endpoint id, from `carom webhooks list`
        id: String,
    },
    /// Remove an endpoint and its pending messages
    #[command(after_help = "Example:\n  carom webhooks remove wh_1f0c9a7be2d44c03")]
    Remove {
        /// The endpoint id, from `carom webhooks list`
        id: String,
    },
}

pub fn run(args: Args<Action>) -> CommandResult {
    let may_initialize = matches!(args.action, Action::Add { .. });
    let service = args.database.open_without_policy(may_initialize)?.webhooks;
    let (admin, output) = (&Principal::ADMIN, args.output);
    match args.action {
        Action::Add { url, events, owner } => {
            let endpoint = service.run_as_admin(admin, |webhooks| {
                webhooks.add_endpoint(NewEndpoint { url, events, owner })
            })?;
            output.print(&endpoint, || format_details(&endpoint))?;
            print_to_stderr("Keep the secret: it is not shown again.");
        }
        Action::List => {
            let endpoints = service.run_as_admin(admin, |webhooks| webhooks.list_endpoints())?;
            let header = ["ID", "STATE", "WAITING", "OWNER", "EVENTS", "URL"];
            output.print(&json!({ "webhooks": endpoints }), || {
                EscapedText::from_table(header, endpoints.iter().map(format_row))
            })?;
        }
        Action::Show { id } => {
            let webhook = service.run_as_admin(admin, |webhooks| webhooks.get_endpoint(&id))?;
            output.print(&webhook, || format_details(&webhook))?;
        }
        Action::Test { id } => {
            let test_result =
                service.run_as_admin(admin, |webhooks| webhooks.test_endpoint(&id))?;
            let message = if test_result.delivered {
                "Delivered."
            } else {
                "Not delivered."
            };
            output.print(&test_result, || EscapedText::line(message))?;
            test_result.error.map_or(Ok(()), Err)?;
        }
        Action::Resume { id } => {
            service.run_as_admin(admin, |webhooks| webhooks.resume_endpoint(&id))?;
            print_confirmation(&output, "Resumed the webhook.")?;
        }
        Action::Remove { id } => {
            service.run_as_admin(admin, |webhooks| webhooks.remove_endpoint(&id))?;
            print_confirmation(&output, "Removed the webhook.")?;
        }
    }
    Ok(())
}

fn format_row(webhook: &EndpointView) -> [String; 6] {
    [
        webhook.id.clone(),
        format_state(webhook),
        webhook.waiting.to_string(),
        format_or_dash(webhook.owner.as_ref()),
        format_events(webhook),
        webhook.url.clone(),
    ]
}

fn format_details(webhook: &EndpointView) -> EscapedText {
    let fields = [
        ("id", Some(webhook.id.clone())),
        ("url", Some(webhook.url.clone())),
        ("events", Some(format_events(webhook))),
        ("owner", webhook.owner.clone()),
        ("secret", webhook.secret.clone()),
        ("state", Some(format_state(webhook))),
        ("waiting", Some(webhook.waiting.to_string())),
        (
            "dropped",
            (webhook.dropped > 0).then(|| webhook.dropped.to_string()),
        ),
        ("delivered", webhook.last_delivery_at.map(format_timestamp)),
    ];
    let failures = webhook.failures.iter().map(|failure| {
        let line = format!(
            "{} {}, attempt {}: {}",
            format_timestamp(failure.at),
            failure.message_id,
            failure.attempt,
            failure.error
        );
        ("failed", Some(line))
    });
    EscapedText::from_fields(fields.into_iter().chain(failures))
}

fn format_state(webhook: &EndpointView) -> String {
    let failed_at = webhook.failures.first().map(|failure| failure.at);
    match webhook.disabled {
        true => "disabled",
        false if failed_at > webhook.last_delivery_at => "failing",
        false => "ok",
    }
    .to_owned()
}

fn format_events(webhook: &EndpointView) -> String {
    match webhook.events.is_empty() {
        true => "all".to_owned(),
        false => webhook.events.join(","),
    }
}
