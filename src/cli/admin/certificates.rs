//! `carom certificates`.

use ureq::http::Method;

use crate::auth::Principal;
use crate::cli::CommandResult;
use crate::cli::backend_args::BackendArgs;
use crate::cli::output::{EscapedText, OutputArgs, format_or_dash, format_timestamp};
use crate::service::{CertificateList, CertificateView};

#[derive(clap::Args)]
#[group(id = "certificate_commands")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List each host's certificate state, expiry and last error
    #[command(after_help = "Example:\n  carom certificates list")]
    List,

    /// Have a running node order a host's certificate now, for example after a DNS fix
    #[command(after_help = "Example:\n  carom certificates renew go.example.com")]
    Renew {
        /// The base URL's host, or a registered domain
        host: String,
    },
}

pub fn run(args: Args) -> CommandResult {
    let output = &args.output;
    let client = args.backend.connect_to_server()?;
    let open_service =
        || (args.backend.database.open_service(false)).map(|services| services.certificates);
    match args.action {
        Action::List => {
            let list: CertificateList = match &client {
                Some(client) => client
                    .build_call(Method::GET, &["certificates"])
                    .send()?
                    .read_json()?,
                None => open_service()?.list_certificates(&Principal::ADMIN)?,
            };
            Ok(output.print(&list, || format_table(&list.certificates))?)
        }
        Action::Renew { host } => {
            let view: CertificateView = match &client {
                Some(client) => client
                    .build_call(Method::POST, &["certificates", &host, "renew"])
                    .send()?
                    .read_json()?,
                None => open_service()?.renew_certificate(&Principal::ADMIN, &host)?,
            };
            let message = "Scheduled the order. `carom certificates list` shows its result.";
            Ok(output.print(&view, || EscapedText::line(message))?)
        }
    }
}

fn format_table(certificates: &[CertificateView]) -> EscapedText {
    let format_row = |view: &CertificateView| {
        [
            view.host.clone(),
            view.state.as_str().to_owned(),
            format_or_dash(view.expires_at.map(format_timestamp)),
            format_timestamp(view.next_order_at),
            format_or_dash(view.last_error.as_ref()),
        ]
    };
    EscapedText::from_table(
        ["HOST", "STATE", "EXPIRES", "NEXT ORDER", "LAST ERROR"],
        certificates.iter().map(format_row),
    )
}
