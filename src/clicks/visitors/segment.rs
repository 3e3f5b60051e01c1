//! Encodes visitor sketches, each of one series and day, as a segment. This is a persistent format.
//!
//! Layout: a version byte, then the entries, sorted by day and series id. An entry is four times
//! the delta from the previous series id (plus the sketch's length minus 2, or plus 3 if a length
//! prefix follows) and the sketch. A zero in place of an entry is followed by the signed deltas
//! of the day and of the series id that the next entry continues from.

use super::Day;
use crate::clicks::timeseries::SeriesId;
use crate::clicks::varint::{
    DecodeError, read_bytes, read_signed_varint, read_varint, write_bytes, write_signed_varint,
    write_varint,
};

const VERSION: u8 = 1;
const MAX_SERIES_DELTA: i64 = 1 << 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SketchEntry<'a> {
    pub day: Day,
    pub series_id: SeriesId,
    /// An encoded [`Sketch`](super::sketch::Sketch).
    pub sketch: &'a [u8],
}

pub struct SketchWriter {
    out: Vec<u8>,
    day: Day,
    last_series_id: i64,
}

impl Default for SketchWriter {
    fn default() -> Self {
        Self {
            out: vec![VERSION],
            day: 0,
            last_series_id: 0,
        }
    }
}

impl SketchWriter {
    #[inline]
    pub fn add_entry(&mut self, entry: SketchEntry) {
        let (out, SeriesId(series_id)) = (&mut self.out, entry.series_id);
        let mut delta = series_id.wrapping_sub(self.last_series_id);
        if entry.day != self.day || !(1..MAX_SERIES_DELTA).contains(&delta) {
            out.push(0);
            write_signed_varint(out, entry.day.wrapping_sub(self.day));
            write_signed_varint(out, delta.wrapping_sub(1));
            delta = 1;
        }
        (self.day, self.last_series_id) = (entry.day, series_id);
        if let length @ 2..=4 = entry.sketch.len() as u64 {
            write_varint(out, (delta as u64) << 2 | (length - 2));
            out.extend_from_slice(entry.sketch);
        } else {
            write_varint(out, (delta as u64) << 2 | 3);
            write_bytes(out, entry.sketch);
        }
    }

    pub fn finish(self) -> Vec<u8> {
        self.out
    }
}

pub struct SketchReader<'a> {
    remaining: &'a [u8],
    day: Day,
    last_series_id: i64,
}

impl<'a> SketchReader<'a> {
    pub fn new(segment: &'a [u8]) -> Result<Self, DecodeError> {
        Ok(Self {
            remaining: segment.strip_prefix(&[VERSION]).ok_or(DecodeError)?,
            day: 0,
            last_series_id: 0,
        })
    }

    #[inline]
    pub fn next_entry(&mut self) -> Result<Option<SketchEntry<'a>>, DecodeError> {
        let remaining = &mut self.remaining;
        if remaining.is_empty() {
            return Ok(None);
        }
        let mut header = read_varint(remaining)?;
        if header == 0 {
            self.day = self.day.wrapping_add(read_signed_varint(remaining)?);
            self.last_series_id =
                (self.last_series_id).wrapping_add(read_signed_varint(remaining)?);
            header = read_varint(remaining)?;
        }
        self.last_series_id = self.last_series_id.wrapping_add_unsigned(header >> 2);
        let sketch = match header as usize & 3 {
            3 => read_bytes(remaining)?,
            length_code => remaining.split_off(..length_code + 2).ok_or(DecodeError)?,
        };
        Ok(Some(SketchEntry {
            day: self.day,
            series_id: SeriesId(self.last_series_id),
            sketch,
        }))
    }
}

/// Returns all entries of `segment`.
pub fn decode_entries(segment: &[u8]) -> Result<Vec<SketchEntry<'_>>, DecodeError> {
    let mut reader = SketchReader::new(segment)?;
    std::iter::from_fn(|| reader.next_entry().transpose()).collect()
}
