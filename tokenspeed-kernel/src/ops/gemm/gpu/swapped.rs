//! The bandwidth-bound fp8 kernel for Hopper.

use super::{params::Params, staging::Staging, tiling::ROW_BYTES};
use crate::{
    Device, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    ops::{
        gemm::Mm,
        launch::{config_numbers, launch, tensor_map},
    },
};

static MODULE: Module = embed_ptx!("swapped", sm_90a);

/// `SLICES`, `MAX_STAGES` and `MAX_M` of swapped.cu.
const SLICES: usize = 4;
const MAX_STAGES: usize = 6;
const MAX_M: usize = 16;
/// The rows of a wgmma.
const MAX_ROWS: usize = 64;
/// The ring is aligned to 1,024 bytes, and a wgmma reads all its rows even from the last slice.
const SPARE_BYTES: usize = 1024 + MAX_ROWS * ROW_BYTES;
/// The barriers, and what the system takes of each block.
const STATIC_BYTES: usize = 1024 + 16 * MAX_STAGES;

/// A wgmma takes as long for few rows as for 64, so a narrow `B` is left to `skinny_mm`.
///
/// A configuration is the most stages.
#[kernel(
    family = "gemm",
    mode = "mm",
    solution = "cuda",
    priority = 15,
    tags = ["latency", "determinism"],
    min_arch = 90,
    max_arch = 90,
    dtypes(fp8),
    constraints(M <= 16, N >= 3072, K % 16 == 0),
    supports = ["bias", "alpha", "scales"],
    configs = ["s2", "s4", "s6"],
)]
fn swapped_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    let (params, info) = (Params::new(device, &op)?, device.info());
    params.check_alignment(op.dtype())?;
    // Whole waves of equal blocks. A second block per multiprocessor covers the start and end of the first.
    let [_, m, n, k] = params.sizes();
    let waves = n.div_ceil(MAX_ROWS * info.processors);
    let (rows, room) = (
        n.div_ceil(waves * info.processors),
        info.shared_bytes / waves.min(2),
    );
    // With more in flight, the stages arrive together and their products are all left for the end.
    let [most_stages] = config_numbers(device).unwrap_or([3]);
    let stage_bytes = SLICES * (rows.next_multiple_of(8) + MAX_M) * ROW_BYTES;
    let stages = most_stages.min((room - SPARE_BYTES - STATIC_BYTES) / stage_bytes);
    let staging = Staging::new(device, rows, n, stages);
    device.stream()?.context().bind_to_thread()?;
    let a = tensor_map(params.a, 1, [k, m, 1], [ROW_BYTES, m, 1])?;
    let b = tensor_map(params.b, 1, [k, n, 1], [ROW_BYTES, rows, 1])?;
    let grid = Launch::new(n.div_ceil(rows), 192)
        .shared_bytes((SPARE_BYTES + stages * stage_bytes) as u32);
    // SAFETY: the op checked the sizes, the addresses are aligned, and the registry checked that M ≤ 16.
    unsafe {
        launch(
            device,
            &MODULE,
            "swapped_mm_fp8",
            grid,
            &[&a, &b, &params, &staging],
        )
    }
}
