//! A keyed bijection from numbers to codes, whose order is unpredictable without the key.
//!
//! A number's base62 digits are split into two halves. A Feistel network alternately adds a keyed hash
//! of one half to the other, modulo that half's range, so every round is invertible and the result
//! has as many digits as the number.
//!
//! This is a stored format. Any change would make new codes collide with those already issued.

use siphasher::sip::SipHasher13;

pub const BASE62_ALPHABET: &[u8; 62] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
const BASE: u64 = BASE62_ALPHABET.len() as u64;
const MIN_DIGITS: u32 = 7;
const FEISTEL_ROUNDS: u8 = 10;
/// The number of seven-character codes.
pub const CODE_COUNT: i64 = BASE.pow(MIN_DIGITS) as i64;

/// One installation's mapping from numbers to codes.
#[derive(Clone)]
pub struct Permutation {
    hasher: SipHasher13,
}

impl Permutation {
    /// The key is random for each installation, and never changes.
    pub fn new(key: [u8; 16]) -> Self {
        let hasher = SipHasher13::new_with_key(&key);
        Self { hasher }
    }

    /// Seven base62 characters for a number below 62^7, and beyond that as many as it has digits.
    pub fn encode(&self, number: u64) -> String {
        let digit_count = number.checked_ilog(BASE).unwrap_or(0) + 1;
        self.encode_with_width(number, digit_count.max(MIN_DIGITS))
    }

    /// Inverts [`Self::encode`]. Returns `None` unless `code` is seven base62 characters.
    pub fn decode(&self, code: &str) -> Option<u64> {
        if code.len() != MIN_DIGITS as usize {
            return None;
        }
        let (widths, moduli) = split_digits(MIN_DIGITS);
        let decode_half = |digits: &[u8]| {
            digits.iter().rev().try_fold(0, |half, digit| {
                Some(half * BASE + BASE62_ALPHABET.binary_search(digit).ok()? as u64)
            })
        };
        let (first_digits, second_digits) = code.as_bytes().split_at(widths[0] as usize);
        let mut halves = [decode_half(first_digits)?, decode_half(second_digits)?];
        for round in (0..FEISTEL_ROUNDS).rev() {
            let half_index = usize::from(round % 2);
            let modulus = moduli[half_index];
            let hash = self.hash_half(halves[1 - half_index], MIN_DIGITS, round);
            halves[half_index] = (halves[half_index] + modulus - hash % modulus) % modulus;
        }
        Some(halves[0] * moduli[1] + halves[1])
    }

    fn hash_half(&self, half: u64, digit_count: u32, round: u8) -> u64 {
        // A half has at most 36 bits, which leaves 16 bits for domain separation by width and round.
        let input = half << 16 | u64::from(digit_count) << 8 | u64::from(round);
        self.hasher.hash(&input.to_le_bytes())
    }

    fn encode_with_width(&self, number: u64, digit_count: u32) -> String {
        let (widths, moduli) = split_digits(digit_count);
        let mut halves = [number / moduli[1], number % moduli[1]];
        for round in 0..FEISTEL_ROUNDS {
            let half_index = usize::from(round % 2);
            let hash = self.hash_half(halves[1 - half_index], digit_count, round);
            halves[half_index] =
                (halves[half_index] + hash % moduli[half_index]) % moduli[half_index];
        }
        let mut code = String::with_capacity(digit_count as usize);
        for (mut half, width) in halves.into_iter().zip(widths) {
            for _ in 0..width {
                code.push(char::from(BASE62_ALPHABET[(half % BASE) as usize]));
                half /= BASE;
            }
        }
        code
    }
}

/// Returns the digit count and the modulus of each half.
fn split_digits(digit_count: u32) -> ([u32; 2], [u64; 2]) {
    let widths = [digit_count / 2, digit_count - digit_count / 2];
    (widths, widths.map(|width| BASE.pow(width)))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    const TEST_KEY: [u8; 16] = *b"0123456789abcdef";

    #[test]
    fn codes_match_golden_values() {
        let permutation = Permutation::new(TEST_KEY);
        let codes = [0, 1, BASE.pow(7) - 1, BASE.pow(7), u64::MAX].map(|id| permutation.encode(id));
        assert_eq!(
            codes,
            ["wbNtgaJ", "UvUlwvj", "KWqB5Px", "kEd8xYiF", "hh0vpPaGFu0"]
        );
    }

    #[test]
    fn permutation_is_injective_for_small_widths() {
        let permutation = Permutation::new(TEST_KEY);
        for digit_count in [2, 3] {
            let ids = 0..BASE.pow(digit_count);
            let encode = |id| permutation.encode_with_width(id, digit_count);
            assert_eq!(
                ids.clone().map(encode).collect::<HashSet<_>>().len(),
                ids.count()
            );
        }
    }

    #[test]
    fn distinct_ids_yield_distinct_codes_for_random_keys() {
        let mut rng = fastrand::Rng::with_seed(62);
        for _ in 0..8 {
            let permutation = Permutation::new(rng.u128(..).to_le_bytes());
            let boundary_ids = (7..=10)
                .flat_map(|digit_count| BASE.pow(digit_count) - 200..BASE.pow(digit_count) + 200);
            let random_ids = (0..2000).map(|_| rng.u64(..) >> rng.u32(..64));
            let ids: HashSet<_> = (0..1000).chain(boundary_ids).chain(random_ids).collect();
            let mut codes = HashSet::new();
            for id in ids {
                let code = permutation.encode(id);
                assert_eq!(code.len() == 7, id < BASE.pow(7), "{id} became {code}");
                assert!(code.bytes().all(|byte| byte.is_ascii_alphanumeric()));
                assert_eq!(permutation.decode(&code), (code.len() == 7).then_some(id));
                assert!(codes.insert(code), "{id} repeats a code");
            }
        }
    }

    #[test]
    fn consecutive_ids_vary_in_every_position() {
        let permutation = Permutation::new(TEST_KEY);
        let codes: Vec<_> = (0..1000).map(|id| permutation.encode(id)).collect();
        for position in 0..7 {
            let characters: HashSet<_> =
                codes.iter().map(|code| code.as_bytes()[position]).collect();
            assert_eq!(characters.len(), BASE62_ALPHABET.len());
        }
    }

    #[test]
    fn different_keys_yield_different_codes() {
        assert_ne!(
            Permutation::new(TEST_KEY).encode(1),
            Permutation::new([0; 16]).encode(1)
        );
    }
}
