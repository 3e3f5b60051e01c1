//! `carom serve`: the single definition of a node's settings.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use clap::value_parser;
use ipnet::IpNet;

use super::{CommandResult, database, get_non_blank, jwt_args, logging, oidc_args};
use crate::auth::RateLimit;
use crate::clicks::EventSink;
use crate::clicks::client_info::CountryResolver;
use crate::codes::{MAX_NODE_ID, Strategy};
use crate::management::api::Origin;
use crate::model::BaseUrl;
use crate::node::{self, NodeConfig, Role};
use crate::resolver::CacheTtls;
use crate::store::DatabaseLocation;
use crate::store::postgres::connect::PostgresAddress;
use crate::{redis_client, server};

const MIN_BYTE_SIZE: ByteSize = ByteSize::kib(1);
const MAX_DURATION: Duration = Duration::from_secs(30 * 86_400);

/// Run a node
#[derive(clap::Args)]
#[group(id = "serve")]
#[command(after_help = "Examples:
  carom serve
  carom serve --listen 0.0.0.0:8080 --base-url https://s.example.com
  carom serve --database postgres://carom@db/carom --redis redis://cache")]
pub struct Args {
    /// The address of the public listener
    #[arg(
        long,
        env = "CAROM_LISTEN",
        value_name = "IP:PORT",
        default_value = "127.0.0.1:8080"
    )]
    listen: SocketAddr,

    /// Serve the API and metrics on this address instead of the public one
    #[arg(long, env = "CAROM_ADMIN_LISTEN", value_name = "IP:PORT")]
    admin_listen: Option<SocketAddr>,

    /// The prefix of short URLs; stored in the database [default: from --listen]
    #[arg(long, env = "CAROM_BASE_URL", value_name = "URL")]
    base_url: Option<BaseUrl>,

    /// The base URL if none is given or stored, as with a wildcard --listen in a container
    #[arg(long, env = "CAROM_DEFAULT_BASE_URL", value_name = "URL")]
    default_base_url: Option<BaseUrl>,

    /// Which endpoints this node serves
    #[arg(long, env = "CAROM_ROLE", default_value = "all")]
    role: Role,

    /// The code generation strategy
    #[arg(
        long,
        env = "CAROM_CODES",
        value_name = "STRATEGY",
        default_value = "block"
    )]
    codes: Strategy,

    /// This node's unique id in snowflake codes, from 0 to 1023
    #[arg(long, env = "CAROM_NODE_ID", value_name = "N", value_parser = value_parser!(u16).range(..=i64::from(MAX_NODE_ID)))]
    node_id: Option<u16>,

    /// Number of event loops [default: the number of available cores]
    #[arg(long, env = "CAROM_WORKERS", value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    workers: Option<u16>,

    /// How long to keep serving after SIGTERM [default: 0s on a loopback address, else 5s]
    #[arg(long, env = "CAROM_DRAIN", value_name = "TIME", value_parser = humantime::parse_duration)]
    drain: Option<Duration>,

    /// A proxy address or network whose X-Forwarded-For header is trusted; repeatable
    #[arg(long, env = "CAROM_TRUSTED_PROXY", value_name = "CIDR", value_delimiter = ',', value_parser = parse_network)]
    trusted_proxy: Vec<IpNet>,

    /// Expect PROXY v1 or v2 from trusted proxies
    #[arg(long, env = "CAROM_PROXY_PROTOCOL", value_parser = BoolishValueParser::new())]
    proxy_protocol: bool,

    /// The header in which trusted proxies send the client's country, such as CF-IPCountry
    #[arg(long, env = "CAROM_COUNTRY_HEADER", value_name = "NAME")]
    country_header: Option<String>,

    /// A MaxMind database that maps client addresses to countries
    #[arg(long, env = "CAROM_GEOIP", value_name = "FILE")]
    geoip: Option<PathBuf>,

    #[command(flatten, next_help_heading = "TLS")]
    tls: super::tls_args::Args,

    #[command(flatten, next_help_heading = "TLS")]
    acme: super::acme_args::Args,

    #[command(flatten, next_help_heading = "Stores")]
    database: database::Args,

    /// The most connections that this node opens to Postgres
    #[arg(long, env = "CAROM_DATABASE_CONNECTIONS", value_name = "N", default_value_t = PostgresAddress::DEFAULT_MAX_CONNECTIONS, value_parser = value_parser!(u16).range(2..))]
    database_connections: u16,

    /// A redis:// or rediss:// URL; needs --database
    #[arg(long, env = "CAROM_REDIS", value_name = "URL", hide_env_values = true)]
    redis: Option<String>,

    /// Treat --redis as a node of a Redis Cluster
    #[arg(long, env = "CAROM_REDIS_CLUSTER", value_parser = BoolishValueParser::new())]
    redis_cluster: bool,

    /// CA certificates for verifying a rediss:// server [default: the system trust store]
    #[arg(long, env = "CAROM_REDIS_CA_FILE", value_name = "FILE")]
    redis_ca_file: Option<PathBuf>,

    /// Maximum disk space for spooled clicks while the database is unavailable
    #[arg(long, env = "CAROM_SPOOL_SIZE", value_name = "SIZE", default_value = "1GiB", value_parser = parse_byte_size)]
    spool_size: ByteSize,

    /// Retention period for referrers, countries, browsers, operating systems and devices; 0
    /// records none
    #[arg(long, env = "CAROM_ANALYTICS_RETENTION", value_name = "TIME", default_value = "400d", value_parser = humantime::parse_duration)]
    analytics_retention: Duration,

    /// Retention period for the audit log and the history of links
    #[arg(long, env = "CAROM_AUDIT_RETENTION", value_name = "TIME", default_value = "400d", value_parser = humantime::parse_duration)]
    audit_retention: Duration,

    /// Write one JSON line for each click to this file, or POST them in batches to this URL
    #[arg(
        long,
        env = "CAROM_CLICK_EVENTS",
        value_name = "FILE|URL",
        hide_env_values = true
    )]
    click_events: Option<String>,

    /// Memory limit of this node's LRU cache
    #[arg(long, env = "CAROM_CACHE_SIZE", value_name = "SIZE", default_value = "256MiB", value_parser = parse_byte_size)]
    cache_size: ByteSize,

    /// TTL of links cached in Redis
    #[arg(long, env = "CAROM_CACHE_TTL", value_name = "TIME", default_value = "1h", value_parser = parse_bounded_duration)]
    cache_ttl: Duration,

    /// TTL of negative cache entries for unknown codes
    #[arg(long, env = "CAROM_NEGATIVE_CACHE_TTL", value_name = "TIME", default_value = "60s", value_parser = parse_bounded_duration)]
    negative_cache_ttl: Duration,

    /// How long browsers and CDNs may cache a permanent redirect of a redirect map
    #[arg(long, env = "CAROM_MAP_CACHE_TTL", value_name = "TIME", default_value = "1h", value_parser = humantime::parse_duration)]
    map_cache_ttl: Duration,

    /// Skip the LRU cache warm-up at startup
    #[arg(long, env = "CAROM_NO_WARM_UP", value_parser = BoolishValueParser::new())]
    no_warm_up: bool,

    /// An admin API key of at least 16 characters [default: generated on first start]
    #[arg(
        long,
        env = "CAROM_API_KEY",
        value_name = "KEY",
        hide_env_values = true,
        help_heading = "Access"
    )]
    api_key: Option<String>,

    /// Allow unauthenticated clients to create plain and expiring links, and to read those links'
    /// totals
    #[arg(long, env = "CAROM_PUBLIC", value_parser = BoolishValueParser::new(), help_heading = "Access")]
    public: bool,

    /// An origin whose pages may call the API, or * for any; repeatable
    #[arg(
        long,
        env = "CAROM_CORS_ORIGIN",
        value_name = "ORIGIN",
        value_delimiter = ',',
        help_heading = "Access"
    )]
    cors_origin: Vec<Origin>,

    /// Burst limit on links created per client address without an API key
    #[arg(
        long,
        env = "CAROM_RATE_CAPACITY",
        value_name = "N",
        default_value = "5",
        help_heading = "Access"
    )]
    #[arg(value_parser = value_parser!(u32).range(1..=1_000_000))]
    rate_capacity: u32,

    /// Refill rate of that limit, in links per second
    #[arg(
        long,
        env = "CAROM_RATE_REFILL",
        value_name = "N",
        default_value = "0.5",
        help_heading = "Access"
    )]
    #[arg(value_parser = parse_refill_rate)]
    rate_refill: f64,

    /// Maximum pending messages per webhook; the oldest are dropped first
    #[arg(
        long,
        env = "CAROM_WEBHOOK_BACKLOG",
        value_name = "N",
        default_value = "1000000"
    )]
    #[arg(value_parser = value_parser!(u32).range(1..), help_heading = "Integrations")]
    webhook_backlog: u32,

    #[command(flatten, next_help_heading = "Integrations")]
    jwt: jwt_args::Args,

    #[command(flatten, next_help_heading = "Single sign-on")]
    oidc: oidc_args::Args,

    #[command(flatten, next_help_heading = "Sweeps")]
    sweeps: super::sweep_args::Args,

    #[command(flatten, next_help_heading = "Logs")]
    logs: logging::Args,

    /// Append a line of JSON for each request to this file; - is standard output
    #[arg(long, env = "CAROM_ACCESS_LOG", value_name = "FILE")]
    access_log: Option<PathBuf>,
}

pub fn run(args: Args) -> CommandResult {
    let _log_flush_guard = logging::init_logging(&args.logs);
    Ok(node::run(args.into_config()?)?)
}

impl Args {
    pub fn into_config(self) -> Result<NodeConfig, String> {
        let mut database = self.database.parse_location()?;
        if let DatabaseLocation::Postgres(address) = &mut database {
            address.max_connections = self.database_connections;
        }
        let redis = get_non_blank(&self.redis).map(|url| redis_client::RedisConfig {
            url: url.to_owned(),
            is_cluster: self.redis_cluster,
            ca_file: self.redis_ca_file.clone(),
        });
        if redis.is_some() && matches!(database, DatabaseLocation::Sqlite(_)) {
            return Err("--redis needs --database: the embedded database serves one node".into());
        }
        if redis.is_none() && (self.redis_cluster || self.redis_ca_file.is_some()) {
            return Err("--redis-cluster and --redis-ca-file need --redis".into());
        }
        if self.proxy_protocol && self.trusted_proxy.is_empty() {
            return Err("--proxy-protocol needs --trusted-proxy, to say who sends it".into());
        }
        if self.country_header.is_some() && self.trusted_proxy.is_empty() {
            return Err("--country-header needs --trusted-proxy, to say who sends it".into());
        }
        if (self.codes == Strategy::Snowflake) != self.node_id.is_some() {
            return Err("--codes snowflake and --node-id need each other".into());
        }
        let click_event_sink = (get_non_blank(&self.click_events)
            .map(EventSink::open)
            .transpose())
        .map_err(|error| format!("--click-events {error}"))?;
        let count_cores = || thread::available_parallelism().map_or(1, usize::from);
        let api_key = get_non_blank(&self.api_key).map(str::parse).transpose();
        let policy = self.database.load_policy()?;
        let acme = self.acme.build_config()?;
        Ok(NodeConfig {
            listen_address: self.listen,
            admin_listen_address: self.admin_listen,
            tls: self.tls.into_config(acme.is_some())?,
            acme,
            server: server::ServerConfig {
                loop_count: self.workers.map_or_else(count_cores, usize::from),
                trusted_proxies: self.trusted_proxy,
                proxy_protocol: self.proxy_protocol,
                access_log: self.access_log,
            },
            role: self.role,
            drain_period: self.drain,
            data_dir: self.database.data_dir().to_owned(),
            database,
            redis,
            analytics_retention: self.analytics_retention,
            audit_retention: self.audit_retention,
            click_event_sink,
            spool_bytes: self.spool_size.as_u64(),
            cache_bytes: usize::try_from(self.cache_size.as_u64()).unwrap_or(usize::MAX),
            ttls: CacheTtls {
                record: self.cache_ttl,
                negative_entry: self.negative_cache_ttl,
            },
            map_cache_ttl: self.map_cache_ttl,
            is_warmup_enabled: !self.no_warm_up,
            base_url: self.base_url,
            default_base_url: self.default_base_url,
            code_strategy: self.codes,
            node_id: self.node_id,
            sweeps: self.sweeps.build_config(policy.probe_networks.is_some())?,
            policy,
            country_resolver: CountryResolver::open(self.country_header, self.geoip.as_deref())?
                .into(),
            api_key: api_key.map_err(|error| format!("--api-key {error}"))?,
            identity_provider: self.jwt.into_provider(&self.oidc.oidc_groups_claim),
            oidc: self.oidc.into_config(),
            is_public: self.public,
            cors_origins: self.cors_origin,
            webhook_backlog: self.webhook_backlog,
            rate_limit: RateLimit {
                capacity: self.rate_capacity,
                refill_per_second: self.rate_refill,
            },
        })
    }
}

pub(super) fn parse_network(text: &str) -> Result<IpNet, &'static str> {
    let text = text.trim();
    (text.parse().ok())
        .or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
        .ok_or("expected an address or a network, such as 10.0.0.0/8")
}

fn parse_byte_size(text: &str) -> Result<ByteSize, &'static str> {
    (text.parse().ok().filter(|size| *size >= MIN_BYTE_SIZE))
        .ok_or("expected a size of at least 1KiB with its unit, such as 256MiB")
}

pub(super) fn parse_bounded_duration(text: &str) -> Result<Duration, &'static str> {
    (humantime::parse_duration(text).ok())
        .filter(|duration| (Duration::from_secs(1)..=MAX_DURATION).contains(duration))
        .ok_or("expected a time from 1s to 30d, such as 90s or 1h")
}

fn parse_refill_rate(text: &str) -> Result<f64, &'static str> {
    (text
        .parse()
        .ok()
        .filter(|rate| (0.000_01..=1e6).contains(rate)))
    .ok_or("expected a number from 0.00001 to 1000000")
}
