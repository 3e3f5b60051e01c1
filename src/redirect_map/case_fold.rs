//! Case folding that preserves byte offsets: a character whose lower case has another length in
//! UTF-8 is left as it is.

pub fn fold_character(character: char) -> char {
    let mut lower_case = character.to_lowercase();
    match (lower_case.next(), lower_case.next()) {
        (Some(folded), None) if folded.len_utf8() == character.len_utf8() => folded,
        _ => character,
    }
}

/// Replaces the contents of `out` with the folded `text`.
pub fn fold_case(text: &[u8], out: &mut Vec<u8>) {
    out.clear();
    out.extend(text.iter().map(u8::to_ascii_lowercase));
    if !text.is_ascii()
        && let Ok(text) = str::from_utf8(text)
    {
        for (offset, character) in text.char_indices() {
            fold_character(character).encode_utf8(&mut out[offset..]);
        }
    }
}

#[inline]
pub fn is_equal(left: &[u8], right: &[u8], ignores_case: bool) -> bool {
    left == right || (ignores_case && left.len() == right.len() && is_equal_folded(left, right))
}

fn is_equal_folded(left: &[u8], right: &[u8]) -> bool {
    if left.is_ascii() {
        return left.eq_ignore_ascii_case(right);
    }
    let (Ok(left), Ok(right)) = (str::from_utf8(left), str::from_utf8(right)) else {
        return false;
    };
    left.chars()
        .map(fold_character)
        .eq(right.chars().map(fold_character))
}
