//! The text output of `carom redirects`.

use crate::cli::output::{EscapedText, format_or_dash, format_timestamp};
use crate::service::redirect_maps::{
    ApplyOutcome, ApplyReport, DiagnosticSummary, Explanation, HopKind, HopView, ListedRule,
    RuleChange, RulePage, RuleView, VersionList, VersionView,
};

pub fn format_report(report: &ApplyReport) -> EscapedText {
    let ApplyReport {
        domain,
        diff,
        rule_count,
        format,
        ..
    } = report;
    let mut lines = format_diagnostics(&report.diagnostics);
    if report.outcome == ApplyOutcome::Rejected {
        return EscapedText::from_lines(lines);
    }
    lines.extend(diff.changes.iter().filter_map(format_change));
    let omitted_count =
        (diff.added + diff.changed + diff.removed).saturating_sub(diff.changes.len());
    if omitted_count > 0 {
        lines.push(format!("... and {omitted_count} more changes"));
    }
    let mut counts = format!(
        "{} added, {} changed, {} removed",
        diff.added, diff.changed, diff.removed
    );
    if diff.is_reordered {
        counts += ", order changed";
    }
    if report.diagnostics.error_count > 0 {
        counts += &format!(", {} invalid skipped", report.diagnostics.error_count);
    }
    let (version, rules) = (
        format_or_dash(report.version),
        format!("{rule_count} rules ({format})"),
    );
    lines.push(match report.outcome {
        ApplyOutcome::Unchanged => {
            format!("Nothing changed: {domain} stays at version {version}, with {rules}.")
        }
        ApplyOutcome::DryRun => format!("Dry run: {domain} would have {rules}: {counts}."),
        _ => format!("{domain} is at version {version}, with {rules}: {counts}."),
    });
    EscapedText::from_lines(lines)
}

pub fn format_diagnostics(summary: &DiagnosticSummary) -> Vec<String> {
    let mut lines = Vec::from_iter((summary.diagnostics.iter()).map(|diagnostic| {
        format!(
            "line {}: {}: {}",
            diagnostic.line, diagnostic.severity, diagnostic.message
        )
    }));
    let omitted_count = (summary.error_count + summary.warning_count).saturating_sub(lines.len());
    if omitted_count > 0 {
        lines.push(format!("... and {omitted_count} more errors and warnings"));
    }
    lines
}

pub fn format_rules(page: &RulePage) -> EscapedText {
    let format_row = |ListedRule {
                          rule,
                          hits,
                          last_hit_at,
                      }: &ListedRule| {
        [
            rule.line.to_string(),
            hits.to_string(),
            format_or_dash(last_hit_at.map(format_timestamp)),
            rule.source.clone(),
            rule.status.to_string(),
            format_or_dash(rule.target.as_ref()),
        ]
    };
    EscapedText::from_table(
        ["LINE", "HITS", "LAST HIT", "SOURCE", "STATUS", "TARGET"],
        page.rules.iter().map(format_row),
    )
}

pub fn format_versions(list: &VersionList) -> EscapedText {
    let format_row = |version: &VersionView| {
        [
            version.version.to_string(),
            format_or_dash(version.is_active.then_some("yes")),
            version.rule_count.to_string(),
            version.format.clone(),
            format_timestamp(version.applied_at),
        ]
    };
    EscapedText::from_table(
        ["VERSION", "ACTIVE", "RULES", "FORMAT", "APPLIED"],
        list.versions.iter().map(format_row),
    )
}

pub fn format_explanation(explanation: &Explanation) -> EscapedText {
    let format_hop = |hop: &HopView| {
        let responder = match (hop.kind, &hop.rule) {
            (_, Some(rule)) => format!(
                "line {} of the map of {}: {}",
                rule.line,
                format_or_dash(hop.domain.as_ref()),
                format_rule(rule)
            ),
            (HopKind::Link, _) => format!("the link {}", format_or_dash(hop.link.as_ref())),
            (HopKind::File, _) => "a file of the domain".to_owned(),
            (HopKind::DomainTarget, _) => "the domain's root URL or not-found URL".to_owned(),
            _ => "no rule and no link".to_owned(),
        };
        [
            hop.url.clone(),
            format!("  matches {responder}"),
            format!("  {}", format_response(hop.status, hop.location.as_deref())),
        ]
    };
    let loop_note = explanation
        .is_loop
        .then(|| "These redirects form a loop.".to_owned());
    EscapedText::from_lines(
        explanation
            .hops
            .iter()
            .flat_map(format_hop)
            .chain(loop_note),
    )
}

pub fn format_response(status: u16, location: Option<&str>) -> String {
    location.map_or_else(
        || status.to_string(),
        |location| format!("{status} {location}"),
    )
}

fn format_rule(rule: &RuleView) -> String {
    format!(
        "{} -> {}",
        rule.source,
        format_response(rule.status, rule.target.as_deref())
    )
}

fn format_change(change: &RuleChange) -> Option<String> {
    Some(match (&change.old, &change.new) {
        (Some(old), Some(new)) => {
            let mut previous = format_response(old.status, old.target.as_deref());
            if old.query_forwarding != new.query_forwarding {
                previous += &format!(", query forwarding: {}", old.query_forwarding);
            }
            if old.ignores_case != new.ignores_case {
                previous += if old.ignores_case {
                    ", case-insensitive"
                } else {
                    ", case-sensitive"
                };
            }
            format!("~ {} (was {previous})", format_rule(new))
        }
        (Some(old), None) => format!("- {}", format_rule(old)),
        (None, new) => format!("+ {}", format_rule(new.as_ref()?)),
    })
}
