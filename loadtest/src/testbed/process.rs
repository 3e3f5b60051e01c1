//! Server processes: started on given cores, measured through `/proc`, and terminated on drop.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::cpu_clock::read_cpu_time;
use crate::interrupt;

/// The unit of CPU time in `/proc` (`USER_HZ`) on every Linux platform that runs Postgres.
const TICKS_PER_SECOND: f64 = 100.0;
const START_TIMEOUT: Duration = Duration::from_secs(600);
const STOP_TIMEOUT: Duration = Duration::from_secs(60);
const LOG_TAIL_LINES: usize = 8;

pub struct Process {
    child: Child,
    log_path: PathBuf,
    /// The signal that triggers a graceful shutdown.
    stop_signal: Signal,
    pub started_at: Instant,
}

impl Process {
    pub fn start(command: &mut Command, log_path: PathBuf, stop_signal: Signal) -> Result<Self> {
        let file = File::create(&log_path)?;
        // A separate process group does not receive Ctrl-C, so this program controls the shutdown
        // order.
        command
            .stdin(Stdio::null())
            .stdout(file.try_clone()?)
            .stderr(file)
            .process_group(0);
        let started_at = Instant::now();
        Ok(Self {
            child: command.spawn()?,
            log_path,
            stop_signal,
            started_at,
        })
    }

    /// Waits until `is_ready` returns true. Returns the time since the process started.
    pub fn wait_until(
        &mut self,
        poll_interval: Duration,
        mut is_ready: impl FnMut() -> Result<bool>,
    ) -> Result<Duration> {
        let is_ready_in_time = interrupt::poll_until(poll_interval, START_TIMEOUT, || match self
            .child
            .try_wait()?
        {
            Some(status) => bail!("the process exited ({status}): {}", self.read_log_tail()),
            None => is_ready(),
        })?;
        ensure!(
            is_ready_in_time,
            "timed out waiting for the process to become ready: {}",
            self.read_log_tail()
        );
        Ok(self.started_at.elapsed())
    }

    pub fn read_log_tail(&self) -> String {
        let log = fs::read_to_string(&self.log_path).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(LOG_TAIL_LINES)..].join("\n")
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Returns the pid in this process tree that runs `program`, which under a profiler is a child.
    pub fn find_pid(&self, program: &Path) -> u32 {
        let runs_program =
            |pid: &u32| fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|exe| exe == program);
        list_process_tree(self.pid())
            .iter()
            .map(|stat| stat.pid)
            .find(runs_program)
            .unwrap_or(self.pid())
    }

    /// Signals the parent first, so that after SIGSTOP it cannot fork while its descendants are
    /// signaled.
    pub fn signal_tree(&self, signal: Signal) {
        send_signal(self.pid(), signal);
        for stat in list_process_tree(self.pid()).iter().skip(1) {
            send_signal(stat.pid, signal);
        }
    }

    /// Sends `stop_signal` to `pid`, a member of this process tree. Returns whether the child
    /// exited successfully.
    pub fn stop(&mut self, pid: u32) -> bool {
        // The child's pid cannot be reused until it is reaped.
        if let Ok(None) = self.child.try_wait() {
            self.signal_tree(Signal::CONT);
            send_signal(pid, self.stop_signal);
            let signaled_at = Instant::now();
            while let Ok(None) = self.child.try_wait() {
                if signaled_at.elapsed() > STOP_TIMEOUT {
                    list_process_tree(self.pid())
                        .iter()
                        .for_each(|stat| send_signal(stat.pid, Signal::KILL));
                }
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        self.child.wait().is_ok_and(|status| status.success())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop(self.pid());
    }
}

fn send_signal(pid: u32, signal: Signal) {
    if let Some(pid) = Pid::from_raw(pid as i32) {
        // Fails only if the process has just exited.
        let _ = kill_process(pid, signal);
    }
}

/// Returns the CPU time of `pid` and all its descendants, including those that have exited.
pub fn read_cpu_seconds(pid: u32) -> f64 {
    list_process_tree(pid)
        .iter()
        .map(|stat| {
            let own_time = read_cpu_time(stat.pid).unwrap_or_default();
            own_time.as_secs_f64() + stat.reaped_ticks as f64 / TICKS_PER_SECOND
        })
        .sum()
}

/// Returns the CPU time of this program's reaped children.
pub fn read_reaped_cpu_seconds() -> f64 {
    ProcessStat::read(std::process::id()).map_or(0, |stat| stat.reaped_ticks) as f64
        / TICKS_PER_SECOND
}

/// A field of `/proc/PID/status`.
pub fn read_status_field(pid: u32, field: &str) -> Result<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let value = status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    Ok(value
        .with_context(|| format!("process {pid} has no {field}"))?
        .trim()
        .into())
}

struct ProcessStat {
    pid: u32,
    parent_pid: u32,
    reaped_ticks: u64,
}

impl ProcessStat {
    fn read(pid: u32) -> Option<Self> {
        Self::parse(pid, &fs::read_to_string(format!("/proc/{pid}/stat")).ok()?)
    }

    fn parse(pid: u32, line: &str) -> Option<Self> {
        // The second field is the command name in parentheses, which may contain any character.
        let fields: Vec<_> = line.rsplit_once(") ")?.1.split(' ').collect();
        let parse_field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let reaped_ticks = parse_field(16)? + parse_field(17)?;
        Some(Self {
            pid,
            parent_pid: parse_field(4)? as u32,
            reaped_ticks,
        })
    }
}

/// Returns the process `pid`, followed by its descendants.
fn list_process_tree(pid: u32) -> Vec<ProcessStat> {
    let mut children = BTreeMap::<u32, Vec<ProcessStat>>::new();
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    for stat in
        entries.filter_map(|entry| ProcessStat::read(entry.file_name().to_str()?.parse().ok()?))
    {
        children.entry(stat.parent_pid).or_default().push(stat);
    }
    let mut tree = Vec::from_iter(ProcessStat::read(pid));
    let mut index = 0;
    while let Some(stat) = tree.get(index) {
        tree.extend(children.remove(&stat.pid).unwrap_or_default());
        index += 1;
    }
    tree
}

/// Runs `command` to completion and returns its trimmed stdout.
pub fn run_command(command: &mut Command) -> Result<String> {
    let output = command
        .output()
        .with_context(|| format!("cannot run {:?}", command.get_program()))?;
    interrupt::ensure_not_interrupted()?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        stderr.trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reaped_cpu_time_is_parsed_for_any_process_name() {
        let stat =
            ProcessStat::parse(9, "9 (a) b) S 7 9 9 0 -1 64 5 5 0 0 1 20 300 4000 20 0 1").unwrap();
        assert_eq!((stat.parent_pid, stat.reaped_ticks), (7, 4300));
    }
}
