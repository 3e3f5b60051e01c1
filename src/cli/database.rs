//! Flags for the database location and the target URL policy.

use std::error::Error;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use clap::builder::BoolishValueParser;
use ipnet::IpNet;

use super::get_non_blank;
use super::output::print_to_stderr;
use super::serve::parse_network;
use crate::model::Schemes;
use crate::node;
use crate::safety::FilterLists;
use crate::service::{LinkPolicy, Services};
use crate::store::postgres::connect::PostgresAddress;
use crate::store::{DatabaseLocation, Store};

#[derive(clap::Args)]
#[group(id = "stores")]
pub struct Args {
    /// Directory for the embedded database and spooled click batches [default: ./carom-data]
    #[arg(long, env = "CAROM_DATA_DIR", value_name = "DIR", global = true)]
    data_dir: Option<PathBuf>,

    /// A postgres:// URL [default: SQLite in the data directory]
    // Parsed in `parse_location`, because a clap error would echo the password.
    #[arg(
        long,
        env = "CAROM_DATABASE",
        value_name = "URL",
        hide_env_values = true,
        global = true
    )]
    database: Option<String>,

    /// A target URL scheme to allow in addition to http and https; repeatable
    #[arg(
        long,
        env = "CAROM_ALLOW_SCHEME",
        value_name = "SCHEME",
        value_delimiter = ',',
        global = true
    )]
    allow_scheme: Vec<String>,

    /// A file of domains or URLs that are blocked as targets; repeatable
    #[arg(
        long,
        env = "CAROM_BLOCKLIST",
        value_name = "FILE",
        value_delimiter = ',',
        global = true
    )]
    blocklist: Vec<PathBuf>,

    /// A file of domains or URLs to which the targets of new links are restricted; repeatable
    #[arg(
        long,
        env = "CAROM_ALLOWLIST",
        value_name = "FILE",
        value_delimiter = ',',
        global = true
    )]
    allowlist: Vec<PathBuf>,

    /// Fetch targets, and reject those that do not exist or redirect to a blocked URL
    #[arg(long, env = "CAROM_CHECK_TARGETS", value_parser = BoolishValueParser::new(), global = true)]
    check_targets: bool,

    /// A non-public network that --check-targets may connect to; repeatable
    #[arg(long, env = "CAROM_CHECK_NETWORK", value_name = "CIDR", value_delimiter = ',', value_parser = parse_network, global = true)]
    check_network: Vec<IpNet>,
}

impl Args {
    pub fn data_dir(&self) -> &Path {
        self.data_dir.as_deref().unwrap_or("./carom-data".as_ref())
    }

    pub fn parse_location(&self) -> Result<DatabaseLocation, String> {
        let Some(url) = get_non_blank(&self.database) else {
            return Ok(DatabaseLocation::Sqlite(self.data_dir().join("carom.db")));
        };
        let address =
            PostgresAddress::parse(url).map_err(|error| format!("--database: {error}"))?;
        Ok(DatabaseLocation::Postgres(address.into()))
    }

    pub fn parse_schemes(&self) -> Result<Schemes, String> {
        Schemes::with_extra(&self.allow_scheme).map_err(|error| format!("--allow-scheme: {error}"))
    }

    pub fn load_policy(&self) -> Result<LinkPolicy, String> {
        let schemes = self.parse_schemes()?;
        if !self.check_targets && !self.check_network.is_empty() {
            return Err("--check-network needs --check-targets".into());
        }
        Ok(LinkPolicy {
            schemes,
            blocklists: FilterLists::load(&self.blocklist, &self.allowlist)?.into(),
            probe_networks: self.check_targets.then(|| self.check_network.clone()),
        })
    }

    /// Opens the database for a command and prints its location to stderr. With `may_initialize`, a
    /// database that `--database` or `--data-dir` specifies is initialized if it is new. Without
    /// either flag, no database is created.
    pub fn open_service(&self, may_initialize: bool) -> Result<Services, Box<dyn Error>> {
        self.open_with_policy(
            &super::logging::run_with_warnings(|| self.load_policy())?,
            may_initialize,
        )
    }

    /// Opens the database without loading blocklists, which can be slow. For commands that store no
    /// target URL.
    pub fn open_without_policy(&self, may_initialize: bool) -> Result<Services, Box<dyn Error>> {
        self.open_with_policy(&LinkPolicy::default(), may_initialize)
    }

    /// Opens an existing database with its schema unchanged, so that a backup taken before an
    /// upgrade can be restored by the previous release.
    pub fn open_unmigrated_store(&self) -> Result<Store, Box<dyn Error>> {
        let store = Store::new(self.prepare_location(false)?);
        store.check_initialized()?;
        print_to_stderr(format_args!("database: {}", store.location()));
        Ok(store)
    }

    fn open_with_policy(
        &self,
        policy: &LinkPolicy,
        may_initialize: bool,
    ) -> Result<Services, Box<dyn Error>> {
        let location = self.prepare_location(may_initialize)?;
        let services = node::open_services(location.clone(), policy, may_initialize)?;
        print_to_stderr(format_args!("database: {location}"));
        Ok(services)
    }

    fn prepare_location(&self, may_initialize: bool) -> Result<DatabaseLocation, Box<dyn Error>> {
        let location = self.parse_location()?;
        if let DatabaseLocation::Sqlite(path) = &location
            && !path.exists()
        {
            if !may_initialize || self.data_dir.is_none() {
                return Err(
                    format!("there is no {location}: give --database or --data-dir").into(),
                );
            }
            let create_result = DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(self.data_dir());
            create_result
                .map_err(|error| format!("cannot create {}: {error}", self.data_dir().display()))?;
        }
        Ok(location)
    }
}
