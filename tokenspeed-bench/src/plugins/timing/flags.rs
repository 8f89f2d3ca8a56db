//! How many samples are taken, and by what.

use std::time::Duration;

use crate::{
    Cache, Timer, Timing,
    flag_values::{percent, positive, seconds},
};

pub const WARMUP_CALLS: usize = 10;
const SAMPLES: usize = 100;
/// However slow a kernel is, it gets this many.
const MIN_SAMPLES: usize = 3;
/// A case's turn is at most this many samples, and at most about a tenth of its budget.
const SAMPLES_PER_TURN: usize = 10;
/// Fewer say too little about their own spread.
const MIN_SAMPLES_FOR_NOISE: usize = 20;
const MAX_SAMPLES_FOR_NOISE: usize = 100_000;

#[derive(clap::Args)]
#[group(id = "timing")]
#[command(next_help_heading = "Timing")]
pub struct Flags {
    /// Calls before timing [default: 10, within the time budget]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub warmup_iters: Option<usize>,
    /// Timed calls [default: 100, within the time budget]
    #[arg(long, value_name = "N", value_parser = positive, allow_negative_numbers = true)]
    bench_iters: Option<usize>,
    /// The time that the default counts may take per case [default: 1, or 10 with --max-noise]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    time_budget: Option<Duration>,
    /// Keep sampling until the median is this sure, in percent, or the time budget is spent
    #[arg(long, value_name = "PCT", value_parser = percent)]
    max_noise: Option<f64>,
    /// What measures a call
    #[arg(long, value_enum, default_value = "auto")]
    timer: Timer,
    /// The same as --timer wall
    #[arg(long, conflicts_with = "timer")]
    no_cuda_events: bool,
    /// What the cache holds when a call starts
    #[arg(long, value_enum, default_value = "cold")]
    pub cache: Cache,
}

impl Flags {
    pub fn timer(&self) -> Timer {
        if self.no_cuda_events {
            Timer::Wall
        } else {
            self.timer
        }
    }

    pub fn budget(&self) -> Duration {
        self.time_budget
            .unwrap_or(Duration::from_secs(if self.max_noise.is_some() {
                10
            } else {
                1
            }))
    }

    pub fn is_too_noisy(&self, timing: &Timing) -> bool {
        self.max_noise.is_some_and(|limit| {
            timing.samples_us.len() < MIN_SAMPLES_FOR_NOISE || timing.noise() > limit
        })
    }

    /// How many more samples a case takes in its next turn at most.
    pub fn samples_due(&self, timing: &Timing, spent: Duration) -> usize {
        let taken = timing.samples_us.len();
        let has_time = spent < self.budget();
        match self
            .bench_iters
            .unwrap_or(if has_time { SAMPLES } else { MIN_SAMPLES })
            .saturating_sub(taken)
        {
            0 if has_time && taken < MAX_SAMPLES_FOR_NOISE && self.is_too_noisy(timing) => {
                SAMPLES_PER_TURN.max(taken / 10)
            }
            missing => missing.min(SAMPLES_PER_TURN),
        }
    }
}
