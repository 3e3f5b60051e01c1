//! Flags that configure dashboard sign-in through OpenID Connect.

use clap::builder::NonEmptyStringValueParser;
use openidconnect::IssuerUrl;

use super::get_non_blank;
use crate::auth::{IdentityProvider, OidcConfig};

#[derive(clap::Args)]
#[group(id = "oidc")]
pub struct Args {
    /// Offer dashboard sign-in through the OpenID Connect provider with this issuer URL
    #[arg(long, env = "CAROM_OIDC_ISSUER", value_name = "URL", value_parser = parse_issuer)]
    #[arg(requires = "oidc_client_id")]
    oidc_issuer: Option<IssuerUrl>,

    /// Client id at the provider; its redirect URI is /admin/sign-in/callback
    #[arg(
        long,
        env = "CAROM_OIDC_CLIENT_ID",
        value_name = "ID",
        requires = "oidc_issuer"
    )]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    oidc_client_id: Option<String>,

    /// Client secret; omit it for a public client
    #[arg(
        long,
        env = "CAROM_OIDC_CLIENT_SECRET",
        value_name = "SECRET",
        hide_env_values = true
    )]
    #[arg(requires = "oidc_issuer")]
    oidc_client_secret: Option<String>,

    /// Claim that lists a user's groups, at sign-in and in JWTs
    #[arg(
        long,
        env = "CAROM_OIDC_GROUPS_CLAIM",
        value_name = "CLAIM",
        default_value = "groups"
    )]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub oidc_groups_claim: String,

    /// Group whose members sign in as administrators
    #[arg(
        long,
        env = "CAROM_OIDC_ADMIN_GROUP",
        value_name = "GROUP",
        requires = "oidc_issuer"
    )]
    oidc_admin_group: Option<String>,
}

impl Args {
    pub fn into_config(self) -> Option<OidcConfig> {
        Some(OidcConfig {
            issuer: self.oidc_issuer?,
            client_id: self.oidc_client_id?,
            client_secret: get_non_blank(&self.oidc_client_secret).map(Into::into),
            groups_claim: self.oidc_groups_claim,
            admin_group: get_non_blank(&self.oidc_admin_group).map(Into::into),
        })
    }
}

/// Does not normalize `text`, because issuers are compared as strings.
fn parse_issuer(text: &str) -> Result<IssuerUrl, String> {
    IdentityProvider::parse_url(text)?;
    IssuerUrl::new(text.into()).map_err(|error| error.to_string())
}
