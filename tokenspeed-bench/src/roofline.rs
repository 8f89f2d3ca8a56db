//! A device's ceilings, and which of them limits a problem.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tokenspeed_kernel::Cost;

/// Which of the device's ceilings limits a problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bound {
    /// Moving its bytes takes longer than its arithmetic.
    Memory,
    /// The reverse.
    Arithmetic,
}

/// The device's measured ceilings for one problem.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Roofline {
    /// Arithmetic in the problem's dtype, in 10¹² FLOP/s. It is 0, and `null` in a file, where the
    /// device's instruction for that dtype has no probe.
    #[serde(serialize_with = "zero_as_null", deserialize_with = "null_as_zero")]
    pub peak_tflops: f64,
    /// Reading memory, in 10⁹ bytes per second.
    pub peak_gb_s: f64,
    /// A cold call that takes less than this many microseconds cannot have done the work.
    pub impossible_below_us: f64,
    /// Where the peak is unknown, what a slower instruction reached.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    least_tflops: Option<f64>,
}

impl Roofline {
    /// The rates are per second.
    pub(crate) fn new(flops: f64, bytes: f64, impossible_below_us: f64) -> Self {
        Self {
            peak_tflops: flops / 1e12,
            peak_gb_s: bytes / 1e9,
            impossible_below_us,
            least_tflops: None,
        }
    }

    /// Takes the measured arithmetic for a lower bound of the peak.
    pub(crate) fn with_unknown_peak(self) -> Self {
        Self {
            peak_tflops: 0.0,
            least_tflops: Some(self.peak_tflops),
            ..self
        }
    }

    /// [`peak_tflops`](Self::peak_tflops), if it is known.
    pub fn known_peak_tflops(&self) -> Option<f64> {
        (self.peak_tflops > 0.0).then_some(self.peak_tflops)
    }

    /// The microseconds that `cost` takes at the known ceilings, and which of them sets that.
    pub fn limit(&self, cost: Cost) -> (f64, Bound) {
        let memory_us = cost.bytes / self.peak_gb_s / 1e3;
        match self
            .known_peak_tflops()
            .map(|peak| arithmetic_us(cost, peak))
        {
            Some(time) if time > memory_us => (time, Bound::Arithmetic),
            _ => (memory_us, Bound::Memory),
        }
    }

    /// As [`limit`](Self::limit), unless an unknown peak could be the limit.
    pub(crate) fn known_limit(&self, cost: Cost) -> Option<(f64, Bound)> {
        let (limit_us, bound) = self.limit(cost);
        let least_tflops = self.known_peak_tflops().or(self.least_tflops)?;
        (arithmetic_us(cost, least_tflops) <= limit_us).then_some((limit_us, bound))
    }
}

fn arithmetic_us(cost: Cost, tflops: f64) -> f64 {
    cost.flops / tflops / 1e6
}

fn zero_as_null<S: Serializer>(&value: &f64, serializer: S) -> Result<S::Ok, S::Error> {
    (value != 0.0).then_some(value).serialize(serializer)
}

fn null_as_zero<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}
