//! A model of the Hopper kernel's time, by which a tiling is chosen.
//!
//! The constants are fitted to timings of all configurations on drawn shapes with M up to 64.

use super::{
    plan::{Plan, Product, Tiling, WIDTHS, max_consumers},
    weights::TILE_ROWS,
};
use crate::{
    Device, Result,
    ops::gemm::gpu::wgmma::{Capacity, Card, Choices, Rates, soft_max},
};

// The cycles of one tile of weights.
const MMA_CYCLES_PER_TOKEN: f64 = 4.0;
/// Its instructions, which hide only a part of the wgmmas.
const DEQUANTIZE_CYCLES: f64 = 240.0;
const UNHIDDEN_CYCLES_PER_TOKEN: f64 = 1.25;
/// A warpgroup that has its multiprocessor to itself hides none of its latencies.
const LONE_STEP_CYCLES: f64 = 330.0;
const LONE_STEP_CYCLES_PER_TOKEN: f64 = 1.4;
/// From L2 to a multiprocessor.
const LOAD_CYCLES_PER_BYTE: f64 = 0.018;

// The cycles before a block's first tile and after its last.
const BLOCK_CYCLES: f64 = 3900.0;
const STORE_CYCLES_PER_TOKEN: f64 = 24.0;
const CYCLES_PER_FURTHER_SPLIT: f64 = 104.0;

/// How nearly the longest of several limits alone decides the time.
const SHARPNESS: i32 = 4;
const SPLITS: [usize; 6] = [1, 2, 3, 4, 6, 8];

/// The plan that the model finishes first. `None` if no grid is large enough.
pub fn choose(device: &Device, product: Product, card: &Card) -> Result<Option<Plan>> {
    let choices = device.attachment(|| Ok(Choices::<Product, Option<Plan>>::default()))?;
    let fastest = || fastest_plan(product, &card.capacity, &card.rates);
    Ok(choices.get_or_make(product, fastest))
}

pub fn fastest_plan(product: Product, capacity: &Capacity, rates: &Rates) -> Option<Plan> {
    let mut timed = Vec::new();
    for width in WIDTHS {
        for consumers in 1..=max_consumers(width) {
            for splits in SPLITS {
                let tiling = Tiling {
                    width,
                    consumers,
                    splits,
                };
                if let Some(plan) = Plan::new(product, tiling, capacity) {
                    timed.push((plan, modelled_cycles(product, &plan, capacity, rates)));
                }
            }
        }
    }
    let (plan, _) = timed.into_iter().min_by(|a, b| a.1.total_cmp(&b.1))?;
    Some(plan)
}

/// Without the launch, which is the same for all.
fn modelled_cycles(product: Product, plan: &Plan, capacity: &Capacity, rates: &Rates) -> f64 {
    let Tiling {
        width,
        consumers,
        splits,
    } = plan.tiling;
    let rounds = (plan.grid[1] * plan.grid[2]).div_ceil(capacity.resident_clusters[splits - 1]);
    let waves = rounds.div_ceil(plan.resident_blocks) as f64;
    let steps = product.k_tiles.div_ceil(splits) as f64;
    let tokens = width as f64;
    let dequantizing = DEQUANTIZE_CYCLES + UNHIDDEN_CYCLES_PER_TOKEN * tokens;
    let tile = dequantizing.max(MMA_CYCLES_PER_TOKEN * tokens);
    let arithmetic = (rounds * consumers) as f64 * steps * tile;
    let latency = waves * steps * (LONE_STEP_CYCLES + LONE_STEP_CYCLES_PER_TOKEN * tokens);
    let loads = rounds as f64 * steps * plan.stage_bytes as f64 * LOAD_CYCLES_PER_BYTE;
    let bytes = product.n.div_ceil(TILE_ROWS) * product.k_tiles * product.tile_bytes;
    let memory = rates.cycles_to_read(bytes as f64);
    let store = STORE_CYCLES_PER_TOKEN * (width * consumers) as f64;
    let split = CYCLES_PER_FURTHER_SPLIT * (splits - 1) as f64;
    soft_max(SHARPNESS, [arithmetic, latency, loads, memory])
        + waves * (BLOCK_CYCLES + store + split)
}
