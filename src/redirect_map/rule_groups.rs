//! Groups of rules that have the same source path, and the choice among them by host and query.
//!
//! A large group is indexed by one query condition of each rule, so a million rules such as
//! `/index.php?id=7` cost one hash lookup per request parameter.

use std::cmp::Reverse;
use std::hash::{BuildHasher, Hasher};
use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::RuleList;
use super::record::Record;
use super::request::{MapRequest, Parameters};

/// A group of at most this many rules is scanned.
const MAX_UNINDEXED_RULES: usize = 4;

pub type GroupId = u32;

struct Group {
    first_rule: u32,
    /// The range in `members` of the rules that are not in `members_by_condition`.
    unindexed: Range<u32>,
    is_indexed: bool,
    has_conditions: bool,
}

/// The result of matching one group.
#[derive(Clone, Copy)]
pub struct Selection {
    /// The group's first matching rule, which ranks it against other groups.
    pub first_rule: u32,
    /// The first of the matching rules that have the most query conditions.
    pub best_rule: u32,
}

#[derive(Default)]
pub struct RuleGroups {
    groups: Vec<Group>,
    /// Rule indexes.
    members: Vec<u32>,
    /// Maps a group and the hash of a condition to a range in `members`.
    members_by_condition: HashMap<(GroupId, u32), Range<u32>>,
}

impl RuleGroups {
    /// `rule_indexes` is ascending and not empty.
    pub fn add_group(&mut self, rules: &RuleList, rule_indexes: &[u32]) -> GroupId {
        let group_id = self.groups.len() as GroupId;
        let mut group = Group {
            first_rule: rule_indexes[0],
            unindexed: 0..0,
            is_indexed: false,
            has_conditions: rule_indexes
                .iter()
                .any(|&index| !rules.get_record(index).query.is_empty()),
        };
        let mut keyed_rules = self.choose_keys(rules, rule_indexes);
        keyed_rules.sort_unstable();
        for run in keyed_rules.chunk_by(|left, right| left.0 == right.0) {
            let start = self.members.len() as u32;
            // A repeated source never wins, and would lengthen the scan.
            let mut sources = HashSet::default();
            self.members
                .extend(run.iter().map(|&(_, index)| index).filter(|&index| {
                    run.len() == 1 || sources.insert(rules.get_record(index).get_source_key())
                }));
            let range = start..self.members.len() as u32;
            match run[0].0 {
                None => group.unindexed = range,
                Some(hash) => {
                    group.is_indexed = true;
                    self.members_by_condition.insert((group_id, hash), range);
                }
            }
        }
        self.groups.push(group);
        group_id
    }

    /// Pairs each rule with the hash of its rarest literal condition, if it is to be indexed.
    fn choose_keys(&self, rules: &RuleList, rule_indexes: &[u32]) -> Vec<(Option<u32>, u32)> {
        if rule_indexes.len() <= MAX_UNINDEXED_RULES {
            return rule_indexes.iter().map(|&index| (None, index)).collect();
        }
        let iter_hashes = |index: u32| {
            (rules.get_record(index).iter_conditions())
                .filter(|condition| !condition.is_capture)
                .map(|condition| self.hash_parameter(condition.name, condition.text))
        };
        let mut frequencies = HashMap::<u32, u32>::default();
        if rule_indexes
            .iter()
            .any(|&index| iter_hashes(index).nth(1).is_some())
        {
            for hash in rule_indexes.iter().flat_map(|&index| iter_hashes(index)) {
                *frequencies.entry(hash).or_default() += 1;
            }
        }
        let choose_key = |index| iter_hashes(index).min_by_key(|hash| frequencies.get(hash));
        rule_indexes
            .iter()
            .map(|&index| (choose_key(index), index))
            .collect()
    }

    /// Ignores the case of ASCII letters.
    fn hash_parameter(&self, name: &[u8], value: &[u8]) -> u32 {
        let mut hasher = self.members_by_condition.hasher().build_hasher();
        for byte in name.iter().chain(b"=").chain(value) {
            hasher.write_u8(byte.to_ascii_lowercase());
        }
        hasher.finish() as u32
    }

    pub fn get_first_rule(&self, group_id: GroupId) -> u32 {
        self.groups[group_id as usize].first_rule
    }

    /// Matches a group. `matches_path` receives a rule, and whether its case is to be ignored.
    pub fn select_rule(
        &self,
        group_id: GroupId,
        search: &mut Search,
        matches_path: impl Fn(&Record, bool) -> bool,
    ) -> Option<Selection> {
        let group = &self.groups[group_id as usize];
        if group.has_conditions {
            search.parameters.parse_once(search.request.query);
        }
        let search = &*search;
        let mut first_rule = u32::MAX;
        let mut best = None;
        let mut scan_members = |range: &Range<u32>| {
            for &index in &self.members[range.start as usize..range.end as usize] {
                let record = search.rules.get_record(index);
                if search.matches_record(&record, &matches_path) {
                    first_rule = first_rule.min(index);
                    best = best.max(Some((record.iter_conditions().count(), Reverse(index))));
                }
            }
        };
        scan_members(&group.unindexed);
        if group.is_indexed {
            (search.parameters.iter())
                .map(|(name, value)| (group_id, self.hash_parameter(name, value)))
                .filter_map(|key| self.members_by_condition.get(&key))
                .for_each(scan_members);
        }
        best.map(|(_, Reverse(best_rule))| Selection {
            first_rule,
            best_rule,
        })
    }
}

/// One pass over a map's rules for one request.
pub struct Search<'a> {
    pub rules: &'a RuleList,
    pub request: &'a MapRequest<'a>,
    pub parameters: &'a mut Parameters,
    /// Whether this pass ignores letter case for every rule.
    pub ignores_case: bool,
}

impl Search<'_> {
    /// The parameters must be parsed if `record` has query conditions.
    #[inline]
    pub fn matches_record(
        &self,
        record: &Record,
        matches_path: impl Fn(&Record, bool) -> bool,
    ) -> bool {
        let ignores_case = self.ignores_case || record.ignores_case();
        self.request.matches_host(record)
            && matches_path(record, ignores_case)
            && (record.query.is_empty()
                || self.parameters.satisfies_conditions(record, ignores_case))
    }
}
