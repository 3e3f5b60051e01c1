//! `carom domains`.

use serde_json::json;

use super::{Args, domain_files, print_confirmation};
use crate::auth::Principal;
use crate::cli::CommandResult;
use crate::cli::output::{EscapedText, format_or_dash};
use crate::service::{DomainTargets, DomainView, NewDomain};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Register a domain, with its own namespace of codes
    #[command(
        after_help = "Example:\n  carom domains add go.example.com --root-url https://example.com"
    )]
    Add(DomainArgs),

    /// List the registered domains
    #[command(after_help = "Example:\n  carom domains list")]
    List,

    /// Change a domain's owners, or its root and not-found URLs; an empty value clears the setting
    #[command(after_help = "Examples:
  carom domains edit go.example.com --owner marketing --owner sales
  carom domains edit go.example.com --not-found-url https://example.com/404 --root-url=")]
    Edit(DomainArgs),

    /// Remove a domain that has no links
    #[command(after_help = "Example:\n  carom domains remove go.example.com")]
    Remove {
        /// The domain name
        host: String,
    },

    /// Manage a domain's robots.txt, favicon.ico and .well-known/*
    Files(Box<domain_files::Args>),
}

#[derive(clap::Args)]
pub struct DomainArgs {
    /// The domain name, without a scheme or port
    host: String,

    /// Redirect target for /
    #[arg(long, value_name = "URL")]
    root_url: Option<String>,

    /// Redirect target for unknown codes
    #[arg(long, value_name = "URL")]
    not_found_url: Option<String>,

    /// Only these owners may add links; repeatable, and replaces the list [default: every owner]
    #[arg(long, value_name = "NAME")]
    owner: Option<Vec<String>>,
}

pub fn run(args: Args<Action>) -> CommandResult {
    let output = &args.output;
    let may_initialize = matches!(args.action, Action::Add(_));
    let open_service =
        || (args.database.open_service(may_initialize)).map(|services| services.domains);
    let non_empty = |url: String| Some(url).filter(|url| !url.is_empty());
    let to_restriction = |names: Vec<String>| Some(names).filter(|names| *names != [""]);
    let domain = match args.action {
        Action::Add(domain) => {
            let new_domain = NewDomain {
                host: domain.host,
                root_url: domain.root_url.and_then(non_empty),
                not_found_url: domain.not_found_url.and_then(non_empty),
                owners: domain.owner.and_then(to_restriction),
            };
            open_service()?.add_domain(&Principal::ADMIN, &new_domain)?
        }
        Action::Edit(domain) => {
            let targets = DomainTargets {
                root_url: domain.root_url.map(non_empty),
                not_found_url: domain.not_found_url.map(non_empty),
                owners: domain.owner.map(to_restriction),
            };
            open_service()?.edit_domain(&Principal::ADMIN, &domain.host, &targets)?
        }
        Action::Files(args) => return domain_files::run(*args, output),
        Action::List => {
            let domains = open_service()?.list_domains_with_certificates(&Principal::ADMIN)?;
            return Ok(output.print(&json!({ "domains": domains }), || format_table(&domains))?);
        }
        Action::Remove { host } => {
            open_service()?.remove_domain(&Principal::ADMIN, &host)?;
            return print_confirmation(output, "Removed the domain.");
        }
    };
    Ok(output.print(&domain, || format_table([&domain]))?)
}

fn format_table<'a>(domains: impl IntoIterator<Item = &'a DomainView>) -> EscapedText {
    let format_row = |domain: &DomainView| {
        [
            domain.host.clone(),
            format_or_dash(domain.is_default.then_some("yes")),
            format_or_dash(domain.root_url.as_ref()),
            format_or_dash(domain.not_found_url.as_ref()),
            format_or_dash(domain.certificate.as_ref().map(|view| view.state.as_str())),
            format_or_dash(domain.owners.as_ref().map(|owners| owners.join(", "))),
        ]
    };
    EscapedText::from_table(
        [
            "HOST",
            "DEFAULT",
            "ROOT",
            "NOT FOUND",
            "CERTIFICATE",
            "OWNERS",
        ],
        domains.into_iter().map(format_row),
    )
}
