//! The Hopper kernel.

mod builds;
mod card;
mod choices;
mod model;
mod plan;
mod schedule;
#[cfg(test)]
pub mod tests;
mod tiling;

use self::{
    builds::K_BLOCK_BYTES,
    plan::{BOX_COLUMNS, MMA_M, Plan},
    schedule::{Schedule, Store},
    tiling::Product,
};
pub use self::{
    card::Card,
    choices::Choices,
    model::{Rates, soft_max},
    plan::Capacity,
    tiling::MAX_SPLITS,
};
use super::params::{Gemm, Operand};
use crate::{
    Device, Error, Result,
    cuda::Launch,
    kernel,
    launch::{PACK_WIDTH, TensorMap, VECTOR_BYTES, launch},
    ops::{
        gemm::{Bmm, Mm},
        launch::{HALF_BYTES, WARPGROUP_SIZE},
    },
};

/// A configuration is `s` if the operands are swapped, a tile's rows and width, the blocks that share
/// its columns, and the parts of K.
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
    supports = [
        "bias", "alpha", "scales", "block_scales", "swiglu", "residual", "strided", "b_transposed",
    ],
    configs = [
        "128x256c1k1", "128x256c2k1", "128x224c1k1", "128x192c1k1", "128x176c1k1", "128x160c1k1",
        "128x128c1k1", "128x128c1k2", "128x64c1k1", "128x64c1k2", "64x128c1k1", "64x128c1k2",
        "64x128c1k4", "64x64c1k1", "64x64c1k2", "64x64c1k4", "64x64c1k8",
        "192x192c1k1", "64x32c1k1", "s64x8c1k2", "s40x32c1k3", "s128x104c2k1", "s192x160c1k1",
    ],
)]
fn wgmma_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    run(device, &Gemm::of_mm(device, &op)?)
}

/// `wgmma_mm`, where it beats the kernels for few rows: those need more than one block for each
/// multiprocessor. A lone row stays with them, as they load ahead under overlapping launches.
#[kernel(
    family = "gemm",
    mode = "mm",
    solution = "cuda",
    priority = 16,
    tags = ["latency", "determinism"],
    min_arch = 90,
    max_arch = 90,
    dtypes(fp16, bf16, fp8),
    constraints(M >= 2, M <= 16, N >= 6400, K % 8 == 0),
    supports = ["bias", "alpha", "scales", "swiglu", "residual", "strided"],
)]
fn wgmma_wide_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    run(device, &Gemm::of_mm(device, &op)?)
}

/// `wgmma_mm`, where `swapped_mm` has too few rows of `B` and `skinny_mm` too much fp8 to convert.
/// Rows that start inside a line also halve the rate of `skinny_mm`'s copies.
#[kernel(
    family = "gemm",
    mode = "mm",
    solution = "cuda",
    priority = 16,
    tags = ["latency", "determinism"],
    min_arch = 90,
    max_arch = 90,
    dtypes(fp8),
    constraints(M >= 5 || K % 128 != 0, M <= 16, N < 3072, K % 16 == 0),
    supports = ["bias", "alpha", "scales", "swiglu", "residual", "strided"],
)]
fn wgmma_narrow_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    run(device, &Gemm::of_mm(device, &op)?)
}

/// `wgmma_mm`, where `B` has few, long rows. Each block of `skinny_mm` then goes through all of `A`
/// for little of `B`, while this splits K over a cluster.
#[kernel(
    family = "gemm",
    mode = "mm",
    solution = "cuda",
    priority = 16,
    tags = ["latency", "determinism"],
    min_arch = 90,
    max_arch = 90,
    dtypes(fp16, bf16),
    constraints(M <= 16, N <= 1536, K >= 4096, M > 8 || K >= 12 * N, K % 8 == 0),
    supports = ["bias", "alpha", "strided"],
)]
fn wgmma_long_mm(device: &Device, op: Mm<'_>) -> Result<()> {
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
    if gemm.has_residual() && !has_whole_vectors(gemm, gemm.params.residual) {
        return Err(Error::unsupported(
            "needs a residual whose rows are whole, aligned vectors of 16 bytes",
        ));
    }
    let product = Product::new(gemm)?;
    let card = Card::of(device)?;
    let unfit = || Error::unsupported("that tiling cannot take this problem");
    let plan = match device.config_as()? {
        Some(tiling) => Plan::new(product, tiling, &card.capacity).ok_or_else(unfit)?,
        None => card.choose(product)?,
    };
    let width = plan.tiling.width;
    let module = product.family.module(width).ok_or_else(unfit)?;

    let [rows_map, columns_map] = input_maps(device, gemm, &plan)?;
    let (store, out_map) = output_map(device, gemm, &plan)?;
    // `Maps` of kernel.cuh. Only `Store::Boxes` reads the third.
    let maps = [rows_map, columns_map, out_map.unwrap_or(rows_map)];
    let schedule = Schedule::new(&plan, store);

    // SAFETY: the arguments match kernel.cuh, the op checked the sizes, and the maps describe its tensors.
    unsafe {
        launch(
            device,
            module,
            &format!("wgmma_mm_{width}"),
            grid(&plan),
            &[&schedule, &gemm.params, &maps],
        )
    }
}

/// Of a tile's rows and of its columns.
fn input_maps(device: &Device, gemm: &Gemm, plan: &Plan) -> Result<[TensorMap; 2]> {
    let [batch, m, n, k] = gemm.sizes();
    let element_bytes = gemm.dtype.size();
    let block_k = K_BLOCK_BYTES / element_bytes;
    let [a_rows, b_rows] = if plan.tiling.is_swapped {
        [plan.columns, plan.tiling.rows]
    } else {
        [plan.tiling.rows, plan.columns]
    };
    let (b_dims, b_box) = if gemm.is_b_transposed {
        ([n, k, batch], [BOX_COLUMNS, block_k])
    } else {
        ([k, n, batch], [block_k, b_rows])
    };

    let params = &gemm.params;
    let a = params
        .a
        .tensor_map_spec(element_bytes, [k, m, batch], [block_k, a_rows]);
    let mut b = params.b.tensor_map_spec(element_bytes, b_dims, b_box);
    if gemm.has_swiglu() {
        // The halves of `B` are two matrices, and a box has the same rows of both.
        b.dims = [k, n / 2, 2];
        b.strides[1] = n / 2 * b.strides[0];
        b.box_dims = [block_k, b_rows / 2, 2];
    }
    let a = a.encode_without_read_ahead(device)?;
    let b = b.encode_without_read_ahead(device)?;
    Ok(if plan.tiling.is_swapped {
        [b, a]
    } else {
        [a, b]
    })
}

/// Whether every tile of a matrix like the output is whole, aligned vectors. The last tile moves back
/// to end where the rows do, so their length decides where it starts.
fn has_whole_vectors(gemm: &Gemm, matrix: Operand) -> bool {
    let is_aligned = matrix.alignment_bits().is_multiple_of(VECTOR_BYTES as u64);
    is_aligned && gemm.out_n().is_multiple_of(PACK_WIDTH)
}

fn output_map(device: &Device, gemm: &Gemm, plan: &Plan) -> Result<(Store, Option<TensorMap>)> {
    let [batch, m, ..] = gemm.sizes();
    let n = gemm.out_n();
    let out = gemm.params.out;
    if !has_whole_vectors(gemm, out) {
        return Ok((Store::Elements, None));
    }

    // Where tiles overlap, splits add in different orders, so only one tile may store each output.
    let is_split = plan.tiling.cluster.splits() > 1;
    let spec = out.tensor_map_spec(HALF_BYTES, [n, m, batch], [BOX_COLUMNS, MMA_M]);
    if is_split || plan.tiling.width < BOX_COLUMNS || spec.check().is_err() {
        return Ok((Store::Vectors, None));
    }
    Ok((Store::Boxes, Some(spec.encode(device)?)))
}

fn grid(plan: &Plan) -> Launch {
    let blocks = plan.tiling.cluster.blocks();
    // One of them produces.
    let warpgroups = 1 + plan.consumers;
    Launch::grid(
        [blocks, plan.clusters, 1],
        (warpgroups * WARPGROUP_SIZE) as u32,
    )
    .shared_bytes(plan.memory.total_bytes as u32)
    .cluster(blocks as u32)
}
