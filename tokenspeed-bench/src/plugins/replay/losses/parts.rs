//! The parts that a profile's time is split into, and the split of one kernel's time on one shape.

use std::ops::{AddAssign, Index, IndexMut};

use serde::{Serialize, Serializer};

/// Every nanosecond of a profile is in exactly one of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(into = "&str")]
pub enum Part {
    Floor,
    AboveFloor,
    SlowerKernel,
    InWorkload,
    NotTimedAlone,
    Idle,
    OutsideKernels,
    StartUp,
    Noise,
    UnknownFloor,
    NotReplayed,
}

impl Part {
    pub const ALL: [Self; 11] = [
        Self::Floor,
        Self::AboveFloor,
        Self::SlowerKernel,
        Self::InWorkload,
        Self::NotTimedAlone,
        Self::Idle,
        Self::OutsideKernels,
        Self::StartUp,
        Self::Noise,
        Self::UnknownFloor,
        Self::NotReplayed,
    ];

    /// The parts that could be won, and are ranked.
    pub const LOSSES: [Self; 6] = [
        Self::AboveFloor,
        Self::SlowerKernel,
        Self::InWorkload,
        Self::NotTimedAlone,
        Self::Idle,
        Self::OutsideKernels,
    ];

    /// Its name in JSON and CSV.
    pub fn key(self) -> &'static str {
        match self {
            Self::Floor => "floor",
            Self::AboveFloor => "above_floor",
            Self::SlowerKernel => "slower_kernel",
            Self::InWorkload => "slower_in_workload",
            Self::NotTimedAlone => "not_timed_alone",
            Self::Idle => "idle",
            Self::OutsideKernels => "outside_kernels",
            Self::StartUp => "start_up",
            Self::Noise => "noise",
            Self::UnknownFloor => "unknown_floor",
            Self::NotReplayed => "not_replayed",
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Floor => "hardware's floor",
            Self::AboveFloor => "above the floor",
            Self::SlowerKernel => "behind the best",
            Self::InWorkload => "slower in the workload",
            Self::NotTimedAlone => "kernel not timed alone",
            Self::Idle => "idle GPU",
            Self::OutsideKernels => "outside kernels",
            Self::StartUp => "start-up",
            Self::Noise => "noise",
            Self::UnknownFloor => "floor unknown",
            Self::NotReplayed => "not replayed",
        }
    }

    /// The label, for where no kernel's times stand beside it.
    pub fn full_label(self) -> String {
        match self {
            Self::AboveFloor | Self::SlowerKernel => format!("slow kernel, {}", self.label()),
            _ => self.label().into(),
        }
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Self::Floor => "The bytes or FLOPs at the device's ceilings",
            Self::AboveFloor => "What the best kernel needs above the floor",
            Self::SlowerKernel => "What the workload's kernel needs above the best",
            Self::InWorkload => "What a kernel takes above its time alone",
            Self::NotTimedAlone => "What a foreign or failing kernel takes above the best",
            Self::Idle => "Gaps in the GPU's work",
            Self::OutsideKernels => "The host's time in a scope, but in no kernel",
            Self::StartUp => "The GPU's extra wait before each kernel's first launch",
            Self::Noise => "Differences too small to be sure of",
            Self::UnknownFloor => "The best kernel's time, where no ceiling is known",
            Self::NotReplayed => "Work with no time alone to compare with",
        }
    }
}

impl From<Part> for &str {
    fn from(part: Part) -> Self {
        part.key()
    }
}

/// Nanoseconds by part. They are whole numbers, so their sums are exact.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Parts([f64; Part::ALL.len()]);

impl Parts {
    pub fn only(part: Part, time_ns: f64) -> Self {
        let mut parts = Self::default();
        parts[part] = time_ns;
        parts
    }

    pub fn total(&self) -> f64 {
        self.0.iter().sum()
    }

    /// The time that could be won.
    pub fn lost(&self) -> f64 {
        Part::LOSSES.iter().map(|&part| self[part]).sum()
    }

    pub fn largest_loss(&self) -> Option<Part> {
        let losses = Part::LOSSES.into_iter().filter(|&part| self[part] > 0.0);
        losses.max_by(|&a, &b| self[a].total_cmp(&self[b]))
    }
}

impl Index<Part> for Parts {
    type Output = f64;

    fn index(&self, part: Part) -> &f64 {
        &self.0[part as usize]
    }
}

impl IndexMut<Part> for Parts {
    fn index_mut(&mut self, part: Part) -> &mut f64 {
        &mut self.0[part as usize]
    }
}

impl AddAssign for Parts {
    fn add_assign(&mut self, other: Self) {
        for part in Part::ALL {
            self[part] += other[part];
        }
    }
}

impl Serialize for Parts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(Part::ALL.map(|part| (part, self[part] as u64)))
    }
}

/// The times of all the calls of one kernel on one shape, in whole nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Levels {
    pub workload: f64,
    /// `None` where the workload's kernel was not timed alone.
    pub alone: Option<f64>,
    /// At most `alone`.
    pub best: f64,
    pub floor: Option<f64>,
    /// The factor by which the time in the workload may pass the time alone without a cause.
    pub workload_doubt: f64,
    /// Whether the best kernel's lead is within the noise.
    pub is_tie: bool,
}

impl Levels {
    /// No part is negative, and together they are the time in the workload.
    pub fn split(self) -> Parts {
        let alone = self.alone.unwrap_or(self.best);
        // Nothing can be won that the workload did not spend. Where it was faster than alone, as
        // on a warm cache, the best kernel is taken to gain by the same factor.
        let kernel = alone.min(self.workload);
        let floor = self.floor.unwrap_or(0.0).min(self.best).min(kernel);
        let speedup = (self.workload / alone).min(1.0);
        let best = (self.best * speedup).round().max(floor).min(kernel);

        let above_floor = match self.floor {
            Some(_) => Part::AboveFloor,
            None => Part::UnknownFloor,
        };
        let above_best = match self.is_tie {
            true => Part::Noise,
            false => Part::SlowerKernel,
        };
        let above_alone = match self.alone {
            _ if self.workload <= alone * self.workload_doubt => Part::Noise,
            Some(_) => Part::InWorkload,
            None => Part::NotTimedAlone,
        };
        let mut parts = Parts::only(Part::Floor, floor);
        parts[above_floor] += best - floor;
        parts[above_best] += kernel - best;
        parts[above_alone] += self.workload - kernel;
        parts
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use super::*;

    #[test]
    fn any_levels_split_into_whole_parts_that_add_up() {
        let mut random = SmallRng::seed_from_u64(1);
        for _ in 0..100_000 {
            // From zero to hours, in any order.
            let mut time = || 10f64.powf(random.random_range(-1.0..13.0)).round();
            let [workload, alone, best, floor] = [time(), time(), time(), time()];
            let levels = Levels {
                workload,
                alone: random.random_bool(0.8).then_some(alone),
                best: best.min(alone),
                floor: random.random_bool(0.8).then_some(floor),
                workload_doubt: random.random_range(1.0..2.0),
                is_tie: random.random(),
            };
            let parts = levels.split();
            let is_whole = |part: &f64| *part >= 0.0 && part.fract() == 0.0;
            assert!(parts.0.iter().all(is_whole), "{levels:?}: {parts:?}");
            assert_eq!(parts.total(), workload, "{levels:?}");
        }
    }
}
