//! Recognizes block-generated codes without storing them: the permutation is inverted, and the
//! resulting number must lie in a range that some process has reserved.

use std::ops::Range;
use std::sync::Arc;

use crate::model::permutation::Permutation;
use crate::model::{LinkId, LinkKey};
use crate::store::CodeReservations;

#[derive(Clone, Default)]
pub(super) struct GeneratedCodes {
    /// `None` until the installation's secret has been read.
    permutation: Option<Permutation>,
    /// The id counter when `ranges` were read. Numbers below it count as reserved, because release
    /// 0.1.0 derives a code from the link's id.
    next_id: LinkId,
    /// Disjoint, in ascending order.
    ranges: Vec<Range<i64>>,
    /// The reservations from before the last reset. A restore can replace the secret or lose a
    /// range, and a peer issues codes from its old block until it reads the new epoch.
    retired: Option<Arc<Self>>,
}

impl GeneratedCodes {
    pub fn next_id(&self) -> LinkId {
        self.next_id
    }

    /// Returns these codes and `reservations`, whose ranges are new or extend known ones.
    pub fn extend(&self, reservations: CodeReservations) -> Self {
        let mut ranges = [&self.ranges[..], &reservations.ranges].concat();
        ranges.sort_by_key(|range| (range.start, -range.end));
        ranges.dedup_by_key(|range| range.start);
        Self {
            permutation: Some(Permutation::new(reservations.secret)),
            next_id: reservations.next_id,
            ranges,
            retired: self.retired.clone(),
        }
    }

    /// Returns a value that contains the current codes, and must be extended with all ranges again.
    pub fn retire_reservations(&self) -> Self {
        if self.permutation.is_none() {
            return self.clone();
        }
        let retired = Self {
            retired: None,
            ..self.clone()
        };
        Self {
            retired: Some(Arc::new(retired)),
            ..Self::default()
        }
    }

    /// Whether `key` is the exact key of a reserved code, on any domain.
    pub fn contains_key(&self, key: &str) -> bool {
        self.is_reserved_key(key)
            || (self.retired.as_ref()).is_some_and(|retired| retired.is_reserved_key(key))
    }

    fn is_reserved_key(&self, key: &str) -> bool {
        let decode = |permutation: &Permutation| permutation.decode(LinkKey::strip_host(key));
        let Some(number) = self.permutation.as_ref().and_then(decode) else {
            return false;
        };
        let number = number as i64;
        let index = self.ranges.partition_point(|range| range.end <= number);
        number < self.next_id || (self.ranges.get(index)).is_some_and(|range| range.start <= number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_reserved_numbers_are_contained() {
        let secret = [7; 16];
        let reserve = |codes: GeneratedCodes, next_id, ranges: &[_]| {
            codes.extend(CodeReservations {
                secret,
                next_id,
                ranges: ranges.to_vec(),
            })
        };
        let codes = reserve(GeneratedCodes::default(), 2, &[30..32, 10..11]);
        let codes = reserve(codes, 3, &[20..21, 10..12]);
        let encode = |number| Permutation::new(secret).encode(number);
        let numbers = Vec::from_iter((0..40).filter(|&number| codes.contains_key(&encode(number))));
        assert_eq!(numbers, [0, 1, 2, 10, 11, 20, 30, 31]);
        assert!(codes.contains_key(&format!("{}@host", encode(10))));
        assert!(!codes.contains_key(&format!("@{}", encode(10))));
    }
}
