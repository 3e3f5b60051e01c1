//! The process's shutdown signal, and the list of running threads that shutdown waits on.
//!
//! The signal is sent once, after the event loops have exited, so in-flight requests can still use
//! every background thread, and every click has been queued before the click writer observes it.

use std::sync::LazyLock;
use std::time::Duration;

use crossbeam::channel::{self, Receiver, RecvTimeoutError, Sender};
use parking_lot::{Condvar, Mutex};

use super::threads::SHUTDOWN_TIMEOUTS;

/// Carries no messages: dropping the sender is the signal.
type SignalChannel = (Mutex<Option<Sender<()>>>, Receiver<()>);

static SIGNAL: LazyLock<SignalChannel> = LazyLock::new(|| {
    let (sender, receiver) = channel::bounded(0);
    (Mutex::new(Some(sender)), receiver)
});
static RUNNING_THREADS: Mutex<Vec<&str>> = Mutex::new(Vec::new());
static THREAD_EXITED: Condvar = Condvar::new();

/// Sends the shutdown signal, and waits for the threads in `SHUTDOWN_TIMEOUTS`. Later calls return
/// immediately.
pub fn stop_threads() {
    if SIGNAL.0.lock().take().is_none() {
        return;
    }
    for (name, timeout) in SHUTDOWN_TIMEOUTS {
        let is_running = |names: &mut Vec<&str>| names.contains(&name);
        THREAD_EXITED.wait_while_for(&mut RUNNING_THREADS.lock(), is_running, timeout);
    }
}

/// Returns a receiver that disconnects at shutdown, for use in `select!`.
pub fn get_shutdown_receiver() -> &'static Receiver<()> {
    &SIGNAL.1
}

/// Blocks for up to `timeout`. Returns true as soon as the shutdown signal has been sent.
pub fn wait_for_shutdown(timeout: Duration) -> bool {
    SIGNAL.1.recv_timeout(timeout) == Err(RecvTimeoutError::Disconnected)
}

pub fn is_shutting_down() -> bool {
    SIGNAL.0.lock().is_none()
}

/// Lists a thread as running until it is dropped.
pub(super) struct ThreadRegistration(&'static str);

impl ThreadRegistration {
    pub fn new(name: &'static str) -> Self {
        RUNNING_THREADS.lock().push(name);
        Self(name)
    }
}

impl Drop for ThreadRegistration {
    fn drop(&mut self) {
        let mut names = RUNNING_THREADS.lock();
        if let Some(index) = names.iter().position(|&name| name == self.0) {
            names.swap_remove(index);
        }
        THREAD_EXITED.notify_all();
    }
}
