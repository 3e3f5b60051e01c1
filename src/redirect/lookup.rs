//! Looks up the link that matches a request path.
//!
//! The candidate keys are tried in priority order: in the LRU, then in the key filter, and only then
//! in Redis and the database. The filter can lag behind the database, so a request passes a read
//! barrier before it gets a 404, or looks up any but its first candidate. A cached link or a map
//! pattern needs no barrier: an alias that takes precedence over it propagates like an edit.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::RESPONSE_TIMEOUT;
use crate::cache::CacheReader;
use crate::metrics::ResponseSource;
use crate::model::{CacheRecord, Candidate, Domain, KeyCandidates, LinkKey, Millis};
use crate::resolver::{
    BarrierWaiter, CacheMiss, KeyFilterReader, LookupProgress, Resolver, StorageTiers, Waiter,
};
use crate::server::{Handled, RequestContext};

/// Exceeds the rank of every candidate of one path.
const RANKS_PER_PASS: usize = 1 << 8;

/// Which candidates of a path one pass of a search tries.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SearchPass {
    All,
    /// Those of the whole path.
    Exact,
    /// Those of the whole path without its preview suffix.
    Preview,
    /// Those of links that forward paths, for which a `+` is part of the path: `/docs/c++`.
    Prefix,
}

/// A request path without its leading slash.
#[derive(Clone, Copy)]
pub(super) struct LookupPath<'a> {
    pub path: &'a str,
    /// The path with the base URL's prefix, if it had one. Behind a proxy that strips that prefix, a
    /// code may start with the same text, so its candidates are tried last.
    pub fallback: Option<&'a str>,
    /// The length of the `+` that may request a preview, or 0.
    pub preview_suffix_length: usize,
}

pub(super) struct LinkLookup {
    cache_reader: CacheReader,
    key_filter: KeyFilterReader,
    candidates: KeyCandidates,
    resolver: Resolver,
    /// The suspended requests of the current loop iteration, each kind submitted as one batch.
    misses: Vec<CacheMiss>,
    barrier_waiters: Vec<BarrierWaiter>,
}

/// The link that matches a path, or else [`CacheRecord::Absent`].
pub(super) struct LinkMatch<'a> {
    pub record: CacheRecord<'a>,
    /// The candidate key that matched.
    pub key: &'a str,
    /// The part of the path below the link's code.
    pub path_suffix: Option<&'a str>,
    pub source: ResponseSource,
    /// The link matches the path only without its preview suffix.
    pub is_preview: bool,
}

/// A request whose candidate keys have all been ruled out, by a key filter that may lag.
pub(super) struct UnconfirmedMiss<'e> {
    pub context: RequestContext<'e, LookupProgress>,
    pub search: FailedSearch,
}

pub(super) struct FailedSearch {
    progress: LookupProgress,
    /// The number of change log events that were applied before the search.
    event_count: u64,
    /// If false, the path may still have nested candidates, which were skipped without validation.
    has_candidates: bool,
}

/// Why the search through a path's candidates stopped.
enum SearchOutcome {
    Handled(Handled),
    RuledOut { has_candidates: bool },
    NeedsRecord { key: LinkKey, rank: usize },
    NeedsBarrier { ruled_out_at: Option<u64> },
}

impl SearchOutcome {
    fn from_uncached(Candidate { key, rank, .. }: Candidate) -> Self {
        let key = LinkKey::new_unchecked(key);
        Self::NeedsRecord { key, rank }
    }
}

impl<'a> LinkMatch<'a> {
    fn new_absent(source: ResponseSource) -> Self {
        Self {
            record: CacheRecord::Absent { expires_at: 0 },
            key: "",
            path_suffix: None,
            source,
            is_preview: false,
        }
    }

    /// Returns `None` if `record` does not match, so that the next candidate key must be tried.
    #[inline]
    fn from_record(
        record: CacheRecord<'a>,
        key: &'a str,
        path_suffix: Option<&'a str>,
        source: ResponseSource,
    ) -> Option<Self> {
        let is_match = match record {
            CacheRecord::Absent { .. } => false,
            _ => path_suffix.is_none() || record.forwards_path(),
        };
        is_match.then_some(Self {
            record,
            key,
            path_suffix,
            source,
            is_preview: false,
        })
    }
}

impl LinkLookup {
    pub fn new(resolver: Resolver) -> Self {
        let tiers = resolver.tiers();
        Self {
            cache_reader: CacheReader::new(Arc::clone(&tiers.cache)),
            key_filter: KeyFilterReader::new(Arc::clone(&tiers.invalidator.key_filter)),
            candidates: KeyCandidates::default(),
            resolver,
            misses: Vec::new(),
            barrier_waiters: Vec::new(),
        }
    }

    /// Prefetches the cache entries for `paths`. Most paths are a code on the default domain,
    /// optionally followed by a path suffix to forward.
    #[inline]
    pub fn prefetch_paths<'a>(&mut self, paths: impl Iterator<Item = &'a [u8]>) {
        let key_filter = self.key_filter.get_snapshot();
        let mut prefetcher = self.cache_reader.create_prefetcher();
        for path in paths {
            prefetcher.add_key(path);
            if let Some(slash_index) = memchr::memchr(b'/', path) {
                prefetcher.add_key(&path[..slash_index]);
                key_filter.prefetch_nested(&path[..=slash_index]);
                key_filter.prefetch_nested(path);
            }
        }
    }

    /// Calls `on_result` with the link that matches `path`, or suspends the request until more is
    /// known. After an error, respond or call [`Self::confirm_miss`].
    #[inline]
    #[expect(clippy::result_large_err, reason = "a box would allocate")]
    pub fn lookup_or_suspend<'e>(
        &mut self,
        domain: &Domain,
        path: LookupPath,
        mut context: RequestContext<'e, LookupProgress>,
        on_result: impl FnOnce(&LinkMatch, RequestContext<LookupProgress>) -> Handled,
    ) -> Result<Handled, UnconfirmedMiss<'e>> {
        let progress = context.take_resume_value();
        if progress.is_none()
            && domain.host().is_none()
            && let Some(link_match) = self.lookup_fast_path(path.path, context.now_ms())
        {
            return Ok(on_result(&link_match, context));
        }
        self.lookup_slow_path(domain, path, progress, context, on_result)
    }

    /// Suspends the request until the absence of a link is certain. If it is already, calls
    /// `on_result` with [`CacheRecord::Absent`].
    pub fn confirm_miss(
        &mut self,
        domain: &Domain,
        path: &str,
        UnconfirmedMiss { context, search }: UnconfirmedMiss,
        on_result: impl FnOnce(&LinkMatch, RequestContext<LookupProgress>) -> Handled,
    ) -> Handled {
        let (progress, ruled_out_at) = (search.progress, Some(search.event_count));
        let needs_barrier = || SearchOutcome::NeedsBarrier { ruled_out_at };
        if progress.has_passed_barrier {
            return on_result(&LinkMatch::new_absent(progress.get_source()), context);
        }
        // Redis may have a link that was created while this node could not read the log.
        let may_be_in_redis = progress.resolved.is_none()
            && !self.resolver.tiers().follower.is_current(context.now_ms());
        if search.has_candidates && !may_be_in_redis {
            return self.suspend_request(needs_barrier(), &progress, context);
        }
        let choose_step = |candidate: Candidate| match may_be_in_redis {
            true => ControlFlow::Break(SearchOutcome::from_uncached(candidate)),
            false => ControlFlow::Break(needs_barrier()),
        };
        match self
            .candidates
            .for_each_candidate(domain, path, choose_step)
        {
            ControlFlow::Break(outcome) => self.suspend_request(outcome, &progress, context),
            // A path without candidates is not a valid code, but before the first read of the log it
            // may match a map that has not been loaded.
            _ if !self.resolver.tiers().follower.has_started() => {
                self.suspend_request(needs_barrier(), &progress, context)
            }
            _ => on_result(&LinkMatch::new_absent(ResponseSource::Lru), context),
        }
    }

    pub fn end_iteration(&mut self) {
        self.resolver
            .submit_misses(std::mem::take(&mut self.misses));
        self.resolver
            .submit_to_read_barrier(std::mem::take(&mut self.barrier_waiters));
    }

    /// Looks up `path` on the default domain with a single LRU read, or returns `None` if that is
    /// inconclusive. The cache contains only valid codes, so a hit needs no decoding or validation.
    #[inline]
    fn lookup_fast_path<'a>(&'a mut self, path: &'a str, now: Millis) -> Option<LinkMatch<'a>> {
        let mut has_nested_codes = |segment: &str| {
            (self.key_filter.get_snapshot()).may_contain_nested(&path[..=segment.len()])
        };
        let (code, path_suffix) = match KeyCandidates::split_first_segment(path) {
            Some((code, path_suffix)) if !has_nested_codes(code) => (code, Some(path_suffix)),
            _ => (path, None),
        };
        if LinkKey::contains_separator(code) {
            return None;
        }
        let record = CacheRecord::decode(self.cache_reader.get_link(code.as_bytes())?)?;
        LinkMatch::from_record(record, code, path_suffix, ResponseSource::Lru)
            .filter(|_| path_suffix.is_none() || self.resolver.tiers().may_skip_barrier(code, now))
    }

    #[inline(never)]
    #[expect(clippy::result_large_err, reason = "a box would allocate")]
    fn lookup_slow_path<'e>(
        &mut self,
        domain: &Domain,
        path: LookupPath,
        progress: Option<LookupProgress>,
        context: RequestContext<'e, LookupProgress>,
        on_result: impl FnOnce(&LinkMatch, RequestContext<LookupProgress>) -> Handled,
    ) -> Result<Handled, UnconfirmedMiss<'e>> {
        let (now, progress) = (context.now_ms(), progress.unwrap_or_default());
        let event_count = self.resolver.tiers().follower.event_count();
        let to_miss = |context, progress, has_candidates| UnconfirmedMiss {
            context,
            search: FailedSearch {
                progress,
                event_count,
                has_candidates,
            },
        };
        if progress.is_miss_confirmed {
            return Err(to_miss(context, progress, true));
        }
        let mut pending = Some((on_result, context));
        let outcome = self.search_candidates(domain, path, &progress, now, |link_match| {
            let (on_result, context) = pending.take().expect("a search ends at its first match");
            on_result(link_match, context)
        });
        match (outcome, pending) {
            (SearchOutcome::Handled(handled), _) => Ok(handled),
            (_, None) => unreachable!("only a match consumes the request context"),
            (SearchOutcome::RuledOut { has_candidates }, Some((_, context))) => {
                Err(to_miss(context, progress, has_candidates))
            }
            (outcome, Some((_, context))) => Ok(self.suspend_request(outcome, &progress, context)),
        }
    }

    /// Tries each candidate key, starting at the one that `progress` has resolved.
    fn search_candidates(
        &mut self,
        domain: &Domain,
        lookup_path: LookupPath,
        progress: &LookupProgress,
        now: Millis,
        mut on_match: impl FnMut(&LinkMatch) -> Handled,
    ) -> SearchOutcome {
        let (tiers, key_filter) = (self.resolver.tiers(), self.key_filter.get_snapshot());
        let mut has_candidates = false;
        let mut try_candidate = |candidate: Candidate, is_preview| {
            has_candidates = true;
            let Candidate {
                key,
                rank,
                path_suffix,
            } = candidate;
            let is_exempt = rank == 0 || progress.has_passed_barrier;
            let record = match &progress.resolved {
                Some(resolved) if rank < resolved.rank => return ControlFlow::Continue(()),
                Some(resolved) if rank == resolved.rank => CacheRecord::decode(&resolved.record),
                // Only the first key's LRU entry has been prefetched, so the filter is the cheaper test.
                _ if rank > 0 && !key_filter.may_contain_key(key) => {
                    return ControlFlow::Continue(());
                }
                _ => get_cached_record(&mut self.cache_reader, tiers, key, now),
            };
            let outcome = match record {
                Some(record) => {
                    match LinkMatch::from_record(record, key, path_suffix, progress.get_source()) {
                        None => return ControlFlow::Continue(()),
                        Some(link_match) if is_exempt || tiers.may_skip_barrier(key, now) => {
                            SearchOutcome::Handled(on_match(&LinkMatch {
                                is_preview,
                                ..link_match
                            }))
                        }
                        Some(_) => SearchOutcome::NeedsBarrier { ruled_out_at: None },
                    }
                }
                None if !key_filter.may_contain_key(key) => return ControlFlow::Continue(()),
                // While the log cannot be read, a barrier would fail where Redis may succeed.
                None if is_exempt || !tiers.follower.is_current(now) => {
                    SearchOutcome::from_uncached(candidate)
                }
                None => SearchOutcome::NeedsBarrier { ruled_out_at: None },
            };
            ControlFlow::Break(outcome)
        };
        let mut next_rank = 0;
        let mut run_pass = |path: &str, pass| {
            let (first_rank, is_preview) = (next_rank, pass == SearchPass::Preview);
            next_rank += RANKS_PER_PASS;
            let path = match is_preview {
                true => &path[..path.len() - lookup_path.preview_suffix_length],
                false => path,
            };
            // One test of an unescaped first segment rules out every nested code of the path.
            let may_have_nested_codes =
                KeyCandidates::split_first_segment(path).is_none_or(|(segment, _)| {
                    segment.contains('%') || key_filter.may_contain_nested(&path[..=segment.len()])
                });
            let may_exist =
                |code: &str| may_have_nested_codes && key_filter.may_contain_nested(code);
            (self.candidates)
                .for_each_candidate_filtered(domain, path, may_exist, |candidate| {
                    let rank = first_rank + candidate.rank;
                    match pass == SearchPass::All
                        || (pass == SearchPass::Prefix) == candidate.path_suffix.is_some()
                    {
                        true => try_candidate(Candidate { rank, ..candidate }, is_preview),
                        false => ControlFlow::Continue(()),
                    }
                })
                .break_value()
        };
        let passes: &[_] = match lookup_path.preview_suffix_length {
            0 => &[SearchPass::All],
            _ => &[SearchPass::Exact, SearchPass::Preview, SearchPass::Prefix],
        };
        (std::iter::once(lookup_path.path).chain(lookup_path.fallback))
            .find_map(|path| passes.iter().find_map(|&pass| run_pass(path, pass)))
            .unwrap_or(SearchOutcome::RuledOut { has_candidates })
    }

    fn suspend_request(
        &mut self,
        outcome: SearchOutcome,
        progress: &LookupProgress,
        context: RequestContext<LookupProgress>,
    ) -> Handled {
        let (resumer, handled) = context.suspend_request(RESPONSE_TIMEOUT);
        match outcome {
            // No record can be validated yet. Dropping `resumer` responds with 503.
            _ if !self.resolver.tiers().follower.has_started() => {}
            SearchOutcome::NeedsRecord { key, rank } => {
                let waiter = Waiter {
                    rank,
                    has_passed_barrier: progress.has_passed_barrier,
                    resumer,
                };
                self.misses.push(CacheMiss { key, waiter });
            }
            SearchOutcome::NeedsBarrier { ruled_out_at } => {
                self.barrier_waiters.push(BarrierWaiter {
                    ruled_out_at,
                    resumer,
                })
            }
            SearchOutcome::Handled(_) | SearchOutcome::RuledOut { .. } => {
                unreachable!("these outcomes need no wait")
            }
        }
        handled
    }
}

/// Returns the LRU's record for `key`, unless it is a negative entry that is no longer valid.
#[inline]
fn get_cached_record<'a>(
    reader: &'a mut CacheReader,
    tiers: &StorageTiers,
    key: &str,
    now: Millis,
) -> Option<CacheRecord<'a>> {
    match CacheRecord::decode(reader.get(key.as_bytes())?)? {
        CacheRecord::Absent { expires_at } if !tiers.is_negative_entry_valid(expires_at, now) => {
            None
        }
        record => Some(record),
    }
}
