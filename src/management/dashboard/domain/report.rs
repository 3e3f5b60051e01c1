//! The diff and the diagnostics of an upload or a rollback.

use askama::Template;

use crate::management::dashboard::format::{format_count, truncate_text};
use crate::service::redirect_maps::{ApplyReport, RuleChange, RuleView};

#[derive(Template)]
#[template(
    path = "map_report.html",
    config = "src/management/dashboard/askama.toml"
)]
pub struct ReportSection {
    pub report: ApplyReport,
}

/// A changed rule has two rows: the old rule and the new one.
struct DiffRow<'a> {
    label: &'static str,
    badge_class: &'static str,
    rule: &'a RuleView,
    /// The options in which the two rows of a changed rule differ.
    options: String,
}

impl ReportSection {
    fn build_summary_stats(&self) -> [(&'static str, String); 6] {
        let ApplyReport {
            diff,
            diagnostics,
            rule_count,
            ..
        } = &self.report;
        [
            ("Rules", *rule_count),
            ("Added", diff.added),
            ("Changed", diff.changed),
            ("Removed", diff.removed),
            ("Errors", diagnostics.error_count),
            ("Warnings", diagnostics.warning_count),
        ]
        .map(|(name, count)| (name, format_count(count as u64)))
    }

    fn build_diff_rows(&self) -> Vec<DiffRow<'_>> {
        let mut rows = Vec::new();
        for RuleChange { old, new } in &self.report.diff.changes {
            let labels = if old.is_some() && new.is_some() {
                ["Before", "After"]
            } else {
                ["Removed", "Added"]
            };
            for (rule, counterpart, label, badge_class) in [
                (old, new, labels[0], "error"),
                (new, old, labels[1], "success"),
            ] {
                if let Some(rule) = rule {
                    let options =
                        (counterpart.as_ref()).map(|other| format_differing_options(rule, other));
                    rows.push(DiffRow {
                        label,
                        badge_class,
                        rule,
                        options: options.unwrap_or_default(),
                    });
                }
            }
        }
        rows
    }

    fn count_unlisted_changes(&self) -> u64 {
        let diff = &self.report.diff;
        (diff.added + diff.changed + diff.removed - diff.changes.len()) as u64
    }

    fn count_unlisted_diagnostics(&self) -> u64 {
        let summary = &self.report.diagnostics;
        (summary.error_count + summary.warning_count - summary.diagnostics.len()) as u64
    }
}

fn format_differing_options(rule: &RuleView, other: &RuleView) -> String {
    let mut options = Vec::new();
    if rule.query_forwarding != other.query_forwarding {
        options.push(format!("query forwarding: {}", rule.query_forwarding));
    }
    if rule.ignores_case != other.ignores_case {
        options.push(
            if rule.ignores_case {
                "case-insensitive"
            } else {
                "case-sensitive"
            }
            .to_owned(),
        );
    }
    options.join(", ")
}
