//! Passes results from worker threads back to an event loop.
//!
//! Every [`CompletionSender`] completes exactly once: with a value, or with `None` when it is
//! dropped. A [`RequestId`] is never reused, so a result that arrives after its timeout matches no
//! pending request.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use mio::Waker;
use parking_lot::Mutex;

use super::engine::CHUNK_PRODUCER_POOL;
use super::memory_budget::Reservation;
use crate::server::message::Response;

/// Wakes one event loop. Makes a system call only if no wakeup is already pending.
pub(super) struct Notifier {
    /// `None` for a standalone engine, which has no event loop.
    waker: Option<Waker>,
    is_pending: AtomicBool,
}

impl Notifier {
    pub fn new(waker: Option<Waker>) -> Arc<Self> {
        let is_pending = AtomicBool::new(false);
        Arc::new(Self { waker, is_pending })
    }

    pub fn notify(&self) {
        if let Some(waker) = &self.waker
            && !self.is_pending.swap(true, SeqCst)
        {
            waker.wake().expect("the waker owns its descriptor");
        }
    }

    /// The event loop calls this before draining its queues, so that no notification is lost.
    pub fn reset(&self) {
        self.is_pending.swap(false, SeqCst);
    }
}

/// Collects the event loops that have new completions, and wakes each once on drop.
#[derive(Default)]
pub struct WakeupBatch(Vec<Arc<Notifier>>);

impl Drop for WakeupBatch {
    fn drop(&mut self) {
        self.0.iter().for_each(|notifier| notifier.notify());
    }
}

/// Items for one event loop to process. It needs no bound of its own: each item corresponds to a
/// request that the loop dispatched, or to a connection within the connection limit.
pub(super) struct CompletionQueue<T> {
    pub notifier: Arc<Notifier>,
    items: Mutex<VecDeque<T>>,
}

impl<T> CompletionQueue<T> {
    pub fn new(notifier: &Arc<Notifier>) -> Arc<Self> {
        Arc::new(Self {
            notifier: Arc::clone(notifier),
            items: Mutex::default(),
        })
    }

    pub fn push(&self, item: T) {
        self.items.lock().push_back(item);
    }

    /// Moves all items to the end of `destination`.
    pub fn drain_into(&self, destination: &mut VecDeque<T>) {
        destination.append(&mut self.items.lock());
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct RequestId {
    pub slot: usize,
    /// `None` for HTTP/1.
    pub stream_id: Option<u32>,
    pub sequence: u64,
}

pub(super) type ResultQueue<T> = CompletionQueue<(RequestId, Option<T>)>;

pub(super) struct CompletionSender<T> {
    /// Taken on completion.
    pub queue: Option<Arc<ResultQueue<T>>>,
    pub request_id: RequestId,
    pub deadline: Instant,
}

impl<T> CompletionSender<T> {
    pub fn complete(mut self, value: T, wakeups: &mut WakeupBatch) {
        if let Some(queue) = self.queue.take() {
            queue.push((self.request_id, Some(value)));
            if !wakeups
                .0
                .iter()
                .any(|notifier| Arc::ptr_eq(notifier, &queue.notifier))
            {
                wakeups.0.push(Arc::clone(&queue.notifier));
            }
        }
    }

    fn is_expired(&self) -> bool {
        Instant::now() >= self.deadline
    }
}

impl<T> Drop for CompletionSender<T> {
    fn drop(&mut self) {
        if let Some(queue) = self.queue.take() {
            queue.push((self.request_id, None));
            queue.notifier.notify();
        }
    }
}

/// Sends the response to a deferred request from any thread. Dropping it unused responds with 503.
pub struct Responder {
    /// Accounts for the handler's copy of the body. Declared first, so that it is released before
    /// the client gets a response.
    pub(super) body_reservation: Reservation,
    pub(super) sender: CompletionSender<Response>,
}

impl Responder {
    pub fn send_response(self, response: Response, wakeups: &mut WakeupBatch) {
        drop(self.body_reservation);
        if response.body_stream().is_some() {
            // Start the pool on this thread, since an event loop must not block on spawning
            // threads.
            LazyLock::force(&CHUNK_PRODUCER_POOL);
        }
        self.sender.complete(response, wakeups);
    }

    /// Whether the deadline has passed, so that the work may be skipped: the client gets a 503.
    pub fn is_expired(&self) -> bool {
        self.sender.is_expired()
    }
}

/// Resumes a suspended request from any thread. Dropping it unused responds with 503.
pub struct Resumer<ResumeValue>(pub(super) CompletionSender<ResumeValue>);

impl<ResumeValue> Resumer<ResumeValue> {
    pub fn resume_request(self, value: ResumeValue, wakeups: &mut WakeupBatch) {
        self.0.complete(value, wakeups);
    }

    /// Whether the deadline has passed, so that the work may be skipped: the client gets a 503.
    pub fn is_expired(&self) -> bool {
        self.0.is_expired()
    }
}

/// A dequeued result, to be passed to
/// [`Engine::apply_completion`](super::Engine::apply_completion).
pub struct Completion<ResumeValue> {
    pub(super) request_id: RequestId,
    pub(super) payload: CompletionPayload<ResumeValue>,
}

pub(super) enum CompletionPayload<ResumeValue> {
    Response(Response),
    Resume(ResumeValue),
    Dropped,
}

impl<ResumeValue> Completion<ResumeValue> {
    /// The slot of the connection that made the request.
    pub fn slot(&self) -> usize {
        self.request_id.slot
    }
}
