//! The products for wide tiles, on Hopper.

use super::{
    super::{Apply, WeightFormat},
    call::{self, HALF_ROWS, Modules, Product, SLAB_ROWS, Sorter},
    sizes::Sizes,
};
use crate::{
    Device, Error, Result,
    cuda::{Launch, embed_ptx},
    launch::{Matrix, OuterDimension, TensorMap, TensorMapSpec, cuda_struct, launch},
    ops::{
        define::MAX_SIZE,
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

pub fn check(device: &Device, op: &Apply<'_>) -> Result<()> {
    let sizes = Sizes::of(op);
    if !call::has_aligned_rows(device, op)? || !sizes.hidden.is_multiple_of(SLAB_ROWS) {
        return Err(Error::unsupported(format!(
            "needs rows that are aligned to 16 bytes, and a hidden size that is a multiple of {SLAB_ROWS}"
        )));
    }
    // The kernel has 32 bits for a pitch in bytes, and for TMA's coordinates.
    let pitch = Matrix::new(device, op.x())?.pitch as usize;
    let longest_row = sizes.hidden.max(sizes.intermediate);
    if pitch.max(sizes.experts * longest_row) > MAX_SIZE / 2 {
        return Err(Error::unsupported("has too many rows, or too long ones"));
    }
    Ok(())
}

/// A box puts the rows of its slabs in the order of `Product::row`.
fn weights_map(device: &Device, op: &Apply<'_>, product: &Product) -> Result<TensorMap> {
    let row_bytes = op.w2().dtype().bytes_of(product.k as usize);
    let earlier_slabs = (Sizes::of(op).experts - 1) * expert_slabs(product);
    let slab = TensorMapSpec {
        address: product.weights,
        element_bytes: 1,
        dims: [row_bytes, HALF_ROWS, 2],
        strides: [product.row_step, product.half_step].map(|rows| rows as usize * row_bytes),
        box_dims: [SWIZZLE_BYTES, HALF_ROWS, 2],
    };
    let slabs = OuterDimension {
        size: earlier_slabs + product.slabs(),
        stride: product.slab_step as usize * row_bytes,
        box_size: BLOCK_SLABS,
    };
    slab.encode_with_outer(device, slabs)
}

/// Where the ups follow all gates, those between two experts' are never used.
fn expert_slabs(product: &Product) -> usize {
    (product.rows / product.slab_step) as usize
}

pub fn run(device: &Device, op: &Apply<'_>, width: usize) -> Result<()> {
    check(device, op)?;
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
            expert_slabs: expert_slabs(product) as u32,
        };
        let map = weights_map(device, op, product)?;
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
