//! Blocking calls on an asynchronous Postgres connection, each under a deadline.
//!
//! I/O happens only on the calling thread, during a call. A call that exceeds its deadline closes
//! the socket, so that a request reported as failed is never sent later.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use postgres::Row;

use tokio::runtime::Runtime;
use tokio::time::timeout_at;
use tokio_postgres::{Client, RowStream};

use super::CallError;

/// The timeout for sending the Terminate message when a connection is dropped.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(100);
/// Represents "no deadline", and prevents overflow when added to the current time.
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// The future that owns the socket and transfers the messages of a [`Client`].
type SocketTask = Pin<Box<dyn Future<Output = Result<(), postgres::Error>> + Send>>;

/// An authenticated session.
pub(super) struct Session {
    pub client: Client,
    pub socket_task: SocketTask,
    pub local_address: Option<SocketAddr>,
}

/// An open connection to a server that was writable at connect time.
pub struct PostgresConnection {
    /// Dropped first, which makes the socket task send Terminate and finish.
    client: Client,
    executor: Executor,
    /// `None` for a Unix socket.
    pub local_address: Option<SocketAddr>,
}

impl PostgresConnection {
    pub(super) fn new(
        Session {
            client,
            socket_task,
            local_address,
        }: Session,
        runtime: Runtime,
    ) -> Self {
        let executor = Executor {
            socket_task: Some(socket_task),
            runtime,
        };
        Self {
            client,
            executor,
            local_address,
        }
    }

    /// Returns a client whose calls share a deadline of `timeout` from now.
    pub fn client_with_timeout(&mut self, timeout: Duration) -> TimedClient<'_> {
        TimedClient {
            client: &self.client,
            executor: &mut self.executor,
            deadline: Instant::now() + timeout.min(MAX_TIMEOUT),
        }
    }

    /// Whether a call has detected that the connection is closed. This state is permanent.
    pub fn is_closed(&self) -> bool {
        self.executor.socket_task.is_none()
    }
}

pub struct TimedClient<'a> {
    client: &'a Client,
    executor: &'a mut Executor,
    deadline: Instant,
}

impl TimedClient<'_> {
    pub fn run_operation<T>(
        &mut self,
        operation: impl AsyncFnOnce(&Client) -> Result<T, postgres::Error>,
    ) -> Result<T, CallError> {
        self.executor
            .block_on(self.deadline, operation(self.client))
    }

    pub fn batch_execute(&mut self, sql: &str) -> Result<(), CallError> {
        self.run_operation(async |client| client.batch_execute(sql).await)
    }

    /// Streams the rows of `query`. The caller's code runs outside the runtime, so it may use another
    /// connection.
    pub fn query_rows(
        &mut self,
        query: impl AsyncFnOnce(&Client) -> Result<RowStream, postgres::Error>,
    ) -> Result<impl Iterator<Item = Result<Row, CallError>>, CallError> {
        let rows = self.run_operation(query)?;
        let mut rows = Box::pin(rows);
        Ok(std::iter::from_fn(move || {
            let row = self.executor.block_on(self.deadline, rows.try_next());
            row.transpose()
        }))
    }
}

struct Executor {
    /// `None` once the socket is closed.
    socket_task: Option<SocketTask>,
    runtime: Runtime,
}

impl Executor {
    /// Polls `call` together with the socket task.
    fn block_on<T>(
        &mut self,
        deadline: Instant,
        call: impl Future<Output = Result<T, postgres::Error>>,
    ) -> Result<T, CallError> {
        let mut call = pin!(call);
        let call = poll_fn(|context| {
            // `timeout_at` alone does not interrupt a call that always makes progress.
            if Instant::now() >= deadline {
                return Poll::Ready(Err(CallError::Timeout));
            }
            if let Some(task) = &mut self.socket_task
                && let Poll::Ready(result) = task.as_mut().poll(context)
            {
                self.socket_task = None;
                result?;
            }
            call.as_mut().poll(context).map_err(CallError::Postgres)
        });
        let result = (self.runtime)
            .block_on(async { timeout_at(deadline.into(), call).await })
            .unwrap_or(Err(CallError::Timeout));
        if let Err(CallError::Timeout) = result {
            self.socket_task = None;
        }
        result
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        if let Some(task) = self.socket_task.take() {
            let close = async { tokio::time::timeout(CLOSE_TIMEOUT, task).await };
            _ = self.runtime.block_on(close);
        }
    }
}
