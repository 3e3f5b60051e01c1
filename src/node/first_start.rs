//! Creates the first admin key, and prints instructions for creating a first link.
//!
//! The key is printed only to a terminal. Other output is likely to be stored as a log, so in that
//! case the key is written to a file that only its owner can read.

use std::fs::{self, OpenOptions};
use std::io::{self, IsTerminal, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use super::{Error, NodeConfig};
use crate::auth::{ApiKey, KeyRegistry};

pub(super) struct FirstStart {
    api_address: SocketAddr,
    /// Set if the dashboard is served only over HTTPS.
    https_origin: Option<String>,
    key_file: PathBuf,
    /// A newly created key that is not saved to a file.
    new_key: Option<ApiKey>,
    has_configured_key: bool,
    is_access_log_on_stdout: bool,
}

impl FirstStart {
    pub fn new(config: &NodeConfig) -> Self {
        let mut api_address = config.admin_listen_address.unwrap_or(config.listen_address);
        if api_address.ip().is_unspecified() {
            api_address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let (key_file, has_configured_key) =
            (config.data_dir.join("admin-key"), config.api_key.is_some());
        let https_origin = (config.tls.as_ref())
            .filter(|_| config.admin_listen_address.is_none())
            .and(config.base_url.as_ref())
            .and_then(|url| Some((url.host(), url.https_port()?)))
            .map(|(host, port)| match port {
                443 => format!("https://{host}"),
                _ => format!("https://{host}:{port}"),
            });
        Self {
            api_address,
            https_origin,
            key_file,
            new_key: None,
            has_configured_key,
            is_access_log_on_stdout: config.server.access_log == Some("-".into()),
        }
    }

    pub fn create_first_key(&mut self, keys: &KeyRegistry) -> Result<(), Error> {
        if io::stdout().is_terminal() {
            self.new_key = keys
                .create_initial_key(|_| Ok::<_, Error>(()))?
                .or(self.new_key.take());
        } else if keys.create_initial_key(|key| self.save_key(key))?.is_some() {
            tracing::info!(path = %self.key_file.display(), "the first admin key is in this file");
        }
        Ok(())
    }

    pub fn print_startup_message(&self) {
        // A program that reads the access log expects nothing but JSON.
        if self.is_access_log_on_stdout && !io::stdout().is_terminal() {
            return;
        }
        let origin =
            (self.https_origin.clone()).unwrap_or_else(|| format!("http://{}", self.api_address));
        let mut message = format!("\ncarom is ready at {origin}\n\n");
        let key_argument = match &self.new_key {
            Some(key) => {
                message += &format!(
                    "Your admin key, shown only this once:\n\n  {}\n\n",
                    key.expose_secret()
                );
                key.expose_secret().to_owned()
            }
            None if !self.has_configured_key && self.key_file.exists() => {
                let path = self.key_file.to_string_lossy();
                format!("$(cat '{}')", path.replace('\'', r"'\''"))
            }
            None => "$CAROM_API_KEY".to_owned(),
        };
        message += &format!(
            "Shorten a URL:\n\n  curl {origin}/api/v1/urls -H \"Authorization: Bearer {key_argument}\" \
             -d '{{\"url\": \"https://example.com\"}}'\n\n\
             Or sign in with the key at {origin}/admin\n\n"
        );
        // A closed standard output must not stop the node.
        drop(io::stdout().write_all(message.as_bytes()));
    }

    fn save_key(&self, key: &ApiKey) -> Result<(), Error> {
        // An existing file would keep its permissions.
        drop(fs::remove_file(&self.key_file));
        (OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&self.key_file))
        .and_then(|mut file| {
            writeln!(file, "{}", key.expose_secret()).and_then(|()| file.sync_all())
        })
        .map_err(Error::wrap_io(format!(
            "save the first key to {} (--api-key needs no file)",
            self.key_file.display()
        )))
    }
}
