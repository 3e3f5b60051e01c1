//! Shared helpers for test servers: program lookup, temporary directories, port reservation and
//! child process cleanup.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::{env, thread};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use super::{wait_for_value, wait_until};

/// Finds `name` in `PATH` or in known installation directories. If it is missing, panics and names
/// `package` to install.
pub fn find_program(name: &str, package: &str) -> PathBuf {
    let list_version_directories = |parent: &str, prefix: &str| {
        let entries = fs::read_dir(parent).into_iter().flatten().flatten();
        let mut directories: Vec<_> = entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
            .map(|entry| entry.path().join("bin"))
            .collect();
        directories.sort_by(|left, right| right.cmp(left));
        directories
    };
    let path = env::var_os("PATH").unwrap_or_default();
    list_version_directories("/usr/lib/postgresql", "")
        .into_iter()
        .chain(env::split_paths(&path))
        .chain(list_version_directories("/opt/homebrew/opt", "postgresql"))
        .chain(list_version_directories("/usr/local/opt", "postgresql"))
        .chain(["/usr/sbin", "/usr/local/sbin"].map(PathBuf::from))
        .chain([Path::new(env!("CARGO_MANIFEST_DIR")).join("target/valkey/bin")])
        .map(|directory| directory.join(name))
        .find(|file| file.is_file())
        .unwrap_or_else(|| panic!("{name} is missing: install {package}, or use tests/run"))
}

/// Runs `command`, asserts that it succeeds and returns its stdout.
#[track_caller]
pub fn run_command(command: &mut Command) -> String {
    let output = command.output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} failed: {stderr}");
    String::from_utf8(output.stdout).unwrap()
}

/// A port that stays reserved while its server is down, so that the server can restart on it.
///
/// The socket is bound but never listens: the kernel does not reassign the port, connections to it
/// are refused, and a server that sets `SO_REUSEADDR` can listen on it.
pub struct ReservedPort(Socket);

impl ReservedPort {
    pub fn reserve() -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        // The wildcard, because BSD lets two sockets share a port only on different addresses.
        let wildcard_address = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
        socket.bind(&wildcard_address.into()).unwrap();
        Self(socket)
    }

    pub fn number(&self) -> u16 {
        self.0.local_addr().unwrap().as_socket().unwrap().port()
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.number()).into()
    }
}

/// The uid and gid to use when tests run as root, because Postgres and PgBouncer refuse to run as
/// root.
static UNPRIVILEGED_USER: LazyLock<Option<(u32, u32)>> = LazyLock::new(|| {
    let lookup_id = |flag| {
        let id = run_command(Command::new("id").args([flag, "nobody"]));
        id.trim().parse::<i64>().unwrap() as u32
    };
    geteuid()
        .is_root()
        .then(|| (lookup_id("-u"), lookup_id("-g")))
});

/// A temporary directory, and commands that run in it as a user other than root.
pub struct Sandbox(TempDir);

impl Default for Sandbox {
    fn default() -> Self {
        let sandbox = Self(TempDir::with_prefix("carom-").unwrap());
        sandbox.set_ownership(sandbox.0.path());
        sandbox
    }
}

impl Sandbox {
    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    pub fn build_command(&self, program: PathBuf) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.root());
        command.env_clear().env("LC_ALL", "C");
        if let Some((user, group)) = *UNPRIVILEGED_USER {
            command.uid(user).gid(group);
        }
        command
    }

    pub fn write_file(&self, name: &str, text: &str) -> PathBuf {
        let file = self.path(name);
        fs::write(&file, text).unwrap();
        self.set_ownership(&file);
        file
    }

    /// Copies the file or directory `source` into the sandbox as `name`.
    pub fn copy_path(&self, source: &Path, name: &str) -> PathBuf {
        let destination = self.path(name);
        run_command(Command::new("cp").arg("-R").arg(source).arg(&destination));
        self.set_ownership(&destination);
        destination
    }

    /// Starts a server, whose output is shown if the test fails.
    pub fn spawn(&self, command: &mut Command) -> Process {
        let path = self.path("log");
        let log = File::options().create(true).append(true).open(&path);
        let log = log.unwrap();
        let mut process = Process::spawn(command.stdout(log.try_clone().unwrap()).stderr(log));
        process.log_path = Some(path);
        process
    }

    fn set_ownership(&self, path: &Path) {
        if let Some((user, group)) = *UNPRIVILEGED_USER {
            let owner = format!("{user}:{group}");
            run_command(Command::new("chown").args(["-R", &owner]).arg(path));
        }
        run_command(Command::new("chmod").arg("go-rwx").arg(path));
    }
}

/// A process and its children, all killed on drop.
pub struct Process {
    pub(super) child: Child,
    log_path: Option<PathBuf>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let child = command.stdin(Stdio::null()).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Self {
            child,
            log_path: None,
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits until `condition` returns true. Fails immediately if the process exits first.
    #[track_caller]
    pub fn wait_until(&mut self, description: &str, mut condition: impl FnMut() -> bool) {
        wait_until(description, || {
            assert!(
                self.is_running(),
                "the process exited while waiting for: {description}"
            );
            condition()
        });
    }

    pub fn wait_for_exit(&mut self) -> ExitStatus {
        wait_for_value("the process exits", || self.child.try_wait().unwrap())
    }

    /// Sends `signal` to the process only, not to its children.
    pub fn send_signal(&mut self, signal: Signal) {
        assert!(self.is_running(), "the process has exited");
        signal_process(self.id(), signal);
    }

    /// Sends SIGSTOP to the process and its children, and waits until all have stopped.
    pub fn suspend(&mut self) {
        // Stop the parent first, so that it forks no more children.
        self.send_signal(Signal::STOP);
        wait_until("the processes stop", || {
            let mut running = self.list_with_children();
            running.retain(|entry| !entry.state.starts_with(['T', 't', 'Z']));
            running
                .iter()
                .for_each(|entry| signal_process(entry.pid, Signal::STOP));
            running.is_empty()
        });
    }

    pub fn resume(&mut self) {
        assert!(self.is_running(), "the process has exited");
        for entry in self.list_with_children() {
            signal_process(entry.pid, Signal::CONT);
        }
    }

    /// Sends SIGKILL to the process and its children, and waits until all have exited.
    pub fn kill(&mut self) {
        if !self.is_running() {
            return;
        }
        // While the parent is stopped, it cannot reap or respawn children, so their pids are not
        // reused.
        signal_process(self.id(), Signal::STOP);
        wait_until("the child processes exit", || {
            let mut alive = self.list_with_children();
            alive.retain(|entry| entry.pid != self.id() && !entry.state.starts_with('Z'));
            alive
                .iter()
                .for_each(|entry| signal_process(entry.pid, Signal::KILL));
            alive.is_empty()
        });
        signal_process(self.id(), Signal::KILL);
        self.child.wait().unwrap();
    }

    /// The process and its children. Postgres puts each child in a process group of its own.
    fn list_with_children(&self) -> Vec<ProcessEntry> {
        let ps_output =
            run_command(Command::new(find_program("ps", "procps")).args(["-Ao", "pid,ppid,state"]));
        let entries = ps_output.lines().filter_map(|line| {
            let mut columns = line.split_whitespace();
            let pid = columns.next()?.parse().ok()?;
            let parent_pid: u32 = columns.next()?.parse().ok()?;
            let state = columns.next()?.to_owned();
            (pid == self.id() || parent_pid == self.id()).then_some(ProcessEntry { pid, state })
        });
        entries.collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if let Some(path) = self.log_path.as_ref().filter(|_| thread::panicking()) {
            let log = fs::read_to_string(path).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            let last_lines = &lines[lines.len().saturating_sub(20)..];
            eprintln!("--- end of {}\n{}", path.display(), last_lines.join("\n"));
        }
    }
}

struct ProcessEntry {
    pid: u32,
    state: String,
}

fn signal_process(pid: u32, signal: Signal) {
    // The process may have exited already.
    let _ = kill_process(Pid::from_raw(pid as i32).unwrap(), signal);
}
