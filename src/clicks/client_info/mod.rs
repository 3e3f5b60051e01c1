//! Client attributes derived from a request: user agent, language, country and visitor. Performs no I/O, and
//! keeps no state except a fixed-size cache of recent user agents.

mod country;
mod language;
mod platform;
mod user_agent;
mod visitor;

pub use self::country::CountryResolver;
pub use self::language::parse_preferred_language;
pub use self::user_agent::{UserAgentClassifier, UserAgentInfo};
pub use self::visitor::VisitorHash;
