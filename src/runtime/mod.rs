//! Background threads, the bounded queues that feed them, and their shutdown.

pub mod dns;
mod fair_pool;
mod shutdown;
pub mod threads;

use std::time::Duration;
use std::{io, thread};

use crossbeam::channel::{self, Sender};

pub use self::fair_pool::{FairPool, FairPoolConfig};
use self::shutdown::ThreadRegistration;
pub use self::shutdown::{
    get_shutdown_receiver, is_shutting_down, stop_threads, wait_for_shutdown,
};

/// Starts a detached thread. `name` is an entry of [`threads`].
pub fn try_spawn(name: &'static str, task: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let registration = ThreadRegistration::new(name);
    let run_task = move || {
        task();
        drop(registration);
    };
    thread::Builder::new()
        .name(name.into())
        .spawn(run_task)
        .map(drop)
}

/// Like [`try_spawn`], for threads that start with the node. Panics if the spawn fails.
pub fn spawn_named(name: &'static str, task: impl FnOnce() + Send + 'static) {
    try_spawn(name, task).expect("cannot start a thread");
}

/// Runs `task` until shutdown, sleeping for `interval` before each run.
pub fn spawn_periodic(
    name: &'static str,
    interval: Duration,
    mut task: impl FnMut() + Send + 'static,
) {
    spawn_named(name, move || {
        while !wait_for_shutdown(interval) {
            task();
        }
    });
}

/// The configuration of a [`WorkerPool`].
#[derive(Clone, Copy)]
pub struct PoolConfig {
    pub name: &'static str,
    pub thread_count: usize,
    /// A submission may contain several jobs.
    pub max_queued_submissions: usize,
    /// A thread merges queued submissions until its batch has at least this many jobs.
    pub target_batch_jobs: usize,
}

/// Threads that take jobs from one bounded queue, in batches. They exit once every clone is
/// dropped.
pub struct WorkerPool<T>(Sender<Vec<T>>);

impl<T: Send + 'static> WorkerPool<T> {
    /// `make_worker` is called once per thread, and returns the closure that processes that
    /// thread's batches.
    pub fn start<W>(config: PoolConfig, mut make_worker: impl FnMut() -> W) -> Self
    where
        W: FnMut(Vec<T>) + Send + 'static,
    {
        let (sender, receiver) = channel::bounded::<Vec<T>>(config.max_queued_submissions);
        for _ in 0..config.thread_count {
            let (receiver, mut process_batch) = (receiver.clone(), make_worker());
            spawn_named(config.name, move || {
                for mut jobs in &receiver {
                    while jobs.len() < config.target_batch_jobs
                        && let Ok(next_jobs) = receiver.try_recv()
                    {
                        jobs.extend(next_jobs);
                    }
                    process_batch(jobs);
                }
            });
        }
        Self(sender)
    }

    /// Never blocks: if the queue is full, returns `jobs` as the error.
    pub fn try_submit(&self, jobs: Vec<T>) -> Result<(), Vec<T>> {
        if jobs.is_empty() {
            return Ok(());
        }
        self.0.try_send(jobs).map_err(|error| error.into_inner())
    }
}

impl<T> Clone for WorkerPool<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
