//! The lengths of a generated batch, which has the spread that its shape states.

use super::runs::Runs;
use crate::{Error, Result, Shape, ops::define::sizes};

/// Knuth's multiplicative hash, which scatters neighbouring numbers.
const SCATTER: usize = 2_654_435_761;
/// Without `longest_len`, no length is further above the mean, in deviations.
const MAX_DEVIATIONS: usize = 8;

/// No generated sequence is longer.
pub(super) fn bound(mean: usize, longest: Option<usize>, deviation: Option<usize>) -> usize {
    let by_deviation = deviation.unwrap_or(0).saturating_mul(MAX_DEVIATIONS);
    longest.unwrap_or(mean.saturating_add(by_deviation))
}

pub(super) fn check_longest(mean: usize, longest: Option<usize>) -> Result<()> {
    match longest {
        Some(longest) if longest < mean => Err(Error::invalid(format!(
            "longest_len={longest} is below the mean length, seq_len={mean}"
        ))),
        _ => Ok(()),
    }
}

/// For an op that has the bound `max_seqlen_k`, and takes the mean as a hint.
pub(super) fn check_hints(
    max: usize,
    mean: Option<usize>,
    longest: Option<usize>,
    deviation: Option<usize>,
) -> Result<()> {
    for (name, len) in [("seq_len", mean), ("longest_len", longest)] {
        if let Some(len) = len.filter(|&len| len > max) {
            return Err(Error::invalid(format!(
                "{name}={len} is above max_seqlen_k={max}"
            )));
        }
    }
    match (mean, longest.or(deviation)) {
        (Some(mean), _) => check_longest(mean, longest),
        (None, Some(_)) => Err(Error::invalid(
            "longest_len and len_deviation need the mean length, seq_len",
        )),
        (None, None) => Ok(()),
    }
}

/// What a shape says of the lengths in a paged cache.
pub(super) struct Stated {
    pub batch: usize,
    pub mean: usize,
    /// A length that kernels may rely on no sequence to exceed.
    pub max: Option<usize>,
    longest: Option<usize>,
    deviation: Option<usize>,
    is_ragged: bool,
}

impl Stated {
    /// For the keys of `attention.decode`.
    pub fn by_mean(shape: &Shape) -> Result<Self> {
        let [batch, mean] = sizes(shape, ["batch", "seq_len"])?;
        Ok(Self::new(shape, batch, mean, None))
    }

    /// Without a mean, every sequence has `max_seqlen_k`.
    pub fn by_max(shape: &Shape) -> Result<Self> {
        let [batch, max] = sizes(shape, ["batch_size", "max_seqlen_k"])?;
        let mean = shape.size("seq_len").unwrap_or(max);
        Ok(Self::new(shape, batch, mean, Some(max)))
    }

    fn new(shape: &Shape, batch: usize, mean: usize, max: Option<usize>) -> Self {
        Self {
            batch,
            mean,
            max,
            longest: shape.size("longest_len").ok(),
            deviation: shape.size("len_deviation").ok(),
            is_ragged: shape.flag("ragged"),
        }
    }

    /// Their sum is at most `batch · mean`.
    pub fn lengths(&self) -> Result<Runs> {
        let has_spread = self.longest.is_some() || self.deviation.is_some();
        let lengths = match (self.is_ragged, has_spread) {
            (false, false) => return Ok(Runs::even(self.batch, self.mean)),
            (false, true) => spread(self.batch, self.mean, self.longest, self.deviation),
            (true, false) => ragged(self.batch, self.mean),
            (true, true) => {
                return Err(Error::invalid(
                    "ragged cannot go with longest_len or len_deviation",
                ));
            }
        };
        let max = self.max.unwrap_or(usize::MAX);
        Ok(Runs::of_counts(
            lengths.iter().map(|&len| (1, len.min(max))),
        ))
    }
}

/// A full and an empty sequence, and then any lengths in between.
fn ragged(batch: usize, full: usize) -> Vec<usize> {
    let length = |sequence: usize| match sequence {
        0 => full,
        1 => 0,
        _ => sequence * SCATTER % (full + 1),
    };
    (0..batch).map(length).collect()
}

/// The longest sequence, and log-normal others that make up the mean and the deviation.
fn spread(
    batch: usize,
    mean: usize,
    longest: Option<usize>,
    deviation: Option<usize>,
) -> Vec<usize> {
    let mut total = batch * mean;
    let variance = (deviation.unwrap_or(0) as f64).powi(2);
    let mut squares = batch as f64 * ((mean as f64).powi(2) + variance);
    let mut lengths = Vec::new();
    if let Some(longest) = longest {
        let longest = longest.min(total);
        lengths.push(longest);
        total -= longest;
        squares -= (longest as f64).powi(2);
    }

    let weights = log_normal_weights(batch - lengths.len(), squares / (total as f64).powi(2));
    let bound = bound(mean, longest, deviation);
    // From the longest down, so that what the bound cuts off goes to the others.
    let mut weight_left: f64 = weights.iter().sum();
    for weight in weights.into_iter().rev() {
        let share = (total as f64 * weight / weight_left).round() as usize;
        let length = share.min(bound).min(total);
        lengths.push(length);
        total -= length;
        weight_left -= weight;
    }

    // A server's batch is in no order.
    let mut numbered = Vec::from_iter((1usize..).zip(lengths));
    numbered.sort_by_key(|(number, _)| number.wrapping_mul(SCATTER) as u32);
    numbered.into_iter().map(|(_, length)| length).collect()
}

/// Rising quantiles of a log-normal distribution, whose Σw² / (Σw)² is near `concentration`.
fn log_normal_weights(count: usize, concentration: f64) -> Vec<f64> {
    const MAX_SIGMA: f64 = 8.0;
    const BISECTIONS: usize = 30;
    let normals =
        Vec::from_iter((0..count).map(|i| normal_quantile((i as f64 + 0.5) / count as f64)));
    let weights = |sigma: f64| normals.iter().map(move |normal| (sigma * normal).exp());

    let mut low = 0.0;
    let mut high = MAX_SIGMA;
    for _ in 0..BISECTIONS {
        let sigma = (low + high) / 2.0;
        let sum: f64 = weights(sigma).sum();
        let squares: f64 = weights(sigma).map(|weight| weight * weight).sum();
        if squares / (sum * sum) < concentration {
            low = sigma;
        } else {
            high = sigma;
        }
    }
    weights(low).collect()
}

/// Tukey's approximation.
fn normal_quantile(share: f64) -> f64 {
    4.91 * (share.powf(0.14) - (1.0 - share).powf(0.14))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_long_sequence_leaves_the_others_even() {
        // The second is the deviation that such a batch has, rounded down.
        for deviation in [None, Some(3936)] {
            let mut lengths = spread(64, 1008, Some(32256), deviation);
            lengths.sort_unstable();
            assert_eq!(lengths.pop(), Some(32256));
            assert_eq!(lengths, [512; 63]);
        }
    }

    #[test]
    fn lengths_have_the_stated_mean_and_deviation() {
        for longest in [None, Some(20_000)] {
            let lengths = spread(64, 2048, longest, Some(3000));
            assert_eq!(lengths.iter().sum::<usize>(), 64 * 2048);
            let squares = lengths.iter().map(|&len| (len as f64 - 2048.0).powi(2));
            let deviation = (squares.sum::<f64>() / 64.0).sqrt();
            assert!((deviation - 3000.0).abs() < 3.0, "{deviation}");
            assert!(!lengths.is_sorted() && !lengths.iter().rev().is_sorted());
        }
    }

    #[test]
    fn a_spread_that_no_batch_has_stays_within_the_bounds() {
        for (batch, longest) in [(1, Some(900)), (2, Some(900)), (3, None), (50, Some(101))] {
            let lengths = spread(batch, 100, longest, Some(5000));
            assert_eq!(lengths.len(), batch);
            assert!(lengths.iter().sum::<usize>() <= batch * 100);
            let bound = bound(100, longest, Some(5000));
            assert!(lengths.iter().all(|&len| len <= bound), "{lengths:?}");
        }
    }
}
