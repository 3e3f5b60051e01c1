//! Runs regular expressions in linear time: one with its captures, or a set without them.
//!
//! A single expression has no state of its own, so a thread's scratch space does not grow with the
//! number of expressions. A set is a lazy DFA with one bounded cache per thread.

use std::ops::Range;

use regex_automata::dfa::onepass;
use regex_automata::hybrid::dfa as lazy;
use regex_automata::nfa::thompson::backtrack::{self, BoundedBacktracker};
use regex_automata::nfa::thompson::pikevm::{self, PikeVM};
use regex_automata::nfa::thompson::{self, WhichCaptures};
use regex_automata::util::pool::Pool;
use regex_automata::util::primitives::NonMaxUsize;
use regex_automata::{Anchored, Input, MatchKind};
use regex_syntax::hir::Hir;

use super::RuleError;
use super::expression::{compile_nfa, to_rule_error};

/// An expression whose one-pass DFA would be larger uses the bounded backtracker.
const MAX_ONE_PASS_BYTES: usize = 32 << 10;
/// The capacity of a set's cache, relative to the size of its NFA.
const SET_CACHE_FACTOR: usize = 8;
const MIN_SET_CACHE_BYTES: usize = 64 << 10;
const MAX_SET_CACHE_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct RegexBuffers {
    slots: Vec<Option<NonMaxUsize>>,
    one_pass: Option<onepass::Cache>,
    backtracker: Option<backtrack::Cache>,
    pike_vm: Option<pikevm::Cache>,
}

pub struct CompiledRegex {
    one_pass: Option<Box<onepass::DFA>>,
    backtracker: BoundedBacktracker,
    /// For a path that is too long for the backtracker's memory limit.
    pike_vm: PikeVM,
}

impl CompiledRegex {
    pub fn compile(hir: &Hir) -> Result<Self, RuleError> {
        let nfa = compile_nfa(hir)?;
        let build_one_pass = || {
            let config = onepass::Config::new().size_limit(Some(MAX_ONE_PASS_BYTES));
            onepass::Builder::new()
                .configure(config)
                .build_from_nfa(nfa.clone())
                .ok()
                .map(Box::new)
        };
        Ok(Self {
            one_pass: nfa
                .is_always_start_anchored()
                .then(build_one_pass)
                .flatten(),
            backtracker: BoundedBacktracker::new_from_nfa(nfa.clone()).map_err(to_rule_error)?,
            pike_vm: PikeVM::new_from_nfa(nfa).map_err(to_rule_error)?,
        })
    }

    /// Returns whether the expression matches `path`. Only then does it replace `captures` with the
    /// range of each group, which is empty if the group did not participate.
    pub fn find_captures(
        &self,
        path: &[u8],
        buffers: &mut RegexBuffers,
        captures: &mut Vec<Range<usize>>,
    ) -> bool {
        let slots = &mut buffers.slots;
        slots.clear();
        slots.resize(self.pike_vm.get_nfa().group_info().slot_len(), None);
        let input = Input::new(path);
        let result = if let Some(dfa) = &self.one_pass {
            let cache = buffers.one_pass.get_or_insert_with(|| dfa.create_cache());
            cache.reset(dfa);
            dfa.try_search_slots(cache, &input.clone().anchored(Anchored::Yes), slots)
        } else {
            let cache = buffers
                .backtracker
                .get_or_insert_with(|| self.backtracker.create_cache());
            cache.reset(&self.backtracker);
            self.backtracker.try_search_slots(cache, &input, slots)
        };
        let pattern = result.unwrap_or_else(|_| {
            let cache = buffers
                .pike_vm
                .get_or_insert_with(|| self.pike_vm.create_cache());
            cache.reset(&self.pike_vm);
            self.pike_vm.search_slots(cache, &input, slots)
        });
        if pattern.is_some() {
            captures.clear();
            captures.extend(slots.as_chunks().0.iter().map(|group| match group {
                [Some(start), Some(end)] => start.get()..end.get(),
                _ => 0..0,
            }));
        }
        pattern.is_some()
    }
}

pub struct RegexSet {
    dfa: lazy::DFA,
    caches: Pool<lazy::Cache, Box<dyn Fn() -> lazy::Cache + Send + Sync>>,
}

impl RegexSet {
    pub fn compile(expressions: &[&Hir]) -> Result<Self, RuleError> {
        let nfa_config = thompson::Config::new()
            .utf8(false)
            .which_captures(WhichCaptures::None);
        let nfa = (thompson::Compiler::new().configure(nfa_config))
            .build_many_from_hir(expressions)
            .map_err(to_rule_error)?;
        let cache_bytes = nfa.memory_usage() * SET_CACHE_FACTOR;
        let config = lazy::Config::new()
            .match_kind(MatchKind::All)
            .unicode_word_boundary(true)
            .cache_capacity(cache_bytes.clamp(MIN_SET_CACHE_BYTES, MAX_SET_CACHE_BYTES))
            .skip_cache_capacity_check(true);
        let dfa = lazy::Builder::new()
            .configure(config)
            .build_from_nfa(nfa)
            .map_err(to_rule_error)?;
        let pool_dfa = dfa.clone();
        Ok(Self {
            dfa,
            caches: Pool::new(Box::new(move || pool_dfa.create_cache())),
        })
    }

    /// Calls `visit`, possibly repeatedly, with the index of each expression that may match `path`.
    pub fn find_candidates(&self, path: &[u8], mut visit: impl FnMut(usize)) {
        let mut cache = self.caches.get();
        let input = Input::new(path);
        let mut state = lazy::OverlappingState::start();
        while self
            .dfa
            .try_search_overlapping_fwd(&mut cache, &input, &mut state)
            .is_ok()
        {
            match state.get_match() {
                Some(found) => visit(found.pattern().as_usize()),
                None => return,
            }
        }
        // A DFA cannot evaluate a Unicode word boundary next to a non-ASCII byte.
        (0..self.dfa.pattern_len()).for_each(visit);
    }
}
