//! The two storage configurations (SQLite, or Postgres with Redis), so that one suite covers both.

use super::{Node, NodeBuilder, Postgres, Redis};

pub enum Backend {
    /// Each node has its own database, in its data directory.
    Sqlite,
    /// All nodes share this Postgres and this Redis.
    Fleet(Box<(Postgres, Redis)>),
}

impl Backend {
    pub fn start_fleet() -> Self {
        Self::Fleet(Box::new((Postgres::start(), Redis::start())))
    }

    /// Returns a builder for a node on this backend.
    pub fn node_builder(&self) -> NodeBuilder {
        match self {
            Self::Sqlite => Node::builder(),
            Self::Fleet(stores) => {
                let (postgres, redis) = &**stores;
                Node::builder().args(["--database", &postgres.url(), "--redis", &redis.url()])
            }
        }
    }

    /// Starts a node with default flags and waits until it is ready.
    pub fn start_node(&self) -> Node {
        self.node_builder().start()
    }
}

/// Generates the tests `NAME::sqlite` and `NAME::postgres` for each listed function
/// `NAME(&Backend)`.
#[macro_export]
macro_rules! on_both_backends {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            use $crate::support::Backend;

            #[test]
            fn sqlite() {
                super::$name(&Backend::Sqlite);
            }

            #[test]
            fn postgres() {
                super::$name(&Backend::start_fleet());
            }
        }
    )+};
}
