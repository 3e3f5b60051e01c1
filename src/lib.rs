//! A URL shortener whose redirects cost little more than their system calls.
//!
//! ```text
//!  load balancer
//!       │
//!  event loops (server) ── redirect ── cache ── response
//!       │ miss          │ API call           │ click
//!       ▼               ▼                    ▼
//!   resolvers       API workers          click writer        id allocator
//!    Redis, then     group commit         spool, upload,      next block before
//!    the database        │                aggregate           this one runs out
//!       └────────────────┴───── store ────────┴────────────────────┘
//!                      (Postgres, or embedded SQLite)
//! ```
//!
//! The database is the single source of truth, and an event loop never blocks. The modules below
//! are listed by layer, and each imports only lower layers.

// Layer 7: the command line
pub mod cli;

// Layer 6: assembly of a node
pub mod node;

// Layer 5: request handlers
pub mod management;
pub mod redirect;

// Layer 4: business rules
pub mod service;

// Layer 3: subsystems
pub mod acme;
pub mod auth;
pub mod clicks;
pub mod codes;
pub mod resolver;
pub mod safety;
pub mod webhooks;

// Layer 2: change propagation
pub mod change_log;

// Layer 1: infrastructure
pub mod http_client;
pub mod redirect_map;
pub mod redis_client;
pub mod server;
pub mod store;

// Layer 0: shared types and data structures
pub mod cache;
pub mod metrics;
pub mod model;
pub mod runtime;
pub mod text_input;
