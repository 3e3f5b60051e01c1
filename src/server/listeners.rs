//! The listening sockets: inherited from a service manager, or bound here.
//!
//! There is no `SO_REUSEPORT`: it would let a second instance join silently and take a share of
//! the traffic.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use listenfd::ListenFd;
use mio::net::TcpListener;
use socket2::{Domain, Socket, Type};

use super::ListenerKind;
use super::limits::LISTEN_BACKLOG;
use super::tls::TlsAcceptor;
use super::transport::Transport;

pub struct Listeners {
    public: Listener,
    admin: Option<Listener>,
    tls: Option<Listener>,
}

#[derive(Clone)]
pub(super) struct Listener {
    pub socket: Arc<TcpListener>,
    pub kind: ListenerKind,
    pub transport: Transport,
    pub tls_acceptor: Option<TlsAcceptor>,
    address: SocketAddr,
}

/// A second public listener, for HTTPS.
pub struct TlsListenConfig {
    pub address: SocketAddr,
    /// The port that clients connect to, if known. It differs from the listener's behind NAT or a
    /// TCP load balancer.
    pub external_port: Option<u16>,
    pub acceptor: TlsAcceptor,
}

#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error("cannot listen on {address}: {cause}")]
    Bind {
        address: SocketAddr,
        cause: io::Error,
    },
    #[error("cannot use the socket that the service manager passed: {0}")]
    Inherited(io::Error),
}

impl Listeners {
    /// Like [`Self::open_with_tls`], without a TLS listener.
    pub fn open(public: SocketAddr, admin: Option<SocketAddr>) -> Result<Self, ListenError> {
        Self::open_with_tls(public, admin, None)
    }

    /// Sockets passed by systemd take precedence over the addresses. The one on the TLS address's
    /// port serves TLS; of the others, the first is public and the second admin. This clears
    /// `LISTEN_FDS` from the environment, so call it before starting threads.
    pub fn open_with_tls(
        public: SocketAddr,
        admin: Option<SocketAddr>,
        tls_config: Option<TlsListenConfig>,
    ) -> Result<Self, ListenError> {
        let mut inherited = Listener::take_inherited().map_err(ListenError::Inherited)?;
        let mut public_transport = Transport::Plain;
        let mut tls = None;
        if let Some(config) = tls_config {
            let has_tls_port =
                |listener: &mut Listener| listener.address.port() == config.address.port();
            let listener = (inherited.extract_if(.., has_tls_port).next())
                .map_or_else(|| Listener::bind(config.address), Ok)?;
            let https_port = config.external_port.unwrap_or(listener.address.port());
            public_transport = Transport::Upgradable { https_port };
            tls = Some(Listener {
                transport: Transport::Tls,
                tls_acceptor: Some(config.acceptor),
                ..listener
            });
        }
        let mut inherited = inherited.into_iter().map(Ok);
        let public = Listener {
            transport: public_transport,
            ..inherited.next().unwrap_or_else(|| Listener::bind(public))?
        };
        let admin = inherited.next().or_else(|| admin.map(Listener::bind));
        let admin = admin.transpose()?.map(|listener| Listener {
            kind: ListenerKind::Admin,
            ..listener
        });
        Ok(Self { public, admin, tls })
    }

    pub fn public_addr(&self) -> SocketAddr {
        self.public.address
    }

    pub fn admin_addr(&self) -> Option<SocketAddr> {
        self.admin.as_ref().map(|admin| admin.address)
    }

    pub fn tls_addr(&self) -> Option<SocketAddr> {
        self.tls.as_ref().map(|tls| tls.address)
    }

    pub(super) fn iter_listeners(&self) -> impl Iterator<Item = &Listener> {
        (std::iter::once(&self.public).chain(&self.admin)).chain(&self.tls)
    }
}

impl Listener {
    fn take_inherited() -> io::Result<Vec<Self>> {
        let mut inherited_fds = ListenFd::from_env();
        (0..inherited_fds.len())
            .filter_map(|index| inherited_fds.take_tcp_listener(index).transpose())
            .map(|socket| Self::from_socket(socket?.into()))
            .collect()
    }

    fn bind(address: SocketAddr) -> Result<Self, ListenError> {
        let bind_socket = || {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            socket.set_reuse_address(true)?;
            if address.is_ipv6() {
                socket.set_only_v6(false)?;
            }
            socket.bind(&address.into())?;
            socket.listen(LISTEN_BACKLOG)?;
            Self::from_socket(socket)
        };
        bind_socket().map_err(|cause| ListenError::Bind { address, cause })
    }

    fn from_socket(socket: Socket) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        // Accepted sockets inherit these options, which saves system calls per connection.
        socket.set_tcp_nodelay(true)?;
        #[cfg(target_os = "linux")]
        socket.set_tcp_notsent_lowat(super::limits::TCP_NOTSENT_LOWAT_BYTES)?;
        let socket = Arc::new(TcpListener::from_std(socket.into()));
        let address = socket.local_addr()?;
        Ok(Self {
            socket,
            kind: ListenerKind::Public,
            transport: Transport::Plain,
            tls_acceptor: None,
            address,
        })
    }
}
