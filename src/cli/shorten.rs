//! `carom shorten`.

use super::backend_args::BackendArgs;
use super::link_args::LinkArgs;
use super::output::{EscapedText, OutputArgs};
use super::{CommandResult, link_backend};
use crate::model::Owner;
use crate::service::Fields;

/// Create a link and print its short URL
#[derive(clap::Args)]
#[group(id = "shorten")]
#[command(after_help = "Examples:
  carom shorten https://example.com/a/long/path
  carom shorten https://example.com/sale --alias sale --ttl 7d --tag spring
  carom shorten https://example.com/report --max-clicks 1 --password-stdin < password.txt")]
pub struct Args {
    /// The target URL
    url: String,

    /// The registered domain of the link [default: the base URL's domain]
    #[arg(long, value_name = "HOST")]
    domain: Option<String>,

    /// The link's owner; not with --server, where the key determines it [default: admin]
    #[arg(long)]
    owner: Option<Owner>,

    /// Generate a random code of this length, 8 to 22 characters, for a secret target
    #[arg(long, value_name = "N", conflicts_with = "alias")]
    code_length: Option<usize>,

    /// Create a new link even if the owner already has a plain link to this URL
    #[arg(long)]
    no_dedupe: bool,

    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    backend: BackendArgs,
    #[command(flatten)]
    options: LinkArgs,
}

pub fn run(args: Args) -> CommandResult {
    let fields = Fields {
        url: Some(Some(args.url)),
        domain: args.domain.map(Some),
        code_length: args.code_length,
        dedupe: args.no_dedupe.then_some(false),
        ..args.options.into_fields()?
    };
    let backend =
        link_backend::open_backend(&args.backend, |database| database.open_service(true))?;
    let link = backend.create_link(args.owner, &fields)?;
    let short_url = link_backend::parse_short_url(&link)?;
    Ok(args.output.print(&link, || EscapedText::line(short_url))?)
}
