//! Host resources that the testbed requires: two cores, free ports and the peers' programs.

use std::ffi::OsStr;
use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};

use super::process::{self, run_command};

/// Core lists in `taskset` syntax.
pub struct CoreAssignment {
    pub client: String,
    pub server: String,
    pub combined: String,
}

impl CoreAssignment {
    /// Selects the first and the last core in this process's CPU affinity mask.
    pub fn from_cpu_affinity() -> Result<Self> {
        let allowed_cpus = process::read_status_field(std::process::id(), "Cpus_allowed_list")
            .context("comparisons need Linux")?;
        let core_ids: Vec<_> = allowed_cpus.split([',', '-']).collect();
        let [client, .., server] = core_ids[..] else {
            bail!("comparisons need two cores");
        };
        Ok(Self {
            client: client.into(),
            server: server.into(),
            combined: format!("{client},{server}"),
        })
    }
}

/// Pins this process, and the clients that it spawns, to `cores`.
pub fn pin_client(cores: &str) -> Result<()> {
    run_command(Command::new("taskset").args(["-pc", cores, &std::process::id().to_string()]))
        .map(drop)
}

/// Builds a command that is pinned to `cores` and receives SIGKILL if this process dies.
pub fn build_pinned_command(
    cores: &str,
    user: Option<&User>,
    program: impl AsRef<OsStr>,
) -> Command {
    let mut command = Command::new("setpriv");
    if let Some(User { uid, gid }) = user {
        command
            .args([format!("--reuid={uid}"), format!("--regid={gid}")])
            .arg("--clear-groups");
        command.current_dir("/");
    }
    command
        .args(["--pdeathsig", "KILL", "taskset", "-c", cores])
        .arg(program);
    command
}

pub struct User {
    pub uid: u32,
    pub gid: u32,
}

impl User {
    /// Returns the user `nobody` if this process is root, because Postgres does not run as root.
    pub fn find_unprivileged() -> Result<Option<Self>> {
        if !rustix::process::geteuid().is_root() {
            return Ok(None);
        }
        let look_up_id =
            |flag| anyhow::Ok(run_command(Command::new("id").args([flag, "nobody"]))?.parse()?);
        Ok(Some(Self {
            uid: look_up_id("-u")?,
            gid: look_up_id("-g")?,
        }))
    }
}

pub fn find_free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

/// Returns the path of the program `name`. The error names the Debian package that provides it.
pub fn find_program(name: &str) -> Result<PathBuf> {
    let package = match name {
        "setpriv" | "taskset" => "util-linux",
        "redis-server" | "redis-cli" => "redis-server",
        "nginx" | "haproxy" | "h2o" | "wrk" => name,
        "h2load" => "nghttp2-client",
        _ => "postgresql",
    };
    // On Debian, Postgres's programs are not on `PATH`, and `/usr/sbin` is not on a non-root
    // user's.
    let versions = fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten()
        .flatten();
    let newest_bin_directory = versions.map(|version| version.path().join("bin")).max();
    let path = std::env::var_os("PATH").unwrap_or_default();
    (newest_bin_directory
        .into_iter()
        .chain(std::env::split_paths(&path))
        .chain(["/usr/sbin".into()]))
    .map(|directory| directory.join(name))
    .find(|file| file.is_file())
    .with_context(|| format_missing_message(name, package))
}

pub fn require_file(path: &str, package: &str) -> Result<()> {
    Path::new(path)
        .is_file()
        .then_some(())
        .with_context(|| format_missing_message(path, package))
}

fn format_missing_message(name: &str, package: &str) -> String {
    format!("{name} is missing: install it with `apt install {package}`")
}

/// Returns the CPU model and kernel version, for reports.
pub fn describe_machine() -> String {
    let cpu_info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpu_info
        .lines()
        .find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    format!(
        "{}, Linux {}",
        model.unwrap_or(std::env::consts::ARCH),
        kernel.trim()
    )
}
