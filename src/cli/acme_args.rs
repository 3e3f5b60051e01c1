//! The `serve` flags that configure automatic certificates.

use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use instant_acme::LetsEncrypt;

use super::get_non_blank;
use crate::acme::{self, AcmeConfig};
use crate::http_client::parse_endpoint_url;

#[derive(clap::Args)]
#[group(id = "certificates")]
pub struct Args {
    /// Obtain and renew certificates for the base URL's host and each registered domain. This
    /// accepts the certificate authority's terms of service; needs --tls-listen
    #[arg(long, env = "CAROM_ACME", value_parser = BoolishValueParser::new())]
    acme: bool,

    /// The contact address of the ACME account
    #[arg(long, env = "CAROM_ACME_EMAIL", value_name = "ADDRESS")]
    acme_email: Option<String>,

    /// The certificate authority's ACME directory [default: Let's Encrypt]
    #[arg(long, env = "CAROM_ACME_DIRECTORY", value_name = "URL")]
    acme_directory: Option<String>,

    /// CA certificates for verifying --acme-directory [default: the system trust store]
    #[arg(long, env = "CAROM_ACME_CA_FILE", value_name = "FILE")]
    acme_ca_file: Option<PathBuf>,
}

impl Args {
    /// Returns `None` without `--acme`.
    pub fn build_config(&self) -> Result<Option<AcmeConfig>, String> {
        let email = get_non_blank(&self.acme_email);
        let directory = get_non_blank(&self.acme_directory);
        if !self.acme {
            return match email.or(directory).is_some() || self.acme_ca_file.is_some() {
                true => Err("--acme-email, --acme-directory and --acme-ca-file need --acme".into()),
                false => Ok(None),
            };
        }
        if email.is_some_and(|email| !is_email_address(email)) {
            return Err("--acme-email must be one address, such as ops@example.com".into());
        }
        let directory_url = parse_endpoint_url(directory.unwrap_or(LetsEncrypt::Production.url()))
            .ok()
            .filter(|url| url.scheme() == "https")
            .ok_or("--acme-directory must be a URL that starts with https://")?;
        let ca_certificates = self.acme_ca_file.as_ref().map(|path| {
            acme::read_ca_file(path)
                .map_err(|error| format!("cannot read --acme-ca-file {}: {error}", path.display()))
        });
        Ok(Some(AcmeConfig {
            directory_url: directory_url.into(),
            email: email.map(str::to_owned),
            ca_certificates: ca_certificates.transpose()?,
        }))
    }
}

/// Whether `text` can follow `mailto:` as a single address. The authority validates the rest.
fn is_email_address(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_graphic() && !b",:?<>".contains(&byte);
    text.bytes().all(is_allowed)
        && (text.split_once('@')).is_some_and(|(user, host)| !user.is_empty() && host.contains('.'))
}
