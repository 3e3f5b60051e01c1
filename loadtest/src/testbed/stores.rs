//! Temporary Postgres and Redis instances.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::Signal;

use super::machine::{User, build_pinned_command, find_free_address, find_program};
use super::process::{Process, run_command};
use crate::links::LinkSet;

const READY_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Durability is left at its defaults.
const POSTGRES_SETTINGS: [&str; 6] = [
    "listen_addresses=127.0.0.1",
    "unix_socket_directories=",
    "shared_buffers=2GB",
    "min_wal_size=2GB",
    "max_wal_size=8GB",
    "max_connections=200",
];
/// WAL segments of 16 MB each: enough for all rounds of the `creates` scenario.
const WAL_SEGMENT_COUNT: usize = 48;
/// Loads every table and index into shared buffers, as on a long-running server.
const PREWARM_SQL: &str = "CREATE EXTENSION IF NOT EXISTS pg_prewarm; \
    SELECT count(pg_prewarm(oid)) FROM pg_class WHERE relkind IN ('r', 'i') AND oid >= 16384";

pub struct Postgres {
    pub process: Process,
    pub url: String,
}

impl Postgres {
    /// Starts Postgres on `directory/postgres`, initializing it if it does not exist.
    pub fn start(directory: &Path, cores: &str) -> Result<Self> {
        let data_directory = directory.join("postgres");
        let is_new = !data_directory.exists();
        fs::create_dir_all(&data_directory)?;
        let user = User::find_unprivileged()?;
        if let Some(User { uid, gid }) = &user {
            run_command(
                Command::new("chown")
                    .args(["-R", &format!("{uid}:{gid}")])
                    .arg(&data_directory),
            )?;
        }
        let build_command = |name| {
            anyhow::Ok(build_pinned_command(
                cores,
                user.as_ref(),
                find_program(name)?,
            ))
        };
        if is_new {
            let flags = [
                "--username=carom",
                "--auth=trust",
                "--encoding=UTF8",
                "--locale=C",
                "--no-sync",
            ];
            run_command(build_command("initdb")?.args(flags).arg(&data_directory))?;
        }

        let address = find_free_address()?;
        let mut command = build_command("postgres")?;
        command
            .arg("-D")
            .arg(&data_directory)
            .args(["-p", &address.port().to_string()]);
        command.args(POSTGRES_SETTINGS.iter().flat_map(|setting| ["-c", setting]));
        let mut process =
            Process::start(&mut command, directory.join("postgres.log"), Signal::INT)?;
        let url = format!("postgres://carom@{address}/postgres");
        process
            .wait_until(READY_POLL_INTERVAL, || {
                Ok(run_psql(&url, "SELECT 1").is_ok())
            })
            .context("starting Postgres")?;
        run_psql(&url, PREWARM_SQL)?;
        Ok(Self { process, url })
    }

    pub fn execute_sql(&self, sql: &str) -> Result<String> {
        run_psql(&self.url, sql)
    }

    /// Runs the vacuum and checkpoint that a bulk load would otherwise trigger during a
    /// measurement.
    pub fn vacuum_and_checkpoint(&self) -> Result<()> {
        self.execute_sql("VACUUM (FREEZE, ANALYZE)")?;
        self.execute_sql("CHECKPOINT").map(drop)
    }

    /// Creates recyclable WAL segments, as on a long-running server. Otherwise commits would block
    /// while each new segment is zero-filled.
    pub fn preallocate_wal(&self) -> Result<()> {
        self.execute_sql(
            &"SELECT pg_logical_emit_message(false, '', ''), pg_switch_wal();"
                .repeat(WAL_SEGMENT_COUNT),
        )?;
        self.execute_sql("CHECKPOINT").map(drop)
    }

    /// Removes the WAL of a cleanly stopped server, which is most of its size on disk.
    pub fn reset_wal(directory: &Path, cores: &str) -> Result<()> {
        let mut command = build_pinned_command(
            cores,
            User::find_unprivileged()?.as_ref(),
            find_program("pg_resetwal")?,
        );
        run_command(command.arg(directory.join("postgres"))).map(drop)
    }
}

fn run_psql(url: &str, sql: &str) -> Result<String> {
    run_command(Command::new(find_program("psql")?).args(["-XAtq", "-d", url, "-c", sql]))
}

pub struct Redis {
    pub process: Process,
    pub address: SocketAddr,
    /// The Unix socket for nginx, whose per-request round trip is cheaper than over TCP.
    pub socket: PathBuf,
}

impl Redis {
    /// Starts an empty Redis with persistence disabled.
    pub fn start(directory: &Path, cores: &str) -> Result<Self> {
        let address = find_free_address()?;
        let mut command = build_pinned_command(cores, None, find_program("redis-server")?);
        let socket = directory.join("redis.sock");
        command.arg("--unixsocket").arg(&socket);
        command.args([
            "--bind",
            "127.0.0.1",
            "--save",
            "",
            "--port",
            &address.port().to_string(),
        ]);
        let mut process = Process::start(
            command.current_dir(directory),
            directory.join("redis.log"),
            Signal::TERM,
        )?;
        process
            .wait_until(READY_POLL_INTERVAL, || {
                Ok(TcpStream::connect(address).is_ok())
            })
            .context("starting Redis")?;
        Ok(Self {
            process,
            address,
            socket,
        })
    }

    /// Stores each link's URL under its path.
    pub fn load_links(&self, directory: &Path, links: &LinkSet) -> Result<()> {
        let path = directory.join("commands");
        let mut file = BufWriter::new(File::create(&path)?);
        for (code, url) in links.iter_code_urls() {
            write!(file, "SET /{code} {url}\r\n")?;
        }
        file.flush()?;
        let mut command = Command::new(find_program("redis-cli")?);
        run_command(
            command
                .args(["--pipe", "-p", &self.address.port().to_string()])
                .stdin(File::open(&path)?),
        )?;
        Ok(fs::remove_file(path)?)
    }
}
