//! The kernel for sm_80 and later.

use super::{
    super::MmW4,
    params::{Modules, Params},
    skinny,
    weights::{TILE_K, TILE_ROWS, Tiles, prepare},
};
use crate::{
    CudaScratch, Device, Result,
    cuda::{Launch, embed_ptx},
    kernel,
    launch::{cuda_struct, launch},
    ops::launch::{HALF_BYTES, WARPGROUP_SIZE, check_shared_memory},
};

static MODULES: Modules = Modules {
    int4_fp16: embed_ptx!("w4_mma_int4_fp16", sm_80, sm_90),
    int4_bf16: embed_ptx!("w4_mma_int4_bf16", sm_80, sm_90),
    fp4_fp16: embed_ptx!("w4_mma_fp4_fp16", sm_80, sm_90),
    fp4_bf16: embed_ptx!("w4_mma_fp4_bf16", sm_80, sm_90),
};

/// `STAGES` of mma.cu.
const STAGES: usize = 4;
const MIN_WIDTH: usize = 32;
const MAX_WIDTH: usize = 64;
/// With fewer, a multiprocessor has too few warps to hide their latencies.
const BLOCKS_PER_PROCESSOR: usize = 4;
const MAX_SPLITS: usize = 16;

cuda_struct! {
    /// `Splits` of params.cuh.
    #[derive(Default)]
    pub struct Splits {
        sums: u64,
        counters: u64,
    }
}

#[kernel(
    family = "gemm",
    mode = "mm_w4",
    solution = "cuda",
    priority = 10,
    tags = ["portability", "determinism"],
    min_arch = 80,
    supports = ["group_size", "zero_points", "mxfp4", "bias", "swiglu", "residual", "strided"],
    prepare = prepare,
)]
fn mma_mm_w4(device: &Device, op: MmW4<'_>, tiles: &Tiles) -> Result<()> {
    let params = Params::new(device, &op, tiles)?;
    match skinny::plan(device, &params, None) {
        Some(plan) => skinny::run(device, &op, &params, plan),
        None => run(device, &op, &params),
    }
}

pub fn run(device: &Device, op: &MmW4<'_>, params: &Params) -> Result<()> {
    let [m, n, _] = op.sizes();
    let width = m.next_power_of_two().clamp(MIN_WIDTH, MAX_WIDTH);
    let stage_bytes = width * TILE_K * HALF_BYTES + params.weights.tile_bytes as usize;
    let shared_bytes = STAGES * stage_bytes;
    check_shared_memory(device, shared_bytes)?;

    // Each split fills its ring at least once.
    let tiles = m.div_ceil(width) * n.div_ceil(TILE_ROWS);
    let wanted_blocks =
        (BLOCKS_PER_PROCESSOR * device.info().processors).min(CudaScratch::COUNTERS);
    let most_splits = params.weights.k_tiles as usize / STAGES;
    let split_count = (wanted_blocks / tiles)
        .min(most_splits)
        .clamp(1, MAX_SPLITS);
    let sums_bytes = split_count * tiles * width * TILE_ROWS * size_of::<f32>();
    let scratch = (split_count > 1)
        .then(|| device.cuda_scratch(sums_bytes))
        .transpose()?;
    let splits = scratch
        .as_ref()
        .map_or_else(Splits::default, |scratch| Splits {
            sums: scratch.address(),
            counters: scratch.counters(),
        });

    let grid = Launch::grid([tiles, split_count, 1], WARPGROUP_SIZE as u32)
        .shared_bytes(shared_bytes as u32);
    let name = format!("mma_mm_w4_{width}");
    // SAFETY: the op checked the sizes, and a split grid has a counter and room for each tile.
    unsafe { launch(device, MODULES.of(op), &name, grid, &[params, &splits]) }
}
