//! Click totals, breakdowns and time series.

mod breakdowns;
mod click_counts;
mod click_events;
mod csv_reports;
mod misses;
mod quarantine;
mod rule_hits;
mod sorted_lists;
mod timeseries;
mod visitors;
