//! Percentiles, and how sure a median is.

/// Interpolates at rank (n − 1) · p / 100. NaN for no samples.
pub fn percentile(samples: &[f64], p: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let Some(last) = sorted.len().checked_sub(1) else {
        return f64::NAN;
    };
    let rank = last as f64 * p.clamp(0.0, 100.0) / 100.0;
    let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
    below + (above - below) * rank.fract()
}

/// Half the width of the median's 95% interval, as a share of it, given the samples' standard deviation.
///
/// Neighbouring samples share the machine's mood, so ten count as one.
pub fn median_noise(median: f64, deviation: f64, count: usize) -> f64 {
    let independent = (count as f64 / 10.0).max(1.0);
    1.96 * 1.253 * deviation / independent.sqrt() / median
}

/// The factor by which a ratio of two medians may be off either way, from independent errors as shares of it.
pub fn doubt(errors: &[f64]) -> f64 {
    1.0 + errors.iter().copied().fold(0.0, f64::hypot)
}

/// The standard deviation from the quartiles, which outliers do not move.
pub fn robust_deviation(samples: &[f64]) -> f64 {
    (percentile(samples, 75.0) - percentile(samples, 25.0)) / 1.349
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_interpolate_like_numpy() {
        let samples = [4.0, 1.0, 3.0, 2.0];
        assert_eq!(
            [0.0, 50.0, 90.0, 100.0].map(|p| percentile(&samples, p)),
            [1.0, 2.5, 3.7, 4.0]
        );
        assert_eq!(percentile(&[7.0], 99.0), 7.0);
    }
}
