//! Parses libpq connection URLs, including the extra parameters that hosted services add.
//!
//! An unescaped `/` or `?` can shift part of a password into any URL component, so errors never
//! quote a value.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use postgres::config::ChannelBinding;
use tokio_postgres::Config;

use super::tls::{self, Mode, RootCertSource};

const DEFAULT_HOST: &str = "localhost";
const DEFAULT_PORT: u16 = 5432;
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);

/// Parameters that configure another client's pool or parser (Prisma, Supabase, node-postgres), or
/// that select a behavior for which carom has only one option.
const IGNORED_KEYS: &[&str] = &[
    "client_encoding",
    "connection_limit",
    "fallback_application_name",
    "load_balance_hosts",
    "max_connection_lifetime",
    "max_idle_connection_lifetime",
    "pgbouncer",
    "pool_timeout",
    "socket_timeout",
    "sslcompression",
    "statement_cache_size",
    "supa",
    "uselibpqcompat",
];

/// A database's hosts and credentials. Displays as a URL without password or parameters.
#[derive(Clone)]
pub struct PostgresAddress {
    /// Never empty.
    pub(super) hosts: Vec<Host>,
    /// The index of the host that last accepted a connection, shared between clones.
    pub(super) last_connected_index: Arc<AtomicUsize>,
    /// The settings common to all hosts.
    pub(super) config: Config,
    pub(super) tls: tls::TlsSettings,
    /// The connect timeout for each IP address of each host.
    pub(super) timeout: Duration,
    /// The size limit of a connection pool for this database.
    pub max_connections: u16,
}

#[derive(Clone)]
pub(super) struct Host {
    /// A name, an IP address, or the directory of a Unix socket.
    pub name: String,
    /// `hostaddr`: the IP address to connect to, bypassing DNS.
    pub ip: Option<IpAddr>,
    pub port: u16,
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum AddressError {
    #[error("a database URL starts with postgres:// or postgresql://")]
    Scheme,
    #[error(
        "the database URL has a malformed {0} (in a password, write / as %2F, ? as %3F and & as %26)"
    )]
    Malformed(&'static str),
    #[error("the database URL has an unknown parameter {0:?}")]
    UnknownKey(String),
    #[error("in the database URL, {key} must be {expected}")]
    Value { key: String, expected: String },
    #[error("in the database URL, {0}")]
    Conflict(&'static str),
}

impl PostgresAddress {
    /// Three nodes plus some CLI commands fit in Postgres's default `max_connections`.
    pub const DEFAULT_MAX_CONNECTIONS: u16 = 24;

    pub fn parse(url: &str) -> Result<Self, AddressError> {
        let remaining = ["postgres://", "postgresql://"]
            .iter()
            .find_map(|scheme| url.trim().strip_prefix(scheme))
            .ok_or(AddressError::Scheme)?;
        let (remaining, query) = remaining.split_once('?').unwrap_or((remaining, ""));
        let (authority, database) = remaining.split_once('/').unwrap_or((remaining, ""));
        // Split at the last `@`, because Azure user names contain one.
        let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        if database.contains('@') {
            return Err(AddressError::Malformed("database name"));
        }

        let mut builder = AddressBuilder::default();
        builder.config.application_name("carom");
        builder.set_hosts(hosts)?;
        for (key, value) in [("user", user), ("password", password), ("dbname", database)] {
            builder.set_parameter(key, value)?;
        }
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=') {
                Some((key, value)) if !key.contains('@') => builder.set_parameter(key, value)?,
                _ => return Err(AddressError::Malformed("parameter")),
            }
        }
        builder.build()
    }
}

impl FromStr for PostgresAddress {
    type Err = AddressError;

    fn from_str(url: &str) -> Result<Self, AddressError> {
        Self::parse(url)
    }
}

impl fmt::Display for PostgresAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("postgres://")?;
        if let Some(user) = self.config.get_user() {
            write!(f, "{}@", user.escape_debug())?;
        }
        let hosts: Vec<_> = self.hosts.iter().map(Host::to_string).collect();
        let database = self.config.get_dbname().unwrap_or_default();
        write!(f, "{}/{}", hosts.join(","), database.escape_debug())
    }
}

impl fmt::Debug for PostgresAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Host {
    pub(super) fn is_unix_socket(&self) -> bool {
        self.name.starts_with('/')
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let name = self.name.escape_debug();
        if self.name.contains(':') || self.is_unix_socket() {
            write!(f, "[{name}]:{}", self.port)
        } else {
            write!(f, "{name}:{}", self.port)
        }
    }
}

/// The settings parsed so far. A later value overrides an earlier one.
#[derive(Default)]
struct AddressBuilder {
    names: Vec<String>,
    ips: Vec<IpAddr>,
    ports: Vec<u16>,
    schema: Option<String>,
    timeout: Option<Duration>,
    config: Config,
    tls: tls::TlsSettings,
}

impl AddressBuilder {
    fn set_hosts(&mut self, hosts: &str) -> Result<(), AddressError> {
        for host in hosts.split(',') {
            let (name, port) = match host.rsplit_once(':') {
                Some(parts) if !host.ends_with(']') => parts,
                _ => (host, ""),
            };
            let name = match name
                .strip_prefix('[')
                .and_then(|suffix| suffix.strip_suffix(']'))
            {
                Some(ipv6) => ipv6,
                None if name.contains([':', '[', ']']) => {
                    return Err(AddressError::Malformed("host"));
                }
                None => name,
            };
            self.names.push(percent_decode(name)?);
            self.ports.push(parse_port(port)?);
        }
        Ok(())
    }

    fn set_parameter(&mut self, key: &str, encoded: &str) -> Result<(), AddressError> {
        let text = percent_decode(encoded)?;
        let parameter = UrlParameter { key, text: &text };
        let items = text.split(',');
        match key {
            _ if IGNORED_KEYS.contains(&key) => {}
            "user" | "password" | "dbname" | "hostaddr" | "schema" if text.is_empty() => {}
            "sslrootcert" | "sslcert" | "sslkey" if text.is_empty() => {}
            "host" => self.names = items.map(String::from).collect(),
            "port" => self.ports = items.map(parse_port).collect::<Result<_, _>>()?,
            "hostaddr" => {
                let ips: Result<_, _> = items.map(str::parse).collect();
                self.ips =
                    ips.map_err(|_| parameter.build_value_error("a list of IP addresses"))?;
            }
            "schema" => self.schema = Some(text).filter(|schema| schema != "public"),
            // In libpq, zero disables the timeout. A node always has one, so zero selects the
            // default.
            "connect_timeout" => {
                self.timeout = Some(parameter.parse_seconds()?).filter(|timeout| !timeout.is_zero())
            }
            "target_session_attrs" => {
                parameter.parse_choice(&[("any", ()), ("read-write", ()), ("primary", ())])?;
            }
            "gssencmode" => parameter.parse_choice(&[("disable", ()), ("prefer", ())])?,
            _ if key.starts_with("ssl") => set_tls_parameter(&mut self.tls, parameter)?,
            _ => _ = set_session_parameter(&mut self.config, parameter)?,
        }
        Ok(())
    }

    fn build(mut self) -> Result<PostgresAddress, AddressError> {
        if let Some(conflict) = self.tls.find_conflict() {
            return Err(AddressError::Conflict(conflict));
        }
        if let Some(schema) = &self.schema {
            // Quoted as an identifier, then escaped as one word of a command line.
            let quoted = schema.replace('"', "\"\"");
            let escaped = quoted.replace('\\', "\\\\").replace(' ', "\\ ");
            let existing_options = self.config.get_options().unwrap_or_default();
            let options = format!("{existing_options} -c search_path=\"{escaped}\"");
            self.config.options(options.trim_start());
        }
        Ok(PostgresAddress {
            hosts: self.build_hosts()?,
            last_connected_index: Arc::default(),
            config: self.config,
            tls: self.tls,
            timeout: self.timeout.unwrap_or(DEFAULT_CONNECT_TIMEOUT),
            max_connections: PostgresAddress::DEFAULT_MAX_CONNECTIONS,
        })
    }

    fn build_hosts(&self) -> Result<Vec<Host>, AddressError> {
        let host_count = self.names.len();
        if ![1, host_count].contains(&self.ports.len())
            || ![0, host_count].contains(&self.ips.len())
        {
            let conflict = "port and hostaddr need one value for each host";
            return Err(AddressError::Conflict(conflict));
        }
        let hosts = self.names.iter().zip(self.ports.iter().cycle());
        let hosts = hosts.enumerate().map(|(index, (name, &port))| {
            let ip = self.ips.get(index).copied();
            let name = match ip {
                _ if !name.is_empty() => name.clone(),
                Some(ip) => ip.to_string(),
                None => DEFAULT_HOST.into(),
            };
            Host { name, ip, port }
        });
        Ok(hosts.collect())
    }
}

fn set_session_parameter<'a>(
    config: &'a mut Config,
    parameter: UrlParameter,
) -> Result<&'a mut Config, AddressError> {
    Ok(match parameter.key {
        "user" => config.user(parameter.text),
        "password" => config.password(parameter.text),
        "dbname" => config.dbname(parameter.text),
        "options" => config.options(parameter.text),
        "application_name" => config.application_name(parameter.text),
        "channel_binding" => config.channel_binding(parameter.parse_choice(&[
            ("disable", ChannelBinding::Disable),
            ("prefer", ChannelBinding::Prefer),
            ("require", ChannelBinding::Require),
        ])?),
        // For these parameters, zero selects the default.
        "keepalives_idle" | "keepalives_interval" | "keepalives_count"
            if parameter.parse_number()? == 0 =>
        {
            config
        }
        "keepalives" => config.keepalives(parameter.parse_number()? != 0),
        "keepalives_idle" => config.keepalives_idle(parameter.parse_seconds()?),
        "keepalives_interval" => config.keepalives_interval(parameter.parse_seconds()?),
        "keepalives_count" => config.keepalives_retries(parameter.parse_number()?),
        "tcp_user_timeout" => {
            config.tcp_user_timeout(Duration::from_millis(parameter.parse_number()?.into()))
        }
        key => return Err(AddressError::UnknownKey(key.into())),
    })
}

fn set_tls_parameter(
    tls: &mut tls::TlsSettings,
    parameter: UrlParameter,
) -> Result<(), AddressError> {
    let mut set_mode = |choices: &[(&str, Mode)]| {
        tls.mode = Some(parameter.parse_choice(choices)?);
        Ok(())
    };
    match parameter.key {
        "sslmode" => set_mode(&[
            ("disable", Mode::Disable),
            ("allow", Mode::Allow),
            ("prefer", Mode::Prefer),
            ("require", Mode::Require),
            ("no-verify", Mode::Require),
            ("verify-ca", Mode::VerifyCa),
            ("verify-full", Mode::VerifyFull),
        ])?,
        "ssl" => set_mode(&[("true", Mode::Require), ("false", Mode::Disable)])?,
        "sslaccept" => {
            if parameter.parse_choice(&[("strict", true), ("accept_invalid_certs", false)])? {
                tls.mode = Some(Mode::VerifyFull);
            }
        }
        "sslrootcert" if parameter.text == "system" => tls.roots = Some(RootCertSource::System),
        "sslrootcert" => tls.roots = Some(RootCertSource::File(parameter.text.into())),
        "sslcert" => tls.certificate = Some(parameter.text.into()),
        "sslkey" => tls.key = Some(parameter.text.into()),
        "sslnegotiation" => {
            tls.is_direct = parameter.parse_choice(&[("postgres", false), ("direct", true)])?
        }
        key => return Err(AddressError::UnknownKey(key.into())),
    }
    Ok(())
}

/// One decoded parameter.
#[derive(Clone, Copy)]
struct UrlParameter<'a> {
    key: &'a str,
    text: &'a str,
}

impl UrlParameter<'_> {
    fn parse_choice<T: Copy>(self, choices: &[(&str, T)]) -> Result<T, AddressError> {
        let matched = choices.iter().find(|(name, _)| *name == self.text);
        matched.map(|&(_, choice)| choice).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            self.build_value_error(&format!("one of {}", names.join(", ")))
        })
    }

    fn parse_number(self) -> Result<u32, AddressError> {
        let number = self.text.parse();
        number.map_err(|_| self.build_value_error("a whole number"))
    }

    fn parse_seconds(self) -> Result<Duration, AddressError> {
        Ok(Duration::from_secs(self.parse_number()?.into()))
    }

    fn build_value_error(self, expected: &str) -> AddressError {
        AddressError::Value {
            key: self.key.into(),
            expected: expected.into(),
        }
    }
}

fn parse_port(text: &str) -> Result<u16, AddressError> {
    match text.parse() {
        _ if text.is_empty() => Ok(DEFAULT_PORT),
        Ok(0) | Err(_) => Err(AddressError::Malformed("port")),
        Ok(port) => Ok(port),
    }
}

fn percent_decode(text: &str) -> Result<String, AddressError> {
    match percent_decode_str(text).decode_utf8() {
        Ok(decoded) if !decoded.contains('\0') => Ok(decoded.into_owned()),
        _ => Err(AddressError::Malformed("percent escape")),
    }
}
