//! An ordered list of rules in one buffer: the stored format of a map, and the matcher's arena.
//!
//! The buffer is a signature with a version, followed by one record per rule. Every record is
//! valid, and the list is within the limits of a map.

use std::fmt;

use foldhash::HashSet;

use super::expression::{compile_nfa, parse_source};
use super::limits::{MAX_MAP_BYTES, MAX_PATTERNS, MAX_REGEXES, MAX_RULES, MAX_TOTAL_REGEX_BYTES};
use super::record::{Record, SourceKind, TemplatePart, write_record};
use super::target::TargetValidator;
use super::{Rule, RuleError};

/// The last byte is the format's version.
const SIGNATURE: &[u8] = b"carommap\x01";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the stored redirect map is damaged, or was written by a newer carom")]
pub struct DecodeError;

#[derive(Clone)]
pub struct RuleList {
    bytes: Vec<u8>,
    /// The offset in `bytes` of each rule's record.
    offsets: Vec<u32>,
    validator: Validator,
}

impl RuleList {
    pub fn new() -> Self {
        Self {
            bytes: SIGNATURE.to_vec(),
            offsets: Vec::new(),
            validator: Validator::default(),
        }
    }

    /// Validates the output of [`Self::as_bytes`]. A `Vec` is not copied.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self, DecodeError> {
        let bytes = bytes.into();
        let mut rest = bytes.strip_prefix(SIGNATURE).ok_or(DecodeError)?;
        let mut offsets = Vec::new();
        let mut validator = Validator::default();
        while !rest.is_empty() {
            offsets.push((bytes.len() - rest.len()) as u32);
            let record = Record::read(&mut rest).ok_or(DecodeError)?;
            validator
                .admit_record(record, bytes.len())
                .map_err(|_| DecodeError)?;
        }
        Ok(Self {
            bytes,
            offsets,
            validator,
        })
    }

    /// Normalizes, validates and appends `rule`. After an error, the list is unchanged. The target
    /// of a 404 or 410 rule is ignored.
    pub fn push(&mut self, rule: &Rule) -> Result<(), RuleError> {
        let offset = self.bytes.len();
        let result = write_record(rule, &mut self.bytes).and_then(|()| {
            let record = Record::read(&mut &self.bytes[offset..]).expect("the record is complete");
            self.validator.admit_record(record, self.bytes.len())
        });
        match result {
            Ok(()) => self.offsets.push(offset as u32),
            Err(_) => self.bytes.truncate(offset),
        }
        result
    }

    /// Returns a copy without the rules on `lines`.
    pub fn omit_lines(&self, lines: &HashSet<u32>) -> Self {
        let mut bytes = SIGNATURE.to_vec();
        for (index, record) in self.iter_records() {
            if !lines.contains(&record.line()) {
                let end = (self.offsets.get(index as usize + 1))
                    .map_or(self.bytes.len(), |&end| end as usize);
                bytes.extend_from_slice(&self.bytes[self.get_offset(index)..end]);
            }
        }
        Self::from_bytes(bytes).expect("a subset of valid records is valid")
    }

    /// Whether any exact rule ignores letter case.
    pub fn has_case_insensitive_path(&self) -> bool {
        (self.iter_records())
            .any(|(_, record)| record.ignores_case() && record.kind() == SourceKind::Exact)
    }

    pub fn len(&self) -> usize {
        self.offsets.len()
    }

    pub fn is_empty(&self) -> bool {
        self.offsets.is_empty()
    }

    /// The number of rules whose source is a template or a regular expression.
    pub fn pattern_count(&self) -> usize {
        self.validator.pattern_count
    }

    pub fn get(&self, index: usize) -> Option<Rule<'_>> {
        (index < self.len()).then(|| self.get_record(index as u32).to_rule())
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Rule<'_>> + DoubleEndedIterator {
        (0..self.len() as u32).map(|index| self.get_record(index).to_rule())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(super) fn shrink_to_fit(&mut self) {
        self.bytes.shrink_to_fit();
        self.offsets.shrink_to_fit();
    }

    /// Yields each rule's index and record.
    pub(super) fn iter_records(&self) -> impl Iterator<Item = (u32, Record<'_>)> {
        (0..self.len() as u32).map(|index| (index, self.get_record(index)))
    }

    #[inline]
    pub(super) fn get_record(&self, index: u32) -> Record<'_> {
        self.get_record_at(self.get_offset(index))
    }

    #[inline]
    pub(super) fn get_offset(&self, index: u32) -> usize {
        self.offsets[index as usize] as usize
    }

    #[inline]
    pub(super) fn get_record_at(&self, offset: usize) -> Record<'_> {
        Record::read(&mut &self.bytes[offset..]).expect("a record starts at the offset")
    }
}

impl Default for RuleList {
    fn default() -> Self {
        Self::new()
    }
}

/// Equal lists have equal line numbers too.
impl PartialEq for RuleList {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

impl Eq for RuleList {}

impl fmt::Debug for RuleList {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.iter()).finish()
    }
}

/// Validates records, and counts the valid ones against the limits of a map.
#[derive(Clone, Default)]
struct Validator {
    rule_count: usize,
    pattern_count: usize,
    regex_count: usize,
    regex_bytes: usize,
    targets: TargetValidator,
}

impl Validator {
    /// `map_bytes` is the size of the list including `record`.
    fn admit_record(&mut self, record: Record, map_bytes: usize) -> Result<(), RuleError> {
        let is_pattern = record.kind() != SourceKind::Exact;
        let is_regex = record.kind() == SourceKind::Regex;
        if map_bytes > MAX_MAP_BYTES {
            return Err(RuleError::MapTooLarge);
        } else if self.rule_count == MAX_RULES {
            return Err(RuleError::TooManyRules);
        } else if is_pattern && self.pattern_count == MAX_PATTERNS {
            return Err(RuleError::TooManyPatterns);
        } else if is_regex && self.regex_count == MAX_REGEXES {
            return Err(RuleError::TooManyRegexes);
        }
        record.validate_source()?;
        let (capture_count, regex_bytes) = match record.kind() {
            SourceKind::Exact => (0, 0),
            SourceKind::Template => {
                let is_capture = |part: &_| !matches!(part, TemplatePart::Literal(_));
                (record.iter_template_parts().filter(is_capture).count(), 0)
            }
            SourceKind::Regex => {
                let nfa = compile_nfa(&parse_source(&record)?)?;
                (nfa.group_info().all_group_len() - 1, nfa.memory_usage())
            }
        };
        if self.regex_bytes + regex_bytes > MAX_TOTAL_REGEX_BYTES {
            return Err(RuleError::RegexesTooLarge);
        }
        if record.status() < 400 {
            let condition_count = record.iter_conditions().count();
            self.targets
                .validate_target(record.target, capture_count, condition_count)?;
        } else if !record.target.is_empty() {
            return Err(RuleError::InvalidTarget(
                "must be empty for status 404 or 410",
            ));
        }
        self.rule_count += 1;
        self.pattern_count += usize::from(is_pattern);
        self.regex_count += usize::from(is_regex);
        self.regex_bytes += regex_bytes;
        Ok(())
    }
}
