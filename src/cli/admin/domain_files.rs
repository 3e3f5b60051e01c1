//! `carom domains files`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use ureq::http::Method;

use super::print_confirmation;
use crate::auth::Principal;
use crate::cli::CommandResult;
use crate::cli::api_client::{ApiCall, ApiClient};
use crate::cli::backend_args::BackendArgs;
use crate::cli::output::{EscapedText, OutputArgs, format_timestamp};
use crate::service::{DomainFileList, DomainFileView, MAX_DOMAIN_FILE_BYTES, NewDomainFile};

#[derive(clap::Args)]
#[group(id = "files")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    backend: BackendArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Add a file, or replace the one at the same path
    #[command(
        after_help = "Example:\n  carom domains files put go.example.com robots.txt ./robots.txt"
    )]
    Put {
        /// The domain name
        host: String,

        /// robots.txt, favicon.ico, or a path that starts with .well-known/
        path: String,

        /// The local file with the content, at most 256 KiB
        file: PathBuf,

        /// The media type to serve it with [default: derived from PATH]
        #[arg(long, value_name = "TYPE")]
        content_type: Option<String>,
    },

    /// List a domain's files
    #[command(after_help = "Example:\n  carom domains files list go.example.com")]
    List {
        /// The domain name
        host: String,
    },

    /// Remove a file
    #[command(after_help = "Example:\n  carom domains files remove go.example.com robots.txt")]
    Remove {
        /// The domain name
        host: String,

        /// The path that the file is served at
        path: String,
    },
}

pub fn run(Args { action, backend }: Args, output: &OutputArgs) -> CommandResult {
    let client = backend.connect_to_server()?;
    let open_service =
        || (backend.database.open_service(false)).map(|services| services.domain_files);
    match action {
        Action::Put {
            host,
            path,
            file,
            content_type,
        } => {
            let new_file = NewDomainFile {
                path: &path,
                content_type: content_type.as_deref(),
                content: &read_content(&file)?,
            };
            let view = match &client {
                Some(client) => build_file_call(client, Method::PUT, &host, &path)
                    .send_content(new_file.content, new_file.content_type)?
                    .read_json()?,
                None => open_service()?.put_file(&Principal::ADMIN, &host, &new_file)?,
            };
            Ok(output.print(&view, || format_table([&view]))?)
        }
        Action::List { host } => {
            let list: DomainFileList = match &client {
                Some(client) => client
                    .build_call(Method::GET, &["domains", &host, "files"])
                    .send()?
                    .read_json()?,
                None => open_service()?.list_files(&Principal::ADMIN, &host)?,
            };
            Ok(output.print(&list, || format_table(&list.files))?)
        }
        Action::Remove { host, path } => {
            match &client {
                Some(client) => drop(build_file_call(client, Method::DELETE, &host, &path).send()?),
                None => open_service()?.remove_file(&Principal::ADMIN, &host, &path)?,
            }
            print_confirmation(output, "Removed the file.")
        }
    }
}

/// `path` is sent as one segment, so that `..` in it cannot select another route.
fn build_file_call<'a>(
    client: &'a ApiClient,
    method: Method,
    host: &str,
    path: &str,
) -> ApiCall<'a> {
    client.build_call(method, &["domains", host, "files", path])
}

/// Reads one byte more than the limit at most, which is enough for the service to reject the file.
fn read_content(path: &Path) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    File::open(path)
        .and_then(|file| {
            file.take(MAX_DOMAIN_FILE_BYTES as u64 + 1)
                .read_to_end(&mut content)
        })
        .map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot read {}: {error}", path.display()),
            )
        })?;
    Ok(content)
}

fn format_table<'a>(files: impl IntoIterator<Item = &'a DomainFileView>) -> EscapedText {
    let format_row = |file: &DomainFileView| {
        [
            file.path.clone(),
            file.content_type.clone(),
            file.size_bytes.to_string(),
            format_timestamp(file.updated_at),
        ]
    };
    EscapedText::from_table(
        ["PATH", "TYPE", "BYTES", "UPDATED"],
        files.into_iter().map(format_row),
    )
}
