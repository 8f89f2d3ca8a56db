//! The bandwidth-bound code for few tokens, which both kernels run.

use std::str::FromStr;

use super::{
    super::MmW4,
    params::{Modules, Params},
    plan::Product,
    weights::{TILE_K, TILE_ROWS},
};
use crate::{
    Device, DeviceInfo, Error, Result,
    cuda::{Launch, embed_ptx},
    launch::{WARP_SIZE, cuda_struct, launch},
    ops::launch::{HALF_BYTES, numbers_after},
};

static MODULES: Modules = Modules {
    int4_fp16: embed_ptx!("w4_skinny_int4_fp16", sm_80, sm_90),
    int4_bf16: embed_ptx!("w4_skinny_int4_bf16", sm_80, sm_90),
    fp4_fp16: embed_ptx!("w4_skinny_fp4_fp16", sm_80, sm_90),
    fp4_bf16: embed_ptx!("w4_skinny_fp4_bf16", sm_80, sm_90),
};

// These are the constants of the same names in skinny.cu and its headers.
const MAX_SLABS: usize = 4;
const MAX_WARPS: usize = 16;
const SLABS_PER_TILE: usize = 4;

const SLAB_ROWS: usize = TILE_ROWS / SLABS_PER_TILE;
const MIN_WIDTH: usize = 8;
const MAX_WIDTH: usize = 32;
const USUAL_WARPS: usize = 8;
/// With more tokens, the tiled code has the faster loop, and this code only the shorter start.
const MAX_FEW_M: usize = 16;
/// Up to so many K tiles of one multiprocessor's slabs, the start matters more.
const MAX_SHORT_SLAB_TILES: usize = 64;
/// Slabs start on a line, as cp.async runs at half its rate otherwise.
const SLAB_ALIGNMENT: usize = 128;

cuda_struct! {
    /// `Rings` of params.cuh.
    pub struct Rings {
        slabs: u32,
        longer_blocks: u32,
        stages: u32,
        stage_bytes: u32,
        slab_bytes: u32,
    }
}

/// The most that a block has of each.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    slabs: usize,
    warps: usize,
    stages: usize,
}

impl FromStr for Limits {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let [rows, warps, stages] = numbers_after(["r", "w", "s"], name)?;
        let slabs = rows / SLAB_ROWS;
        if !(1..=MAX_SLABS).contains(&slabs) || warps > MAX_WARPS || !(2..=4).contains(&stages) {
            return Err(Error::invalid(
                "a block has 16 to 64 rows, up to 16 warps, and 2 to 4 stages",
            ));
        }
        Ok(Self {
            slabs,
            warps,
            stages,
        })
    }
}

impl Limits {
    /// `None` where the tiled code is faster.
    pub fn choose(product: Product, device: &DeviceInfo) -> Option<Self> {
        let limits = |slabs, warps| Self {
            slabs,
            warps,
            stages: 2,
        };
        let slabs_per_processor = product.n.div_ceil(SLAB_ROWS * device.processors);
        if product.m > MAX_FEW_M {
            let is_short = slabs_per_processor * product.k_tiles <= MAX_SHORT_SLAB_TILES;
            return is_short.then(|| limits(MAX_SLABS, USUAL_WARPS));
        }

        // Two blocks on a multiprocessor cover each other's start and end.
        let half = MAX_SLABS / 2;
        Some(if slabs_per_processor > MAX_SLABS {
            limits(MAX_SLABS, USUAL_WARPS)
        } else if product.k_tiles > 2 * MAX_WARPS {
            // A lone block needs the most warps to keep enough of a long K in flight.
            limits(MAX_SLABS, MAX_WARPS)
        } else {
            limits(half, USUAL_WARPS)
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    width: usize,
    pub blocks: usize,
    /// Of all blocks together.
    pub slabs: usize,
    pub warps: usize,
    stages: usize,
    stage_bytes: usize,
    slab_bytes: usize,
}

impl Plan {
    /// `None` if there are too many tokens.
    pub fn new(product: Product, limits: Limits, device: &DeviceInfo) -> Option<Self> {
        let width = product.m.next_power_of_two().max(MIN_WIDTH);
        if width > MAX_WIDTH {
            return None;
        }

        // Whole waves of blocks that differ by at most one slab.
        let slabs = product.n.div_ceil(SLAB_ROWS);
        let waves = slabs.div_ceil(limits.slabs * device.processors);
        let blocks = slabs.min(waves * device.processors);
        let slab_bytes = (product.tile_bytes / SLABS_PER_TILE).next_multiple_of(SLAB_ALIGNMENT);
        let a_bytes = product.m * TILE_K * HALF_BYTES;
        let stage_bytes = a_bytes + slabs.div_ceil(blocks) * slab_bytes;

        let by_registers = if width == MAX_WIDTH {
            MAX_WARPS / 2
        } else {
            MAX_WARPS
        };
        let by_memory = device.shared_bytes / (limits.stages * stage_bytes);
        let most_warps = limits.warps.min(by_registers).min(by_memory);
        // Further warps would not shorten the busiest one's share of K.
        let rounds = product.k_tiles.div_ceil(most_warps.max(1));
        (most_warps > 0).then_some(Self {
            width,
            blocks,
            slabs,
            warps: product.k_tiles.div_ceil(rounds),
            stages: limits.stages,
            stage_bytes,
            slab_bytes,
        })
    }

    pub fn shared_bytes(&self) -> usize {
        self.warps * self.stages * self.stage_bytes
    }
}

/// The plan for a call, if this code takes it. Without `limits`, it must also be the faster.
pub fn plan(device: &Device, params: &Params, limits: Option<Limits>) -> Option<Plan> {
    let product = params.product();
    let limits = limits.or_else(|| Limits::choose(product, device.info()))?;
    Plan::new(product, limits, device.info()).filter(|_| params.is_a_aligned())
}

pub fn run(device: &Device, op: &MmW4<'_>, params: &Params, plan: Plan) -> Result<()> {
    let rings = Rings {
        slabs: (plan.slabs / plan.blocks) as u32,
        longer_blocks: (plan.slabs % plan.blocks) as u32,
        stages: plan.stages as u32,
        stage_bytes: plan.stage_bytes as u32,
        slab_bytes: plan.slab_bytes as u32,
    };
    let scaled = if op.group_size() >= TILE_K / 2 {
        "sums"
    } else {
        "weights"
    };
    let name = format!("skinny_mm_w4_{scaled}_{}", plan.width);
    let grid = Launch::new(plan.blocks, (plan.warps * WARP_SIZE) as u32)
        .shared_bytes(plan.shared_bytes() as u32);
    // SAFETY: the op checked the sizes, the rows of `A` are aligned, and the width holds all tokens.
    unsafe { launch(device, MODULES.of(op), &name, grid, &[params, &rings]) }
}
