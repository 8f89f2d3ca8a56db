//! The Hopper kernel: choosing its tiles, and describing the matrices to the copy engine.

use std::{collections::BTreeMap, sync::Mutex};

use cudarc::driver::sys;

use super::{config_numbers, params::Params};
use crate::{
    DType, Device, Result,
    cuda::{Launch, Module, check},
    kernel,
    ops::gemm::Mm,
    sync::lock,
};

static FP16: Module = Module::new(include_str!("ptx/wgmma_fp16.ptx"));
static BF16: Module = Module::new(include_str!("ptx/wgmma_bf16.ptx"));
static FP8: Module = Module::new(include_str!("ptx/wgmma_fp8.ptx"));

const SHARED_BYTES: usize = 227 << 10;
const ROW_BYTES: usize = 128;

/// `Schedule` of wgmma.cu.
#[repr(C)]
#[derive(Clone, Copy)]
struct Schedule {
    cluster_rows: i32,
    cluster_columns: i32,
    stages: i32,
    store_by_copy_engine: i32,
}

/// How many clusters of each size run at once, which takes the driver microseconds to answer.
#[derive(Default)]
struct Residency(Mutex<BTreeMap<usize, usize>>);

/// A configuration is the rows and columns of a tile, then those of a cluster in tiles.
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
    supports = ["bias", "alpha", "scales"],
    configs = [
        "128x256c1x1", "128x256c2x1", "128x256c1x2", "128x128c1x1", "128x128c2x1", "128x128c1x2", "128x64c1x1",
        "128x64c1x2", "64x128c1x1", "64x128c2x1", "64x64c1x1", "64x64c2x1", "64x64c1x2", "64x32c1x1", "64x32c1x2",
    ],
)]
fn wgmma_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    let (params, stream) = (Params::aligned(device, &op)?, device.stream()?);
    let (m, n, k) = (op.m(), op.n(), op.k());
    let [tile_m, tile_n, cluster_rows, cluster_columns] =
        config_numbers(device).unwrap_or_else(|| choose(m, n, device.info().processors));
    let module = match op.dtype() {
        DType::F16 => &FP16,
        DType::BF16 => &BF16,
        _ => &FP8,
    };
    let function = module.function(stream, &format!("wgmma_mm_{tile_m}x{tile_n}"))?;

    let cluster = cluster_rows * cluster_columns;
    let launch = |clusters| {
        Launch::new(clusters * cluster, 128 + 2 * tile_m as u32)
            .shared_bytes(SHARED_BYTES as u32)
            .cluster(cluster as u32)
    };
    let residency = device.attachment(|| Ok(Residency::default()))?;
    let known = lock(&residency.0).get(&cluster).copied();
    let resident = known.map_or_else(|| function.resident_clusters(stream, launch(1)), Ok)?.max(1);
    lock(&residency.0).insert(cluster, resident);
    let clusters = m.div_ceil(tile_m * cluster_rows) * n.div_ceil(tile_n * cluster_columns);

    // What is left after the alignment and the store buffers holds stages, each with two barriers.
    let stages = (SHARED_BYTES - 1024 - 2 * tile_m * ROW_BYTES) / ((tile_m + tile_n) * ROW_BYTES + 16);
    let store_by_copy_engine = n.is_multiple_of(8) && params.out.is_multiple_of(16);
    let schedule = Schedule {
        cluster_rows: cluster_rows as i32,
        cluster_columns: cluster_columns as i32,
        stages: stages as i32,
        store_by_copy_engine: store_by_copy_engine.into(),
    };
    stream.context().bind_to_thread()?;
    let size = op.dtype().size();
    let a = tensor_map(params.a, size, [k, m], [ROW_BYTES / size, tile_m / cluster_columns])?;
    let b = tensor_map(params.b, size, [k, n], [ROW_BYTES / size, tile_n / cluster_rows])?;
    let out = if store_by_copy_engine { tensor_map(params.out, 2, [n, m], [tile_n.min(64), 16])? } else { a };
    // SAFETY: the arguments match wgmma.cu; `Mm` checked the sizes and `aligned` the addresses.
    unsafe { function.launch(stream, launch(clusters.min(resident)), &[&a, &b, &out, &params, &schedule]) }
}

/// The tile whose waves finish first, by a model of one slice of K: the tensor cores need time in
/// proportion to a tile's area, and shared memory in proportion to the rows that it loads.
fn choose(m: usize, n: usize, processors: usize) -> [usize; 4] {
    let time = |&(tile_m, tile_n): &(usize, usize)| {
        let waves = (m.div_ceil(tile_m) * n.div_ceil(tile_n)).div_ceil(processors);
        waves * ((tile_m * tile_n / 32).max(5 * (tile_m + tile_n) / 2) + 32)
    };
    let tiles = [(128, 256), (128, 128), (64, 128), (128, 64), (64, 64), (64, 32)];
    let (tile_m, tile_n) = tiles.into_iter().min_by_key(time).unwrap_or(tiles[0]);
    match (m.div_ceil(tile_m) % 2, n.div_ceil(tile_n) % 2) {
        (0, _) => [tile_m, tile_n, 2, 1],
        (_, 0) if m > 32 => [tile_m, tile_n, 1, 2],
        _ => [tile_m, tile_n, 1, 1],
    }
}

/// Describes a row-major matrix that is copied in swizzled boxes. Both sizes are columns, then rows.
fn tensor_map(address: u64, element_bytes: usize, matrix: [usize; 2], boxed: [usize; 2]) -> Result<sys::CUtensorMap> {
    use sys::{CUtensorMapDataType::*, CUtensorMapSwizzle::*};
    let dtype = if element_bytes == 1 { CU_TENSOR_MAP_DATA_TYPE_UINT8 } else { CU_TENSOR_MAP_DATA_TYPE_UINT16 };
    let swizzle = if boxed[0] * element_bytes == 64 { CU_TENSOR_MAP_SWIZZLE_64B } else { CU_TENSOR_MAP_SWIZZLE_128B };
    // SAFETY: a map is plain data, and each array has one entry per dimension (strides one fewer).
    unsafe {
        let mut map: sys::CUtensorMap = std::mem::zeroed();
        let status = sys::cuTensorMapEncodeTiled(
            &mut map,
            dtype,
            2,
            address as *mut _,
            matrix.map(|size| size as u64).as_ptr(),
            [(matrix[0] * element_bytes) as u64].as_ptr(),
            boxed.map(|size| size as u32).as_ptr(),
            [1, 1].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        );
        check("cuTensorMapEncodeTiled", status).map(|()| map)
    }
}
