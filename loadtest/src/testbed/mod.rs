//! The testbed: starts temporary servers that are loaded with the test links.
//!
//! A database is seeded once through carom's API and stored as a template. Every node starts on a
//! copy of it, so scenarios are isolated from each other.

mod balancer;
mod certificate;
mod cpu_clock;
pub mod machine;
mod peers;
pub mod process;
mod server;
mod server_kind;
mod stores;

use std::cell::Cell;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;

use anyhow::{Context, Result};
use tempfile::TempDir;

pub use self::balancer::Balancer;
use self::certificate::Certificate;
pub use self::certificate::TLS_PARAMETERS;
use self::machine::{CoreAssignment, build_pinned_command, find_free_address};
use self::peers::LaunchContext;
use self::process::run_command;
use self::server::{Frontend, TlsListener};
pub use self::server::{NO_WARM_UP_FLAG, SETTLE_DELAY, Server};
pub use self::server_kind::ServerKind;
use self::stores::{Postgres, Redis};
use crate::links::{Code, LinkSet};
use crate::patterns::{PATTERN_COUNT, PatternList};

/// Not a secret: the nodes listen on loopback and contain only synthetic links.
pub const API_KEY: &str = "loadtest-throw-away-key";
const LARGE_LINK_COUNT_FACTOR: usize = 10;
/// A node gets `--cache-size` if this many bytes per link exceed `DEFAULT_CACHE_BYTES`.
const CACHE_BYTES_PER_LINK: usize = 256;
const DEFAULT_CACHE_BYTES: usize = 256 << 20;

/// The initial cache state and core assignment of a scenario's nodes.
#[derive(Clone, Copy)]
pub enum NodeSetup {
    /// Every link is in the LRU.
    Warm,
    /// Like `Warm`, with servers and clients sharing both cores.
    BothCores,
    /// Like `Warm`, and trusts the `X-Forwarded-For` of a balancer on loopback.
    BehindBalancer,
    /// Like `Warm`, with a TLS listener.
    Tls,
    /// The LRU is empty.
    Cold,
    /// The LRU has capacity for about 5% of the links.
    SmallCache,
}

pub struct Testbed {
    pub cores: CoreAssignment,
    link_count: usize,
    builds: Vec<PathBuf>,
    wrapper_command: Vec<String>,
    template_directory: PathBuf,
    certificate: Certificate,
    /// Suspended peers from earlier scenarios, reused because some load their links slowly.
    spare_servers: Vec<Server>,
    directory: TempDir,
}

impl Testbed {
    pub fn new(
        link_count: usize,
        builds: Vec<PathBuf>,
        wrapper_command: Vec<String>,
        seed_directory: Option<&Path>,
    ) -> Result<Self> {
        let directory = create_traversable_directory(&std::env::temp_dir())?;
        let template_directory =
            seed_directory.map_or(directory.path().join("templates"), Path::to_path_buf);
        fs::create_dir_all(&template_directory)
            .with_context(|| format!("cannot create {}", template_directory.display()))?;
        Ok(Self {
            cores: CoreAssignment::from_cpu_affinity()?,
            link_count,
            builds,
            wrapper_command,
            template_directory,
            certificate: Certificate::generate(directory.path())?,
            spare_servers: Vec::new(),
            directory,
        })
    }

    /// Returns suspended servers of the given `kinds`, with one carom node per build.
    pub fn start_servers(&mut self, kinds: &[ServerKind], setup: NodeSetup) -> Result<Vec<Server>> {
        machine::pin_client(&self.cores.combined)?;
        let mut servers = Vec::new();
        for &kind in kinds {
            for build_index in 0..if kind.is_carom() {
                self.builds.len()
            } else {
                1
            } {
                let server = match self
                    .spare_servers
                    .iter()
                    .position(|spare_server| spare_server.kind == kind)
                {
                    Some(index) => self.spare_servers.swap_remove(index),
                    None => self
                        .launch_server(kind, build_index, setup)
                        .with_context(|| format!("starting {}", kind.name()))?,
                };
                server.suspend();
                servers.push(server);
            }
        }
        // Flush the copied databases now, so that writeback does not happen during a measurement.
        rustix::fs::sync();
        if !matches!(setup, NodeSetup::BothCores) {
            machine::pin_client(&self.cores.client)?;
        }
        Ok(servers)
    }

    /// Stops the servers that have a database, and keeps the others for later scenarios.
    pub fn release_servers(&mut self, servers: Vec<Server>) {
        let is_reusable = |server: &Server| !server.kind.has_database();
        self.spare_servers
            .extend(servers.into_iter().filter(is_reusable));
    }

    fn launch_server(
        &self,
        kind: ServerKind,
        build_index: usize,
        setup: NodeSetup,
    ) -> Result<Server> {
        let cores = if let NodeSetup::BothCores = setup {
            &self.cores.combined
        } else {
            &self.cores.server
        };
        let mut server = self.create_empty_server(kind, build_index)?;
        let directory = server.directory().to_owned();
        let patterns = PatternList::generate(PATTERN_COUNT);
        if kind.has_database() {
            server.links = Rc::new(self.copy_template(kind, &directory)?);
            server.postgres = (kind != ServerKind::CaromSqlite)
                .then(|| Postgres::start(&directory, cores))
                .transpose()?;
        } else if matches!(kind, ServerKind::NginxRegexMap | ServerKind::NginxLocations) {
            server.links = Rc::new(patterns.build_requests()?);
        } else if kind == ServerKind::H2o {
            server.links = Rc::new(LinkSet::for_peer(1));
        } else {
            let build_links = if kind.is_baseline() {
                LinkSet::for_baseline
            } else {
                LinkSet::for_peer
            };
            server.links = Rc::new(build_links(self.link_count));
        }
        if matches!(
            kind,
            ServerKind::NginxRedis | ServerKind::Carom | ServerKind::CaromLarge
        ) {
            server.redis = Some(Redis::start(&directory, cores)?);
        }

        let launch_context = LaunchContext {
            directory: &directory,
            cores,
            address: find_free_address()?,
        };
        let (protocol, tls_address) = (kind.get_preferred_protocol(), find_free_address()?);
        let command = match (kind, &server.redis) {
            (ServerKind::Pgbench, _) => return Ok(server),
            (ServerKind::Floor | ServerKind::FloorH2, _) => {
                launch_context.build_baseline_command(protocol)?
            }
            (ServerKind::Nginx | ServerKind::NginxH2, _) => {
                launch_context.configure_nginx_with_map(&server.links, protocol)?
            }
            (ServerKind::NginxTls, _) => launch_context.configure_nginx_with_tls(
                &server.links,
                tls_address,
                &self.certificate,
            )?,
            (ServerKind::H2o, _) => launch_context.configure_h2o(&server.links)?,
            (ServerKind::NginxRegexMap, _) => {
                launch_context.configure_nginx_with_regex_map(&patterns)?
            }
            (ServerKind::NginxLocations, _) => {
                launch_context.configure_nginx_with_locations(&patterns)?
            }
            (ServerKind::Haproxy, _) => launch_context.configure_haproxy(&server.links)?,
            (ServerKind::NginxRedis, Some(redis)) => {
                redis.load_links(&directory, &server.links)?;
                launch_context.configure_nginx_with_redis(&redis.socket)?
            }
            _ => {
                let mut command =
                    self.build_node_command(&server, &launch_context, &self.wrapper_command);
                command.args(compute_cache_size_flag(setup, server.links.codes.len()));
                match setup {
                    NodeSetup::BehindBalancer => command.args(["--trusted-proxy", "127.0.0.1"]),
                    NodeSetup::Tls => command
                        .args(["--tls-listen", &tls_address.to_string()])
                        .arg("--tls-cert")
                        .arg(&self.certificate.certificate_path)
                        .arg("--tls-key")
                        .arg(&self.certificate.key_path),
                    _ => &mut command,
                };
                command
            }
        };
        let wrapped_binary = (kind.is_carom() && !self.wrapper_command.is_empty())
            .then(|| self.builds[build_index].clone());
        server.frontend = Some(Frontend {
            command,
            address: launch_context.address,
            tls_listener: matches!(setup, NodeSetup::Tls).then(|| TlsListener {
                address: tls_address,
                client: self.certificate.client.clone(),
            }),
            wrapped_binary,
        });
        let is_cold = kind.is_carom() && matches!(setup, NodeSetup::Cold);
        server.restart(if is_cold { &[NO_WARM_UP_FLAG] } else { &[] })?;
        eprintln!(
            "  {} is process {}, on {}",
            server.name,
            server.pid()?,
            launch_context.address
        );
        Ok(server)
    }

    fn create_empty_server(&self, kind: ServerKind, build_index: usize) -> Result<Server> {
        Ok(Server {
            name: if build_index == 0 {
                kind.name()
            } else {
                format!("{}.{}", kind.name(), build_index + 1)
            },
            kind,
            build_index,
            links: Rc::new(LinkSet::new(Vec::new())),
            redirect_count: Cell::new(0),
            process: None,
            frontend: None,
            redis: None,
            postgres: None,
            directory: create_traversable_directory(self.directory.path())?,
        })
    }

    fn build_node_command(
        &self,
        server: &Server,
        launch_context: &LaunchContext,
        wrapper_command: &[String],
    ) -> Command {
        let binary = &self.builds[server.build_index];
        let mut command = match wrapper_command.split_first() {
            Some((wrapper, flags)) => {
                let mut command = build_pinned_command(launch_context.cores, None, wrapper);
                command.args(flags).arg(binary);
                command
            }
            None => build_pinned_command(launch_context.cores, None, binary),
        };
        command.args([
            "serve",
            "--api-key",
            API_KEY,
            "--listen",
            &launch_context.address.to_string(),
        ]);
        command
            .arg("--data-dir")
            .arg(launch_context.directory.join("node"));
        if let Some(postgres) = &server.postgres {
            command.args(["--database", &postgres.url]);
        }
        if let Some(redis) = &server.redis {
            command.args(["--redis", &format!("redis://{}", redis.address)]);
        }
        command
    }

    /// Copies a seeded database into `directory` and returns its links.
    fn copy_template(&self, kind: ServerKind, directory: &Path) -> Result<LinkSet> {
        let data_directory = self.ensure_template(kind)?;
        run_command(
            Command::new("cp")
                .arg("-a")
                .arg(&data_directory)
                .arg(directory),
        )?;
        let codes = fs::read_to_string(data_directory.with_file_name("codes"))?;
        Ok(LinkSet::new(
            codes.lines().map(Code::parse).collect::<Result<_>>()?,
        ))
    }

    /// Returns the directory of a seeded database, seeding it first if it does not exist.
    pub fn ensure_template(&self, kind: ServerKind) -> Result<PathBuf> {
        let link_count = if kind == ServerKind::CaromLarge {
            LARGE_LINK_COUNT_FACTOR * self.link_count
        } else {
            self.link_count
        };
        let (store, data_directory_name) = if kind == ServerKind::CaromSqlite {
            ("sqlite", "node")
        } else {
            ("postgres", "postgres")
        };
        let template = self
            .template_directory
            .join(format!("{store}-{link_count}"));
        if !template.exists() {
            eprintln!("  seeding {link_count} links in {store}");
            let (seeded_server, links) = self
                .seed_database(link_count, kind != ServerKind::CaromSqlite)
                .context("seeding")?;
            // Renamed atomically, so that an existing template is always complete.
            let staging_directory = tempfile::tempdir_in(&self.template_directory)?;
            run_command(
                Command::new("mv")
                    .arg(seeded_server.directory().join(data_directory_name))
                    .arg(staging_directory.path()),
            )?;
            let codes: String = links.codes.iter().map(|code| format!("{code}\n")).collect();
            fs::write(staging_directory.path().join("codes"), codes)?;
            fs::rename(staging_directory.keep(), &template)?;
        }
        Ok(template.join(data_directory_name))
    }

    /// Returns a stopped server whose database contains `link_count` links.
    fn seed_database(&self, link_count: usize, uses_postgres: bool) -> Result<(Server, LinkSet)> {
        let cores = &self.cores.combined;
        let mut server = self.create_empty_server(ServerKind::Carom, 0)?;
        server.postgres = uses_postgres
            .then(|| Postgres::start(server.directory(), cores))
            .transpose()?;
        let launch_context = LaunchContext {
            directory: server.directory(),
            cores,
            address: find_free_address()?,
        };
        server.frontend = Some(Frontend {
            command: self.build_node_command(&server, &launch_context, &[]),
            address: launch_context.address,
            tls_listener: None,
            wrapped_binary: None,
        });
        server.restart(&[NO_WARM_UP_FLAG])?;
        let links = server.create_api_client()?.create_links(link_count, None)?;
        server.stop()?;
        if let Some(postgres) = server.postgres.take() {
            postgres.vacuum_and_checkpoint()?;
            drop(postgres);
            Postgres::reset_wal(server.directory(), cores)?;
        }
        Ok((server, links))
    }
}

/// Returns the `--cache-size` flag, or `None` if the default size is suitable.
fn compute_cache_size_flag(setup: NodeSetup, link_count: usize) -> Option<String> {
    let bytes = match setup {
        NodeSetup::SmallCache => (link_count * 150 / 20).max(1 << 20),
        _ => {
            Some(link_count * CACHE_BYTES_PER_LINK).filter(|bytes| *bytes > DEFAULT_CACHE_BYTES)?
        }
    };
    Some(format!("--cache-size={}KiB", bytes >> 10))
}

/// Creates a temporary directory that the Postgres user can traverse (mode 0711).
fn create_traversable_directory(parent: &Path) -> Result<TempDir> {
    let directory = TempDir::with_prefix_in("loadtest-", parent)?;
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o711))?;
    Ok(directory)
}
