//! Keys, values and seeded request traces.

use fastrand::Rng;

pub type Key = [u8; 8];

/// The same length as the record of a plain link with an 87-byte URL.
pub const VALUE: [u8; 95] = [b'u'; 95];

pub fn make_key(index: usize) -> Key {
    (index as u64).to_le_bytes()
}

/// Generates `request_count` keys below `link_count`, where the nth most popular has the weight 1 /
/// n^`exponent`. An exponent of zero is uniform. Rank is independent of the key's index.
pub fn generate_zipf_trace(link_count: usize, exponent: f64, request_count: usize) -> Vec<Key> {
    let mut rng = Rng::with_seed(1);
    let mut keys_by_rank: Vec<_> = (0..link_count).map(make_key).collect();
    rng.shuffle(&mut keys_by_rank);
    let mut total_weight = 0.0;
    let cumulative_weights: Vec<_> = (1..=link_count)
        .map(|rank| {
            total_weight += (rank as f64).powf(-exponent);
            total_weight
        })
        .collect();
    let sample_key = |_| {
        let sample = rng.f64() * total_weight;
        keys_by_rank[cumulative_weights.partition_point(|&sum| sum < sample)]
    };
    (0..request_count).map(sample_key).collect()
}
