//! A node's configuration.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::acme::AcmeConfig;
use crate::auth::{ApiKey, IdentityProvider, OidcConfig, RateLimit};
use crate::clicks::EventSink;
use crate::clicks::client_info::CountryResolver;
use crate::codes::Strategy;
use crate::management::api::Origin;
use crate::model::BaseUrl;
use crate::resolver::CacheTtls;
use crate::server::tls::{CertificateTable, KeyPairPaths};
use crate::service::LinkPolicy;
use crate::store::DatabaseLocation;
use crate::{redis_client, server};

#[derive(Clone)]
pub struct NodeConfig {
    pub listen_address: SocketAddr,
    pub admin_listen_address: Option<SocketAddr>,
    pub tls: Option<TlsConfig>,
    /// Has no effect without `tls`.
    pub acme: Option<AcmeConfig>,
    pub server: server::ServerConfig,
    pub role: Role,
    /// `None` selects a default based on the listen address.
    pub drain_period: Option<Duration>,

    pub data_dir: PathBuf,
    pub database: DatabaseLocation,
    pub redis: Option<redis_client::RedisConfig>,
    pub spool_bytes: u64,
    pub analytics_retention: Duration,
    pub audit_retention: Duration,
    pub click_event_sink: Option<EventSink>,

    pub cache_bytes: usize,
    pub ttls: CacheTtls,
    pub map_cache_ttl: Duration,
    pub is_warmup_enabled: bool,

    pub base_url: Option<BaseUrl>,
    /// Applies if `base_url` is `None` and the database has no configured one.
    pub default_base_url: Option<BaseUrl>,
    pub code_strategy: Strategy,
    /// Set if and only if the code strategy is snowflake.
    pub node_id: Option<u16>,
    pub policy: LinkPolicy,
    pub sweeps: crate::service::moderation::sweep::SweepConfig,
    pub country_resolver: Arc<CountryResolver>,
    pub api_key: Option<ApiKey>,
    pub identity_provider: Option<IdentityProvider>,
    pub oidc: Option<OidcConfig>,
    pub is_public: bool,
    pub cors_origins: Vec<Origin>,
    pub rate_limit: RateLimit,
    pub webhook_backlog: u32,
}

#[derive(Clone)]
pub struct TlsConfig {
    pub listen_address: SocketAddr,
    pub key_pairs: Vec<KeyPairPaths>,
    pub certificates: Arc<CertificateTable>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Redirects and the API
    All,
    /// Redirects, health and metrics only
    Redirect,
}
