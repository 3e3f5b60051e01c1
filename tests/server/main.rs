//! Tests of the HTTP layer and the event loops, using a mock handler without link logic.

mod engine_harness;
mod loopback;
mod mock_handler;

// Tests without sockets, on a simulated clock.
mod client_address;
mod completions;
mod fragmentation;
mod framing;
mod timeouts;

// Both kinds.
mod http2;

// Tests over loopback sockets.
mod lifecycle;
mod overload;
mod sockets;
