//! Starts, drains and stops the event loops.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle};

use mio::{Poll, Waker};

use super::access_log::AccessLogWriter;
use super::completion::{CompletionQueue, Notifier};
use super::event_loop::{EventLoop, SharedLoopState, WAKER_TOKEN};
use super::{Engine, Handler, Listeners, ServerCapacity, ServerConfig, ServerStats, sys};
use crate::runtime::threads;

/// Running event loops. Dropping it stops them, as [`stop`](Self::stop) does.
pub struct Server {
    shared: Arc<SharedLoopState>,
    threads: Vec<JoinHandle<()>>,
    access_log_writer: Option<AccessLogWriter>,
}

impl Server {
    /// Starts the event loops that `stats` was created for, each with a handler from
    /// `make_handler`. The connection limit is derived from the hard file descriptor limit.
    pub fn start<H: Handler>(
        listeners: Listeners,
        config: ServerConfig,
        stats: Arc<ServerStats>,
        make_handler: impl FnMut() -> H,
    ) -> io::Result<Self> {
        if let Err(error) = sys::raise_descriptor_limit() {
            tracing::warn!(%error, "cannot raise the limit on open files");
        }
        let max_connections = ServerCapacity::default().max_connections;
        Self::start_with_limit(max_connections, listeners, config, stats, make_handler)
    }

    pub fn start_with_limit<H: Handler>(
        max_connections: usize,
        listeners: Listeners,
        config: ServerConfig,
        stats: Arc<ServerStats>,
        mut make_handler: impl FnMut() -> H,
    ) -> io::Result<Self> {
        let polls = (0..stats.loops.len())
            .map(|_| Poll::new())
            .collect::<io::Result<Vec<_>>>()?;
        let create_handoff_queue = |poll: &Poll| {
            Ok(CompletionQueue::new(&Notifier::new(Some(Waker::new(
                poll.registry(),
                WAKER_TOKEN,
            )?))))
        };
        let log_writer = config
            .access_log
            .as_deref()
            .map(|path| AccessLogWriter::start(path, &stats));
        let mut server = Self {
            shared: Arc::new(SharedLoopState {
                http2_counts: vec![0; stats.loops.len()].into(),

                stats,
                handoff_queues: polls
                    .iter()
                    .map(create_handoff_queue)
                    .collect::<io::Result<_>>()?,
                max_connections,
                is_draining: AtomicBool::new(false),
                is_stopping: AtomicBool::new(false),
                running_loop_count: AtomicUsize::new(0),
            }),
            threads: Vec::new(),
            access_log_writer: log_writer.transpose()?,
        };
        for (index, poll) in polls.into_iter().enumerate() {
            let shared = Arc::clone(&server.shared);
            let access_log = server
                .access_log_writer
                .as_ref()
                .map(AccessLogWriter::create_loop_log);
            let engine = Engine::for_event_loop(
                make_handler(),
                &config,
                server.stats(),
                &shared.handoff_queues[index].notifier,
                access_log,
            );
            let event_loop = EventLoop::new(index, shared, poll, engine, &listeners)?;
            let thread_builder =
                thread::Builder::new().name(format!("{}-{index}", threads::EVENT_LOOP));
            server
                .threads
                .push(thread_builder.spawn(|| event_loop.run())?);
            server.shared.running_loop_count.fetch_add(1, SeqCst);
        }
        Ok(server)
    }

    pub fn stats(&self) -> Arc<ServerStats> {
        Arc::clone(&self.shared.stats)
    }

    /// Returns the flag that, when set, reopens the access log before its next write.
    pub fn get_log_reopen_flag(&self) -> Option<&Arc<AtomicBool>> {
        Some(&self.access_log_writer.as_ref()?.should_reopen)
    }

    /// Adds `Connection: close` to every subsequent response. New connections are still accepted.
    pub fn start_draining(&self) {
        self.shared.is_draining.store(true, SeqCst);
    }

    /// Stops accepting, serves what is queued or in flight for up to 10 s, closes idle
    /// connections, and returns when every handler has been dropped.
    pub fn stop(self) {
        drop(self);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.start_draining();
        self.shared.is_stopping.store(true, SeqCst);
        self.shared.wake_all_loops();
        for thread in self.threads.drain(..) {
            if let Err(panic) = thread.join()
                && !thread::panicking()
            {
                std::panic::resume_unwind(panic);
            }
        }
        if let Some(log_writer) = self.access_log_writer.take() {
            log_writer.flush_and_stop();
        }
    }
}
