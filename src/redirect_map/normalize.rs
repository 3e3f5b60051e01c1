//! The normal form in which sources and requests are compared: percent-decoded, then NFC.
//!
//! The normal form is valid UTF-8 without ASCII control characters. A byte stays escaped, in upper
//! case, if it is a control character, is not part of valid UTF-8, or would change the meaning:
//! `%2F` in a path, `%2B` in a query, and `%25` before two hexadecimal digits.

use icu_normalizer::ComposingNormalizerBorrowed;
use percent_encoding::percent_encode_byte;

const NFC: ComposingNormalizerBorrowed = ComposingNormalizerBorrowed::new_nfc();

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Component {
    Path,
    /// A parameter's name or value, in which `+` is a space.
    Query,
}

/// Reusable buffers for normalization.
#[derive(Default)]
pub struct Normalizer {
    output: Text,
    /// The input of NFC.
    decoded: Text,
}

/// Text, and the offset in the raw input of each of its bytes and of its end.
#[derive(Default)]
struct Text {
    text: String,
    raw_offsets: Vec<u32>,
}

impl Text {
    fn clear(&mut self) {
        self.text.clear();
        self.raw_offsets.clear();
    }

    /// Appends `text`, all of which came from `raw_offset`.
    fn push(&mut self, text: &str, raw_offset: usize) {
        self.text.push_str(text);
        self.raw_offsets.resize(self.text.len(), raw_offset as u32);
    }
}

impl Normalizer {
    /// Returns the normal form of `raw`.
    #[inline]
    pub fn normalize<'a>(&'a mut self, raw: &'a [u8], component: Component) -> &'a [u8] {
        let is_plain = |byte: u8| {
            (b' '..=b'~').contains(&byte)
                & (byte != b'%')
                & ((byte != b'+') | (component == Component::Path))
        };
        // Without an early exit, the loop is vectorized.
        if raw.iter().fold(true, |all, &byte| all & is_plain(byte)) {
            self.output.clear();
            return raw;
        }
        self.decode(raw, component);
        if !NFC.is_normalized(&self.output.text) {
            self.compose();
        }
        self.output.text.as_bytes()
    }

    /// For the last result of [`Self::normalize`], returns the offset in `raw` of each byte and of
    /// the end. Empty if the result is `raw` itself.
    pub fn get_raw_offsets(&self) -> &[u32] {
        &self.output.raw_offsets
    }

    fn decode(&mut self, raw: &[u8], component: Component) {
        let out = &mut self.output;
        out.clear();
        let mut offset = 0;
        while offset < raw.len() {
            let mut bytes = iter_decoded_bytes(raw, offset);
            let (byte, mut end) = bytes.next().expect("offset is less than the length");
            let is_escaped = end - offset > 1;
            let mut utf8 = [byte, 0, 0, 0];
            let text = match (byte, component) {
                (b'+', Component::Query) if !is_escaped => " ",
                (b'/', Component::Path) | (b'+', Component::Query) if is_escaped => {
                    percent_encode_byte(byte)
                }
                (b'%', _) => {
                    let digits = bytes.take(2).filter(|(byte, _)| byte.is_ascii_hexdigit());
                    if digits.count() == 2 { "%25" } else { "%" }
                }
                _ => {
                    let length = (byte.leading_ones() as usize).clamp(1, utf8.len());
                    let mut character_end = end;
                    for (slot, next) in utf8[1..length].iter_mut().zip(bytes) {
                        (*slot, character_end) = next;
                    }
                    match str::from_utf8(&utf8[..length]) {
                        Ok(character) if !byte.is_ascii_control() => {
                            end = character_end;
                            character
                        }
                        _ => percent_encode_byte(byte),
                    }
                }
            };
            out.push(text, offset);
            offset = end;
        }
        out.raw_offsets.push(raw.len() as u32);
    }

    /// Applies NFC to each run that starts at an ASCII character, since none of those composes
    /// with its predecessor. An offset inside a run that changes maps to the run's start.
    #[cold]
    fn compose(&mut self) {
        let Self {
            output: composed,
            decoded,
        } = self;
        std::mem::swap(composed, decoded);
        composed.clear();
        let mut start = 0;
        for end in 1..=decoded.text.len() {
            if decoded
                .text
                .as_bytes()
                .get(end)
                .is_some_and(|byte| !byte.is_ascii())
            {
                continue;
            }
            let (unchanged, rest) = NFC.split_normalized(&decoded.text[start..end]);
            let rest_start = start + unchanged.len();
            composed.text.push_str(unchanged);
            composed
                .raw_offsets
                .extend(&decoded.raw_offsets[start..rest_start]);
            NFC.normalize_to(rest, &mut composed.text)
                .expect("a write to a String cannot fail");
            composed.push("", decoded.raw_offsets[rest_start] as usize);
            start = end;
        }
        composed.raw_offsets.push(decoded.raw_offsets[start]);
    }
}

/// Yields each percent-decoded byte of `raw[offset..]`, and the offset after it.
fn iter_decoded_bytes(raw: &[u8], mut offset: usize) -> impl Iterator<Item = (u8, usize)> {
    let parse_digit = |digit: u8| char::from(digit).to_digit(16);
    std::iter::from_fn(move || {
        let (byte, length) = match raw[offset..] {
            [] => return None,
            [b'%', high, low, ..] => match (parse_digit(high), parse_digit(low)) {
                (Some(high), Some(low)) => ((high << 4 | low) as u8, 3),
                _ => (b'%', 1),
            },
            [byte, ..] => (byte, 1),
        };
        offset += length;
        Some((byte, offset))
    })
}
