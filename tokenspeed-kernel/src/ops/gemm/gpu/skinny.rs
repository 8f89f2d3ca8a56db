//! The bandwidth-bound kernel for at most 16 rows.

use super::params::Params;
use crate::{
    DType, Device, Error, Result,
    cuda::{Launch, Module},
    kernel,
    ops::{
        gemm::{Bmm, Mm},
        launch::{config_numbers, launch},
    },
};

static PORTABLE: Module = Module::new(include_str!("ptx/skinny_sm80.ptx"));
static WITH_FP8_HARDWARE: Module = Module::new(include_str!("ptx/skinny_sm89.ptx"));

/// `CHUNK_BYTES` of skinny.cu.
const CHUNK_BYTES: usize = 256;
/// What all blocks together ask into L2 while the previous kernel runs.
const PREFETCH_BYTES: usize = 16 << 20;

/// `Staging` of skinny.cu.
#[repr(C)]
#[derive(Clone, Copy)]
struct Staging {
    rows: i32,
    stages: i32,
    prefetch_bytes: i32,
}

/// A configuration is a block's most rows of `B`, its warps, and each one's stages.
#[kernel(
    family = "gemm",
    mode = "mm",
    solution = "cuda",
    priority = 14,
    tags = ["latency", "portability", "determinism"],
    min_arch = 80,
    dtypes(fp16, bf16, fp8),
    constraints(M <= 16, K % 8 == 0),
    supports = ["bias", "alpha", "scales"],
    configs = [
        "r32w4s2", "r32w4s3", "r32w4s4", "r32w8s2", "r32w8s3", "r32w16s2", "r16w4s2", "r16w4s3", "r16w4s4", "r16w8s2",
        "r16w8s3", "r16w16s2", "r8w4s2", "r8w8s2", "r8w8s4", "r8w16s2", "r8w16s4",
    ],
)]
fn skinny_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    run(device, op.dtype(), Params::new(device, &op)?)
}

#[kernel(
    family = "gemm",
    mode = "bmm",
    solution = "cuda",
    priority = 14,
    tags = ["latency", "portability", "determinism"],
    min_arch = 80,
    dtypes(fp16, bf16),
    constraints(M <= 16, K % 8 == 0),
)]
fn skinny_bmm(device: &Device, op: Bmm<'_>) -> Result<()> {
    run(device, op.a().dtype(), Params::batched(device, &op)?)
}

fn run(device: &Device, dtype: DType, params: Params) -> Result<()> {
    params.check_alignment(dtype)?;
    let ([batch, m, n, _], info) = (params.sizes(), device.info());
    let [most_rows, warps, stages] = config_numbers(device).unwrap_or([32, 4, 2]);
    // Whole waves of equal blocks.
    let waves = (batch * n).div_ceil(most_rows * info.processors);
    let rows = (batch * n).div_ceil(waves * info.processors).min(n);
    let shared_bytes = warps * stages * (rows + m) * CHUNK_BYTES;
    if shared_bytes > info.shared_bytes {
        return Err(Error::unsupported("needs more shared memory than the device has"));
    }
    let prefetch_bytes = if device.overlaps() { PREFETCH_BYTES / (batch * n) / 16 * 16 } else { 0 };
    let staging = Staging { rows: rows as i32, stages: stages as i32, prefetch_bytes: prefetch_bytes as i32 };
    let module = if dtype == DType::F8E4M3 && info.arch >= 89 { &WITH_FP8_HARDWARE } else { &PORTABLE };
    let grid = Launch::grid([n.div_ceil(rows), batch, 1], 32 * warps as u32).shared_bytes(shared_bytes as u32);
    // SAFETY: the op checked the sizes, the addresses are aligned, and the registry checked that M ≤ 16.
    unsafe {
        launch(device, module, &format!("skinny_mm_{dtype}_{}", m.next_multiple_of(8)), grid, &[&params, &staging])
    }
}
