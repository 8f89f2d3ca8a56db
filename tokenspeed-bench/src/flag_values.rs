//! Parsers of the values that flags take.

use std::time::Duration;

pub fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text
        .trim_end_matches('s')
        .parse()
        .ok()
        .filter(|&seconds| seconds > 0.0);
    seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("expected a positive number of seconds".into())
}

pub fn seconds_or_zero(text: &str) -> Result<Duration, String> {
    match text.trim_end_matches('s').parse() {
        Ok(0.0) => Ok(Duration::ZERO),
        _ => seconds(text).map_err(|_| "expected a number of seconds from 0 up".into()),
    }
}

/// A percentage from 0 up, as a share of 1.
pub fn percent(text: &str) -> Result<f64, String> {
    let percent = text
        .trim_end_matches('%')
        .parse::<f64>()
        .ok()
        .filter(|percent| percent.is_finite() && *percent >= 0.0);
    percent
        .map(|percent| percent / 100.0)
        .ok_or("expected a percentage such as 2.5".into())
}

pub fn positive(text: &str) -> Result<usize, String> {
    text.parse()
        .ok()
        .filter(|&count| count > 0)
        .ok_or("expected a positive integer".into())
}
