//! The checks of a map that need no database: its syntax, its targets, and loops within it.

use super::DiagnosticSummary;
use crate::model::{Domain, Schemes, Target, TargetError};
use crate::redirect_map::formats::{self, MapFormat, ParseOptions, ParsedMap};
use crate::redirect_map::{AbsoluteTarget, Diagnostic, RedirectMap, RuleList, lint};
use crate::safety::UrlFilter;
use crate::service::{Error, Result};

pub struct CheckedMap {
    pub format: MapFormat,
    pub map: RedirectMap,
    pub diagnostics: DiagnosticSummary,
}

/// Checks `file` as far as is possible without an installation.
pub fn check_file(file: &[u8], options: ParseOptions, schemes: &Schemes) -> Result<CheckedMap> {
    let domain = options.host.map(str::parse::<Domain>).transpose();
    let domain = domain.map_err(|error| Error::invalid_field("domain", error))?;
    let ParsedMap {
        format,
        rules,
        mut diagnostics,
    } = parse_file(file, options)?;
    let map = compile_rules(rules)?;
    diagnostics.extend(check_targets(map.rules(), schemes, None));
    diagnostics.extend(lint::check_map(
        &map,
        domain.as_ref().and_then(Domain::host),
    ));
    Ok(CheckedMap {
        format,
        map,
        diagnostics: DiagnosticSummary::from_diagnostics(diagnostics),
    })
}

pub(super) fn parse_file(file: &[u8], options: ParseOptions) -> Result<ParsedMap> {
    if options
        .default_status
        .is_some_and(|status| !matches!(status, 301..=303 | 307 | 308))
    {
        return Err(Error::invalid_field(
            "status",
            "must be 301, 302, 303, 307 or 308",
        ));
    }
    let parsed = formats::parse(file, options).map_err(to_file_error)?;
    // A truncated file must not remove every redirect.
    if parsed.rules.is_empty() && !parsed.diagnostics.iter().any(Diagnostic::is_error) {
        return Err(Error::invalid_field("file", "has no rules"));
    }
    Ok(parsed)
}

pub(super) fn compile_rules(rules: RuleList) -> Result<RedirectMap> {
    RedirectMap::compile(rules).map_err(to_file_error)
}

/// Returns an error for each rule with an absolute target that a link could not have.
pub(super) fn check_targets(
    rules: &RuleList,
    schemes: &Schemes,
    url_filter: Option<&UrlFilter>,
) -> Vec<Diagnostic> {
    // Most rules of a list have the same origin, which is then parsed once.
    let mut valid_origin = String::new();
    let mut check_target = |target: &AbsoluteTarget| {
        if target.origin != valid_origin {
            Target::parse(target.origin, schemes, |_| false)?;
            target.origin.clone_into(&mut valid_origin);
        }
        url_filter.map_or(Ok(()), |url_filter| url_filter.check_target(&target.url))
    };
    let find_error = |target: AbsoluteTarget| {
        let error: TargetError = check_target(&target).err()?;
        Some(Diagnostic::error(
            target.line,
            format_args!("the target {error}"),
        ))
    };
    rules
        .iter_absolute_targets()
        .filter_map(find_error)
        .collect()
}

fn to_file_error(error: impl std::fmt::Display) -> Error {
    Error::invalid_field("file", format!("is invalid: {error}"))
}
