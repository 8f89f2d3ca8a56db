//! How a product is cut into tasks, and a team's shared memory into stages.

use super::super::{
    super::WeightFormat,
    call::{MMA_N, SLAB_ROWS},
    sizes::Sizes,
};
use crate::ops::launch::{HALF_BYTES, SWIZZLE_ALIGNMENT, SWIZZLE_BYTES};

// These are the constants of the same names in kernel.cu and its headers.
pub const CONSUMERS: usize = 8;
const MAX_TEAMS: usize = 2;
const MAX_STAGES: usize = 8;
pub const UNIT_K: usize = 64;
pub const MAX_WIDTH: usize = 32;
const STEP_BYTES: usize = SLAB_ROWS * SWIZZLE_BYTES;
/// What a consumer has of a stage's scales.
const MXFP4_SCALE_BYTES: usize = 256;
const FP8_SCALE_BYTES: usize = 8;

/// The block's static shared memory, up to the stages' alignment.
const STATIC_BYTES: usize = 2 * SWIZZLE_ALIGNMENT;
const MIN_STAGES: usize = 2;

/// `None` if another kernel is faster. The limits were measured on an H200.
pub fn choose_width(sizes: Sizes, processors: usize) -> Option<usize> {
    /// With more, many experts need a second tile, which unpacks their weights again.
    const MAX_LOAD: f64 = 28.0;
    /// `mma_moe` starts sooner, which counts below both of these.
    const MIN_LOAD: f64 = 2.0;
    const MIN_WEIGHTS_PER_PROCESSOR: f64 = 0.5e6;
    /// Of an expert's load, which is about a Poisson variable.
    const DEVIATIONS: f64 = 2.5;

    let load = sizes.mean_load();
    let weights = sizes.active_experts() * (3 * sizes.hidden * sizes.intermediate) as f64;
    let is_small = load < MIN_LOAD && weights < MIN_WEIGHTS_PER_PROCESSOR * processors as f64;
    if is_small || load > MAX_LOAD {
        return None;
    }
    let high_load = (load + DEVIATIONS * load.sqrt()).ceil() as usize;
    let width = high_load.next_multiple_of(MMA_N).min(MAX_WIDTH);
    // Narrower inputs leave room for more stages.
    Some(match sizes.tokens {
        tokens @ ..MMA_N => tokens,
        _ => width,
    })
}

/// What a product has to do, and what with.
#[derive(Clone, Copy)]
pub struct Work {
    pub format: WeightFormat,
    pub width: usize,
    pub tiles: usize,
    pub slabs: usize,
    pub k: usize,
    pub processors: usize,
    pub shared_bytes: usize,
}

/// Its methods give the fields of `Schedule` in stages.cuh.
#[derive(Clone, Copy)]
pub struct Plan {
    work: Work,
    pub splits: usize,
}

impl Plan {
    /// The fastest that the work admits, of those with `splits` if that is given.
    pub fn choose(work: Work, splits: Option<usize>) -> Option<Self> {
        [1, 2, 4, 8]
            .into_iter()
            .filter(|&count| splits.is_none_or(|wanted| wanted == count))
            .map(|splits| Self { work, splits })
            .filter(Self::fits)
            .min_by(|a, b| a.cost().total_cmp(&b.cost()))
    }

    fn fits(&self) -> bool {
        self.work.slabs.is_multiple_of(self.task_slabs()) && self.stages() >= MIN_STAGES
    }

    /// The time of the busiest multiprocessor, in that of one stage.
    fn cost(&self) -> f64 {
        // These were fitted to drawn shapes on an H200.
        const PER_TASK: f64 = 0.3;
        const PER_DOUBLING_OF_SPLITS: f64 = 0.2;
        /// A team that works alone hides less latency.
        const LONE_TASK_PENALTY: f64 = 0.25;

        let stages = self.work.k.div_ceil(self.splits * self.step_k());
        let of_splits = PER_DOUBLING_OF_SPLITS * f64::from(self.splits.ilog2());
        let task = PER_TASK + of_splits + stages as f64;
        let rounds = self.rounds();
        let lone_tasks = rounds % MAX_TEAMS;
        task * (rounds as f64 + LONE_TASK_PENALTY * lone_tasks as f64)
    }

    pub fn task_slabs(&self) -> usize {
        CONSUMERS / self.splits
    }

    pub fn row_blocks(&self) -> usize {
        self.work.slabs / self.task_slabs()
    }

    /// The tasks of the busiest multiprocessor, if the routing is even.
    fn rounds(&self) -> usize {
        (self.work.tiles * self.row_blocks()).div_ceil(self.work.processors)
    }

    /// A block of one team leaves room for one of the next product.
    pub fn teams(&self) -> usize {
        self.rounds().clamp(1, MAX_TEAMS)
    }

    fn step_k(&self) -> usize {
        match self.work.format {
            WeightFormat::Mxfp4 => 2 * SWIZZLE_BYTES,
            _ => SWIZZLE_BYTES,
        }
    }

    /// The padding is what a quad reads at once, so that neighbouring quads use other banks.
    pub fn slot_bytes(&self) -> usize {
        const VECTORS_PER_STEP: usize = 8;
        let step_bytes = self.step_k() * HALF_BYTES;
        self.splits * step_bytes + step_bytes / VECTORS_PER_STEP
    }

    pub fn scales_offset(&self) -> usize {
        CONSUMERS * STEP_BYTES + self.work.width * self.slot_bytes()
    }

    pub fn stage_bytes(&self) -> usize {
        let scale_bytes = match self.work.format {
            WeightFormat::Mxfp4 => CONSUMERS * MXFP4_SCALE_BYTES,
            _ => CONSUMERS * FP8_SCALE_BYTES,
        };
        (self.scales_offset() + scale_bytes).next_multiple_of(SWIZZLE_ALIGNMENT)
    }

    pub fn stages(&self) -> usize {
        let team_bytes = (self.work.shared_bytes / MAX_TEAMS).saturating_sub(STATIC_BYTES);
        (team_bytes / self.stage_bytes()).min(MAX_STAGES)
    }

    pub fn dynamic_shared_bytes(&self) -> usize {
        self.teams() * self.stages() * self.stage_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOPPER_SHARED_BYTES: usize = 227 << 10;

    fn work(format: WeightFormat, [width, tiles, slabs, k]: [usize; 4]) -> Work {
        Work {
            format,
            width,
            tiles,
            slabs,
            k,
            processors: 132,
            shared_bytes: HOPPER_SHARED_BYTES,
        }
    }

    #[test]
    fn tiles_widen_with_the_load_and_the_least_and_most_work_are_left_to_others() {
        let width = |tokens| choose_width(Sizes::of_qwen3(tokens), 132);
        assert_eq!(
            [1, 5, 32, 128, 256, 400, 1024].map(width),
            [None, Some(5), Some(8), Some(16), Some(32), Some(32), None]
        );
    }

    #[test]
    fn every_width_has_a_plan_for_any_whole_units() {
        for format in [WeightFormat::Fp8, WeightFormat::Mxfp4] {
            for width in 1..=MAX_WIDTH {
                for [tiles, units] in [[1, 1], [8, 45], [300, 32]] {
                    let slabs = units * UNIT_K / SLAB_ROWS;
                    let plan =
                        Plan::choose(work(format, [width, tiles, slabs, 192]), None).unwrap();
                    assert_eq!(plan.row_blocks() * plan.task_slabs(), slabs);
                    assert!(plan.dynamic_shared_bytes() + STATIC_BYTES <= HOPPER_SHARED_BYTES);
                }
            }
        }
    }

    #[test]
    fn few_long_rows_are_split_and_many_short_ones_are_not() {
        let plan = |sizes| Plan::choose(work(WeightFormat::Mxfp4, sizes), None).unwrap();
        assert!(plan([1, 8, 32, 7168]).splits >= 4);
        assert_eq!(plan([8, 256, 256, 128]).splits, 1);
    }

    #[test]
    fn splits_whose_inputs_leave_too_few_stages_have_no_plan() {
        let widest = work(WeightFormat::Mxfp4, [MAX_WIDTH, 8, 64, 4096]);
        assert!(Plan::choose(widest, Some(2)).is_some());
        assert!(Plan::choose(widest, Some(4)).is_none());
    }
}
