//! HAProxy as a load balancer in front of one server. It inherits the client's core.

use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;

use super::Server;
use super::machine::find_free_address;
use super::peers::LaunchContext;
use super::process::{self, Process};

pub struct Balancer {
    pub address: SocketAddr,
    process: Process,
}

impl Balancer {
    /// Starts HAProxy with `backend`'s preferred protocol, and waits until it listens.
    pub fn start(backend: &Server) -> Result<Self> {
        let launch_context = LaunchContext {
            directory: backend.directory(),
            cores: &process::read_status_field(std::process::id(), "Cpus_allowed_list")?,
            address: find_free_address()?,
        };
        let mut command = launch_context
            .configure_balancer(backend.address()?, backend.kind.get_preferred_protocol())?;
        let log_path = backend.directory().join("balancer.log");
        let mut process = Process::start(&mut command, log_path, Signal::TERM)?;
        let address = launch_context.address;
        process.wait_until(Duration::from_millis(1), || {
            Ok(TcpStream::connect(address).is_ok())
        })?;
        Ok(Self { address, process })
    }

    pub fn read_cpu_seconds(&self) -> f64 {
        process::read_cpu_seconds(self.process.pid())
    }
}
