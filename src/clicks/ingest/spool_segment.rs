//! The spool file format: batches with sequence numbers, each prefixed by its checksum and length.
//!
//! A frame is a CRC-32 of the remaining fields, the batch length, the sequence number, the click
//! count and the batch, all little-endian. A torn write loses only its own frame.
//!
//! A batch's supplement is the next frame, with the negated sequence number. A node of an earlier
//! release discards that frame as a duplicate.

use bytes::{Buf, BufMut};

pub struct Frame<'a> {
    pub sequence: i64,
    pub clicks: u64,
    pub batch: &'a [u8],
}

impl<'a> Frame<'a> {
    pub fn new_supplement(batch_sequence: i64, supplement: &'a [u8]) -> Self {
        Self {
            sequence: -batch_sequence,
            clicks: 0,
            batch: supplement,
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = vec![0; 4];
        out.put_u32_le(self.batch.len() as u32);
        out.put_i64_le(self.sequence);
        out.put_u64_le(self.clicks);
        out.put_slice(self.batch);
        let checksum = crc32fast::hash(&out[4..]);
        out[..4].copy_from_slice(&checksum.to_le_bytes());
        out
    }
}

/// Returns the valid frames of a file, and the number of corrupt bytes.
pub fn decode_frames(mut remaining: &[u8]) -> (Vec<Frame<'_>>, usize) {
    let (mut frames, mut damaged_bytes) = (Vec::new(), 0);
    while !remaining.is_empty() {
        match split_frame(remaining) {
            Some((Some(frame), tail)) => {
                frames.push(frame);
                remaining = tail;
            }
            // If a corrupt frame's length field is intact, the following frames are still decoded.
            Some((None, tail)) => {
                damaged_bytes += remaining.len() - tail.len();
                remaining = tail;
            }
            None => return (frames, damaged_bytes + remaining.len()),
        }
    }
    (frames, damaged_bytes)
}

fn split_frame(mut input: &[u8]) -> Option<(Option<Frame<'_>>, &[u8])> {
    let checksum = input.try_get_u32_le().ok()?;
    let checksummed = input;
    let length = input.try_get_u32_le().ok()? as usize;
    let (sequence, clicks) = (input.try_get_i64_le().ok()?, input.try_get_u64_le().ok()?);
    let (batch, tail) = input.split_at_checked(length)?;
    let is_valid = crc32fast::hash(&checksummed[..checksummed.len() - tail.len()]) == checksum;
    Some((
        is_valid.then_some(Frame {
            sequence,
            clicks,
            batch,
        }),
        tail,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_test_file() -> Vec<u8> {
        (1..=3)
            .flat_map(|sequence| {
                Frame {
                    sequence,
                    clicks: 7,
                    batch: b"batch",
                }
                .encode()
            })
            .collect()
    }

    fn decode_sequences(file: &[u8]) -> (Vec<i64>, usize) {
        let (frames, damaged_bytes) = decode_frames(file);
        (
            frames.iter().map(|frame| frame.sequence).collect(),
            damaged_bytes,
        )
    }

    #[test]
    fn torn_write_loses_only_last_frame() {
        let file = build_test_file();
        assert_eq!(decode_sequences(&file), (vec![1, 2, 3], 0));
        assert_eq!(decode_sequences(&file[..file.len() - 1]), (vec![1, 2], 28));
    }

    #[test]
    fn bit_flip_loses_only_corrupted_frame() {
        let mut file = build_test_file();
        file[29 + 26] ^= 1;
        assert_eq!(decode_sequences(&file), (vec![1, 3], 29));
    }
}
