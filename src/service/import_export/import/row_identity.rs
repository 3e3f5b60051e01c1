//! The identity of a row without a code: its fingerprint, and the number of identical rows before
//! it. Identical rows therefore become distinct links, and a repeated import finds each of them.

use std::collections::BTreeSet;

use foldhash::HashMap;

use crate::service::import_export::reader::Fingerprints;

#[derive(Clone, Copy, Default)]
pub struct RowIdentity {
    pub fingerprint: u128,
    pub occurrence: u64,
}

#[derive(Default)]
pub struct OccurrenceCounter {
    /// A tree, since a hash table needs twice the memory while it grows.
    seen_fingerprints: BTreeSet<u64>,
    repeat_counts: HashMap<u64, u64>,
}

impl OccurrenceCounter {
    /// Returns the row's identity, and those under which an earlier import may have stored it.
    pub fn identify_row(&mut self, fingerprints: Fingerprints) -> (RowIdentity, Vec<RowIdentity>) {
        let Fingerprints {
            normalized,
            month_first,
            literal,
        } = fingerprints;
        let identity = self.record_occurrence(normalized);
        let mut alternates = Vec::new();
        if literal != normalized {
            alternates.push(self.record_occurrence(literal));
        }
        if month_first != normalized {
            alternates.push(RowIdentity {
                fingerprint: month_first,
                ..identity
            });
        }
        (identity, alternates)
    }

    fn record_occurrence(&mut self, fingerprint: u128) -> RowIdentity {
        let occurrence = match self.seen_fingerprints.insert(fingerprint as u64) {
            true => 0,
            false => {
                let count = self.repeat_counts.entry(fingerprint as u64).or_default();
                *count += 1;
                *count
            }
        };
        RowIdentity {
            fingerprint,
            occurrence,
        }
    }
}
