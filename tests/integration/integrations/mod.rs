//! Integrations with external services, each mocked on the loopback interface.

mod alerts;
mod cors;
pub mod jwt;
mod webhook_delivery;
mod webhook_endpoints;
mod webhook_events;
mod webhook_outbox;
mod yourls;
