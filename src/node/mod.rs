//! Builds a node's components, routes requests to them, starts their threads, and stops them in
//! order.
//!
//! The event loops start even if the database is unavailable, so that health checks and metrics
//! work while the node waits for it.

mod bootstrap;
mod components;
mod config;
mod first_start;
mod metrics_exporter;
mod readiness;
mod router;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use crossbeam::channel::{self, Receiver};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

pub use self::bootstrap::open_services;
pub use self::components::NodeComponents;
pub use self::config::{NodeConfig, Role, TlsConfig};
use self::readiness::LagDetector;
pub use self::router::Router;
use crate::runtime::{self, threads};
use crate::server::tls::{CertificateFileError, CertificateFiles, TlsAcceptor};
use crate::server::{ListenError, Listeners, Server, TlsListenConfig};
use crate::{redis_client, store};

const CONNECT_RETRY_INTERVAL: Duration = Duration::from_millis(200);
const HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(250);
const PANIC_REPORT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error(transparent)]
    Certificate(#[from] CertificateFileError),
    #[error("cannot configure TLS: {0}")]
    Tls(#[from] rustls::Error),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Redis(#[from] redis_client::Error),
    #[error("--base-url is needed with a wildcard --listen, for example https://s.example.com")]
    NoBaseUrl,
    #[error(
        "the base URL's host {0} is a registered domain, whose codes would hide the default ones"
    )]
    BaseUrlConflict(String),
    #[error("--node-id {0} is in use by a running node")]
    NodeIdInUse(u16),
    #[error("{0} clicks were lost during shutdown: neither the database nor the spool stored them")]
    ClicksLost(u64),
    #[error("cannot {action}: {cause}")]
    Io {
        action: String,
        cause: std::io::Error,
    },
}

impl Error {
    fn wrap_io(action: impl Into<String>) -> impl FnOnce(std::io::Error) -> Self {
        |cause| Self::Io {
            action: action.into(),
            cause,
        }
    }
}

/// Serves until SIGTERM or SIGINT. A second signal ends the drain period early. SIGHUP
/// reopens the access log and reloads the GeoIP database and the certificate files.
pub fn run(config: NodeConfig) -> Result<(), Error> {
    // A failed startup may already hold the node id.
    serve_until_signal(config).inspect_err(|_| runtime::stop_threads())
}

fn serve_until_signal(mut config: NodeConfig) -> Result<(), Error> {
    install_abort_hook();
    let signals = register_stop_signals()?;
    let is_reload_requested = Arc::default();
    set_flag_on_sighup(&is_reload_requested)?;
    let mut certificate_files = (config.tls.as_ref())
        .map(|tls| CertificateFiles::load(&tls.key_pairs, Arc::clone(&tls.certificates)))
        .transpose()?;
    let listeners = open_listeners(&mut config)?;
    let mut components = NodeComponents::build(config.clone())?;

    // Early clients wait in the listen queue during this attempt, instead of getting a 503.
    let mut is_connected = components.try_connect()?;
    let mut lag_detector = LagDetector::default();
    check_health(&components, &mut lag_detector, is_connected);
    let stats = Arc::clone(&components.server_stats);
    let server = Server::start(listeners, config.server.clone(), stats, || {
        components.create_router()
    })
    .map_err(Error::wrap_io("start the event loops"))?;
    if let Some(flag) = server.get_log_reopen_flag() {
        set_flag_on_sighup(flag)?;
    }
    tracing::info!(
        address = %config.listen_address,
        adminAddress = config.admin_listen_address.map(tracing::field::display),
        tlsAddress = config.tls.as_ref().map(|tls| tracing::field::display(tls.listen_address)),
        database = %config.database,
        "listening"
    );

    let clicks_dropped = components.resolver().tiers().metrics.clicks_dropped.clone();
    let mut dropped_before_stop = 0;
    let result = (|| {
        while !is_connected {
            if signals.recv_timeout(CONNECT_RETRY_INTERVAL).is_ok() {
                return Ok(());
            }
            is_connected = components.try_connect()?;
        }
        components.start_warmup();
        loop {
            check_health(&components, &mut lag_detector, is_connected);
            let has_received_sighup = is_reload_requested.swap(false, Ordering::Relaxed);
            if let Some(files) = &mut certificate_files {
                files.reload_files(has_received_sighup);
            }
            if has_received_sighup {
                tracing::info!("received SIGHUP: reloading files");
                config.country_resolver.reload_database();
            }
            if signals.recv_timeout(HEALTH_CHECK_INTERVAL).is_ok() {
                break;
            }
        }
        dropped_before_stop = clicks_dropped.get();
        drain_connections(&config, &components, &server, &signals);
        Ok(())
    })();

    server.stop();
    components.stop();
    match clicks_dropped.get() - dropped_before_stop {
        0 => result,
        lost_count => result.and(Err(Error::ClicksLost(lost_count))),
    }
}

/// Replaces the addresses in `config` with those that were bound or inherited.
fn open_listeners(config: &mut NodeConfig) -> Result<Listeners, Error> {
    let tls_config = match &config.tls {
        Some(tls) => Some(TlsListenConfig {
            address: tls.listen_address,
            external_port: config.base_url.as_ref().and_then(|url| url.https_port()),
            acceptor: TlsAcceptor::new(Arc::clone(&tls.certificates))?,
        }),
        None => None,
    };
    let listeners = Listeners::open_with_tls(
        config.listen_address,
        config.admin_listen_address,
        tls_config,
    )?;
    config.listen_address = listeners.public_addr();
    config.admin_listen_address = listeners.admin_addr();
    if let Some((tls, address)) = config.tls.as_mut().zip(listeners.tls_addr()) {
        tls.listen_address = address;
    }
    Ok(listeners)
}

/// Updates the health of the stores, and the node's readiness once it `is_connected`. This runs on
/// the thread that later drains the node, so a draining node sends no heartbeat and stays unready.
fn check_health(components: &NodeComponents, lag_detector: &mut LagDetector, is_connected: bool) {
    let tiers = components.resolver().tiers();
    if let Some(redis) = &tiers.redis {
        redis.check_commands();
    }
    if is_connected {
        let is_lagging = lag_detector.check_lag(tiers);
        components.is_ready.store(!is_lagging, Ordering::Relaxed);
    }
}

fn set_flag_on_sighup(flag: &Arc<AtomicBool>) -> Result<(), Error> {
    signal_hook::flag::register(SIGHUP, Arc::clone(flag))
        .map(drop)
        .map_err(Error::wrap_io("catch SIGHUP"))
}

fn drain_connections(
    config: &NodeConfig,
    components: &NodeComponents,
    server: &Server,
    signals: &Receiver<()>,
) {
    // No load balancer polls a loopback address, so it needs no drain period.
    let default_period = Duration::from_secs(if config.listen_address.ip().is_loopback() {
        0
    } else {
        5
    });
    let drain_period = config.drain_period.unwrap_or(default_period);
    tracing::info!(drain = %humantime::format_duration(drain_period), "stopping");
    components.is_ready.store(false, Ordering::Relaxed);
    server.start_draining();
    _ = signals.recv_timeout(drain_period);
}

fn register_stop_signals() -> Result<Receiver<()>, Error> {
    // With SIGXFSZ handled, exceeding the file size limit fails the write, like a full disk,
    // instead of killing the process.
    let unused_flag = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(SIGXFSZ, unused_flag).map_err(Error::wrap_io("catch SIGXFSZ"))?;
    let mut signals =
        Signals::new([SIGTERM, SIGINT]).map_err(Error::wrap_io("watch for signals"))?;
    let (sender, receiver) = channel::bounded(2);
    runtime::spawn_named(threads::SIGNAL_LISTENER, move || {
        signals.forever().for_each(|_| _ = sender.try_send(()))
    });
    Ok(receiver)
}

/// Aborts the process on any panic. A node that has lost a thread might stop counting clicks, or
/// serve stale links indefinitely, whereas supervisors and load balancers handle a process exit.
fn install_abort_hook() {
    let previous_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic_info| {
        // The previous hook blocks if nothing reads standard error.
        drop(thread::Builder::new().spawn(|| {
            thread::sleep(PANIC_REPORT_TIMEOUT);
            std::process::abort();
        }));
        previous_hook(panic_info);
        std::process::abort();
    }));
}
