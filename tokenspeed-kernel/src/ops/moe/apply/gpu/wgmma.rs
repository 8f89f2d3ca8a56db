//! The products for wide tiles, on Hopper.

use super::{
    super::{Apply, WeightFormat},
    call::{self, Modules, SLAB_ROWS, Sorter},
    sizes::Sizes,
    weights_map,
};
use crate::{
    Device, Result,
    cuda::{Launch, embed_ptx},
    launch::{cuda_struct, launch},
    ops::{
        divisor::Divisor,
        launch::{SWIZZLE_ALIGNMENT, SWIZZLE_BYTES, WARPGROUP_SIZE},
    },
};

static MODULES: Modules = Modules {
    unquantized: [
        embed_ptx!("moe_wgmma_fp16", sm_90a),
        embed_ptx!("moe_wgmma_bf16", sm_90a),
    ],
    fp8: [
        embed_ptx!("moe_wgmma_fp8_fp16", sm_90a),
        embed_ptx!("moe_wgmma_fp8_bf16", sm_90a),
    ],
    mxfp4: [
        embed_ptx!("moe_wgmma_fp4_fp16", sm_90a),
        embed_ptx!("moe_wgmma_fp4_bf16", sm_90a),
    ],
};

// These are the constants of the same names in wgmma.cu and its headers.
const CONSUMERS: usize = 2;
const THREADS: usize = (1 + CONSUMERS) * WARPGROUP_SIZE;
const BLOCK_SLABS: usize = 8;
const MAX_STAGES: usize = 16;
const PANEL_BYTES: usize = BLOCK_SLABS * SLAB_ROWS * SWIZZLE_BYTES;
const CHUNK_BYTES: usize = 32 * SWIZZLE_BYTES;
/// `Memory::PANELS`: what comes before the rings.
const FIXED_BYTES: usize = SWIZZLE_ALIGNMENT + 2 * CONSUMERS * CHUNK_BYTES;

cuda_struct! {
    /// `Schedule` of stages.cuh.
    struct Schedule {
        row_blocks: Divisor,
        stages: u32,
        expert_slabs: u32,
    }
}

/// Narrower tiles leave room for more stages. With `None`, `mma_moe` is faster.
pub fn choose_width(sizes: Sizes) -> Option<usize> {
    let least_load = match sizes.format {
        WeightFormat::Unquantized => 5.0,
        WeightFormat::Fp8 | WeightFormat::Mxfp4 => 14.0,
    };
    match sizes.mean_load() {
        load if load < least_load => None,
        ..=40.0 => Some(64),
        ..=96.0 => Some(128),
        _ => Some(256),
    }
}

pub fn run(device: &Device, op: &Apply<'_>, width: usize) -> Result<()> {
    weights_map::check(device, op)?;
    let info = device.info();
    let stage_bytes = PANEL_BYTES + width * SWIZZLE_BYTES;
    let stages = ((info.shared_bytes - FIXED_BYTES) / stage_bytes).min(MAX_STAGES);
    let shared_bytes = FIXED_BYTES + stages * stage_bytes;

    call::run(device, op, width, Sorter::OwnLaunch, |device, product| {
        let row_blocks = product.slabs().div_ceil(BLOCK_SLABS);
        product.check_tasks(row_blocks)?;
        let schedule = Schedule {
            row_blocks: Divisor::new(row_blocks),
            stages: stages as u32,
            expert_slabs: weights_map::expert_slabs(product) as u32,
        };
        let map = weights_map::encode(device, op, product, BLOCK_SLABS)?;
        let blocks = (product.tiles.capacity as usize * row_blocks).min(info.processors);
        let grid = Launch::new(blocks, THREADS as u32).shared_bytes(shared_bytes as u32);
        // SAFETY: the arguments match wgmma.cu, the rows are aligned, and the map describes the weights.
        unsafe {
            launch(
                device,
                MODULES.of(op),
                "moe_wgmma",
                grid,
                &[product, &schedule, &map],
            )
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{launch::check_struct, ops::launch::source};

    #[test]
    fn tiles_widen_with_the_load_of_an_expert() {
        let width = |tokens| choose_width(Sizes::of_qwen3(tokens));
        assert_eq!(
            [1, 256, 1024, 8192].map(width),
            [None, Some(64), Some(128), Some(256)]
        );
    }

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_struct_matches_the_cuda_source() -> Result<()> {
        check_struct::<Schedule>(&source("moe/apply/gpu/stages.cuh"))
    }
}
