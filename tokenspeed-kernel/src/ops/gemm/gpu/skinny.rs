//! The bandwidth-bound kernel for at most 16 rows.

use super::{params::Params, staging::Staging};
use crate::{
    DType, Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    ops::{
        gemm::{Bmm, Mm},
        launch::{config_numbers, launch},
    },
};

static PORTABLE: Module = embed_ptx!("skinny", sm_80);
static MODULE: Module = embed_ptx!("skinny", sm_80, sm_89, sm_90);

/// `CHUNK_BYTES` of skinny.cu.
const CHUNK_BYTES: usize = 256;

/// A configuration is a block's most rows of `B`, its warps, and each one's stages.
/// `portable` converts fp8 without the instructions of sm_89.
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
        "r32w4s2", "r32w4s3", "r32w8s2", "r32w16s2", "r16w4s3", "r16w8s2", "r8w8s2", "portable",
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
    let config = config_numbers(device);
    // Whole waves of equal blocks. Each reads all of `A`, so only few rows there allow narrow ones.
    let most_rows = config.map_or(if m <= 4 { 16 } else { 32 }, |[rows, _, _]| rows);
    let waves = (batch * n).div_ceil(most_rows * info.processors);
    let rows = (batch * n).div_ceil(waves * info.processors).min(n);
    let bytes_for = |[warps, stages]: [usize; 2]| warps * stages * (rows + m) * CHUNK_BYTES;
    // A lone block of few rows needs many warps to keep enough in flight. Over several waves, a second
    // block per multiprocessor covers the start and end of the first.
    let (wishes, room): (&[_], _) = match (waves, rows) {
        (1, ..=8) => (&[[16, 2], [8, 2]], info.shared_bytes),
        (1, _) => (&[[8, 2]], info.shared_bytes),
        _ => (&[[8, 2], [4, 3]], info.shared_bytes / 2),
    };
    let chosen = wishes
        .iter()
        .copied()
        .find(|&wish| bytes_for(wish) <= room)
        .unwrap_or([4, 2]);
    let [warps, stages] = config.map_or(chosen, |[_, warps, stages]| [warps, stages]);
    let shared_bytes = bytes_for([warps, stages]);
    if shared_bytes > info.shared_bytes {
        return Err(Error::unsupported(
            "needs more shared memory than the device has",
        ));
    }
    let staging = Staging::new(device, rows, batch * n, stages);
    let is_portable = device.config() == Some("portable");
    let module = if is_portable { &PORTABLE } else { &MODULE };
    let converts_by_hand = dtype == DType::F8E4M3 && (is_portable || info.arch < 89);
    let most_m = if converts_by_hand {
        16
    } else {
        m.next_multiple_of(8)
    };
    let grid = Launch::grid([n.div_ceil(rows), batch, 1], 32 * warps as u32)
        .shared_bytes(shared_bytes as u32);
    // SAFETY: the op checked the sizes, the addresses are aligned, and the registry checked that M ≤ 16.
    unsafe {
        launch(
            device,
            module,
            &format!("skinny_mm_{dtype}_{most_m}"),
            grid,
            &[&params, &staging],
        )
    }
}
