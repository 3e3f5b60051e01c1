//! LEB128 varints, zigzag-encoded if signed, for the persistent click formats.

use integer_encoding::{VarInt, VarIntWriter};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("stored clicks are damaged, or were written by a newer carom")]
pub struct DecodeError;

impl From<DecodeError> for crate::store::Error {
    fn from(error: DecodeError) -> Self {
        Self::Rejected(error.to_string())
    }
}

#[inline]
pub fn write_varint(out: &mut Vec<u8>, number: u64) {
    out.write_varint(number)
        .expect("a write to a Vec cannot fail");
}

#[inline]
pub fn read_varint(input: &mut &[u8]) -> Result<u64, DecodeError> {
    // Fast path: most values are below 128.
    let (number, length) = match **input {
        [byte @ ..0x80, ..] => (byte.into(), 1),
        _ => u64::decode_var(input).ok_or(DecodeError)?,
    };
    *input = &input[length..];
    Ok(number)
}

#[inline]
pub fn write_signed_varint(out: &mut Vec<u8>, number: i64) {
    out.write_varint(number)
        .expect("a write to a Vec cannot fail");
}

#[inline]
pub fn read_signed_varint(input: &mut &[u8]) -> Result<i64, DecodeError> {
    let (number, length) = i64::decode_var(input).ok_or(DecodeError)?;
    *input = &input[length..];
    Ok(number)
}

/// Writes `bytes` with a length prefix.
pub fn write_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    write_varint(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

pub fn read_bytes<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], DecodeError> {
    let length = read_varint(input)? as usize;
    input.split_off(..length).ok_or(DecodeError)
}
