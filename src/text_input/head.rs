//! Reads the first lines of a file, from which its format is detected.

use std::io::Read;

use super::{InputError, LineReader, decode_input, is_comment};

const MAX_HEAD_BYTES: u64 = 256 << 10;
/// The maximum number of lines searched for a header, which may follow titles and notes.
const MAX_HEAD_LINES: usize = 30;
const BINARY_SIGNATURES: [(&[u8], &str); 3] = [
    (b"PK\x03\x04", "a workbook or a zip archive: save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "a workbook: save it as CSV"),
    (b"\x1f\x8b", "compressed: pipe it through gunzip"),
];

/// Returns the first lines of `head` with their numbers, or an error for a binary file.
pub fn read_first_lines(head: &[u8]) -> Result<Vec<(u64, String)>, InputError> {
    if let Some((_, description)) = BINARY_SIGNATURES
        .iter()
        .find(|(signature, _)| head.starts_with(signature))
    {
        return Err(InputError::Malformed(format!("the file is {description}")));
    }
    let mut lines = LineReader::new(decode_input(head.take(MAX_HEAD_BYTES)));
    let mut first_lines = Vec::new();
    let mut line_count = 0;
    while line_count < MAX_HEAD_LINES && lines.append_line()? {
        let text = String::from_utf8_lossy(&lines.text);
        let text = text.trim_end_matches(['\r', '\n']);
        line_count += usize::from(!is_comment(text));
        first_lines.push((lines.first_line, text.to_owned()));
        lines.start_row();
    }
    if first_lines
        .first()
        .is_some_and(|(_, line)| line.contains('\0'))
    {
        let reason = "the file is not text in UTF-8: save it as \"CSV UTF-8\"";
        return Err(InputError::Malformed(reason.into()));
    }
    Ok(first_lines)
}
