//! Applies a file, rolls back to a stored version, and removes a domain's map.
//!
//! Validation runs outside any transaction. It is repeated if a map or a link that it depended on has
//! changed by the time of the commit.

use std::sync::Arc;
use std::thread;

use super::link_conflicts::has_new_link_conflict;
use super::loops::LoopCheck;
use super::tracer::get_namespace;
use super::validation::{check_targets, compile_rules, parse_file};
use super::{
    ApplyOutcome, ApplyReport, DiagnosticSummary, DiffView, MapState, Precondition,
    RedirectMapService, retry_on_concurrent_change,
};
use crate::auth::Principal;
use crate::model::{Domain, now_ms};
use crate::redirect_map::formats::{MapFormat, ParseOptions};
use crate::redirect_map::{Diagnostic, RuleList, lint};
use crate::resolver::domain_registry::ActiveMap;
use crate::service::{Error, Result};
use crate::store::{self, MapVersion, QueryTimeout, StoredDomain};

#[derive(Clone, Default)]
pub struct ApplyOptions {
    /// `None` detects the format.
    pub format: Option<MapFormat>,
    /// The status of a rule that specifies none.
    pub default_status: Option<u16>,
    pub dry_run: bool,
    /// Omits the rules that have errors instead of rejecting the file.
    pub skip_invalid: bool,
    pub precondition: Precondition,
}

#[derive(Clone, Default)]
pub struct RollbackOptions {
    /// `None` is the version that the active one replaced, or the newest if none is active.
    pub version: Option<i64>,
    pub precondition: Precondition,
}

/// A version that is to become active.
struct Candidate {
    version: MapVersion,
    /// False until the version has been inserted.
    is_stored: bool,
    rules: RuleList,
    diagnostics: Vec<Diagnostic>,
}

impl RedirectMapService {
    /// Makes `file` the whole map of `host`, and registers the domain if necessary. Errors in single
    /// rules are returned in the report.
    pub fn apply_file(
        &self,
        principal: &Principal,
        host: &str,
        file: &[u8],
        options: &ApplyOptions,
    ) -> Result<ApplyReport> {
        self.replace_map(principal, host, options, |state| {
            let parse_options = ParseOptions {
                format: options.format,
                default_status: options.default_status,
                host: Some(&state.host),
            };
            let parsed = parse_file(file, parse_options)?;
            let version = MapVersion {
                id: store::generate_random_id(),
                number: state.versions.first().map_or(1, |newest| newest.number + 1),
                format: parsed.format.as_str().to_owned(),
                rule_count: 0,
                applied_at: now_ms(),
                previous_id: state.get_active_id(),
            };
            Ok(Candidate {
                version,
                is_stored: false,
                rules: parsed.rules,
                diagnostics: parsed.diagnostics,
            })
        })
    }

    /// Activates a stored version, which is validated again: links, blocklists and other maps may
    /// have changed since it was applied.
    pub fn roll_back_map(
        &self,
        principal: &Principal,
        host: &str,
        options: &RollbackOptions,
    ) -> Result<ApplyReport> {
        let apply_options = ApplyOptions {
            precondition: options.precondition.clone(),
            ..ApplyOptions::default()
        };
        self.replace_map(principal, host, &apply_options, |state| {
            state.require_domain()?;
            let active_number = state.get_active_number().unwrap_or(i64::MAX);
            let previous_id = state
                .get_active_version()
                .and_then(|active| active.previous_id);
            let mut versions = state.versions.iter();
            let version = match options.version {
                Some(number) => versions
                    .find(|version| version.number == number)
                    .ok_or(Error::ResourceNotFound("version")),
                None => (versions
                    .clone()
                    .find(|version| Some(version.id) == previous_id))
                .or_else(|| versions.find(|version| version.number < active_number))
                .ok_or(Error::ResourceNotFound("earlier version")),
            }?;
            let bytes = (self.core.store).read(QueryTimeout::Maintenance, |db| {
                db.read_map_rules(version.id)
            })?;
            let rules = RuleList::from_bytes(bytes.ok_or(Error::ResourceNotFound("version"))?)
                .map_err(|error| Error::Conflict(error.to_string()))?;
            Ok(Candidate {
                version: version.clone(),
                is_stored: true,
                rules,
                diagnostics: Vec::new(),
            })
        })
    }

    /// Deactivates the map. The domain stays registered, and the versions remain for a rollback.
    pub fn remove_map(
        &self,
        principal: &Principal,
        host: &str,
        precondition: &Precondition,
    ) -> Result<()> {
        retry_on_concurrent_change(|| {
            let state = self.read_state(principal, host)?;
            state.require_domain()?;
            state.check_precondition(precondition)?;
            state
                .get_active_id()
                .ok_or(Error::ResourceNotFound("redirect map"))?;
            let is_committed = self.commit_if_unchanged(&state, &Default::default(), |db| {
                state.set_active_version(db, "map.remove", None)?;
                Ok(true)
            })?;
            Ok(is_committed.then_some(()))
        })
    }

    fn replace_map(
        &self,
        principal: &Principal,
        host: &str,
        options: &ApplyOptions,
        build_candidate: impl Fn(&MapState) -> Result<Candidate>,
    ) -> Result<ApplyReport> {
        retry_on_concurrent_change(|| {
            let (state, active_map) = self.read_state_and_map(principal, host)?;
            state.check_precondition(&options.precondition)?;
            let candidate = build_candidate(&state)?;
            self.try_replace_map(&state, active_map.as_deref(), candidate, options)
        })
    }

    /// Returns `None` if `state` is outdated.
    fn try_replace_map(
        &self,
        state: &MapState,
        active_map: Option<&ActiveMap>,
        Candidate {
            mut version,
            is_stored,
            mut rules,
            mut diagnostics,
        }: Candidate,
        options: &ApplyOptions,
    ) -> Result<Option<ApplyReport>> {
        let new_domain = state
            .find_domain()
            .is_none()
            .then(|| self.targets.build_domain(&state.host));
        if new_domain.is_some() {
            self.targets.check_new_domain(&state.host, &state.domains)?;
        }
        let domains = Vec::from_iter(state.domains.iter().chain(&new_domain).cloned());
        let domain = (domains.iter().find(|domain| domain.host == state.host))
            .map(get_namespace)
            .unwrap_or_default();
        // Validation sees every link that was logged up to this position.
        let (log_position, _) = self.core.read(|db| db.read_log_counters())?;
        // Skipping a rule can expose a later one, so the remaining rules are validated again.
        let (map, loop_check) = loop {
            let map = Arc::new(ActiveMap::new(
                version.id,
                &state.host,
                compile_rules(rules)?,
            ));
            let (new_diagnostics, loop_check) = self.validate_map(&map, &domain, &domains)?;
            let (errors, warnings): (Vec<_>, Vec<_>) =
                new_diagnostics.into_iter().partition(Diagnostic::is_error);
            if errors.is_empty() || !options.skip_invalid {
                diagnostics.extend(errors.into_iter().chain(warnings));
                break (map, loop_check);
            }
            rules =
                (map.rules.rules()).omit_lines(&errors.iter().map(|error| error.line).collect());
            diagnostics.extend(errors);
        };
        let (new_rules, no_rules) = (map.rules.rules(), RuleList::new());
        let diff = DiffView::from_rules(
            active_map.map_or(&no_rules, |map| map.rules.rules()),
            new_rules,
        );
        let diagnostics = DiagnosticSummary::from_diagnostics(diagnostics);
        let is_unchanged = if is_stored {
            state.get_active_id() == Some(version.id)
        } else {
            diff.is_empty()
        };
        let outcome =
            if new_rules.is_empty() || (diagnostics.error_count > 0 && !options.skip_invalid) {
                ApplyOutcome::Rejected
            } else if is_unchanged {
                ApplyOutcome::Unchanged
            } else if options.dry_run {
                ApplyOutcome::DryRun
            } else {
                ApplyOutcome::Applied
            };
        version.rule_count = new_rules.len() as i64;
        let mut report = ApplyReport {
            domain: state.host.clone(),
            outcome,
            version: state.get_active_number(),
            format: version.format.clone(),
            rule_count: new_rules.len(),
            diff,
            diagnostics,
        };
        if outcome == ApplyOutcome::Applied {
            self.core.domains.offer_map(&map);
            let unstored_rules = (!is_stored).then_some(new_rules);
            if !self.activate_version(
                state,
                &version,
                unstored_rules,
                &loop_check.target_hosts,
                |db| has_new_link_conflict(db, &map, &domain, log_position.position),
            )? {
                return Ok(None);
            }
            report.version = Some(version.number);
            self.prune_versions(&state.host);
        }
        Ok(Some(report))
    }

    fn validate_map(
        &self,
        map: &Arc<ActiveMap>,
        domain: &Domain,
        domains: &[StoredDomain],
    ) -> Result<(Vec<Diagnostic>, LoopCheck)> {
        let (mut diagnostics, target_errors) = thread::scope(|scope| {
            let linter = scope.spawn(|| lint::check_map(&map.rules, &*map.host));
            let target_errors = check_targets(
                map.rules.rules(),
                &self.targets.schemes,
                Some(&self.core.url_filter),
            );
            (
                linter.join().expect("the linter does not panic"),
                target_errors,
            )
        });
        // A loop within the map would be reported twice.
        let mut loop_check = match diagnostics.iter().any(Diagnostic::is_error) {
            true => LoopCheck::default(),
            false => self.find_loops(map, domains)?,
        };
        diagnostics.append(&mut loop_check.errors);
        diagnostics.extend(target_errors);
        diagnostics.extend(self.find_link_conflicts(map, domain)?);
        Ok((diagnostics, loop_check))
    }
}
