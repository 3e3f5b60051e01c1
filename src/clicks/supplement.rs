//! The supplement of a click batch: its clicks by rule target, and its links' visitor sketches.
//! This is a persistent format.
//!
//! It is stored beside the batch, so that a node of an earlier release aggregates the batch and
//! ignores the supplement. Layout: a version byte, the length-prefixed target counts, and a sketch
//! segment whose series ids are link ids. The target counts are a dictionary, then for each link
//! and target, the link id, the dictionary index and the clicks.

use foldhash::HashMap;

use super::dimensions::{Dictionary, Dimension, ValueId, ValueInterner};
use super::varint::{DecodeError, read_bytes, read_varint, write_bytes, write_varint};
use super::visitors::segment::SketchReader;
use crate::model::LinkId;

const VERSION: u8 = 1;

#[derive(Default)]
pub(super) struct SupplementWriter {
    interner: ValueInterner,
    clicks_by_target: HashMap<(LinkId, ValueId), u64>,
    /// The total length of the targets, once for each link.
    pub target_bytes: usize,
}

impl SupplementWriter {
    pub fn add_target_click(&mut self, link: LinkId, target: &str) {
        let value = self.interner.intern_value((Dimension::Target, target));
        *self
            .clicks_by_target
            .entry((link, value))
            .or_insert_with(|| {
                self.target_bytes += target.len();
                0
            }) += 1;
    }

    pub fn finish(self, sketch_segment: &[u8]) -> Vec<u8> {
        let (mut dictionary, mut entries, mut targets) =
            (Dictionary::default(), Vec::new(), Vec::new());
        for ((link, value), clicks) in self.clicks_by_target {
            for field in [link as u64, dictionary.get_or_insert_index(value), clicks] {
                write_varint(&mut entries, field);
            }
        }
        dictionary.finish(&self.interner, &mut targets);
        targets.append(&mut entries);
        let mut out = vec![VERSION];
        write_bytes(&mut out, &targets);
        out.extend_from_slice(sketch_segment);
        out
    }
}

pub struct Supplement<'a> {
    /// Each link and target with its clicks by people, in unspecified order.
    pub targets: Vec<(LinkId, &'a str, u32)>,
    /// Sorted by link id.
    pub sketches: SketchReader<'a>,
}

impl<'a> Supplement<'a> {
    pub fn decode(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        let mut remaining = bytes.strip_prefix(&[VERSION]).ok_or(DecodeError)?;
        let entries = &mut read_bytes(&mut remaining)?;
        let (names, mut targets) = (Dictionary::decode(entries)?, Vec::new());
        while !entries.is_empty() {
            let link = read_varint(entries)? as LinkId;
            let &(_, target) = names
                .get(read_varint(entries)? as usize)
                .ok_or(DecodeError)?;
            let clicks = read_varint(entries)?.try_into().or(Err(DecodeError))?;
            targets.push((link, target, clicks));
        }
        let sketches = SketchReader::new(remaining)?;
        Ok(Self { targets, sketches })
    }
}
