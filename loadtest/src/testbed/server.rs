//! One server under test, with its stores.
//!
//! Between its measurements all of its processes are suspended with SIGSTOP, so that its
//! checkpoints, vacuums and click aggregation cannot run while another server is measured.

use std::cell::Cell;
use std::ffi::OsStr;
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tempfile::TempDir;

use super::machine::find_free_address;
use super::process::{self, Process};
use super::stores::{Postgres, Redis};
use super::{API_KEY, ServerKind};
use crate::api::ApiClient;
use crate::generator::{Driver, KeyDistribution, LoadConfig, LoadResult, Protocol, TlsClient};
use crate::links::LinkSet;

const LISTEN_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// Longer than `LISTEN_POLL_INTERVAL`, because each poll takes CPU time from the node's warm-up.
const STATE_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Time for a resumed node to run its overdue timers and update its metrics.
pub const SETTLE_DELAY: Duration = Duration::from_millis(150);
pub const NO_WARM_UP_FLAG: &str = "--no-warm-up";

pub struct TlsListener {
    pub address: SocketAddr,
    pub client: TlsClient,
}

/// The command and address of the process that serves redirects.
pub struct Frontend {
    pub command: Command,
    pub address: SocketAddr,
    pub tls_listener: Option<TlsListener>,
    /// The server binary, if `command` runs it under a profiler.
    pub wrapped_binary: Option<PathBuf>,
}

impl Frontend {
    /// Returns a copy of `command` in which each flag of `overrides` has the paired value.
    fn build_command(&self, overrides: &[(&str, &OsStr)]) -> Command {
        let mut arguments = Vec::from_iter(self.command.get_args());
        for index in 1..arguments.len() {
            if let Some((_, value)) = overrides
                .iter()
                .find(|(flag, _)| *flag == arguments[index - 1])
            {
                arguments[index] = value;
            }
        }
        let mut command = Command::new(self.command.get_program());
        command.args(arguments);
        // Remove inherited `CAROM_*` variables, so that the node runs with default settings.
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"CAROM_"))
        {
            command.env_remove(name);
        }
        command
    }
}

pub struct Server {
    pub name: String,
    pub kind: ServerKind,
    /// Index of the `--carom` binary that it runs.
    pub build_index: usize,
    pub links: Rc<LinkSet>,
    /// Number of redirects received from this server so far.
    pub redirect_count: Cell<u64>,
    // Dropped in this order: the node, its stores, their files.
    pub(super) process: Option<Process>,
    pub(super) frontend: Option<Frontend>,
    pub(super) redis: Option<Redis>,
    pub(super) postgres: Option<Postgres>,
    pub(super) directory: TempDir,
}

/// Durations measured from the process start.
pub struct StartupTimes {
    pub time_to_first_response: Duration,
    pub time_to_warm: Duration,
}

impl Server {
    /// Starts or restarts the frontend, and waits until it has loaded its links.
    pub fn restart(&mut self, flags: &[&str]) -> Result<StartupTimes> {
        self.stop()?;
        let address = self.address()?;
        let mut new_command = self.frontend()?.build_command(&[]);
        new_command.args(flags);
        let api = self.create_api_client().ok();
        let log_path = self.directory().join("front.log");
        let process =
            self.process
                .insert(Process::start(&mut new_command, log_path, Signal::TERM)?);
        process.wait_until(LISTEN_POLL_INTERVAL, || {
            Ok(TcpStream::connect(address).is_ok())
        })?;

        let probe_load = LoadConfig {
            protocol: if self.kind.is_carom() {
                Protocol::Http1
            } else {
                self.kind.get_preferred_protocol()
            },
            connection_count: 1,
            key_distribution: KeyDistribution::Once(0..1),
            should_busy_poll: false,
            ..LoadConfig::for_redirects(Duration::from_secs(600))
        };
        let is_responding = || {
            Ok(probe_load
                .run(address, &address.to_string(), &self.links)?
                .redirect_count
                == 1)
        };
        let time_to_first_response = if self.links.codes.is_empty() {
            process.wait_until(STATE_POLL_INTERVAL, || {
                Ok(api.as_ref().is_some_and(ApiClient::is_ready))
            })?
        } else {
            self.redirect_count.set(self.redirect_count.get() + 1);
            process.wait_until(LISTEN_POLL_INTERVAL, is_responding)?
        };
        let time_to_warm = match api.filter(|_| !flags.contains(&NO_WARM_UP_FLAG)) {
            Some(api) => process.wait_until(STATE_POLL_INTERVAL, || {
                Ok(api.fetch_metrics()?.sum_series("carom_cache_warm", &[]) == 1.0)
            })?,
            None => time_to_first_response,
        };
        Ok(StartupTimes {
            time_to_first_response,
            time_to_warm,
        })
    }

    /// Starts another node on this node's stores, with an empty LRU, and waits until it is ready.
    pub fn start_second_node(&self) -> Result<(Process, SocketAddr)> {
        let (address, data_directory) = (find_free_address()?, self.directory().join("second"));
        let mut command = self.frontend()?.build_command(&[
            ("--listen", address.to_string().as_ref()),
            ("--data-dir", data_directory.as_ref()),
        ]);
        let log_path = self.directory().join("second.log");
        let mut process = Process::start(command.arg(NO_WARM_UP_FLAG), log_path, Signal::TERM)?;
        let api = ApiClient::new(format!("http://{address}"), API_KEY);
        process.wait_until(STATE_POLL_INTERVAL, || Ok(api.is_ready()))?;
        Ok((process, address))
    }

    /// Stops the frontend and leaves the stores running.
    pub(super) fn stop(&mut self) -> Result<()> {
        if let (Ok(pid), Some(mut process)) = (self.pid(), self.process.take()) {
            let is_clean_exit = process.stop(pid);
            ensure!(
                is_clean_exit || !self.kind.is_carom(),
                "the node did not stop cleanly: {}",
                process.read_log_tail()
            );
        }
        Ok(())
    }

    /// Resumes this server, runs `operation`, and suspends the server again.
    pub fn run_resumed<T>(&mut self, operation: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.resume();
        if self.kind.is_carom() {
            std::thread::sleep(SETTLE_DELAY);
        }
        let result = operation(self).with_context(|| self.name.clone());
        self.suspend();
        result
    }

    pub(super) fn suspend(&self) {
        // perf ends its recording when its child is stopped.
        if self
            .frontend
            .as_ref()
            .is_none_or(|frontend| frontend.wrapped_binary.is_none())
        {
            self.process
                .iter()
                .chain(self.store_processes())
                .for_each(|process| process.signal_tree(Signal::STOP));
        }
    }

    fn resume(&self) {
        self.store_processes()
            .chain(&self.process)
            .for_each(|process| process.signal_tree(Signal::CONT));
    }

    fn store_processes(&self) -> impl Iterator<Item = &Process> {
        let redis = self.redis.iter().map(|redis| &redis.process);
        redis.chain(self.postgres.iter().map(|postgres| &postgres.process))
    }

    /// Sends `load`, and fails on any incorrect response.
    pub fn send_load(&self, load: &LoadConfig) -> Result<LoadResult> {
        self.send_load_to(&self.links, load)
    }

    /// Like `send_load`, for `links` that were created after seeding.
    pub fn send_load_to(&self, links: &LinkSet, load: &LoadConfig) -> Result<LoadResult> {
        self.run_driver(
            &mut self.connect(self.select_address(load)?, links, load)?,
            links,
        )
    }

    /// Returns the address of the TLS listener if `load` uses TLS, otherwise that of the plain one.
    pub fn select_address(&self, load: &LoadConfig) -> Result<SocketAddr> {
        match load.tls {
            Some(_) => Ok(self.tls_listener()?.address),
            None => self.address(),
        }
    }

    /// Opens the connections of `load` to `address`, which is this server's or its balancer's.
    pub fn connect<'a>(
        &self,
        address: SocketAddr,
        links: &'a LinkSet,
        load: &'a LoadConfig,
    ) -> Result<Driver<'a>> {
        let default_host = self.address()?.to_string();
        Driver::connect(address, links.host.unwrap_or(&default_host), links, load)
    }

    /// Runs a `driver` that was connected for `links`, and fails on any incorrect response.
    pub fn run_driver(&self, driver: &mut Driver, links: &LinkSet) -> Result<LoadResult> {
        let result = driver.run()?;
        if links.has_clicks {
            self.redirect_count
                .update(|count| count + result.redirect_count);
        }
        result.ensure_no_errors()?;
        Ok(result)
    }

    /// Waits for a node to aggregate its clicks, and compares their total with the redirects
    /// received. The total may be higher by up to `max_unread`, for responses that a disconnecting
    /// client did not read.
    pub fn verify_clicks(&self, max_unread: u64) -> Result<()> {
        let Ok(api) = self.create_api_client() else {
            return Ok(());
        };
        let redirect_count = self.redirect_count.get();
        let click_count = api.wait_for_clicks(None, redirect_count)?;
        ensure!(
            (redirect_count..=redirect_count + max_unread).contains(&click_count),
            "{click_count} clicks were recorded for {redirect_count} redirects"
        );
        self.redirect_count.set(click_count);
        Ok(())
    }

    /// Returns the cumulative CPU time of the frontend and its stores.
    pub fn read_cpu_seconds(&self) -> f64 {
        self.store_processes()
            .map(Process::pid)
            .chain(self.pid())
            .map(process::read_cpu_seconds)
            .sum()
    }

    pub fn read_resident_bytes(&self) -> Result<f64> {
        self.read_memory_bytes("VmRSS")
    }

    pub fn read_peak_bytes(&self) -> Result<f64> {
        self.read_memory_bytes("VmHWM")
    }

    fn read_memory_bytes(&self, field: &str) -> Result<f64> {
        let kibibytes: f64 = process::read_status_field(self.pid()?, field)?
            .trim_end_matches(" kB")
            .parse()?;
        Ok(kibibytes * 1024.0)
    }

    pub fn pid(&self) -> Result<u32> {
        let process = self.process.as_ref().context("the server is not running")?;
        Ok(self
            .frontend()?
            .wrapped_binary
            .as_ref()
            .map_or(process.pid(), |program| process.find_pid(program)))
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.frontend()?.address)
    }

    pub fn tls_listener(&self) -> Result<&TlsListener> {
        let listener = self.frontend()?.tls_listener.as_ref();
        listener.context("the server has no TLS listener")
    }

    fn frontend(&self) -> Result<&Frontend> {
        self.frontend
            .as_ref()
            .context("the server has no HTTP frontend")
    }

    pub fn create_api_client(&self) -> Result<ApiClient> {
        ensure!(self.kind.is_carom(), "the server has no API");
        Ok(ApiClient::new(
            format!("http://{}", self.address()?),
            API_KEY,
        ))
    }

    pub fn postgres(&self) -> Result<&Postgres> {
        self.postgres.as_ref().context("the server has no Postgres")
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // A node needs its stores running in order to shut down cleanly.
        self.resume();
        if let Err(error) = self.stop() {
            eprintln!("loadtest: {}: {error:#}", self.name);
        }
    }
}
