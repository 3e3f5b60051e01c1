//! Key distributions, which select the link for each request.

use std::ops::Range;

use fastrand::Rng;

/// A prime greater than any link count, so multiplying by it modulo the count is a permutation.
const SHUFFLE_MULTIPLIER: u64 = 2_654_435_761;

#[derive(Clone)]
pub enum KeyDistribution {
    /// The link of rank k is requested with a probability proportional to 1/k.
    Zipf,
    Uniform,
    /// The links of these ranks, once each.
    Once(Range<usize>),
}

impl KeyDistribution {
    /// Returns the number of the next link to request, out of `link_count`. Adjacent ranks map to
    /// distant numbers, so a server gains no locality from the creation order.
    pub fn next_link_number(&mut self, link_count: usize, rng: &mut Rng) -> Option<usize> {
        let rank = match self {
            Self::Zipf => sample_zipf_rank(link_count, rng),
            Self::Uniform => rng.usize(..link_count),
            Self::Once(ranks) => ranks.next()?,
        };
        Some((rank as u64 * SHUFFLE_MULTIPLIER % link_count as u64) as usize)
    }
}

/// Samples a zero-based rank by rejection sampling: rounding a sample from the density 1/x assigns
/// rank k the weight ln((k + ½) / (k − ½)), which is slightly more than 1/k.
fn sample_zipf_rank(link_count: usize, rng: &mut Rng) -> usize {
    let log_range = (2.0 * link_count as f64 + 1.0).ln();
    loop {
        let rank = (0.5 * (rng.f64() * log_range).exp())
            .round()
            .clamp(1.0, link_count as f64);
        if rng.f64() * rank * ((rank + 0.5) / (rank - 0.5)).ln() <= 1.0 {
            return rank as usize - 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zipf_frequency_is_inversely_proportional_to_rank() {
        const SAMPLE_COUNT: usize = 400_000;
        let mut rng = Rng::with_seed(1);
        let mut request_counts = [0.0; 50];
        for _ in 0..SAMPLE_COUNT {
            request_counts[sample_zipf_rank(request_counts.len(), &mut rng)] += 1.0;
        }
        let harmonic: f64 = (1..=50).map(|rank| 1.0 / f64::from(rank)).sum();
        for (actual, rank) in request_counts.into_iter().zip(1..) {
            let expected = SAMPLE_COUNT as f64 / harmonic / f64::from(rank);
            assert!(
                (actual - expected).abs() < 4.0 * expected.sqrt(),
                "rank {rank}: {actual}, not {expected}"
            );
        }
    }

    #[test]
    fn disjoint_rank_ranges_request_every_link_once() {
        let mut rng = Rng::with_seed(1);
        let mut requested = Vec::new();
        for mut keys in [
            KeyDistribution::Once(0..400),
            KeyDistribution::Once(400..1000),
        ] {
            requested.extend(std::iter::from_fn(|| keys.next_link_number(1000, &mut rng)));
        }
        assert!(!requested.is_sorted());
        requested.sort_unstable();
        assert_eq!(requested, Vec::from_iter(0..1000));
    }
}
