//! HTTP/2: hand-built frames against the engine, and the `h2` crate's client over sockets.

mod frames;

mod bounds;
mod fragmentation;
mod protocol;
mod sockets;
mod streams;
