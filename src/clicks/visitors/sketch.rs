//! A mergeable cardinality sketch (probabilistic counting with stochastic averaging). This is a
//! persistent format.
//!
//! The sketch is a bitmap of 20 planes of 8,192 bits. A hash sets one bit, its *coupon*: in each of
//! the first 7 planes with probability 1/8, and in each further plane with half the probability of
//! the previous one. The estimate is the cardinality for which the number of set bits is the
//! expected one. Its standard error is below 0.8%, and small counts are nearly always exact.
//!
//! An encoded sketch is the bitmap, or else a shorter, unordered list of coupons. A coupon is 16
//! little-endian bits (its index in the plane, and 3 bits of the plane), followed by the plane's
//! number if that is 7 or more.

const INDEX_BITS: u32 = 13;
const PLANE_BITS: usize = 1 << INDEX_BITS;
const UNIFORM_PLANE_COUNT: u32 = 7;
const PLANE_COUNT: u32 = 20;
/// The size of an encoded bitmap. Every list of coupons is shorter.
pub const BITMAP_BYTES: usize = PLANE_COUNT as usize * PLANE_BITS / 8;
pub const COUPON_BITS: u32 = 18;

/// The position of a bit in the bitmap.
pub type Coupon = u32;

#[inline]
pub fn hash_to_coupon(hash: u64) -> Coupon {
    let uniform_plane = (hash >> INDEX_BITS) as u32 & 7;
    let geometric_offset = (hash >> 16)
        .trailing_zeros()
        .min(PLANE_COUNT - UNIFORM_PLANE_COUNT - 1);
    let plane = uniform_plane + geometric_offset * u32::from(uniform_plane == UNIFORM_PLANE_COUNT);
    (plane << INDEX_BITS) | (hash as u32 % PLANE_BITS as u32)
}

/// A set of coupons. It is reused through [`Self::clear`], which costs as much as its contents.
pub struct Sketch {
    bitmap: Box<[u8; BITMAP_BYTES]>,
    /// The encoded coupons. Unused if `is_dense`.
    list: Vec<u8>,
    /// The indices of the bytes of `bitmap` that contain the coupons in `list`.
    used_bytes: Vec<u16>,
    is_dense: bool,
}

impl Default for Sketch {
    fn default() -> Self {
        Self {
            bitmap: Box::new([0; _]),
            list: Vec::new(),
            used_bytes: Vec::new(),
            is_dense: false,
        }
    }
}

impl Sketch {
    #[inline]
    pub fn add_coupon(&mut self, coupon: Coupon) {
        let (byte_index, mask) = (coupon as usize / 8, 1 << (coupon % 8));
        let previous_byte = self.bitmap[byte_index];
        self.bitmap[byte_index] |= mask;
        if !self.is_dense && previous_byte & mask == 0 {
            let (plane, index) = (coupon >> INDEX_BITS, coupon % PLANE_BITS as u32);
            let encoded = index | plane.min(UNIFORM_PLANE_COUNT) << INDEX_BITS | plane << 16;
            // Truncating avoids a branch on the plane, which is unpredictable.
            let end = self.list.len() + 2 + usize::from(plane >= UNIFORM_PLANE_COUNT);
            self.list.extend_from_slice(&encoded.to_le_bytes());
            self.list.truncate(end);
            self.used_bytes.push(byte_index as u16);
            self.is_dense = end >= BITMAP_BYTES;
        }
    }

    /// Adds the coupons of the sketch `encoded`. Any bytes are a valid sketch.
    #[inline]
    pub fn add_encoded(&mut self, mut encoded: &[u8]) {
        if encoded.len() == BITMAP_BYTES {
            let bytes = self.bitmap.iter_mut().zip(encoded);
            bytes.for_each(|(byte, other)| *byte |= other);
            self.is_dense = true;
            return;
        }
        while let &[low, high, ..] = encoded {
            let coupon = u32::from(u16::from_le_bytes([low, high]));
            let is_long = coupon >> INDEX_BITS == UNIFORM_PLANE_COUNT;
            let plane = u32::from(*encoded.get(2).unwrap_or(&0)).min(PLANE_COUNT - 1);
            let long_coupon = (plane << INDEX_BITS) | (coupon % PLANE_BITS as u32);
            self.add_coupon(std::hint::select_unpredictable(
                is_long,
                long_coupon,
                coupon,
            ));
            encoded = encoded.get(2 + usize::from(is_long)..).unwrap_or_default();
        }
    }

    /// Returns the union of the encoded `sketches`, using this sketch as a buffer.
    #[inline]
    pub fn replace_with_union<'a>(
        &'a mut self,
        mut sketches: impl ExactSizeIterator<Item = &'a [u8]>,
    ) -> &'a [u8] {
        if sketches.len() == 1 {
            return sketches.next().unwrap_or_default();
        }
        self.clear();
        sketches.for_each(|encoded| self.add_encoded(encoded));
        self.as_encoded()
    }

    /// Returns the encoded sketch, which is empty if it has no coupon.
    #[inline]
    pub fn as_encoded(&self) -> &[u8] {
        match self.is_dense {
            true => &*self.bitmap,
            false => &self.list,
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        match std::mem::take(&mut self.is_dense) {
            true => self.bitmap.fill(0),
            false => {
                (self.used_bytes.iter()).for_each(|&index| self.bitmap[usize::from(index)] = 0)
            }
        }
        self.used_bytes.clear();
        self.list.clear();
    }

    /// Estimates the number of distinct hashes that were added.
    pub fn estimate_cardinality(&self) -> u64 {
        let words = self.bitmap.as_chunks().0.iter();
        let coupon_count = match self.is_dense {
            true => words
                .map(|&word| u64::from_le_bytes(word).count_ones())
                .sum(),
            false => self.used_bytes.len() as u32,
        };
        // No finite cardinality is expected to fill the bitmap.
        let coupon_count = f64::from(coupon_count).min(8.0 * BITMAP_BYTES as f64 - 1.0);
        // Newton's method converges from below, since the expected count is concave.
        let mut cardinality = coupon_count;
        loop {
            let (mut expected_count, mut slope) = (0.0, 0.0);
            for plane in 0..PLANE_COUNT {
                let halvings = (plane.min(PLANE_COUNT - 2) + 1).saturating_sub(UNIFORM_PLANE_COUNT);
                let probability = 0.125 / f64::from(1 << halvings);
                let unset_fraction = (-cardinality * probability / PLANE_BITS as f64).exp();
                expected_count += PLANE_BITS as f64 * (1.0 - unset_fraction);
                slope += probability * unset_fraction;
            }
            let step = (coupon_count - expected_count) / slope;
            cardinality += step;
            if step < 0.01 {
                return cardinality.round() as u64;
            }
        }
    }
}

/// The union of encoded sketches, which allocates a bitmap only once it is as large as one.
#[derive(Default)]
pub struct LazyUnion {
    /// Concatenated lists of coupons, with duplicates.
    lists: Vec<u8>,
    sketch: Option<Sketch>,
}

impl LazyUnion {
    /// Returns the number of bytes by which the memory use grew.
    #[inline]
    pub fn add_encoded(&mut self, encoded: &[u8]) -> usize {
        match &mut self.sketch {
            Some(sketch) => {
                sketch.add_encoded(encoded);
                0
            }
            None if self.lists.len() + encoded.len() < BITMAP_BYTES => {
                self.lists.extend_from_slice(encoded);
                encoded.len()
            }
            None => {
                self.sketch.insert(Sketch::default()).add_encoded(encoded);
                3 * BITMAP_BYTES
            }
        }
    }

    pub fn merge_into(&self, output: &mut Sketch) {
        output.add_encoded(&self.lists);
        output.add_encoded(self.sketch.as_ref().map_or(&[], Sketch::as_encoded));
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use xxhash_rust::xxh3::xxh3_64_with_seed;

    use super::*;

    fn build_sketch(values: Range<u64>, seed: u64) -> Sketch {
        let mut sketch = Sketch::default();
        for value in values {
            sketch.add_coupon(hash_to_coupon(xxh3_64_with_seed(
                &value.to_le_bytes(),
                seed,
            )));
        }
        sketch
    }

    #[test]
    fn estimate_is_within_three_percent() {
        for (cardinality, seed_count) in [
            (0, 1),
            (1, 9),
            (10, 9),
            (999, 9),
            (20_000, 9),
            (2_000_000, 2),
        ] {
            for seed in 0..seed_count {
                let estimate = build_sketch(0..cardinality, seed).estimate_cardinality();
                assert!(
                    estimate.abs_diff(cardinality) <= cardinality * 3 / 100,
                    "{estimate} for {cardinality}"
                );
            }
        }
    }

    #[test]
    fn union_of_encoded_sketches_equals_sketch_of_union() {
        let mut merged = Sketch::default();
        for end in [60_000, 12_000, 40] {
            let mut union = LazyUnion::default();
            for values in [0..end / 2, end / 4..end, 0..end / 8] {
                union.add_encoded(build_sketch(values, 1).as_encoded());
            }
            merged.clear();
            union.merge_into(&mut merged);
            assert!(merged.bitmap == build_sketch(0..end, 1).bitmap, "{end}");
            assert!(merged.as_encoded().len() as u64 <= end * 5 / 2);
        }
    }

    #[test]
    fn full_bitmap_has_finite_estimate() {
        let mut sketch = Sketch::default();
        sketch.add_encoded(&[0xff; BITMAP_BYTES]);
        assert!((1 << 30..1 << 32).contains(&sketch.estimate_cardinality()));
    }
}
