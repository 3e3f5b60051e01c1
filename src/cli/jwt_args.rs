//! Flags that configure JWT authentication against an identity provider.

use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use url::Url;

use super::serve::parse_bounded_duration;
use crate::auth::IdentityProvider;

#[derive(clap::Args)]
#[group(id = "identity")]
pub struct Args {
    /// Accept JWTs signed with the keys at this JWKS URL; the sub claim is the owner
    #[arg(long, env = "CAROM_JWKS_URL", value_name = "URL", value_parser = IdentityProvider::parse_url)]
    #[arg(requires_all = ["jwt_issuer", "jwt_audience"])]
    jwks_url: Option<Url>,

    /// An accepted value of the iss claim; repeatable
    #[arg(
        long,
        env = "CAROM_JWT_ISSUER",
        value_name = "ISSUER",
        value_delimiter = ',',
        requires = "jwks_url"
    )]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    jwt_issuer: Vec<String>,

    /// Value that the aud claim must contain; for Cognito, the app client id
    #[arg(
        long,
        env = "CAROM_JWT_AUDIENCE",
        value_name = "AUDIENCE",
        requires = "jwks_url"
    )]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    jwt_audience: Option<String>,

    /// Interval between JWKS refreshes
    #[arg(long, env = "CAROM_JWKS_REFRESH", value_name = "TIME", default_value = "5m", value_parser = parse_bounded_duration)]
    jwks_refresh: Duration,
}

impl Args {
    pub fn into_provider(self, groups_claim: &str) -> Option<IdentityProvider> {
        Some(IdentityProvider {
            jwks_url: self.jwks_url?,
            issuers: self.jwt_issuer,
            audience: self.jwt_audience?,
            groups_claim: groups_claim.into(),
            refresh_interval: self.jwks_refresh,
        })
    }
}
