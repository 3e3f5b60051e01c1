//! One connection's HPACK state. `httlib_hpack` does the coding, and each direction caches header
//! blocks for as long as the dynamic table is unchanged, so a typical request and its response cost
//! a copy and a comparison.

use httlib_hpack::{Decoder, Encoder};
use memchr::memmem;

use crate::generator::requests::HeaderList;
use crate::generator::response_checker::{ExpectedResponse, ResponseError};
use crate::links::{self, Digits};

const DEFAULT_TABLE_BYTES: u32 = 4096;
/// `:method: GET`, indexed, and the name `:path` of a literal without indexing.
const METHOD_AND_PATH_NAME: [u8; 2] = [0x82, 0x04];
const HUFFMAN_BIT: u8 = 0x80;
const INDEXING_FLAGS: u8 =
    Encoder::BEST_FORMAT | Encoder::WITH_INDEXING | Encoder::HUFFMAN_NAME | Encoder::HUFFMAN_VALUE;

/// Encodes like a browser: every literal is Huffman-coded, and every field but `:path` is indexed.
#[derive(Default)]
pub struct RequestEncoder {
    encoder: Encoder<'static>,
    /// By header list index: its encoding if that consists only of indexes, otherwise empty.
    cached_blocks: Vec<Vec<u8>>,
    /// A table size update, which must start the next block.
    pending_size_update: Vec<u8>,
}

impl RequestEncoder {
    /// Applies the server's `SETTINGS_HEADER_TABLE_SIZE`.
    pub fn limit_table_size(&mut self, max_bytes: u32) {
        let max_bytes = max_bytes.min(DEFAULT_TABLE_BYTES);
        if max_bytes != self.encoder.max_dynamic_size() {
            self.encoder
                .update_max_dynamic_size(max_bytes, &mut self.pending_size_update)
                .expect("the size is at most 4096");
            self.cached_blocks.clear();
        }
    }

    /// Appends the header block of a `GET` of `path` to `block`.
    pub fn encode_get(&mut self, path: &[u8], headers: &HeaderList, block: &mut Vec<u8>) {
        block.append(&mut self.pending_size_update);
        block.extend_from_slice(&METHOD_AND_PATH_NAME);
        let length_offset = block.len();
        block.push(0);
        httlib_huffman::encode(path, block).expect("every byte has a Huffman code");
        let length = block.len() - length_offset - 1;
        assert!(length < 127, "the path's length must fit in one byte");
        block[length_offset] = HUFFMAN_BIT | length as u8;

        if let Some(cached_block) = self.cached_blocks.get(headers.index)
            && !cached_block.is_empty()
        {
            return block.extend_from_slice(cached_block);
        }
        let start = block.len();
        for (name, value) in &headers.http2_fields {
            let field = (name.clone().into(), value.clone().into(), INDEXING_FLAGS);
            self.encoder
                .encode::<(Vec<u8>, Vec<u8>, u8)>(field, block)
                .expect("the header is short");
        }
        // An index takes one byte. A literal takes more, and shifts the indexes of the table.
        if block.len() - start == headers.http2_fields.len() {
            let block_count = self.cached_blocks.len().max(headers.index + 1);
            self.cached_blocks.resize(block_count, Vec::new());
            self.cached_blocks[headers.index] = block[start..].into();
        } else {
            self.cached_blocks.clear();
        }
    }
}

/// Where a cached header block encodes the link number.
enum CachedDigits {
    /// As ASCII at this offset, so that the block can be rewritten for any link.
    AtOffset(usize),
    /// Huffman-coded or indexed, so that the block is valid only for this link.
    Fixed(Digits),
}

#[derive(Default)]
pub struct ResponseDecoder {
    decoder: Decoder<'static>,
    /// The previous block, if it was a correct redirect that left the dynamic table unchanged.
    cached_redirect: Option<(Vec<u8>, CachedDigits)>,
}

impl ResponseDecoder {
    /// Decodes `block`, and returns how it differs from `expected`, if it does. After an `Err`, no
    /// further block on that connection can be decoded.
    pub fn check_block(
        &mut self,
        block: &[u8],
        expected: &ExpectedResponse,
    ) -> Result<Option<ResponseError>, ResponseError> {
        if let ExpectedResponse::Redirect(digits) = expected
            && self.is_cached_redirect(block, digits)
        {
            return Ok(None);
        }
        self.cached_redirect = None;
        let mut fields = Vec::new();
        self.decoder
            .decode(&mut block.to_vec(), &mut fields)
            .or(Err(ResponseError::Malformed))?;
        let find_value = |name: &[u8]| {
            let field = fields.iter().find(|field| field.0 == name)?;
            Some(field.1.as_slice())
        };
        let status = find_value(b":status")
            .and_then(|value| str::from_utf8(value).ok()?.parse().ok())
            .ok_or(ResponseError::Malformed)?;
        let digits = match (expected, status) {
            (ExpectedResponse::Redirect(digits), 302) => digits,
            (ExpectedResponse::NotFound, 404) => return Ok(None),
            _ => return Ok(Some(ResponseError::Status(status))),
        };
        let url = links::build_url_bytes(digits);
        if find_value(b"location") != Some(&url) {
            return Ok(Some(ResponseError::WrongLocation));
        }
        let is_table_unchanged = fields.iter().all(|field| field.2 != Decoder::WITH_INDEXING);
        if is_table_unchanged {
            // With the URL in one field only, its bytes in the block are those of `location`.
            let mut url_fields = (fields.iter()).filter_map(|field| memmem::find(&field.1, &url));
            let cached_digits = match (memmem::find(block, &url), url_fields.nth(1)) {
                (Some(offset), None) => CachedDigits::AtOffset(offset + links::DIGITS_OFFSET),
                _ => CachedDigits::Fixed(*digits),
            };
            self.cached_redirect = Some((block.into(), cached_digits));
        }
        Ok(None)
    }

    fn is_cached_redirect(&mut self, block: &[u8], digits: &Digits) -> bool {
        match &mut self.cached_redirect {
            Some((cached_block, CachedDigits::AtOffset(offset))) => {
                cached_block[*offset..][..links::DIGIT_COUNT].copy_from_slice(digits);
                block == cached_block
            }
            Some((cached_block, CachedDigits::Fixed(cached_digits))) => {
                digits == cached_digits && block == cached_block
            }
            None => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::generator::requests::build_header_lists;

    #[test]
    fn location_is_checked_in_every_hpack_representation() {
        let huffman_flags = Encoder::BEST_FORMAT | Encoder::HUFFMAN_VALUE;
        for flags in [0, Encoder::NEVER_INDEXED, huffman_flags, INDEXING_FLAGS] {
            let (mut encoder, mut decoder) = (Encoder::default(), ResponseDecoder::default());
            let pairs = [(7, 7), (7, 7), (7, 7), (7, 8), (8, 8), (8, 8), (7, 8)];
            for (sent_number, expected_number) in pairs {
                let mut block = Vec::new();
                let url = links::build_url(sent_number);
                for (name, value) in [(":status", "302"), ("location", &url)] {
                    let field = (Vec::from(name), Vec::from(value), flags);
                    encoder.encode(field, &mut block).unwrap();
                }
                let expected = ExpectedResponse::Redirect(links::encode_digits(expected_number));
                assert_eq!(
                    decoder.check_block(&block, &expected),
                    Ok((sent_number != expected_number).then_some(ResponseError::WrongLocation)),
                    "flags {flags}"
                );
            }
        }
    }

    #[test]
    fn cached_request_blocks_decode_to_their_headers_at_any_table_size() {
        let header_lists = build_header_lists("localhost", false, false);
        for table_bytes in [0, 900, 65536] {
            let (mut encoder, mut decoder) = (RequestEncoder::default(), Decoder::default());
            encoder.limit_table_size(table_bytes);
            let mut rng = fastrand::Rng::with_seed(1);
            let mut block_bytes = 0;
            for _ in 0..300 {
                let headers = rng.choice(&header_lists).unwrap();
                let (mut block, mut fields) = (Vec::new(), Vec::new());
                encoder.encode_get(b"/abcdefg", headers, &mut block);
                block_bytes = block.len();
                decoder.decode(&mut block, &mut fields).unwrap();
                let fields =
                    Vec::from_iter(fields.into_iter().map(|(name, value, _)| {
                        (name.try_into().unwrap(), value.try_into().unwrap())
                    }));
                assert_eq!(fields[1], (":path".to_owned(), "/abcdefg".to_owned()));
                assert_eq!(fields[2..], headers.http2_fields);
            }
            assert_eq!(block_bytes < 30, table_bytes >= DEFAULT_TABLE_BYTES);
        }
    }
}
