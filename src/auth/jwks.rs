//! An identity provider's signing keys, from its JWKS document.

use std::time::Duration;

use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, DecodingKey, Header};
use serde::Deserialize;
use url::{Host, Url};

use crate::http_client;

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DOCUMENT_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct IdentityProvider {
    pub jwks_url: Url,
    /// The accepted values of `iss`. They share one namespace of subjects.
    pub issuers: Vec<String>,
    pub audience: String,
    pub groups_claim: String,
    pub refresh_interval: Duration,
}

pub(super) struct SigningKey {
    pub jwk: Jwk,
    pub key: DecodingKey,
}

impl IdentityProvider {
    /// Requires HTTPS except on loopback: an attacker who can modify the document in transit can
    /// authenticate as any owner.
    pub fn parse_url(text: &str) -> Result<Url, &'static str> {
        let url = http_client::parse_endpoint_url(text)?;
        let is_loopback = match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        };
        (url.scheme() == "https" || is_loopback)
            .then_some(url)
            .ok_or("must start with https://, unless it is on this machine")
    }

    /// Fetches the JWKS document, skipping encryption keys and unsupported key types.
    pub(super) fn fetch_signing_keys(&self) -> Result<Vec<SigningKey>, String> {
        #[derive(Deserialize)]
        struct JwksDocument {
            keys: Vec<serde_json::Value>,
        }

        let request = http_client::build_agent(RESPONSE_TIMEOUT, 0).get(self.jwks_url.as_str());
        let response = request.call().map_err(|error| error.to_string())?;
        if !response.status().is_success() {
            return Err(format!("it responded with status {}", response.status()));
        }
        let body = std::io::Read::take(response.into_body().into_reader(), MAX_DOCUMENT_BYTES);
        let document: JwksDocument = serde_json::from_reader(std::io::BufReader::new(body))
            .map_err(|error| format!("its response is not a JWKS document: {error}"))?;
        let parse_signing_key = |value| {
            let jwk: Jwk = serde_json::from_value(value).ok()?;
            let key = DecodingKey::from_jwk(&jwk).ok()?;
            matches!(
                jwk.common.public_key_use,
                None | Some(PublicKeyUse::Signature)
            )
            .then_some(SigningKey { jwk, key })
        };
        Ok(document
            .keys
            .into_iter()
            .filter_map(parse_signing_key)
            .collect())
    }
}

impl SigningKey {
    /// Whether this key can have signed a token with `header`.
    pub fn matches_header(&self, header: &Header) -> bool {
        let common = &self.jwk.common;
        (header.kid.is_none() || header.kid == common.key_id)
            && self.key.family() == header.alg.family()
            && (common.key_algorithm)
                .is_none_or(|algorithm| Algorithm::try_from(algorithm).ok() == Some(header.alg))
    }
}
