//! Splits input into numbered lines that end in LF, CR or CRLF.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Large enough for the longest link with all its rules.
const MAX_ROW_BYTES: usize = 1 << 20;

/// Passes UTF-8 through, and transcodes UTF-16 if it has a byte order mark.
pub fn decode_input(input: impl Read) -> impl BufRead {
    let decoder = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(input);
    BufReader::with_capacity(64 << 10, decoder)
}

/// Buffers the lines of one row at a time.
pub struct LineReader<R> {
    input: R,
    /// The row so far, with its line ends.
    pub text: Vec<u8>,
    /// The line on which the row starts.
    pub first_line: u64,
    last_line: u64,
    /// The number of bytes of `text` that the CSV parser has read.
    consumed_bytes: usize,
    pub is_eof: bool,
}

impl<R: BufRead> LineReader<R> {
    pub fn new(input: R) -> Self {
        Self {
            input,
            text: Vec::new(),
            first_line: 0,
            last_line: 0,
            consumed_bytes: 0,
            is_eof: false,
        }
    }

    pub fn start_row(&mut self) {
        self.text.clear();
        self.consumed_bytes = 0;
    }

    /// Appends a line to the row, skipping empty lines at the start of a row. Returns false at end
    /// of input.
    pub fn append_line(&mut self) -> io::Result<bool> {
        while self.text.is_empty() {
            self.first_line = self.last_line + 1;
            if !self.read_line()? {
                return Ok(false);
            }
            if !matches!(self.text[0], b'\r' | b'\n') {
                return Ok(true);
            }
            self.text.clear();
        }
        self.read_line()
    }

    fn read_line(&mut self) -> io::Result<bool> {
        let start = self.text.len();
        loop {
            let buffer = self.input.fill_buf()?;
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            let byte_count = end.map_or(buffer.len(), |end| end + 1);
            self.text.extend_from_slice(&buffer[..byte_count]);
            self.input.consume(byte_count);
            if self.text.len() > MAX_ROW_BYTES {
                return Err(build_row_too_long_error(self.first_line));
            } else if byte_count == 0 && self.text.len() == start {
                self.is_eof = true;
                return Ok(false);
            } else if byte_count == 0 {
                self.text.push(b'\n');
            } else if end.is_none() {
                continue;
            } else if self.text.ends_with(b"\r") && self.input.fill_buf()?.starts_with(b"\n") {
                self.input.consume(1);
                self.text.push(b'\n');
            }
            self.last_line += 1;
            return Ok(true);
        }
    }
}

/// Passes the CSV parser at most one line per read, so that `text` is exactly the row that it has
/// parsed.
impl<R: BufRead> Read for LineReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.consumed_bytes == self.text.len() && !self.append_line()? {
            return Ok(0);
        }
        let byte_count = (&self.text[self.consumed_bytes..]).read(buffer)?;
        self.consumed_bytes += byte_count;
        Ok(byte_count)
    }
}

pub fn check_row_length(row: &[u8], line: u64) -> io::Result<()> {
    match row.len() {
        ..=MAX_ROW_BYTES => Ok(()),
        _ => Err(build_row_too_long_error(line)),
    }
}

fn build_row_too_long_error(line: u64) -> io::Error {
    let reason = format!("line {line} starts a row of more than 1 MiB: is a quote left open?");
    io::Error::new(io::ErrorKind::InvalidData, reason)
}
