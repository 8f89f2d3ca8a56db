//! The Hopper kernel.

use super::{
    params::Gemm,
    tiling::{K_BLOCK_BYTES, PANEL_COLUMNS, Tiling},
};
use crate::{
    DType, Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    launch::{PACK_WIDTH, TensorMap, cuda_struct, launch},
    ops::{
        gemm::{Bmm, Mm},
        launch::{HALF_BYTES, SWIZZLE_BYTES, WARPGROUP_SIZE},
    },
};

static FP16: Module = embed_ptx!("wgmma_fp16", sm_90a);
static BF16: Module = embed_ptx!("wgmma_bf16", sm_90a);
static FP8: Module = embed_ptx!("wgmma_fp8", sm_90a);
static FP16_TRANSPOSED: Module = embed_ptx!("wgmma_fp16_transposed", sm_90a);
static BF16_TRANSPOSED: Module = embed_ptx!("wgmma_bf16_transposed", sm_90a);

/// The rows of a tile that one consumer warpgroup takes.
const WGMMA_M: usize = 64;
/// The columns and rows that a warp stores at once.
const STORE_BOX: [usize; 2] = [SWIZZLE_BYTES / HALF_BYTES, 16];

cuda_struct! {
    /// `Schedule` of wgmma_schedule.cuh.
    struct Schedule {
        partials: u64,
        counters: u64,
        cluster_size: i32,
        splits: i32,
        stages: i32,
        a_rows: i32,
        stores_by_tma: i32,
    }
}

/// How many clusters of two blocks run at once, which takes the driver microseconds to answer.
struct ResidentClusters(usize);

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
    supports = ["bias", "alpha", "scales", "block_scales", "strided", "b_transposed"],
    configs = [
        "128x256c1k1", "128x256c2k1", "128x224c1k1", "128x192c1k1", "128x176c1k1", "128x160c1k1",
        "128x128c1k1", "128x128c1k2", "128x64c1k1", "128x64c1k2", "64x128c1k1", "64x128c1k2",
        "64x128c1k4", "64x64c1k1", "64x64c1k2", "64x64c1k4", "64x64c1k8",
    ],
)]
fn wgmma_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    run(device, &Gemm::of_mm(device, &op)?)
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
    supports = ["strided"],
    configs = ["128x256c2k1", "128x128c1k1", "64x128c1k1", "64x64c1k2"],
)]
fn wgmma_bmm(device: &Device, op: Bmm<'_>) -> Result<()> {
    run(device, &Gemm::of_bmm(device, &op)?)
}

fn run(device: &Device, gemm: &Gemm) -> Result<()> {
    gemm.check_alignment()?;
    let module = module_for(gemm)?;
    let info = device.info();
    let tiling = device
        .config_as()?
        .unwrap_or_else(|| Tiling::choose(gemm, info.processors));
    if !tiling.fits(gemm) {
        return Err(Error::unsupported("that tiling cannot take this problem"));
    }
    let kind = if gemm.has_block_scales() {
        "block_mm"
    } else {
        "mm"
    };
    let name = format!("wgmma_{kind}_{}x{}", tiling.rows, tiling.columns);

    let [_, m, ..] = gemm.sizes();
    let a_rows = tiling.rows.min(m);
    let a_map = a_map(device, gemm, a_rows)?;
    let b_map = b_map(device, gemm, tiling)?;
    let out_map = out_map(device, gemm)?;

    let jobs = tiling.jobs(gemm);
    let partial_bytes = tiling.rows * tiling.columns * size_of::<f32>();
    let scratch = if tiling.splits > 1 {
        Some(device.cuda_scratch(jobs * partial_bytes)?)
    } else {
        None
    };
    let schedule = Schedule {
        partials: scratch.as_ref().map_or(0, |scratch| scratch.address()),
        counters: scratch.as_ref().map_or(0, |scratch| scratch.counters()),
        cluster_size: tiling.cluster_size as i32,
        splits: tiling.splits as i32,
        stages: tiling.stages(gemm, info.shared_bytes) as i32,
        a_rows: a_rows as i32,
        stores_by_tma: out_map.is_some().into(),
    };

    // No more clusters than the waves need, so that each wave is a compact patch of tiles.
    let waves = jobs.div_ceil(resident_clusters(device, module, &name, tiling)?);
    let grid = grid(device, tiling, jobs.div_ceil(waves));
    // The kernel prefetches the output's map even where it does not use it.
    let out_map = out_map.unwrap_or(a_map);
    // SAFETY: the arguments match wgmma.cu, the op checked the sizes, and the maps describe its tensors.
    unsafe {
        launch(
            device,
            module,
            &name,
            grid,
            &[&a_map, &b_map, &out_map, &gemm.params, &schedule],
        )
    }
}

fn module_for(gemm: &Gemm) -> Result<&'static Module> {
    match (gemm.dtype, gemm.is_b_transposed) {
        (DType::F16, false) => Ok(&FP16),
        (DType::F16, true) => Ok(&FP16_TRANSPOSED),
        (DType::BF16, false) => Ok(&BF16),
        (DType::BF16, true) => Ok(&BF16_TRANSPOSED),
        (DType::F8E4M3, false) => Ok(&FP8),
        (dtype, _) => Err(Error::unsupported(format!(
            "wgmma cannot read this b in {dtype}: only fp16 and bf16 may be stored as [K, N]"
        ))),
    }
}

fn a_map(device: &Device, gemm: &Gemm, box_rows: usize) -> Result<TensorMap> {
    let [batch, m, _, k] = gemm.sizes();
    let element_bytes = gemm.dtype.size();
    let block_k = K_BLOCK_BYTES / element_bytes;
    let spec = gemm
        .params
        .a
        .tensor_map_spec(element_bytes, [k, m, batch], [block_k, box_rows]);
    spec.encode(device)
}

fn b_map(device: &Device, gemm: &Gemm, tiling: Tiling) -> Result<TensorMap> {
    let [batch, _, n, k] = gemm.sizes();
    let element_bytes = gemm.dtype.size();
    let block_k = K_BLOCK_BYTES / element_bytes;
    let b = gemm.params.b;
    let spec = if gemm.is_b_transposed {
        b.tensor_map_spec(element_bytes, [n, k, batch], [PANEL_COLUMNS, block_k])
    } else {
        // Each block of a cluster loads its share of the tile.
        let own_rows = tiling.columns / tiling.cluster_size;
        b.tensor_map_spec(element_bytes, [k, n, batch], [block_k, own_rows])
    };
    spec.encode(device)
}

/// `None` if TMA cannot store the output.
fn out_map(device: &Device, gemm: &Gemm) -> Result<Option<TensorMap>> {
    let [batch, m, n, _] = gemm.sizes();
    let spec = gemm
        .params
        .out
        .tensor_map_spec(HALF_BYTES, [n, m, batch], STORE_BOX);
    // The last tile moves back to end at N, and a box must start on 16 bytes.
    if !n.is_multiple_of(PACK_WIDTH) || spec.check().is_err() {
        return Ok(None);
    }
    spec.encode(device).map(Some)
}

fn grid(device: &Device, tiling: Tiling, clusters: usize) -> Launch {
    // One of them produces.
    let warpgroups = 1 + tiling.rows / WGMMA_M;
    Launch::new(
        clusters * tiling.cluster_size,
        (warpgroups * WARPGROUP_SIZE) as u32,
    )
    .shared_bytes(device.info().shared_bytes as u32)
    .cluster(tiling.cluster_size as u32)
}

/// A block takes all of a multiprocessor's shared memory, so the answer is the same for every kernel.
fn resident_clusters(
    device: &Device,
    module: &Module,
    name: &str,
    tiling: Tiling,
) -> Result<usize> {
    if tiling.cluster_size == 1 {
        return Ok(device.info().processors);
    }
    let resident = device.attachment(|| {
        let stream = device.stream()?;
        let function = module.function(stream, name)?;
        let count = function.resident_clusters(stream, grid(device, tiling, 1))?;
        Ok(ResidentClusters(count.max(1)))
    })?;
    Ok(resident.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{launch::check_struct, ops::launch::source};

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_structs_match_the_cuda_source() -> Result<()> {
        check_struct::<Schedule>(&source("gemm/gpu/wgmma_schedule.cuh"))
    }
}
