//! Tests the guarantees under store failures, with real processes and concurrent traffic.
//!
//! Every redirect response is checked against a [`model`]. Only documented deadlines are timed.
//! Those assertions allow for the scheduling delay that a [`latency_probe`] measures concurrently,
//! so that a loaded machine cannot fail them. Run with `--nocapture` to see the measurements.

mod fleet;
mod latency_probe;
mod model;
mod traffic;

#[cfg(target_os = "linux")]
mod clock_skew;
mod crashes;
mod database_restore;
mod forwarding;
mod hosted_stores;
mod invalidation;
mod key_filter;
mod optional_components;
mod outages;
mod random;
mod redis;
mod spool;
