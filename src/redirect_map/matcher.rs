//! A compiled redirect map, and the order in which its rules match a request.
//!
//! 1. The first matching rule wins, unless a rule with the same source path matches more query
//!    parameters.
//! 2. If none matches, exact sources and templates are tried ignoring letter case, then with the
//!    trailing slash added or removed, then both. A regular expression matches only as written.
//!
//! A match by step 2, or on a subdomain, is discarded if it would redirect the request to itself.
//! Matching does not allocate once the buffers have grown.

use foldhash::HashSet;

use super::case_fold::is_equal;
use super::exact_table::{ExactTable, Slot};
use super::limits::MAX_REQUEST_PATH_BYTES;
use super::location::{is_target_final, split_location, write_location};
use super::normalize::{Component, Normalizer};
use super::pattern_index::{PatternBuffers, PatternIndex};
use super::record::{Record, SourceKind};
use super::request::{Parameters, split_at_byte, split_query};
use super::rule_groups::{RuleGroups, Search, Selection};
use super::{MapRequest, Rule, RuleError, RuleList, TargetPart};
use crate::model::TraversalDetector;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RuleMatch<'a> {
    pub rule_index: usize,
    pub status: u16,
    /// A valid header value. Empty for 404 and 410.
    pub location: &'a [u8],
    /// Whether the rule matched only by ignoring letter case or a trailing slash.
    pub is_fallback: bool,
}

/// One thread's scratch space, which any number of maps can share.
#[derive(Default)]
pub struct MatchBuffers {
    normalizer: Normalizer,
    location_normalizer: Normalizer,
    fold_buffer: Vec<u8>,
    toggled_path: Vec<u8>,
    parameters: Parameters,
    patterns: PatternBuffers,
    traversal_detector: TraversalDetector,
    location: Vec<u8>,
}

/// The rule that answers a request.
#[derive(Clone, Copy)]
struct Winner<'a> {
    rule_index: u32,
    record: Record<'a>,
    is_fallback: bool,
    /// Whether letter case was ignored for every rule.
    ignores_case: bool,
}

pub struct RedirectMap {
    rules: RuleList,
    groups: RuleGroups,
    exact: ExactTable,
    patterns: PatternIndex,
    /// The names in query conditions, in lower case.
    parameter_names: HashSet<Box<[u8]>>,
    has_subdomain_rules: bool,
}

impl RedirectMap {
    pub fn compile(mut rules: RuleList) -> Result<Self, RuleError> {
        rules.shrink_to_fit();
        let mut groups = RuleGroups::default();
        let patterns = PatternIndex::build(&rules, &mut groups)?;
        let mut buffers = PatternBuffers::default();
        let exact = ExactTable::build(&rules, &mut groups, |groups, record, rule_index| {
            patterns.may_shadow_rule(groups, record, rule_index, &mut buffers)
        });
        let mut names = HashSet::default();
        let mut has_subdomain_rules = false;
        for (_, record) in rules.iter_records() {
            if !record.query.is_empty() {
                names.extend(record.iter_conditions().map(|condition| condition.name));
            }
            has_subdomain_rules |= record.includes_subdomains();
        }
        let parameter_names = names
            .iter()
            .map(|name| name.to_ascii_lowercase().into())
            .collect();
        Ok(Self {
            rules,
            groups,
            exact,
            patterns,
            parameter_names,
            has_subdomain_rules,
        })
    }

    pub fn rules(&self) -> &RuleList {
        &self.rules
    }

    pub(super) fn into_rules(self) -> RuleList {
        self.rules
    }

    /// Whether `record`, which is the rule `index`, responds to its own path with its stored target.
    pub(super) fn is_unconditional_rule(&self, index: usize, record: &Record) -> bool {
        record.kind() == SourceKind::Exact
            && record.query.is_empty()
            && record.has_literal_target()
            && !self.exact.is_contested(index)
    }

    pub fn rule_count(&self) -> usize {
        self.rules.len()
    }

    pub fn get_rule(&self, index: usize) -> Option<Rule<'_>> {
        self.rules.get(index)
    }

    /// Whether any rule includes subdomains.
    pub fn has_subdomain_rules(&self) -> bool {
        self.has_subdomain_rules
    }

    /// Whether a rule has a condition on the parameter `name`, given as sent. Ignores letter case.
    pub fn matches_query_parameter(&self, name: impl AsRef<[u8]>) -> bool {
        let mut normalizer = Normalizer::default();
        let name = normalizer.normalize(name.as_ref(), Component::Query);
        if name.iter().any(u8::is_ascii_uppercase) {
            self.parameter_names.contains(&*name.to_ascii_lowercase())
        } else {
            self.parameter_names.contains(name)
        }
    }

    /// Yields the decoded path, with its leading `/`, of each exact rule without query conditions:
    /// the paths at which a link could never be reached.
    pub fn iter_exact_paths(&self) -> impl Iterator<Item = &str> {
        (self.rules.iter_records())
            .filter(|(_, record)| record.kind() == SourceKind::Exact && record.query.is_empty())
            .filter_map(|(_, record)| str::from_utf8(record.path).ok())
    }

    /// Prefetches into the CPU cache what [`Self::find_exact`] reads for each of `paths`, which may
    /// lack the leading `/`.
    #[inline]
    pub fn prefetch_paths<'a>(&self, paths: impl Iterator<Item = &'a [u8]>) {
        self.exact.prefetch_paths(&self.rules, paths);
    }

    /// Returns the winning rule if it is exact and matches strictly. Such a rule precedes links.
    #[inline]
    pub fn find_exact<'a>(
        &'a self,
        buffers: &'a mut MatchBuffers,
        request: MapRequest,
    ) -> Option<RuleMatch<'a>> {
        let winner = self.select_exact_winner(buffers, &request)?;
        build_match(winner, buffers, &request)
    }

    /// Returns the winning rule of any kind. After [`Self::find_exact`] has returned `None`, that is
    /// a pattern or a fallback, which follows links.
    pub fn find_pattern<'a>(
        &'a self,
        buffers: &'a mut MatchBuffers,
        request: MapRequest,
    ) -> Option<RuleMatch<'a>> {
        let winner = self.select_any_winner(buffers, &request)?;
        build_match(winner, buffers, &request)
    }

    /// Returns the answer of a domain that has no links.
    pub fn find<'a>(
        &'a self,
        buffers: &'a mut MatchBuffers,
        request: MapRequest,
    ) -> Option<RuleMatch<'a>> {
        let winner = (self.select_exact_winner(buffers, &request))
            .or_else(|| self.select_any_winner(buffers, &request))?;
        build_match(winner, buffers, &request)
    }

    #[inline]
    fn select_exact_winner(
        &self,
        buffers: &mut MatchBuffers,
        request: &MapRequest,
    ) -> Option<Winner<'_>> {
        let path = normalize_path(&mut buffers.normalizer, request)?;
        let slot = self
            .exact
            .find_slot(&self.rules, path, &mut buffers.fold_buffer)?;
        buffers.parameters.reset();
        let parameters = &mut buffers.parameters;
        let mut search = Search {
            rules: &self.rules,
            request,
            parameters,
            ignores_case: false,
        };
        let (selection, record) = self.select_exact_rule(slot, &mut search, path)?;
        let is_shadowed = slot.may_be_shadowed()
            && self
                .patterns
                .collect_candidates(path, &mut buffers.patterns)
            && (self.patterns)
                .select_rule(
                    &self.groups,
                    &mut search,
                    path,
                    true,
                    selection.first_rule,
                    &mut buffers.patterns,
                )
                .is_some();
        (!is_shadowed).then_some(Winner {
            rule_index: selection.best_rule,
            record,
            is_fallback: false,
            ignores_case: false,
        })
    }

    fn select_any_winner(
        &self,
        buffers: &mut MatchBuffers,
        request: &MapRequest,
    ) -> Option<Winner<'_>> {
        let mut path = normalize_path(&mut buffers.normalizer, request)?;
        let slot = self
            .exact
            .find_slot(&self.rules, path, &mut buffers.fold_buffer);
        buffers.parameters.reset();
        let mut toggled_path = Some(&mut buffers.toggled_path);
        loop {
            let has_candidates = self
                .patterns
                .collect_candidates(path, &mut buffers.patterns);
            for ignores_case in [false, true] {
                let is_fallback = ignores_case || toggled_path.is_none();
                let parameters = &mut buffers.parameters;
                let mut search = Search {
                    rules: &self.rules,
                    request,
                    parameters,
                    ignores_case,
                };
                let mut best =
                    slot.and_then(|slot| self.select_exact_rule(slot, &mut search, path));
                let rule_limit = best.map_or(u32::MAX, |(selection, _)| selection.first_rule);
                if has_candidates
                    && let Some(selection) = self.patterns.select_rule(
                        &self.groups,
                        &mut search,
                        path,
                        !is_fallback,
                        rule_limit,
                        &mut buffers.patterns,
                    )
                {
                    best = Some((selection, self.rules.get_record(selection.best_rule)));
                }
                if let Some((selection, record)) = best {
                    return Some(Winner {
                        rule_index: selection.best_rule,
                        record,
                        is_fallback,
                        ignores_case,
                    });
                }
            }
            path = toggle_trailing_slash(path, toggled_path.take()?);
        }
    }

    #[inline]
    fn select_exact_rule(
        &self,
        slot: Slot,
        search: &mut Search,
        path: &[u8],
    ) -> Option<(Selection, Record<'_>)> {
        let matches_path =
            |record: &Record, ignores_case| is_equal(record.path, path, ignores_case);
        if slot.is_group() {
            let selection = self
                .groups
                .select_rule(slot.index(), search, matches_path)?;
            return Some((selection, self.rules.get_record(selection.best_rule)));
        }
        let record = self.rules.get_record_at(slot.record_offset());
        if !record.query.is_empty() {
            search.parameters.parse_once(search.request.query);
        }
        let selection = Selection {
            first_rule: slot.index(),
            best_rule: slot.index(),
        };
        search
            .matches_record(&record, matches_path)
            .then_some((selection, record))
    }
}

impl std::fmt::Debug for RedirectMap {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        (formatter
            .debug_struct("RedirectMap")
            .field("rule_count", &self.rule_count()))
        .finish_non_exhaustive()
    }
}

/// Returns `None` for a path that no rule can match.
#[inline]
fn normalize_path<'a>(
    normalizer: &'a mut Normalizer,
    request: &MapRequest<'a>,
) -> Option<&'a [u8]> {
    (request.path.starts_with(b"/") && request.path.len() <= MAX_REQUEST_PATH_BYTES)
        .then(|| normalizer.normalize(request.path, Component::Path))
}

fn toggle_trailing_slash<'a>(path: &'a [u8], buffer: &'a mut Vec<u8>) -> &'a [u8] {
    path.strip_suffix(b"/").unwrap_or_else(|| {
        path.clone_into(buffer);
        buffer.push(b'/');
        buffer
    })
}

#[inline]
fn build_match<'a>(
    winner: Winner<'a>,
    buffers: &'a mut MatchBuffers,
    request: &MapRequest,
) -> Option<RuleMatch<'a>> {
    let may_loop = winner.is_fallback || request.is_subdomain;
    let location = if is_target_final(&winner.record, request.query) && !may_loop {
        winner.record.target
    } else {
        build_location(&winner, buffers, request)?;
        if may_loop && is_self_redirect(&winner.record, buffers, request) {
            return None;
        }
        &buffers.location
    };
    Some(RuleMatch {
        rule_index: winner.rule_index as usize,
        status: winner.record.status(),
        location,
        is_fallback: winner.is_fallback,
    })
}

/// Writes `buffers.location`. Returns `None` as [`write_location`] does.
fn build_location(winner: &Winner, buffers: &mut MatchBuffers, request: &MapRequest) -> Option<()> {
    let record = &winner.record;
    let raw_offsets = buffers.normalizer.get_raw_offsets();
    // A fallback's added slash is past the end of the request's path.
    let get_raw_offset = |offset: usize| match raw_offsets {
        [] => offset.min(request.path.len()),
        _ => raw_offsets[offset.min(raw_offsets.len() - 1)] as usize,
    };
    let get_text = |part: &TargetPart| match *part {
        TargetPart::Capture(index) if record.kind() != SourceKind::Exact => {
            let range = buffers
                .patterns
                .captures
                .get(usize::from(index))
                .unwrap_or(&(0..0));
            let raw_range = get_raw_offset(range.start)..get_raw_offset(range.end);
            request.path.get(raw_range).unwrap_or_default()
        }
        TargetPart::Capture(_) | TargetPart::RequestPath => request.path,
        TargetPart::QueryCapture(index) => {
            let ignores_case = winner.ignores_case || record.ignores_case();
            (record.iter_conditions().nth(usize::from(index)))
                .and_then(|condition| buffers.parameters.find_parameter(condition, ignores_case))
                .and_then(|position| split_query(request.query).nth(position))
                .map_or(&[][..], |pair| split_at_byte(pair, b'=').1)
        }
        TargetPart::RequestQuery => request.query,
        TargetPart::Literal(_) => unreachable!("write_location copies literals itself"),
    };
    let forwarded_query = if record.target.is_empty() {
        &[]
    } else {
        request.query
    };
    write_location(
        record,
        forwarded_query,
        get_text,
        &mut buffers.traversal_detector,
        &mut buffers.location,
    )
}

/// Whether `buffers.location` has the request's host and path, and satisfies the rule's conditions.
fn is_self_redirect(record: &Record, buffers: &mut MatchBuffers, request: &MapRequest) -> bool {
    let Some((host, target)) = split_location(&buffers.location) else {
        return false;
    };
    let next = MapRequest::from_target(host, target);
    if !(host.is_empty() || host.eq_ignore_ascii_case(request.host))
        || buffers
            .location_normalizer
            .normalize(next.path, Component::Path)
            != buffers.normalizer.normalize(request.path, Component::Path)
    {
        return false;
    }
    buffers.parameters.reset();
    buffers.parameters.parse_once(next.query);
    buffers.parameters.satisfies_conditions(record, true)
}
