//! The `serve` flags that configure sweeps of stored links.

use std::time::Duration;

use clap::builder::BoolishValueParser;

use super::serve::parse_bounded_duration;
use crate::service::BrokenLinkPolicy;
use crate::service::moderation::sweep;

#[derive(clap::Args)]
#[group(id = "sweeps")]
pub struct Args {
    /// Interval between blocklist sweeps of stored links; a blocklist change also starts one
    #[arg(long, env = "CAROM_SWEEP_EVERY", value_name = "TIME", default_value = "1h", value_parser = parse_bounded_duration)]
    sweep_every: Duration,

    /// Interval at which --check-targets fetches the targets of stored links
    #[arg(long, env = "CAROM_CHECK_EVERY", value_name = "TIME", default_value = "1d", value_parser = parse_bounded_duration)]
    check_every: Duration,

    /// Mark a target as broken once it has failed every check, and at least three, for this long
    #[arg(long, env = "CAROM_BROKEN_AFTER", value_name = "TIME", default_value = "3d", value_parser = parse_bounded_duration)]
    broken_after: Duration,

    /// Disable links whose targets are marked as broken
    #[arg(long, env = "CAROM_DISABLE_BROKEN", value_parser = BoolishValueParser::new())]
    disable_broken: bool,
}

impl Args {
    pub fn build_config(
        &self,
        is_target_check_enabled: bool,
    ) -> Result<sweep::SweepConfig, &'static str> {
        if self.disable_broken && !is_target_check_enabled {
            return Err("--disable-broken needs --check-targets");
        }
        Ok(sweep::SweepConfig {
            blocklist_interval: self.sweep_every,
            reachability_interval: self.check_every,
            broken_link_policy: BrokenLinkPolicy {
                grace_period: self.broken_after,
                should_disable: self.disable_broken,
            },
        })
    }
}
