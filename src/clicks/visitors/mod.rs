//! Counts the unique visitors of each link and rollup per UTC day, without storing an address.
//!
//! A visitor hash is rehashed with the day's secret key and reduced to one bit of a sketch. Only
//! sketches are stored, and a key is deleted when its day ends. Sketches merge by union, so the
//! count does not depend on which node served a request.

mod daily_keys;
mod partitions;
pub mod segment;
pub mod sketch;

pub use self::daily_keys::DailyKey;
pub(super) use self::daily_keys::DailyKeys;
pub(super) use self::partitions::{
    RollupSketches, SketchPartitionWriter, count_daily_visitors, rewrite_sketch_segments,
};
use crate::model::Millis;

/// The index of a UTC day since the Unix epoch.
pub type Day = i64;

const DAY_MS: Millis = 86_400_000;
