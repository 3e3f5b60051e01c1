//! Resource usage of a process: resident memory, file descriptors and CPU time.

use std::fs;
use std::time::Duration;

pub struct ResourceUsage {
    pub resident_bytes: u64,
    pub descriptor_count: u64,
    pub cpu_time: Duration,
}

impl ResourceUsage {
    /// Linux only.
    pub fn from_pid(pid: u32) -> Self {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        // proc(5) numbers the fields from 1, and the name in brackets is the second.
        let fields: Vec<_> = stat.rsplit_once(") ").unwrap().1.split(' ').collect();
        let parse_field = |number: usize| fields[number - 3].parse::<u64>().unwrap();
        let ticks = parse_field(14) + parse_field(15);
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let mut tokens = status
            .split_whitespace()
            .skip_while(|token| *token != "VmRSS:");
        let kibibytes = tokens.nth(1).unwrap();
        Self {
            resident_bytes: kibibytes.parse::<u64>().unwrap() << 10,
            descriptor_count: fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() as u64,
            // The kernel reports CPU time in units of 10 ms, regardless of its internal tick rate.
            cpu_time: Duration::from_millis(10 * ticks),
        }
    }
}
