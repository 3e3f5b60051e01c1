//! The link option flags that `shorten` and `edit` share, and their conversion to `Fields`.

use std::error::Error;
use std::fs::File;
use std::io::{self, BufRead};
use std::time::Duration;

use clap::builder::BoolishValueParser;

use super::error::UsageError;
use crate::model::{Kind, Rule, Status};
use crate::service::Fields;
use crate::text_input::decode_input;

#[derive(clap::Args)]
#[command(next_help_heading = "Link options", mut_args = configure_bool_flag)]
pub struct LinkArgs {
    /// A custom code to use instead of a generated one
    #[arg(long)]
    alias: Option<String>,

    /// Expire after this duration, such as 90m or 7d
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, conflicts_with = "expires_at")]
    ttl: Option<Duration>,

    /// Expire at this time, such as 2030-01-01T12:00:00Z
    #[arg(long, value_name = "WHEN")]
    expires_at: Option<String>,

    /// Redirect here once the link has expired or reached its click limit
    #[arg(long, value_name = "URL")]
    expired_url: Option<String>,

    /// Respond with 404 until this time
    #[arg(long, value_name = "WHEN")]
    starts_at: Option<String>,

    /// A searchable title; never shown to visitors
    #[arg(long, value_name = "TEXT")]
    title: Option<String>,

    /// The link's tags; repeatable or comma-separated
    #[arg(long, value_delimiter = ',')]
    tag: Option<Vec<String>>,

    /// The redirect status code: 301, 302, 307 or 308
    #[arg(long, value_parser = parse_status)]
    status: Option<Status>,

    /// With route, the URL is a local path that the proxy serves instead of a redirect
    #[arg(long)]
    kind: Option<Kind>,

    /// Append the request's query string to the target
    #[arg(long, value_name = BOOL_VALUE_NAME)]
    forward_query: Option<bool>,

    /// Append the request path after the code to the target
    #[arg(long, value_name = BOOL_VALUE_NAME)]
    forward_path: Option<bool>,

    /// Match the code case-insensitively
    #[arg(long, value_name = BOOL_VALUE_NAME)]
    ignore_case: Option<bool>,

    /// Show a confirmation page, so that mail scanners cannot consume the click limit
    #[arg(long, value_name = BOOL_VALUE_NAME)]
    confirm: Option<bool>,

    /// Respond with 410 instead of redirecting
    #[arg(long, value_name = BOOL_VALUE_NAME)]
    disabled: Option<bool>,

    /// Respond with 410 after this many clicks
    #[arg(long, value_name = "N")]
    max_clicks: Option<i64>,

    /// Require this password; use its environment variable or --password-stdin to keep it off the
    /// command line
    #[arg(long)]
    password: Option<String>,

    /// Read the password from the first line of standard input
    #[arg(long)]
    password_stdin: bool,

    /// A JSON array of rules, or @FILE to read the array from a file
    #[arg(long, value_name = "JSON", value_parser = parse_rules)]
    rules: Option<Rules>,
}

/// A type alias, so that clap parses the array as a single value.
type Rules = Vec<Rule>;

const BOOL_VALUE_NAME: &str = "BOOL";

/// Makes a boolean flag's value optional: `--confirm` means true, and `--confirm=false` false.
fn configure_bool_flag(arg: clap::Arg) -> clap::Arg {
    if arg
        .get_value_names()
        .is_none_or(|names| names != [BOOL_VALUE_NAME])
    {
        return arg;
    }
    arg.num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .value_parser(BoolishValueParser::new())
        .hide_possible_values(true)
}

impl LinkArgs {
    /// Returns `Fields` in which only the specified flags are set.
    pub fn into_fields(self) -> Result<Fields, Box<dyn Error>> {
        let password = match self.password_stdin {
            true => Some(read_password_from_stdin()?),
            false => self.password,
        };
        let to_seconds = |ttl: Duration| i64::try_from(ttl.as_secs()).unwrap_or(i64::MAX);
        Ok(Fields {
            alias: self.alias,
            kind: self.kind.map(Some),
            ttl_seconds: self.ttl.map(to_seconds).map(Some),
            expires_at: self.expires_at.map(Some),
            expired_url: self.expired_url.map(Some),
            starts_at: self.starts_at.map(Some),
            title: self.title.map(Some),
            tags: self.tag.map(Some),
            status: self.status.map(Some),
            forward_query: self.forward_query.map(Some),
            forward_path: self.forward_path.map(Some),
            ignore_case: self.ignore_case.map(Some),
            max_clicks: self.max_clicks.map(Some),
            confirm: self.confirm.map(Some),
            password: password.map(Some),
            rules: self.rules.map(Some),
            disabled: self.disabled.map(Some),
            ..Fields::default()
        })
    }
}

fn read_password_from_stdin() -> Result<String, Box<dyn Error>> {
    let line = decode_input(io::stdin()).lines().next().transpose();
    let line = line.map_err(|error| UsageError(format!("--password-stdin: {error}")))?;
    Ok(line.ok_or_else(|| UsageError("--password-stdin found nothing on standard input".into()))?)
}

fn parse_status(text: &str) -> Result<Status, String> {
    Status::try_from(text.parse().unwrap_or(0_u16)).map_err(|error| error.to_string())
}

fn parse_rules(text: &str) -> Result<Rules, Box<dyn Error + Send + Sync>> {
    let read_file = |path| io::read_to_string(decode_input(File::open(path)?));
    let file_contents = text.strip_prefix('@').map(read_file).transpose()?;
    Ok(serde_json::from_str(
        file_contents.as_deref().unwrap_or(text),
    )?)
}
