//! Redirect maps: a website's ordered redirect list, its stored format and its matcher. No I/O.
//!
//! ```text
//!  file ── formats ── Rule ── RuleList (stored as is) ── RedirectMap ── RuleMatch
//! ```

mod absolute_target;
mod case_fold;
mod diagnostic;
pub mod diff;
mod exact_table;
mod expression;
pub mod formats;
pub mod limits;
pub mod lint;
mod location;
mod matcher;
mod normalize;
mod pattern_index;
mod record;
mod regex_engine;
mod request;
mod rule;
mod rule_groups;
mod rule_list;
mod sample;
mod target;
#[cfg(test)]
mod tests;
mod trie;

pub use self::absolute_target::AbsoluteTarget;
pub use self::diagnostic::{Diagnostic, Severity};
pub use self::matcher::{MatchBuffers, RedirectMap, RuleMatch};
pub use self::request::MapRequest;
pub use self::rule::{
    QueryCondition, QueryForwarding, QueryValue, Rule, RuleError, SourcePart, SourcePath,
    TargetPart,
};
pub use self::rule_list::{DecodeError, RuleList};
