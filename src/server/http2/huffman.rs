//! Decodes HPACK's Huffman code (RFC 7541, section 5.2). The code is canonical, so the length of
//! each symbol's code determines it.

/// The code length in bits of each byte, and last of the end-of-string symbol (RFC 7541, appendix B).
const CODE_LENGTHS: [u8; 257] = [
    13, 23, 28, 28, 28, 28, 28, 28, 28, 24, 30, 28, 28, 30, 28, 28, 28, 28, 28, 28, 28, 28, 30, 28,
    28, 28, 28, 28, 28, 28, 28, 28, 6, 10, 10, 12, 13, 6, 8, 11, 10, 10, 8, 11, 8, 6, 6, 6, 5, 5,
    5, 6, 6, 6, 6, 6, 6, 6, 7, 8, 15, 6, 12, 10, 13, 6, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7,
    7, 7, 7, 7, 7, 7, 7, 7, 8, 7, 8, 13, 19, 13, 14, 6, 15, 5, 6, 5, 6, 5, 6, 6, 6, 5, 7, 7, 6, 6,
    6, 5, 6, 7, 6, 5, 5, 6, 7, 7, 7, 7, 7, 15, 11, 14, 13, 28, 20, 22, 20, 20, 22, 22, 22, 23, 22,
    23, 23, 23, 23, 23, 24, 23, 24, 24, 22, 23, 24, 23, 23, 23, 23, 21, 22, 23, 22, 23, 23, 24, 22,
    21, 20, 22, 22, 23, 23, 21, 23, 22, 22, 24, 21, 22, 23, 23, 21, 21, 22, 21, 23, 22, 23, 23, 20,
    22, 22, 22, 23, 22, 22, 23, 26, 26, 20, 19, 22, 23, 22, 25, 26, 26, 26, 27, 27, 26, 24, 25, 19,
    21, 26, 27, 27, 26, 27, 24, 21, 21, 26, 26, 28, 27, 27, 27, 20, 24, 20, 21, 22, 21, 21, 23, 22,
    22, 25, 25, 24, 24, 26, 23, 26, 27, 26, 26, 27, 27, 27, 27, 27, 28, 27, 27, 27, 27, 27, 26, 30,
];
const MAX_CODE_BITS: usize = 30;
/// Codes up to this length, which include all letters and digits, are decoded by one table lookup.
const SHORT_CODE_BITS: usize = 8;

struct CodeTables {
    /// The symbols in code order.
    symbols: [u16; 257],
    /// By code length: the first code, and the index in `symbols` of its symbol.
    first_codes: [(u32, u16); MAX_CODE_BITS + 2],
    /// By the next 8 bits of input: the symbol and its code length, which is 0 for a longer code.
    short_codes: [(u8, u8); 1 << SHORT_CODE_BITS],
}

static TABLES: CodeTables = {
    let mut tables = CodeTables {
        symbols: [0; _],
        first_codes: [(0, 0); _],
        short_codes: [(0, 0); _],
    };
    let (mut length, mut code, mut symbol_count, mut short_index) = (1, 0, 0, 0);
    while length <= MAX_CODE_BITS + 1 {
        code <<= 1;
        tables.first_codes[length] = (code, symbol_count as u16);
        let mut symbol = 0;
        while symbol < CODE_LENGTHS.len() {
            if CODE_LENGTHS[symbol] as usize == length {
                tables.symbols[symbol_count] = symbol as u16;
                symbol_count += 1;
                code += 1;
                while length <= SHORT_CODE_BITS && short_index < code << (SHORT_CODE_BITS - length)
                {
                    tables.short_codes[short_index as usize] = (symbol as u8, length as u8);
                    short_index += 1;
                }
            }
            symbol += 1;
        }
        length += 1;
    }
    tables
};

/// Appends the decoded `input` to `output`. Returns `None` if it is not a valid encoding.
#[inline(never)]
pub fn decode_huffman(mut input: &[u8], output: &mut Vec<u8>) -> Option<()> {
    // The unread bits, starting at the most significant one.
    let (mut bits, mut bit_count) = (0u64, 0);
    loop {
        while bit_count <= 56
            && let Some(&byte) = input.split_off_first()
        {
            bits |= u64::from(byte) << (56 - bit_count);
            bit_count += 8;
        }
        let min_bit_count = if input.is_empty() { 0 } else { MAX_CODE_BITS };
        while bit_count >= min_bit_count {
            let (symbol, length) = match TABLES.short_codes[(bits >> 56) as usize] {
                (_, 0) => find_long_code(bits),
                (symbol, length) => (symbol.into(), length.into()),
            };
            if length > bit_count {
                // The padding is at most 7 one bits.
                return (bit_count < 8 && bits.leading_ones() as usize == bit_count).then_some(());
            }
            output.push(u8::try_from(symbol).ok()?);
            bits <<= length;
            bit_count -= length;
        }
    }
}

/// Returns the symbol at the start of `bits`, and its code length.
fn find_long_code(bits: u64) -> (u16, usize) {
    (SHORT_CODE_BITS + 1..=MAX_CODE_BITS)
        .find_map(|length| {
            let (first_code, first_index) = TABLES.first_codes[length];
            let end_index = TABLES.first_codes[length + 1].1;
            let symbols = &TABLES.symbols[first_index.into()..end_index.into()];
            let code = (bits >> (64 - length)) as u32;
            Some((*symbols.get((code - first_code) as usize)?, length))
        })
        .expect("every bit sequence starts with a code")
}
