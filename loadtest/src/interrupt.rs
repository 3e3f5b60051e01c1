//! Converts Ctrl-C into an ordinary error, so that links and processes are cleaned up before exit.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// After this call, SIGINT, SIGTERM or SIGHUP makes [`ensure_not_interrupted`] fail.
pub fn install_signal_handlers() -> Result<()> {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, INTERRUPTED.clone())?;
    }
    Ok(())
}

pub fn ensure_not_interrupted() -> Result<()> {
    ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}

/// Clears an earlier signal, so that cleanup can run until the next one.
pub fn clear_interrupt() {
    INTERRUPTED.store(false, Ordering::Relaxed);
}

/// Evaluates `condition` every `interval`. Returns true once it is true, or false after `timeout`.
pub fn poll_until(
    interval: Duration,
    timeout: Duration,
    mut condition: impl FnMut() -> Result<bool>,
) -> Result<bool> {
    let started_at = Instant::now();
    while started_at.elapsed() < timeout {
        ensure_not_interrupted()?;
        if condition()? {
            return Ok(true);
        }
        std::thread::sleep(interval);
    }
    Ok(false)
}
