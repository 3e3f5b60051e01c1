//! Loads the installation's account for the configured directory, and registers it if needed.
//!
//! While there is no account, the scheduler starts only one order across all nodes, so the account
//! is registered once.

use instant_acme::{Account, NewAccount};
use tokio::runtime::Runtime;

use super::AcmeConfig;
use super::error::OrderError;
use super::transport::Transport;
use crate::store::{QueryTimeout, Store};

/// Returns the account and its serialized credentials.
pub fn load_account(
    config: &AcmeConfig,
    store: &Store,
    transport: &Transport,
    runtime: &Runtime,
) -> Result<(Account, String), OrderError> {
    let directory = &config.directory_url;
    let stored = store.read(QueryTimeout::Background, |db| {
        db.get_acme_account(directory)
    })?;
    let email = config.email.as_deref().unwrap_or(&stored.email);
    let contact = (!email.is_empty()).then(|| format!("mailto:{email}"));
    let contact = contact.as_deref();
    let builder = Account::builder_with_http(Box::new(transport.clone()));
    let (account, credentials) = match stored.credentials {
        Some(credentials) => {
            let parsed = serde_json::from_str(&credentials).map_err(instant_acme::Error::Json)?;
            let account = runtime.block_on(builder.from_credentials(parsed))?;
            if email == stored.email {
                return Ok((account, credentials));
            }
            // A rejected address must not prevent renewals.
            if let Err(error) = runtime.block_on(account.update_contacts(contact.as_slice())) {
                tracing::warn!(%error, "cannot update the ACME account's email address");
                return Ok((account, credentials));
            }
            (account, credentials)
        }
        None => {
            let request = NewAccount {
                contact: contact.as_slice(),
                terms_of_service_agreed: true,
                only_return_existing: false,
            };
            let (account, credentials) =
                runtime.block_on(builder.create(&request, directory.clone(), None))?;
            tracing::info!(account = account.id(), "registered an ACME account");
            let credentials = serde_json::to_string(&credentials);
            (account, credentials.map_err(instant_acme::Error::Json)?)
        }
    };
    store.write(QueryTimeout::Background, |db| {
        db.set_acme_credentials(directory, &credentials, email)
    })?;
    Ok((account, credentials))
}
