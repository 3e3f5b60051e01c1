//! Reads another process's CPU-time clock. `/proc` counts in ticks of 10 ms, which is a large part
//! of what an HTTP/2 server uses in one measurement.
#![allow(unsafe_code)]

use std::time::Duration;

/// Returns the CPU time of all threads of `pid`, or `None` if the process has exited.
#[cfg(target_os = "linux")]
pub fn read_cpu_time(pid: u32) -> Option<Duration> {
    let (mut clock_id, mut time) = (0, libc::timespec::default());
    // SAFETY: Each function writes only through its pointer, which refers to a live local.
    let is_read = unsafe {
        libc::clock_getcpuclockid(pid as libc::pid_t, &mut clock_id) == 0
            && libc::clock_gettime(clock_id, &mut time) == 0
    };
    is_read.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// Comparisons run only on Linux.
#[cfg(not(target_os = "linux"))]
pub fn read_cpu_time(_pid: u32) -> Option<Duration> {
    None
}
