//! The Hopper kernel.

use super::{
    params::Params,
    tiling::{ROW_BYTES, Tiling},
};
use crate::{
    DType, Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    ops::{
        gemm::{Bmm, Mm},
        launch::{config_numbers, launch, tensor_map},
    },
};

static FP16: Module = embed_ptx!("wgmma_fp16", sm_90a);
static BF16: Module = embed_ptx!("wgmma_bf16", sm_90a);
static FP8: Module = embed_ptx!("wgmma_fp8", sm_90a);

/// `Schedule` of wgmma.cu.
#[repr(C)]
#[derive(Clone, Copy)]
struct Schedule {
    partials: u64,
    counters: u64,
    pair: i32,
    splits: i32,
    stages: i32,
    a_rows: i32,
    store_by_copy_engine: i32,
}

/// How many pairs of blocks run at once, which takes the driver microseconds to answer.
struct ResidentPairs(usize);

/// A configuration is the rows and columns of a tile, the blocks of a cluster, and the parts of K.
#[kernel(
    family = "gemm",
    mode = "mm",
    solution = "cuda",
    priority = 12,
    tags = ["throughput", "determinism"],
    min_arch = 90,
    max_arch = 90,
    dtypes(fp16, bf16, fp8),
    constraints(K % 8 == 0),
    supports = ["bias", "alpha", "scales", "block_scales"],
    configs = [
        "128x256c1k1", "128x256c2k1", "128x224c1k1", "128x192c1k1", "128x176c1k1", "128x160c1k1", "128x128c1k1",
        "128x128c1k2", "128x64c1k1", "128x64c1k2", "64x128c1k1", "64x128c1k2", "64x128c1k4", "64x64c1k1", "64x64c1k2",
        "64x64c1k4", "64x64c1k8",
    ],
)]
fn wgmma_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    run(device, op.dtype(), Params::new(device, &op)?)
}

#[kernel(
    family = "gemm",
    mode = "bmm",
    solution = "cuda",
    priority = 12,
    tags = ["throughput", "determinism"],
    min_arch = 90,
    max_arch = 90,
    dtypes(fp16, bf16),
    constraints(K % 8 == 0),
    configs = ["128x256c2k1", "128x128c1k1", "64x128c1k1", "64x64c1k2"],
)]
fn wgmma_bmm(device: &Device, op: Bmm<'_>) -> Result<()> {
    run(device, op.a().dtype(), Params::batched(device, &op)?)
}

fn run(device: &Device, dtype: DType, params: Params) -> Result<()> {
    params.check_alignment(dtype)?;
    let ([batch, m, n, k], info, stream) = (params.sizes(), device.info(), device.stream()?);
    let tiling @ Tiling {
        rows,
        columns,
        pair,
        splits,
    } = match config_numbers(device) {
        Some([rows, columns, pair, splits]) => Tiling {
            rows,
            columns,
            pair,
            splits,
        },
        None => Tiling::choose(dtype, &params, info.processors),
    };
    if !tiling.fits(dtype, &params) {
        return Err(Error::unsupported("that tiling cannot take this problem"));
    }
    let module = match dtype {
        DType::F16 => &FP16,
        DType::BF16 => &BF16,
        _ => &FP8,
    };
    let name = format!(
        "wgmma_{}mm_{rows}x{columns}",
        if params.scales_by_block == 0 {
            ""
        } else {
            "block_"
        }
    );
    let grid = |clusters| {
        Launch::new(clusters * pair, 128 + 2 * rows as u32)
            .shared_bytes(info.shared_bytes as u32)
            .cluster(pair as u32)
    };
    let count_pairs = || {
        Ok(ResidentPairs(
            module
                .function(stream, &name)?
                .resident_clusters(stream, grid(1))?
                .max(1),
        ))
    };
    let resident = if pair == 1 {
        info.processors
    } else {
        device.attachment(count_pairs)?.0
    };

    let (jobs, store_by_copy_engine) = (
        tiling.tiles(&params) * splits,
        n.is_multiple_of(8) && params.out.is_multiple_of(16),
    );
    let scratch = (splits > 1)
        .then(|| device.cuda_scratch(jobs * rows * columns * size_of::<f32>()))
        .transpose()?;
    let (partials, counters) = scratch
        .as_ref()
        .map_or((0, 0), |scratch| (scratch.address(), scratch.counters()));
    let schedule = Schedule {
        partials,
        counters,
        pair: pair as i32,
        splits: splits as i32,
        stages: tiling.stages(dtype, &params, info.shared_bytes) as i32,
        a_rows: rows.min(m) as i32,
        store_by_copy_engine: store_by_copy_engine.into(),
    };
    stream.context().bind_to_thread()?;
    let size = dtype.size();
    let a = tensor_map(
        params.a,
        size,
        [k, m, batch],
        [ROW_BYTES / size, rows.min(m), 1],
    )?;
    let b = tensor_map(
        params.b,
        size,
        [k, n, batch],
        [ROW_BYTES / size, columns / pair, 1],
    )?;
    let out = if store_by_copy_engine {
        tensor_map(params.out, 2, [n, m, batch], [64, 16, 1])?
    } else {
        a
    };
    // No more blocks than the waves need, so that each wave is a compact patch of tiles.
    let clusters = jobs.div_ceil(jobs.div_ceil(resident));
    // SAFETY: the arguments match wgmma.cu; the op checked the sizes, and the addresses are aligned.
    unsafe {
        launch(
            device,
            module,
            &name,
            grid(clusters),
            &[&a, &b, &out, &params, &schedule],
        )
    }
}
