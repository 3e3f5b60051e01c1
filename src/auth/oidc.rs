//! The relying party of OpenID Connect: discovery, and the code flow with PKCE, state and nonce.
//!
//! A node keeps no state for a sign-in in progress, so any node can finish it. Every call may block
//! on the provider for seconds.

use std::sync::Arc;
use std::time::{Duration, Instant};

use openidconnect::core::{
    CoreAuthenticationFlow, CoreClient, CoreClientAuthMethod, CoreGenderClaim,
    CoreJweContentEncryptionAlgorithm, CoreJwsSigningAlgorithm, CoreProviderMetadata,
};
use openidconnect::{
    AdditionalClaims, AuthType, AuthorizationCode, ClaimsVerificationError, ClientId, ClientSecret,
    CsrfToken, EndpointMaybeSet, EndpointNotSet, EndpointSet, HttpRequest, HttpResponse, IdToken,
    IssuerUrl, Nonce, OAuth2TokenResponse, PkceCodeChallenge, PkceCodeVerifier, RedirectUrl,
    RequestTokenError, Scope, SyncHttpClient, TokenResponse, UserInfoClaims,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use url::Url;

use super::IdentityProvider;
use super::jwt::parse_subject;
use crate::http_client;
use crate::model::Groups;
use crate::store::User;

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);
/// Also bounds the size of a session's groups.
const MAX_RESPONSE_BYTES: u64 = 256 << 10;
const METADATA_TTL: Duration = Duration::from_secs(300);
const MAX_NAME_CHARS: usize = 255;

#[derive(Clone)]
pub struct OidcConfig {
    pub issuer: IssuerUrl,
    pub client_id: String,
    /// `None` for a public client.
    pub client_secret: Option<String>,
    pub groups_claim: String,
    pub admin_group: Option<String>,
}

/// The secrets of one sign-in, which the browser keeps until the provider redirects it back.
#[derive(Serialize, Deserialize)]
pub struct PendingSignIn {
    pub redirect_url: RedirectUrl,
    state: String,
    nonce: String,
    pkce_verifier: String,
}

#[derive(Debug, thiserror::Error)]
pub enum SignInError {
    #[error("the response does not belong to this browser's latest sign-in; sign in again")]
    StateMismatch,
    #[error("the identity provider rejected the sign-in: {0}")]
    Rejected(String),
    /// The provider is unreachable, or its response is invalid.
    #[error("{0}")]
    Provider(String),
}

pub struct OidcClient {
    pub config: OidcConfig,
    transport: Transport,
    /// The discovery document with its signing keys, and the time of their fetch.
    metadata: Mutex<Option<(Arc<CoreProviderMetadata>, Instant)>>,
}

#[derive(Debug, Serialize, Deserialize)]
struct ExtraClaims {
    #[serde(flatten)]
    values: Map<String, Value>,
}

impl AdditionalClaims for ExtraClaims {}

type ExtendedIdToken = IdToken<
    ExtraClaims,
    CoreGenderClaim,
    CoreJweContentEncryptionAlgorithm,
    CoreJwsSigningAlgorithm,
>;
type DiscoveredClient = CoreClient<
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointMaybeSet,
    EndpointMaybeSet,
>;

impl OidcClient {
    pub fn new(config: OidcConfig) -> Self {
        Self {
            config,
            transport: Transport(http_client::build_agent(RESPONSE_TIMEOUT, 0)),
            metadata: Mutex::default(),
        }
    }

    /// Returns the provider's URL to which the browser must navigate.
    pub fn start_sign_in(&self, redirect_url: Url) -> Result<(Url, PendingSignIn), SignInError> {
        let metadata = self.get_metadata(METADATA_TTL)?;
        let redirect_url = RedirectUrl::from_url(redirect_url);
        let (pkce_challenge, pkce_verifier) = PkceCodeChallenge::new_random_sha256();
        // `groups` is not a standard scope: some providers require it, and others reject it.
        let supported_scopes = metadata.scopes_supported().into_iter().flatten();
        let groups_scope = supported_scopes.filter(|scope| scope.as_str() == "groups");
        let (url, state, nonce) = self
            .build_client(&metadata, &redirect_url)
            .authorize_url(
                CoreAuthenticationFlow::AuthorizationCode,
                CsrfToken::new_random,
                Nonce::new_random,
            )
            .add_scopes(["profile", "email"].map(|name| Scope::new(name.into())))
            .add_scopes(groups_scope.cloned())
            .set_pkce_challenge(pkce_challenge)
            .url();
        IdentityProvider::parse_url(url.as_str())
            .map_err(|reason| SignInError::Provider(format!("authorization_endpoint {reason}")))?;
        let pending = PendingSignIn {
            redirect_url,
            state: state.into_secret(),
            nonce: nonce.secret().clone(),
            pkce_verifier: pkce_verifier.into_secret(),
        };
        Ok((url, pending))
    }

    /// `response` is the `code` parameter of the provider's redirect, or else its error.
    pub fn finish_sign_in(
        &self,
        pending: &PendingSignIn,
        state: &str,
        response: Result<&str, &str>,
    ) -> Result<User, SignInError> {
        if state != pending.state {
            return Err(SignInError::StateMismatch);
        }
        let code = response.map_err(|error| SignInError::Rejected(error.into()))?;
        let client = self.build_client(&*self.get_metadata(METADATA_TTL)?, &pending.redirect_url);
        let tokens = client
            .exchange_code(AuthorizationCode::new(code.into()))
            .map_err(describe_failure("the token request"))?
            .set_pkce_verifier(PkceCodeVerifier::new(pending.pkce_verifier.clone()))
            .request(&self.transport)
            .map_err(|error| match error {
                RequestTokenError::ServerResponse(response) => {
                    SignInError::Rejected(response.to_string())
                }
                error => describe_failure("the token request")(error),
            })?;
        let id_token: ExtendedIdToken = (tokens.id_token())
            .ok_or_else(|| SignInError::Provider("the token response has no id_token".into()))?
            .to_string()
            .parse()
            .map_err(describe_failure("parsing the ID token"))?;
        let nonce = Nonce::new(pending.nonce.clone());
        let id_claims = match id_token.claims(&client.id_token_verifier(), &nonce) {
            // The provider may have rotated its keys.
            Err(ClaimsVerificationError::SignatureVerification(_)) => {
                let metadata = self.get_metadata(Duration::ZERO)?;
                let client = self.build_client(&metadata, &pending.redirect_url);
                id_token.claims(&client.id_token_verifier(), &nonce)
            }
            result => result,
        }
        .map_err(describe_failure("verifying the ID token"))?;

        let (mut claims, groups_claim) = (to_claim_map(id_claims), &self.config.groups_claim);
        // In the code flow, a provider may return the claims of a scope only from UserInfo.
        if Groups::from_claims(&claims, groups_claim).is_none()
            && let Ok(request) = client.user_info(
                tokens.access_token().clone(),
                Some(id_claims.subject().clone()),
            )
        {
            let user_info: UserInfoClaims<ExtraClaims, CoreGenderClaim> = (request
                .request(&self.transport))
            .map_err(describe_failure("the UserInfo request"))?;
            claims.extend(to_claim_map(&user_info));
        }
        let subject = parse_subject(id_claims.subject()).ok_or_else(|| {
            SignInError::Provider("the ID token has a subject that cannot be an owner".into())
        })?;
        Ok(User {
            issuer: self.config.issuer.to_string(),
            name: format_user_name(&claims, subject.as_str()),
            groups: Groups::from_claims(&claims, groups_claim).unwrap_or(Groups::NONE),
            subject,
        })
    }

    fn get_metadata(&self, max_age: Duration) -> Result<Arc<CoreProviderMetadata>, SignInError> {
        if let Some((metadata, fetched_at)) = &*self.metadata.lock()
            && fetched_at.elapsed() < max_age
        {
            return Ok(Arc::clone(metadata));
        }
        let metadata = CoreProviderMetadata::discover(&self.config.issuer, &self.transport)
            .map(Arc::new)
            .map_err(describe_failure("discovery"))?;
        *self.metadata.lock() = Some((Arc::clone(&metadata), Instant::now()));
        Ok(metadata)
    }

    fn build_client(
        &self,
        metadata: &CoreProviderMetadata,
        redirect_url: &RedirectUrl,
    ) -> DiscoveredClient {
        let auth_type = match metadata.token_endpoint_auth_methods_supported() {
            Some(methods) if !methods.contains(&CoreClientAuthMethod::ClientSecretBasic) => {
                AuthType::RequestBody
            }
            _ => AuthType::BasicAuth,
        };
        CoreClient::from_provider_metadata(
            metadata.clone(),
            ClientId::new(self.config.client_id.clone()),
            self.config.client_secret.clone().map(ClientSecret::new),
        )
        .set_auth_type(auth_type)
        .set_redirect_uri(redirect_url.clone())
    }
}

struct Transport(ureq::Agent);

impl SyncHttpClient for Transport {
    type Error = ureq::Error;

    fn call(&self, request: HttpRequest) -> Result<HttpResponse, ureq::Error> {
        let url = request.uri().to_string();
        IdentityProvider::parse_url(&url)
            .map_err(|reason| ureq::Error::BadUri(format!("{url} {reason}")))?;
        let response = match request.body().is_empty() {
            true => self.0.run(request.map(drop)),
            false => self.0.run(request),
        };
        let (head, body) = response?.into_parts();
        let body = body.into_with_config().limit(MAX_RESPONSE_BYTES);
        Ok(HttpResponse::from_parts(head, body.read_to_vec()?))
    }
}

fn to_claim_map(claims: &impl Serialize) -> Map<String, Value> {
    (serde_json::to_value(claims).and_then(serde_json::from_value)).unwrap_or_default()
}

/// Returns the name for the audit log. A name that the user may have chosen includes `subject`.
fn format_user_name(claims: &Map<String, Value>, subject: &str) -> String {
    let get_text = |claim_name: &str| {
        let characters = claims.get(claim_name)?.as_str()?.chars();
        let characters = characters.filter(|character| !character.is_control());
        Some(String::from_iter(characters.take(MAX_NAME_CHARS))).filter(|text| !text.is_empty())
    };
    let is_email_verified = claims.get("email_verified") == Some(&Value::Bool(true));
    match get_text("email") {
        Some(email) if is_email_verified => email,
        email => (get_text("preferred_username").or(email))
            .map_or_else(|| subject.into(), |name| format!("{name} ({subject})")),
    }
}

/// Returns a function that formats an error of `operation` with its sources.
fn describe_failure<E: std::error::Error>(operation: &str) -> impl Fn(E) -> SignInError {
    move |error| {
        let sources = std::iter::successors(error.source(), |source| source.source());
        let message = format!("{operation} failed: {error}");
        SignInError::Provider(sources.fold(message, |text, source| format!("{text}: {source}")))
    }
}
