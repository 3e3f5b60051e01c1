//! Finds the first matching template or regular expression, without trying them one by one.
//!
//! One trie has the templates, and the regular expressions under their literal prefixes. The
//! expressions that share a prefix form a bucket, and a large bucket is searched as a set.

use std::ops::Range;

use foldhash::HashMap;
use regex_syntax::hir::Hir;

use super::case_fold::fold_case;
use super::expression::{get_literal_prefix, parse_source};
use super::limits::MAX_REGEXES;
use super::record::{Record, SourceKind, TemplatePart};
use super::regex_engine::{CompiledRegex, RegexBuffers, RegexSet};
use super::rule_groups::{GroupId, RuleGroups, Search, Selection};
use super::trie::{NodeId, ROOT, Trie, get_segment_length};
use super::{RuleError, RuleList};

/// A bucket of at most this many expressions has no set.
const MAX_SEQUENTIAL_REGEXES: usize = 2;

/// The patterns at one trie node.
#[derive(Default)]
struct NodePatterns {
    /// The templates that end here.
    complete: Option<GroupId>,
    /// The templates whose splat starts here.
    splat: Option<GroupId>,
    bucket_index: Option<u32>,
}

struct Bucket {
    first_rule: u32,
    regex_indexes: Vec<usize>,
    set: Option<Box<RegexSet>>,
}

#[derive(Default)]
pub struct PatternBuffers {
    folded_path: Vec<u8>,
    stack: Vec<(NodeId, usize)>,
    template_groups: Vec<GroupId>,
    bucket_indexes: Vec<u32>,
    regex: RegexBuffers,
    /// The range in the normalized path of each capture of the winning rule.
    pub captures: Vec<Range<usize>>,
}

pub struct PatternIndex {
    trie: Trie<NodePatterns>,
    buckets: Vec<Bucket>,
    /// Ordered by the first rule of the group.
    regexes: Vec<(CompiledRegex, GroupId)>,
    /// `u32::MAX` if the map has no pattern.
    first_rule: u32,
}

impl PatternIndex {
    pub fn build(rules: &RuleList, groups: &mut RuleGroups) -> Result<Self, RuleError> {
        let mut index = Self {
            trie: Trie::new(),
            buckets: Vec::new(),
            regexes: Vec::new(),
            first_rule: u32::MAX,
        };
        let mut templates = HashMap::<_, Vec<u32>>::default();
        let mut regexes = HashMap::<_, Vec<u32>>::default();
        for (rule_index, record) in rules.iter_records() {
            match record.kind() {
                SourceKind::Exact => continue,
                SourceKind::Template => {
                    templates.entry(index.insert_template(&record)).or_default()
                }
                SourceKind::Regex => regexes
                    .entry((record.path, record.ignores_case()))
                    .or_default(),
            }
            .push(rule_index);
            index.first_rule = index.first_rule.min(rule_index);
        }
        for ((node_id, has_splat), rule_indexes) in templates {
            let patterns = index.trie.get_value_mut(node_id);
            let group = if has_splat {
                &mut patterns.splat
            } else {
                &mut patterns.complete
            };
            *group = Some(groups.add_group(rules, &rule_indexes));
        }
        let mut regexes: Vec<_> = regexes.into_values().collect();
        regexes.sort_unstable();
        index.insert_regexes(rules, groups, &regexes)?;
        Ok(index)
    }

    /// Returns the template's last node, and whether a splat starts there.
    fn insert_template(&mut self, record: &Record) -> (NodeId, bool) {
        let mut folded = Vec::new();
        record
            .iter_template_parts()
            .fold((ROOT, false), |(node_id, _), part| match part {
                TemplatePart::Literal(literal) => {
                    fold_case(literal, &mut folded);
                    (self.trie.insert_literal(node_id, &folded), false)
                }
                TemplatePart::Placeholder(_) => (self.trie.insert_placeholder(node_id), false),
                TemplatePart::Splat => (node_id, true),
            })
    }

    /// Each element of `regexes` has the indexes of the rules that share one expression.
    fn insert_regexes(
        &mut self,
        rules: &RuleList,
        groups: &mut RuleGroups,
        regexes: &[Vec<u32>],
    ) -> Result<(), RuleError> {
        let mut expressions = Vec::new();
        for (regex_index, rule_indexes) in regexes.iter().enumerate() {
            let first_rule = rule_indexes[0];
            let hir = parse_source(&rules.get_record(first_rule))?;
            let node_id = self
                .trie
                .insert_literal(ROOT, get_literal_prefix(&hir).as_bytes());
            let bucket_index = self
                .trie
                .get_value_mut(node_id)
                .bucket_index
                .get_or_insert_with(|| {
                    self.buckets.push(Bucket {
                        first_rule,
                        regex_indexes: Vec::new(),
                        set: None,
                    });
                    self.buckets.len() as u32 - 1
                });
            self.buckets[*bucket_index as usize]
                .regex_indexes
                .push(regex_index);
            self.regexes.push((
                CompiledRegex::compile(&hir)?,
                groups.add_group(rules, rule_indexes),
            ));
            expressions.push(hir);
        }
        for bucket in &mut self.buckets {
            if bucket.regex_indexes.len() > MAX_SEQUENTIAL_REGEXES {
                let members: Vec<&Hir> = bucket
                    .regex_indexes
                    .iter()
                    .map(|&index| &expressions[index])
                    .collect();
                bucket.set = Some(Box::new(RegexSet::compile(&members)?));
            }
        }
        Ok(())
    }

    /// Stores in `buffers` the patterns that may match the normalized `path` in any letter case.
    /// Returns whether there are any.
    pub fn collect_candidates(&self, path: &[u8], buffers: &mut PatternBuffers) -> bool {
        buffers.template_groups.clear();
        buffers.bucket_indexes.clear();
        if self.first_rule == u32::MAX {
            return false;
        }
        fold_case(path, &mut buffers.folded_path);
        self.trie.walk_path(
            &buffers.folded_path,
            &mut buffers.stack,
            |patterns, is_complete| {
                if let Some(group_id) = patterns.splat {
                    buffers.template_groups.push(group_id);
                }
                if is_complete && let Some(group_id) = patterns.complete {
                    buffers.template_groups.push(group_id);
                }
                if let Some(bucket_index) = patterns.bucket_index {
                    buffers.bucket_indexes.push(bucket_index);
                }
            },
        );
        !(buffers.template_groups.is_empty() && buffers.bucket_indexes.is_empty())
    }

    /// Matches the collected candidates whose first matching rule precedes `rule_limit`, and stores
    /// the winner's captures in `buffers`. Regular expressions are tried only if `includes_regexes`.
    pub fn select_rule(
        &self,
        groups: &RuleGroups,
        search: &mut Search,
        path: &[u8],
        includes_regexes: bool,
        mut rule_limit: u32,
        buffers: &mut PatternBuffers,
    ) -> Option<Selection> {
        let matches_path = |record: &Record, ignores_case: bool| {
            ignores_case || match_template(record, path, |_| ())
        };
        let mut template_winner = None;
        for &group_id in &buffers.template_groups {
            if groups.get_first_rule(group_id) < rule_limit
                && let Some(selection) = groups.select_rule(group_id, search, matches_path)
                && selection.first_rule < rule_limit
            {
                rule_limit = selection.first_rule;
                template_winner = Some(selection);
            }
        }
        let mut regex_winner = None;
        if includes_regexes && !buffers.bucket_indexes.is_empty() {
            for regex_index in self.find_regex_candidates(path, rule_limit, &buffers.bucket_indexes)
            {
                let (regex, group_id) = &self.regexes[regex_index];
                if groups.get_first_rule(*group_id) >= rule_limit {
                    break;
                }
                if let Some(selection) = groups.select_rule(*group_id, search, |_, _| true)
                    && selection.first_rule < rule_limit
                    && regex.find_captures(path, &mut buffers.regex, &mut buffers.captures)
                {
                    rule_limit = selection.first_rule;
                    regex_winner = Some(selection);
                }
            }
        }
        regex_winner.or_else(|| {
            let record = search.rules.get_record(template_winner?.best_rule);
            buffers.captures.clear();
            buffers.captures.push(0..path.len());
            if !record.has_literal_target() {
                match_template(&record, path, |range| buffers.captures.push(range));
            }
            template_winner
        })
    }

    /// Returns `false` only if no pattern before `rule_index` can match a request that the exact
    /// rule `record` matches strictly.
    pub fn may_shadow_rule(
        &self,
        groups: &RuleGroups,
        record: &Record,
        rule_index: u32,
        buffers: &mut PatternBuffers,
    ) -> bool {
        if rule_index < self.first_rule || !self.collect_candidates(record.path, buffers) {
            return false;
        }
        let is_earlier = |group_id: &GroupId| groups.get_first_rule(*group_id) < rule_index;
        if buffers.template_groups.iter().any(is_earlier) {
            return true;
        }
        if record.ignores_case() {
            // An expression may match the path in another letter case.
            let mut buckets = buffers
                .bucket_indexes
                .iter()
                .map(|&index| &self.buckets[index as usize]);
            return buckets.any(|bucket| bucket.first_rule < rule_index);
        }
        (self.find_regex_candidates(record.path, rule_index, &buffers.bucket_indexes))
            .map(|regex_index| &self.regexes[regex_index])
            .take_while(|(_, group_id)| is_earlier(group_id))
            .any(|(regex, _)| {
                regex.find_captures(record.path, &mut buffers.regex, &mut buffers.captures)
            })
    }

    fn find_regex_candidates(
        &self,
        path: &[u8],
        rule_limit: u32,
        bucket_indexes: &[u32],
    ) -> RegexIndexSet {
        let mut candidates = RegexIndexSet::default();
        for bucket in bucket_indexes
            .iter()
            .map(|&index| &self.buckets[index as usize])
        {
            match &bucket.set {
                _ if bucket.first_rule >= rule_limit => {}
                Some(set) => set
                    .find_candidates(path, |index| candidates.insert(bucket.regex_indexes[index])),
                None => bucket
                    .regex_indexes
                    .iter()
                    .for_each(|&index| candidates.insert(index)),
            }
        }
        candidates
    }
}

/// Reports the captures of a template that the trie matched to `path`. Returns whether the letter
/// case of its literals matches too.
#[inline]
fn match_template(record: &Record, path: &[u8], mut on_capture: impl FnMut(Range<usize>)) -> bool {
    let mut offset = 0;
    let mut has_same_case = true;
    for part in record.iter_template_parts() {
        let rest = &path[offset..];
        let length = match part {
            TemplatePart::Literal(literal) => {
                has_same_case &= rest.starts_with(literal);
                offset += literal.len();
                continue;
            }
            TemplatePart::Placeholder(_) => get_segment_length(rest),
            TemplatePart::Splat => rest.len(),
        };
        on_capture(offset..offset + length);
        offset += length;
    }
    has_same_case
}

/// A two-level bit set of indexes below [`MAX_REGEXES`], which yields them in ascending order.
#[derive(Default)]
struct RegexIndexSet {
    /// Bit `i` is set if `words[i]` is not zero.
    occupied_words: u32,
    words: [u64; MAX_REGEXES.div_ceil(64)],
}

const _: () = assert!(MAX_REGEXES <= 32 * 64);

impl RegexIndexSet {
    fn insert(&mut self, index: usize) {
        self.occupied_words |= 1 << (index / 64);
        self.words[index / 64] |= 1 << (index % 64);
    }
}

impl Iterator for RegexIndexSet {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        let word_index = self.occupied_words.trailing_zeros() as usize;
        let word = self.words.get_mut(word_index)?;
        let bit_index = word.trailing_zeros() as usize;
        *word &= *word - 1;
        if *word == 0 {
            self.occupied_words &= self.occupied_words - 1;
        }
        Some(word_index * 64 + bit_index)
    }
}
