//! A TCP proxy that injects network faults between clients and one server.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread;

use parking_lot::{Condvar, Mutex};

use super::wait_until;

/// The bytes of one read. A short request arrives in a single chunk.
pub struct Chunk<'a> {
    /// Sequential from 0, in order of connection.
    pub connection_id: usize,
    pub is_from_client: bool,
    pub bytes: &'a [u8],
}

impl Chunk<'_> {
    pub fn contains(&self, text: &str) -> bool {
        memchr::memmem::find(self.bytes, text.as_bytes()).is_some()
    }
}

/// The action that a hook selects for a chunk.
#[derive(Clone, Copy, PartialEq)]
pub enum FaultAction {
    Forward,
    /// Drops the chunk and closes its connection.
    Disconnect,
    /// Forwards the chunk, then closes the connection instead of forwarding the server's next
    /// bytes.
    DropResponse,
    /// Delays the chunk until [`FaultProxy::resume_forwarding`]. The connection to its receiver
    /// stays open.
    Stall,
    /// Forwards all but the last byte of the chunk, and stalls that byte.
    StallLastByte,
}

/// Reports when [`FaultProxy::inject_once`] has injected its fault.
pub struct FaultTrigger(Arc<AtomicBool>);

impl FaultTrigger {
    #[track_caller]
    pub fn wait_until_fired(&self) {
        wait_until("the proxy receives the matching request", || {
            self.0.load(SeqCst)
        });
    }
}

pub struct FaultProxy {
    address: SocketAddr,
    shared: Arc<ProxyShared>,
}

#[derive(Default)]
struct ProxyShared {
    state: Mutex<ProxyState>,
    mode_changed: Condvar,
}

type ChunkHook = Box<dyn FnMut(&Chunk) -> FaultAction + Send>;

#[derive(Default)]
struct ProxyState {
    mode: ProxyMode,
    /// Number of times the mode was set. A stall ends when it changes.
    mode_change_count: usize,
    hook: Option<ChunkHook>,
    connections: Vec<Weak<ProxiedConnection>>,
}

#[derive(Default, Clone, Copy, PartialEq)]
enum ProxyMode {
    #[default]
    Forwarding,
    Disconnect,
    BlackHole,
    Dropped,
}

struct ProxiedConnection {
    id: usize,
    client: TcpStream,
    server: TcpStream,
    should_drop_response: AtomicBool,
}

impl FaultProxy {
    pub fn start(server: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self {
            address: listener.local_addr().unwrap(),
            shared: Arc::default(),
        };
        let shared = Arc::clone(&proxy.shared);
        thread::spawn(move || shared.accept_connections(&listener, server));
        proxy
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns the number of connections proxied so far.
    pub fn connection_count(&self) -> usize {
        self.shared.state.lock().connections.len()
    }

    /// Closes every open connection, and each new one on accept.
    pub fn disconnect_all(&self) {
        self.set_mode(ProxyMode::Disconnect);
    }

    /// Stops forwarding bytes and connection closes.
    pub fn start_black_hole(&self) {
        self.set_mode(ProxyMode::BlackHole);
    }

    /// Resumes forwarding, starting with the delayed bytes.
    pub fn resume_forwarding(&self) {
        self.set_mode(ProxyMode::Forwarding);
    }

    /// Calls `hook` for every subsequent chunk. Replaces any previous hook.
    pub fn set_hook(&self, hook: impl FnMut(&Chunk) -> FaultAction + Send + 'static) {
        self.shared.state.lock().hook = Some(Box::new(hook));
    }

    /// Applies `action` to the next request that contains `text`, such as `COMMIT`.
    pub fn inject_once(&self, text: &'static str, action: FaultAction) -> FaultTrigger {
        let has_fired = Arc::new(AtomicBool::new(false));
        let trigger = FaultTrigger(Arc::clone(&has_fired));
        self.set_hook(move |chunk| {
            if chunk.is_from_client && chunk.contains(text) && !has_fired.swap(true, SeqCst) {
                action
            } else {
                FaultAction::Forward
            }
        });
        trigger
    }

    fn set_mode(&self, mode: ProxyMode) {
        let mut state = self.shared.state.lock();
        state.mode = mode;
        state.mode_change_count += 1;
        if matches!(mode, ProxyMode::Disconnect | ProxyMode::Dropped) {
            let open_connections = state.connections.iter().filter_map(Weak::upgrade);
            open_connections.for_each(|connection| connection.close());
        }
        self.shared.mode_changed.notify_all();
    }
}

impl Drop for FaultProxy {
    fn drop(&mut self) {
        self.set_mode(ProxyMode::Dropped);
        // Wake the accept thread.
        let _ = TcpStream::connect(self.address);
    }
}

impl ProxyShared {
    fn accept_connections(self: Arc<Self>, listener: &TcpListener, server: SocketAddr) {
        for client in listener.incoming().flatten() {
            let mut state = self.state.lock();
            let server = match state.mode {
                ProxyMode::Dropped => return,
                ProxyMode::Disconnect => continue,
                ProxyMode::Forwarding | ProxyMode::BlackHole => TcpStream::connect(server),
            };
            let Ok(server) = server else { continue };
            let connection = Arc::new(ProxiedConnection {
                id: state.connections.len(),
                client,
                server,
                should_drop_response: AtomicBool::new(false),
            });
            state.connections.push(Arc::downgrade(&connection));
            for is_from_client in [true, false] {
                let (shared, connection) = (Arc::clone(&self), Arc::clone(&connection));
                thread::spawn(move || shared.forward_bytes(&connection, is_from_client));
            }
        }
    }

    fn forward_bytes(&self, connection: &ProxiedConnection, is_from_client: bool) {
        let (mut source, mut destination) = (&connection.server, &connection.client);
        if is_from_client {
            (source, destination) = (destination, source);
        }
        let _ = destination.set_nodelay(true);
        let mut buffer = vec![0; 64 * 1024];
        loop {
            let length = source.read(&mut buffer).unwrap_or(0);
            let chunk = Chunk {
                connection_id: connection.id,
                is_from_client,
                bytes: &buffer[..length],
            };
            let (action, remaining_bytes) = self.apply_hook(&chunk, destination);
            let is_response_dropped =
                !is_from_client && connection.should_drop_response.load(SeqCst);
            if action == FaultAction::DropResponse {
                connection.should_drop_response.store(true, SeqCst);
            }
            if length == 0
                || is_response_dropped
                || action == FaultAction::Disconnect
                || destination.write_all(remaining_bytes).is_err()
            {
                return connection.close();
            }
        }
    }

    /// Blocks while `chunk` is stalled, then returns the action and the bytes not yet written to
    /// `destination`.
    fn apply_hook<'a>(
        &self,
        chunk: &Chunk<'a>,
        mut destination: &TcpStream,
    ) -> (FaultAction, &'a [u8]) {
        let mut state = self.state.lock();
        let action = match &mut state.hook {
            Some(hook) if !chunk.bytes.is_empty() => hook(chunk),
            _ => FaultAction::Forward,
        };
        let (prefix, remaining_bytes) = match action {
            FaultAction::StallLastByte => chunk.bytes.split_at(chunk.bytes.len() - 1),
            _ => chunk.bytes.split_at(0),
        };
        let _ = destination.write_all(prefix);
        let is_stalled = matches!(action, FaultAction::Stall | FaultAction::StallLastByte);
        let stall_generation = is_stalled.then_some(state.mode_change_count);
        self.mode_changed.wait_while(&mut state, |state| {
            state.mode == ProxyMode::BlackHole || stall_generation == Some(state.mode_change_count)
        });
        (action, remaining_bytes)
    }
}

impl ProxiedConnection {
    fn close(&self) {
        for stream in [&self.client, &self.server] {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}
