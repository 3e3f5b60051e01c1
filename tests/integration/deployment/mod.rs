//! Deployment tests: nodes behind proxies, under a service manager, and under resource exhaustion.
//!
//! Linux only, for `/proc` and for clients on loopback addresses other than 127.0.0.1.

mod client_address;
mod http2;
mod lifecycle;
mod listeners;
mod load_balancers;
mod proxy_tls;
mod raw_http;
mod reload;
mod resource_exhaustion;
mod shared_namespace;
mod upgrade;

use std::path::Path;
use std::process::Command;

use crate::support::API_KEY;

const TARGET_URL: &str = "https://example.com/";

/// Runs `carom serve` through the shell `script`, which receives the command as its arguments.
fn build_serve_command(script: &str, data_dir: &Path) -> Command {
    let mut command = Command::new("/bin/sh");
    command
        .env_clear()
        .args(["-c", script, "sh", env!("CARGO_BIN_EXE_carom")]);
    command
        .args(["serve", "--api-key", API_KEY, "--data-dir"])
        .arg(data_dir);
    command
}

/// Returns a target URL of the maximum length, 32 KiB.
fn build_longest_target() -> String {
    format!("{TARGET_URL}{}", "a".repeat((32 << 10) - TARGET_URL.len()))
}
