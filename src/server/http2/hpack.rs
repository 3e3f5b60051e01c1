//! Decodes header blocks (RFC 7541).
//!
//! During a batch of blocks, a new table entry refers to the bytes that it was decoded from.
//! [`HpackDecoder::finish_batch`] copies only the entries that remain, since HAProxy adds most of
//! each request's headers to the table and soon evicts them.

use std::collections::VecDeque;
use std::ops::Range;

use super::field::{Field, FieldKind, FieldList, Source, Span, ValueValidity};
use super::frame::ErrorCode;
use super::huffman::decode_huffman;
use super::limits::{MAX_HEADER_BLOCK_BYTES, MAX_TABLE_BYTES};
use super::static_table::STATIC_TABLE;
use crate::server::message::limits::MAX_HEAD_BYTES;

/// What a field counts for in size limits, besides its name and value.
const FIELD_OVERHEAD_BYTES: usize = 32;
/// Evicted entries are discarded once they take this many bytes.
const COMPACTION_THRESHOLD_BYTES: usize = 2 * MAX_TABLE_BYTES;

pub struct HpackDecoder {
    /// Newest first.
    entries: VecDeque<Field>,
    /// How many entries the current batch has added, including evicted ones.
    added_count: usize,
    bytes: Vec<u8>,
    table_size: usize,
    max_table_size: usize,
}

/// The fields of a batch of header blocks. Its buffers are reused for every batch.
#[derive(Default)]
pub struct DecodedFields {
    fields: Vec<Field>,
    huffman_output: Vec<u8>,
}

pub struct DecodedBlock {
    /// Indexes into [`DecodedFields`]. Fields beyond [`MAX_HEAD_BYTES`] are omitted.
    field_range: Range<usize>,
    /// The size of all fields, as `SETTINGS_MAX_HEADER_LIST_SIZE` counts it.
    pub list_size: usize,
}

impl Default for HpackDecoder {
    fn default() -> Self {
        Self {
            entries: VecDeque::new(),
            added_count: 0,
            bytes: Vec::new(),
            table_size: 0,
            max_table_size: MAX_TABLE_BYTES,
        }
    }
}

impl HpackDecoder {
    /// Decodes `block`, which is a subslice of `input`.
    #[inline]
    pub fn decode_block(
        &mut self,
        input: &[u8],
        block: &[u8],
        decoded: &mut DecodedFields,
    ) -> Result<DecodedBlock, ErrorCode> {
        let end = block.as_ptr().addr() - input.as_ptr().addr() + block.len();
        let mut reader = BlockReader {
            remaining: block,
            end,
        };
        let (first_index, mut list_size) = (decoded.fields.len(), 0);
        let static_fields = &STATIC_TABLE.fields;
        while let Some(&first_byte) = reader.remaining.split_off_first() {
            let literal;
            let field = match first_byte {
                0x80.. => (reader.read_integer(first_byte, 7))
                    .and_then(|index| self.get_entry(static_fields, index)),
                0x20..0x40 => {
                    self.max_table_size = (reader.read_integer(first_byte, 5))
                        .filter(|&size| size <= MAX_TABLE_BYTES && list_size == 0)
                        .ok_or(ErrorCode::Compression)?;
                    self.evict_entries();
                    continue;
                }
                _ => {
                    literal =
                        self.read_literal(first_byte, &mut reader, &mut decoded.huffman_output);
                    literal.as_ref()
                }
            };
            let field = field.ok_or(ErrorCode::Compression)?;
            list_size += get_field_size(field);
            if list_size <= MAX_HEAD_BYTES {
                decoded.fields.push(*field);
            } else if list_size > MAX_HEADER_BLOCK_BYTES {
                return Err(ErrorCode::EnhanceYourCalm);
            }
        }
        let field_range = first_index..decoded.fields.len();
        Ok(DecodedBlock {
            field_range,
            list_size,
        })
    }

    /// `input` and `decoded` must be those that `block` was decoded with.
    #[inline]
    pub fn get_fields<'a>(
        &'a self,
        block: &DecodedBlock,
        input: &'a [u8],
        decoded: &'a DecodedFields,
    ) -> FieldList<'a> {
        FieldList {
            fields: &decoded.fields[block.field_range.clone()],
            buffers: [
                &STATIC_TABLE.bytes,
                &self.bytes,
                input,
                &decoded.huffman_output,
            ],
        }
    }

    /// Copies the batch's new entries into the table, and clears `decoded`.
    #[inline]
    pub fn finish_batch(&mut self, input: &[u8], decoded: &mut DecodedFields) {
        let added_count = std::mem::take(&mut self.added_count).min(self.entries.len());
        for index in (0..added_count).rev() {
            let Field { name, value, .. } = self.entries[index];
            self.entries[index].name = self.copy_to_table(name, input, &decoded.huffman_output);
            self.entries[index].value = self.copy_to_table(value, input, &decoded.huffman_output);
        }
        decoded.fields.clear();
        decoded.huffman_output.clear();
        if added_count > 0 {
            self.compact_table();
        }
    }

    /// Discards the bytes of evicted entries, which precede those of all others.
    fn compact_table(&mut self) {
        let oldest_span = self.entries.back().map(|entry| match entry.name.source() {
            Source::DynamicTable => entry.name,
            _ => entry.value,
        });
        let evicted_bytes = oldest_span.map_or(self.bytes.len(), |span| span.start());
        if evicted_bytes < COMPACTION_THRESHOLD_BYTES {
            return;
        }
        self.bytes.drain(..evicted_bytes);

        for entry in &mut self.entries {
            for span in [&mut entry.name, &mut entry.value] {
                if span.source() == Source::DynamicTable {
                    *span = Span::new(
                        Source::DynamicTable,
                        span.start() - evicted_bytes,
                        span.length(),
                    );
                }
            }
        }
    }

    #[inline]
    fn get_entry<'a>(&'a self, static_fields: &'a [Field], index: usize) -> Option<&'a Field> {
        let index = index.checked_sub(1)?;
        match index.checked_sub(static_fields.len()) {
            Some(dynamic_index) => self.entries.get(dynamic_index),
            None => static_fields.get(index),
        }
    }

    #[inline]
    fn read_literal(
        &mut self,
        first_byte: u8,
        reader: &mut BlockReader,
        huffman_output: &mut Vec<u8>,
    ) -> Option<Field> {
        let is_indexed = first_byte >= 0x40;
        let (name, kind) = match reader.read_integer(first_byte, if is_indexed { 6 } else { 4 })? {
            0 => {
                let (span, name) = reader.read_string(huffman_output)?;
                (span, FieldKind::from_name(name))
            }
            index => (self.get_entry(&STATIC_TABLE.fields, index))
                .map(|entry| (entry.name, entry.kind))?,
        };
        let (value, value_bytes) = reader.read_string(huffman_output)?;
        let validity = ValueValidity::from_value(value_bytes);
        let field = Field {
            name,
            value,
            kind,
            validity,
        };
        if is_indexed {
            self.table_size += get_field_size(&field);
            self.entries.push_front(field);
            self.added_count += 1;
            self.evict_entries();
        }
        Some(field)
    }

    #[inline]
    fn copy_to_table(&mut self, span: Span, input: &[u8], huffman_output: &[u8]) -> Span {
        let (start, range) = (self.bytes.len(), span.to_range());
        match span.source() {
            Source::StaticTable => return span,
            Source::DynamicTable => self.bytes.extend_from_within(range),
            Source::Input => self.bytes.extend_from_slice(&input[range]),
            Source::HuffmanOutput => self.bytes.extend_from_slice(&huffman_output[range]),
        }
        Span::new(Source::DynamicTable, start, span.length())
    }

    #[inline]
    fn evict_entries(&mut self) {
        while self.table_size > self.max_table_size
            && let Some(entry) = self.entries.pop_back()
        {
            self.table_size -= get_field_size(&entry);
        }
    }
}

#[inline]
fn get_field_size(field: &Field) -> usize {
    field.name.length() + field.value.length() + FIELD_OVERHEAD_BYTES
}

struct BlockReader<'a> {
    remaining: &'a [u8],
    /// The offset of the block's end in the input.
    end: usize,
}

impl<'a> BlockReader<'a> {
    /// Reads the integer that starts in the low `prefix_bits` of `first_byte`.
    #[inline]
    fn read_integer(&mut self, first_byte: u8, prefix_bits: u32) -> Option<usize> {
        let prefix_mask = (1 << prefix_bits) - 1;
        let mut value = usize::from(first_byte) & prefix_mask;
        if value < prefix_mask {
            return Some(value);
        }
        for shift in [0, 7, 14, 21] {
            let byte = *self.remaining.split_off_first()?;
            value += usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }

    #[inline(always)]
    fn read_string<'b>(&mut self, huffman_output: &'b mut Vec<u8>) -> Option<(Span, &'b [u8])>
    where
        'a: 'b,
    {
        let first_byte = *self.remaining.split_off_first()?;
        let length = self.read_integer(first_byte, 7)?;
        let offset = self.end - self.remaining.len();
        let encoded = self.remaining.split_off(..length)?;
        let (source, start, bytes) = if first_byte < 0x80 {
            (Source::Input, offset, encoded)
        } else {
            let start = huffman_output.len();
            decode_huffman(encoded, huffman_output)?;
            (Source::HuffmanOutput, start, &huffman_output[start..])
        };
        Some((Span::new(source, start, bytes.len()), bytes))
    }
}
