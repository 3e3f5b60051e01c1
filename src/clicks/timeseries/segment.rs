//! Encodes the buckets of one or more series as a segment. This is a persistent format.
//!
//! Layout: a version byte, a dictionary of values, each value's clicks in the whole segment, and a
//! base slot. Then, for each series in id order, the delta from the previous id and its
//! length-prefixed buckets. A bucket is the delta from the previous slot or the base slot, twice
//! the byte length of its values (plus one if it has bots), its clicks, its bots and its values. A
//! value is twice its dictionary index (plus one unless it has exactly one click) and its clicks.

use super::{Bucket, ClickCount, SeriesId, Slot};
use crate::clicks::dimensions::Dictionary;
pub use crate::clicks::dimensions::{Dimension, DimensionValue, ValueId, ValueInterner};
use crate::clicks::varint::{
    DecodeError, read_bytes, read_signed_varint, read_varint, write_bytes, write_signed_varint,
    write_varint,
};
use crate::store::EncodedSegment;

const VERSION: u8 = 2;

#[derive(Default)]
pub struct SegmentWriter {
    dictionary: Dictionary,
    base_slot: Slot,
    last_series_id: i64,
    body: Vec<u8>,
    buckets: Vec<u8>,
    values: Vec<u8>,
    /// Clicks by dictionary index.
    sums: Vec<i64>,
    /// The segment's metadata, set at the first bucket. Its `data` is filled in by `finish`.
    segment: Option<EncodedSegment>,
}

impl SegmentWriter {
    /// Series must be added in id order.
    pub fn add_series<'a>(
        &mut self,
        interner: &ValueInterner,
        series_id: SeriesId,
        buckets: impl Iterator<Item = Bucket<'a>>,
    ) {
        let (out, mut previous_slot) = (&mut self.buckets, None);
        for Bucket {
            slot,
            count,
            values: value_counts,
        } in buckets
        {
            let segment = self.segment.get_or_insert_with(|| {
                self.base_slot = slot;
                EncodedSegment {
                    first_slot: slot,
                    last_slot: slot,
                    ..EncodedSegment::default()
                }
            });
            (segment.first_slot, segment.last_slot) =
                (segment.first_slot.min(slot), segment.last_slot.max(slot));
            segment.clicks = segment.clicks.saturating_add(count.clicks);
            if segment
                .detail_from
                .is_none_or(|first_detail_slot| slot < first_detail_slot)
                && (value_counts.iter())
                    .any(|&(value, _)| interner.resolve_id(value).0.describes_client())
            {
                segment.detail_from = Some(slot);
            }
            write_signed_varint(
                out,
                slot.wrapping_sub(previous_slot.replace(slot).unwrap_or(self.base_slot)),
            );
            for &(value, clicks) in value_counts {
                let index = self.dictionary.get_or_insert_index(value);
                match self.sums.get_mut(index as usize) {
                    Some(sum) => *sum = sum.saturating_add(clicks),
                    None => self.sums.push(clicks),
                }
                write_varint(&mut self.values, index << 1 | u64::from(clicks != 1));
                if clicks != 1 {
                    write_signed_varint(&mut self.values, clicks);
                }
            }
            write_varint(
                out,
                (self.values.len() as u64) << 1 | u64::from(count.bots != 0),
            );
            write_signed_varint(out, count.clicks);
            if count.bots != 0 {
                write_signed_varint(out, count.bots);
            }
            out.append(&mut self.values);
        }
        if !out.is_empty() {
            write_varint(&mut self.body, (series_id.0 - self.last_series_id) as u64);
            write_bytes(&mut self.body, out);
            self.last_series_id = series_id.0;
            out.clear();
        }
    }

    /// Returns the segment, or `None` if it is empty, and resets the writer.
    pub fn finish(&mut self, interner: &ValueInterner) -> Option<EncodedSegment> {
        let mut segment = self.segment.take()?;
        segment.data.push(VERSION);
        self.dictionary.finish(interner, &mut segment.data);
        for number in self.sums.drain(..).chain([self.base_slot]) {
            write_signed_varint(&mut segment.data, number);
        }
        segment.data.append(&mut self.body);
        self.last_series_id = 0;
        Some(segment)
    }
}

pub struct SegmentReader<'a> {
    /// The dictionary that the buckets' value ids index.
    pub names: Vec<DimensionValue<'a>>,
    /// Each value's total clicks over all buckets.
    pub sums: Vec<i64>,
    base_slot: Slot,
    body: &'a [u8],
}

/// The encoded buckets of one series.
#[derive(Clone, Copy)]
pub struct EncodedSeries<'a> {
    pub series_id: SeriesId,
    bytes: &'a [u8],
    base_slot: Slot,
    name_count: usize,
}

impl<'a> SegmentReader<'a> {
    pub fn new(segment: &'a [u8]) -> Result<Self, DecodeError> {
        let mut body = segment.strip_prefix(&[VERSION]).ok_or(DecodeError)?;
        let names = Dictionary::decode(&mut body)?;
        let sums = names.iter().map(|_| read_signed_varint(&mut body));
        let sums = sums.collect::<Result<_, _>>()?;
        let base_slot = read_signed_varint(&mut body)?;
        Ok(Self {
            names,
            sums,
            base_slot,
            body,
        })
    }

    pub fn decode_series(&self) -> Result<Vec<EncodedSeries<'a>>, DecodeError> {
        let (mut remaining, mut last_series_id, mut series_list) = (self.body, 0_i64, Vec::new());
        while !remaining.is_empty() {
            last_series_id = last_series_id
                .checked_add_unsigned(read_varint(&mut remaining)?)
                .ok_or(DecodeError)?;
            series_list.push(EncodedSeries {
                series_id: SeriesId(last_series_id),
                bytes: read_bytes(&mut remaining)?,
                base_slot: self.base_slot,
                name_count: self.names.len(),
            });
        }
        Ok(series_list)
    }
}

/// Whether all of `segment` decodes. Maintenance skips any other segment, since an error would
/// recur on every retry.
pub fn is_valid_segment(segment: &[u8]) -> bool {
    let mut scratch = Vec::new();
    (SegmentReader::new(segment).and_then(|reader| reader.decode_series())).is_ok_and(
        |series_list| {
            (series_list.iter()).all(|series| series.for_each_bucket(&mut scratch, |_| {}).is_ok())
        },
    )
}

impl EncodedSeries<'_> {
    /// `scratch` is a reusable buffer.
    #[inline]
    pub fn for_each_bucket(
        self,
        scratch: &mut Vec<(ValueId, i64)>,
        mut callback: impl FnMut(Bucket),
    ) -> Result<(), DecodeError> {
        self.for_each_raw_bucket(|slot, count, mut remaining| {
            scratch.clear();
            while !remaining.is_empty() {
                let header = read_varint(&mut remaining)?;
                if header as usize >> 1 >= self.name_count {
                    return Err(DecodeError);
                }
                let clicks = match header & 1 {
                    0 => 1,
                    _ => read_signed_varint(&mut remaining)?,
                };
                scratch.push(((header >> 1) as ValueId, clicks));
            }
            callback(Bucket {
                slot,
                count,
                values: scratch,
            });
            Ok(())
        })
    }

    /// Skips the dimension values, which dominate the decoding cost.
    pub fn for_each_count(
        self,
        mut callback: impl FnMut(Slot, ClickCount),
    ) -> Result<(), DecodeError> {
        self.for_each_raw_bucket(|slot, count, _| {
            callback(slot, count);
            Ok(())
        })
    }

    #[inline]
    fn for_each_raw_bucket(
        self,
        mut callback: impl FnMut(Slot, ClickCount, &[u8]) -> Result<(), DecodeError>,
    ) -> Result<(), DecodeError> {
        let (remaining, mut slot) = (&mut { self.bytes }, self.base_slot);
        while !remaining.is_empty() {
            slot = slot.wrapping_add(read_signed_varint(remaining)?);
            let (header, clicks) = (read_varint(remaining)?, read_signed_varint(remaining)?);
            let bots = if header & 1 == 1 {
                read_signed_varint(remaining)?
            } else {
                0
            };
            let values = remaining
                .split_off(..header as usize >> 1)
                .ok_or(DecodeError)?;
            callback(slot, ClickCount { clicks, bots }, values)?;
        }
        Ok(())
    }
}
