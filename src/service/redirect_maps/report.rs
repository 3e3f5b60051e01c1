//! The result of applying a map or rolling it back. Its size is bounded, whatever the map's.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::redirect_map::{Diagnostic, Rule, RuleList, diff};

const MAX_DIAGNOSTICS: usize = 1_000;
const MAX_LISTED_CHANGES: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum ApplyOutcome {
    Applied,
    /// The active version has the same rules.
    Unchanged,
    /// The map is valid, and differs from the active version.
    DryRun,
    /// The map has errors, and nothing was changed.
    Rejected,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ApplyReport {
    pub domain: String,
    pub outcome: ApplyOutcome,
    /// The version that is now active.
    pub version: Option<i64>,
    /// The format that the file was read in.
    pub format: String,
    /// The number of valid rules.
    pub rule_count: usize,
    pub diff: DiffView,
    #[serde(flatten)]
    pub diagnostics: DiagnosticSummary,
}

#[derive(Default, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct DiffView {
    pub added: usize,
    pub changed: usize,
    pub removed: usize,
    /// Whether rules that are in both versions have another order.
    pub is_reordered: bool,
    /// The first 100 of each kind: removed, changed and added.
    pub changes: Vec<RuleChange>,
}

/// An added rule has no `old`, and a removed rule has no `new`.
#[derive(Deserialize, Serialize, ToSchema)]
pub struct RuleChange {
    pub old: Option<RuleView>,
    pub new: Option<RuleView>,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RuleView {
    /// The line in the applied file.
    pub line: u32,
    pub source: String,
    pub status: u16,
    /// Null for 404 and 410.
    pub target: Option<String>,
    /// What happens to a request's query: `drop`, `append`, `ifTargetHasNoQuery` or `merge`.
    pub query_forwarding: String,
    pub ignores_case: bool,
}

#[derive(Default, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct DiagnosticSummary {
    pub error_count: usize,
    pub warning_count: usize,
    /// The first 1,000: errors, then warnings, each in order of line.
    pub diagnostics: Vec<DiagnosticView>,
}

#[derive(Deserialize, Serialize, ToSchema)]
pub struct DiagnosticView {
    pub line: u32,
    /// `error` or `warning`.
    pub severity: String,
    pub message: String,
}

impl ApplyReport {
    /// The error message for [`ApplyOutcome::Rejected`].
    pub fn format_rejection(&self) -> String {
        let summary = &self.diagnostics;
        let first_error = (summary.diagnostics.first())
            .map(|error| format!("; the first is on line {}: {}", error.line, error.message));
        format!(
            "nothing was changed, because the map has errors ({}){}",
            summary.error_count,
            first_error.unwrap_or_default()
        )
    }
}

impl DiffView {
    pub(super) fn from_rules(old_rules: &RuleList, new_rules: &RuleList) -> Self {
        let diff = diff::diff_rules(old_rules, new_rules);
        let get_view =
            |rules: &RuleList, index: usize| rules.get(index).as_ref().map(RuleView::from_rule);
        let removed = diff.removed.iter().map(|&index| (Some(index), None));
        let changed = diff
            .changed
            .iter()
            .map(|&(old, new)| (Some(old), Some(new)));
        let added = diff.added.iter().map(|&index| (None, Some(index)));
        let changes = (removed.take(MAX_LISTED_CHANGES))
            .chain(changed.take(MAX_LISTED_CHANGES))
            .chain(added.take(MAX_LISTED_CHANGES))
            .map(|(old, new)| RuleChange {
                old: old.and_then(|index| get_view(old_rules, index)),
                new: new.and_then(|index| get_view(new_rules, index)),
            });
        Self {
            added: diff.added.len(),
            changed: diff.changed.len(),
            removed: diff.removed.len(),
            is_reordered: diff.is_reordered,
            changes: changes.collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.added + self.changed + self.removed == 0 && !self.is_reordered
    }
}

impl RuleView {
    pub fn from_rule(rule: &Rule) -> Self {
        use crate::redirect_map::QueryForwarding::*;
        let query_forwarding = match rule.query_forwarding {
            Drop => "drop",
            Append => "append",
            IfTargetHasNoQuery => "ifTargetHasNoQuery",
            Merge => "merge",
        };
        Self {
            line: rule.line,
            source: rule.format_source(),
            status: rule.status,
            target: (!rule.target.is_empty()).then(|| rule.format_target()),
            query_forwarding: query_forwarding.to_owned(),
            ignores_case: rule.ignores_case,
        }
    }
}

impl DiagnosticSummary {
    pub(super) fn from_diagnostics(mut diagnostics: Vec<Diagnostic>) -> Self {
        diagnostics.sort_by_key(|diagnostic| (diagnostic.severity, diagnostic.line));
        diagnostics.dedup();
        let error_count = diagnostics.partition_point(Diagnostic::is_error);
        let to_view = |diagnostic: Diagnostic| DiagnosticView {
            line: diagnostic.line,
            severity: if diagnostic.is_error() {
                "error"
            } else {
                "warning"
            }
            .to_owned(),
            message: diagnostic.message,
        };
        Self {
            error_count,
            warning_count: diagnostics.len() - error_count,
            diagnostics: diagnostics
                .into_iter()
                .take(MAX_DIAGNOSTICS)
                .map(to_view)
                .collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn summary_counts_every_diagnostic_and_lists_errors_first() {
        let warnings = (1..=1_500).map(|line| Diagnostic::warning(line, "chain"));
        let diagnostics = warnings.chain([Diagnostic::error(1_501, "loop")]);
        let summary = DiagnosticSummary::from_diagnostics(diagnostics.collect());
        assert_eq!((summary.error_count, summary.warning_count), (1, 1_500));
        assert_eq!(summary.diagnostics.len(), MAX_DIAGNOSTICS);
        assert_eq!(summary.diagnostics[0].line, 1_501);
    }
}
