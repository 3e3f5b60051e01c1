//! JWTs from an identity provider. A token's subject is its owner, unless a request selects a team.
//!
//! A verified token is cached by its digest until it expires or the provider's keys change, so an
//! event loop authenticates it as quickly as an API key. While the provider is unavailable, the
//! last fetched keys remain in use.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, Validation};
use parking_lot::{Mutex, RwLock};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::api_keys::compute_digest;
use super::jwks::{IdentityProvider, SigningKey};
use crate::model::{Groups, Millis, Owner, now_ms};
use crate::runtime::{self, threads};

/// Only asymmetric algorithms, so that a public key can never be used as an HMAC secret.
const ALLOWED_ALGORITHMS: [Algorithm; 9] = {
    use Algorithm::*;
    [
        RS256, RS384, RS512, PS256, PS384, PS512, ES256, ES384, EdDSA,
    ]
};
const CLOCK_SKEW_SECONDS: u64 = 30;
const MAX_TOKEN_BYTES: usize = 16 << 10;
const MAX_CACHED_TOKENS: usize = 50_000;
const MAX_CACHED_GROUP_BYTES: usize = 32 << 20;
/// The minimum interval between fetches triggered by a failure or an unknown key.
const MIN_REFETCH_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    #[error("the token {0}")]
    Invalid(String),
    #[error("the token is signed with a key that the identity provider does not list")]
    UnknownKey,
    #[error("the identity provider's keys cannot be fetched; try again")]
    ProviderUnavailable,
}

/// The verified claims of a token.
#[derive(Clone)]
pub struct TokenIdentity {
    pub subject: Owner,
    pub groups: Groups,
}

pub struct JwtValidator {
    provider: IdentityProvider,
    keyring: RwLock<Arc<Keyring>>,
    /// When an unknown key last caused a fetch. Locked during each fetch, so that an older
    /// document never replaces a newer one.
    refetched_at: Mutex<Option<Instant>>,
    is_provider_unavailable: AtomicBool,
}

/// The provider's signing keys, and the tokens verified with them.
#[derive(Default)]
struct Keyring {
    keys: Vec<SigningKey>,
    verified_tokens: RwLock<TokenCache>,
}

#[derive(Default)]
struct TokenCache {
    by_digest: HashMap<[u8; 32], (TokenIdentity, Millis)>,
    group_bytes: usize,
}

#[derive(Deserialize)]
struct Claims {
    sub: String,
    exp: f64,
    #[serde(default)]
    aud: Value,
    #[serde(default)]
    client_id: Value,
    #[serde(default)]
    token_use: Value,
    #[serde(flatten)]
    other: Map<String, Value>,
}

impl Claims {
    /// Cognito's access tokens have no `aud`, and identify their app client with `client_id`.
    fn check_audience(&self, audience: &str) -> Result<(), TokenError> {
        let is_match = match &self.aud {
            Value::Array(audiences) => audiences.iter().any(|value| value == audience),
            Value::Null if self.token_use == "access" => self.client_id == audience,
            Value::Null => return Err(build_invalid_error("has no aud claim")),
            value => value == audience,
        };
        is_match
            .then_some(())
            .ok_or_else(|| build_invalid_error("is for another audience"))
    }
}

impl JwtValidator {
    /// Starts a background thread that fetches the keys immediately and then periodically.
    pub fn start(provider: IdentityProvider) -> Arc<Self> {
        let (keyring, refetched_at, is_provider_unavailable) = Default::default();
        let validator = Arc::new(Self {
            provider,
            keyring,
            refetched_at,
            is_provider_unavailable,
        });
        let background_validator = Arc::clone(&validator);
        runtime::spawn_named(threads::JWKS_REFRESHER, move || {
            loop {
                let fetch_guard = background_validator.refetched_at.lock();
                let delay = match background_validator.refresh_keys() {
                    true => background_validator.provider.refresh_interval,
                    false => background_validator
                        .provider
                        .refresh_interval
                        .min(MIN_REFETCH_INTERVAL),
                };
                drop(fetch_guard);
                if runtime::wait_for_shutdown(delay) {
                    return;
                }
            }
        });
        validator
    }

    /// Whether `credential` has the format of a JWT rather than an API key.
    pub fn has_jwt_format(credential: &[u8]) -> bool {
        credential.len() <= MAX_TOKEN_BYTES && memchr::memchr_iter(b'.', credential).count() == 2
    }

    /// Returns the identity in `token` if it was verified earlier and has not expired. Never blocks.
    pub fn lookup_cached(&self, token: &[u8]) -> Option<TokenIdentity> {
        let (digest, keyring) = (compute_digest(token), self.keyring.read());
        let (identity, expires_at) = keyring
            .verified_tokens
            .read()
            .by_digest
            .get(&digest)?
            .clone();
        (now_ms() < expires_at).then_some(identity)
    }

    /// Verifies `token` against the cached keys, with one signature check and no I/O.
    pub fn verify_token(&self, token: &[u8]) -> Result<TokenIdentity, TokenError> {
        let header = jsonwebtoken::decode_header(token)
            .map_err(|_| build_invalid_error("cannot be read"))?;
        if !ALLOWED_ALGORITHMS.contains(&header.alg) {
            return Err(build_invalid_error(
                "is signed with an algorithm that is not accepted",
            ));
        }
        let keyring = Arc::clone(&self.keyring.read());
        let mut matching_keys = keyring
            .keys
            .iter()
            .filter(|key| key.matches_header(&header));
        let key = matching_keys.next().ok_or(TokenError::UnknownKey)?;
        if header.kid.is_none() && matching_keys.next().is_some() {
            return Err(build_invalid_error(
                "has no kid, and the identity provider has several keys",
            ));
        }
        let mut validation = Validation::new(header.alg);
        validation.set_required_spec_claims(&["exp", "iss", "sub"]);
        validation.set_issuer(&self.provider.issuers);
        validation.validate_aud = false;
        (validation.validate_nbf, validation.leeway) = (true, CLOCK_SKEW_SECONDS);
        let claims: Claims = jsonwebtoken::decode(token, &key.key, &validation)?.claims;
        claims.check_audience(&self.provider.audience)?;
        let identity = TokenIdentity {
            subject: parse_subject(&claims.sub)
                .ok_or_else(|| build_invalid_error("has a subject that cannot be an owner"))?,
            groups: Groups::from_claims(&claims.other, &self.provider.groups_claim)
                .unwrap_or(Groups::NONE),
        };
        let expires_at = ((claims.exp + CLOCK_SKEW_SECONDS as f64) * 1000.0) as Millis;
        keyring.cache_token(compute_digest(token), identity.clone(), expires_at);
        Ok(identity)
    }

    /// For a token signed with an unknown key: refetches the keys, at most once per
    /// `MIN_REFETCH_INTERVAL`, and verifies `token` again. May block for seconds.
    pub fn refresh_and_verify(&self, token: &[u8]) -> Result<TokenIdentity, TokenError> {
        let mut refetched_at = self.refetched_at.lock();
        // The fetch that held the lock may have loaded the key.
        match self.verify_token(token) {
            Err(TokenError::UnknownKey) => {}
            result => return result,
        }
        if refetched_at.is_none_or(|fetched_at| fetched_at.elapsed() >= MIN_REFETCH_INTERVAL) {
            self.refresh_keys();
            *refetched_at = Some(Instant::now());
        }
        match self.verify_token(token) {
            Err(TokenError::UnknownKey) if self.is_provider_unavailable.load(Ordering::Relaxed) => {
                Err(TokenError::ProviderUnavailable)
            }
            result => result,
        }
    }

    /// Fetches the keys, and returns whether the fetch succeeded.
    fn refresh_keys(&self) -> bool {
        let fetch_result = self.provider.fetch_signing_keys();
        let was_unavailable = self
            .is_provider_unavailable
            .swap(fetch_result.is_err(), Ordering::Relaxed);
        let keys = match fetch_result {
            Ok(keys) => keys,
            Err(error) => {
                if !was_unavailable {
                    tracing::warn!("cannot fetch the identity provider's keys: {error}");
                }
                return false;
            }
        };
        let previous = Arc::clone(&self.keyring.read());
        let is_unchanged = keys
            .iter()
            .map(|key| &key.jwk)
            .eq(previous.keys.iter().map(|key| &key.jwk));
        if keys.is_empty() {
            tracing::warn!("the identity provider lists no key that can verify a token");
        } else if was_unavailable || !is_unchanged {
            tracing::info!(keys = keys.len(), "fetched the identity provider's keys");
        }
        if !is_unchanged {
            let verified_tokens = RwLock::default();
            *self.keyring.write() = Arc::new(Keyring {
                keys,
                verified_tokens,
            });
        }
        true
    }
}

impl Keyring {
    fn cache_token(&self, digest: [u8; 32], identity: TokenIdentity, expires_at: Millis) {
        let mut verified_tokens = self.verified_tokens.write();
        let evicted = (verified_tokens.by_digest.len() >= MAX_CACHED_TOKENS
            || verified_tokens.group_bytes >= MAX_CACHED_GROUP_BYTES)
            .then(|| std::mem::take(&mut *verified_tokens));
        verified_tokens.group_bytes += identity.groups.as_stored().len();
        verified_tokens
            .by_digest
            .insert(digest, (identity, expires_at));
        // The evicted table is freed after releasing the lock, which event loops acquire.
        drop(verified_tokens);
        drop(evicted);
    }
}

impl From<jsonwebtoken::errors::Error> for TokenError {
    fn from(error: jsonwebtoken::errors::Error) -> Self {
        match error.kind() {
            ErrorKind::ExpiredSignature => build_invalid_error("has expired"),
            ErrorKind::ImmatureSignature => build_invalid_error("is not valid yet"),
            ErrorKind::InvalidIssuer => build_invalid_error("is from another issuer"),
            ErrorKind::InvalidSignature => build_invalid_error("has a wrong signature"),
            _ => build_invalid_error(&format!("cannot be read: {error}")),
        }
    }
}

/// `subject` must be unchanged by parsing; otherwise two subjects could map to one owner.
pub(super) fn parse_subject(subject: &str) -> Option<Owner> {
    (subject.parse().ok()).filter(|owner: &Owner| owner.as_str() == subject && !owner.is_built_in())
}

fn build_invalid_error(reason: &str) -> TokenError {
    TokenError::Invalid(reason.to_owned())
}
