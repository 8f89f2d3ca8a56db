//! Timing one call.

mod cache;
mod stopwatch;

use std::collections::BTreeSet;

pub(crate) use cache::HostBallast;
use serde::{Deserialize, Serialize};
pub(crate) use stopwatch::{Method, Stopwatch};

use crate::stats;

/// What measures a call.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Timer {
    /// CUPTI where it can be had, else events; on the CPU, wall
    Auto,
    /// The device's own records: first start to last end of the call's work
    Cupti,
    /// A pair of CUDA events, which adds a few microseconds
    Events,
    /// A pair of events around a replay of the call as a CUDA graph
    Graph,
    /// The host's clock around the call and a wait for the device
    Wall,
}

/// What the cache holds when a call starts.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Cache {
    /// Other data, as when a model's weights stream through it
    Cold,
    /// The call's operands, which were just written
    Warm,
}

macro_rules! display_as_flag_value {
    ($($type:ty),*) => {$(
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                clap::ValueEnum::to_possible_value(self).map_or(Ok(()), |value| f.pad(value.get_name()))
            }
        }
    )*};
}

display_as_flag_value!(Timer, Cache);

/// A GPU's state, read after each block of samples. A clock that the driver does not tell is 0.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Clocks {
    /// The lowest multiprocessor clock seen.
    pub lowest_sm_mhz: u32,
    /// The highest.
    pub highest_sm_mhz: u32,
    /// The lowest memory clock seen.
    pub memory_mhz: u32,
    /// Every reason seen for which the card slowed itself.
    pub throttling: BTreeSet<String>,
}

impl Clocks {
    pub(crate) const UNKNOWN_MHZ: u32 = 0;

    pub(crate) fn merge(mut self, other: Self) -> Self {
        let lowest = |clocks: [u32; 2]| {
            let known = clocks.into_iter().filter(|&mhz| mhz != Self::UNKNOWN_MHZ);
            known.min().unwrap_or(Self::UNKNOWN_MHZ)
        };
        self.throttling.extend(other.throttling);
        Self {
            lowest_sm_mhz: lowest([self.lowest_sm_mhz, other.lowest_sm_mhz]),
            highest_sm_mhz: self.highest_sm_mhz.max(other.highest_sm_mhz),
            memory_mhz: lowest([self.memory_mhz, other.memory_mhz]),
            throttling: self.throttling,
        }
    }
}

/// The times of one case, and how they were taken.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Timing {
    /// The timer that was really used.
    pub timer: Timer,
    /// The cache's state.
    pub cache: Cache,
    /// `None` for the CPU, and where NVML is missing.
    pub clocks: Option<Clocks>,
    /// Each fallback, and anything else that qualifies the figures.
    pub notes: Vec<String>,
    /// Microseconds per call, in the order taken.
    pub samples_us: Vec<f64>,
}

impl Timing {
    /// The `p`th percentile in microseconds, for `p` from 0 to 100.
    pub fn percentile(&self, p: f64) -> f64 {
        stats::percentile(&self.samples_us, p)
    }

    /// Half the width of the median's 95% interval within this run, as a share of the median.
    pub fn noise(&self) -> f64 {
        stats::median_noise(
            self.percentile(50.0),
            stats::robust_deviation(&self.samples_us),
            self.samples_us.len(),
        )
    }
}
