//! For many rows: a register-tiled product over cache-sized blocks.
//!
//! Vectors run along M, and elements of `B` are broadcast. So only `A`, the smaller matrix in
//! inference, has to be transposed; `B` is just converted, a few rows at a time.

use std::ops::Range;

use rayon::prelude::*;

use super::{Method, Slices};
use crate::{
    Device, Element, Result, kernel,
    ops::{
        gemm::{Mm, Scales},
        simd::{Simd, prefetch, run_tasks, widen_into, with_simd},
    },
};

/// A tile's rows of `B`, this deep, stay in L1.
const DEPTH: usize = 256;
/// One line more than `DEPTH`, so that those rows fall into different cache sets.
const B_PITCH: usize = DEPTH + 16;
/// A task's sums and its slice of `A` stay in L2.
const BLOCK_ROWS: usize = 256;
const BLOCK_COLUMNS: usize = 192;

#[kernel(
    family = "gemm",
    mode = "mm",
    solution = "cpu",
    priority = 8,
    tags = ["throughput", "portability", "determinism"],
    device = "cpu",
    supports = [
        "bias", "alpha", "scales", "block_scales", "swiglu", "residual", "strided", "b_transposed",
    ],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_packed_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    run(device, op)
}

pub(super) fn run(device: &Device, op: Mm<'_>) -> Result<()> {
    super::run::<Packed>(device, op)
}

struct Packed;

impl Method for Packed {
    fn multiply<I: Element, O: Element>(device: &Device, mm: &Slices<'_, I, O>) -> Result<()> {
        with_simd!(device, |simd| choose_tile(simd, device, mm))
    }
}

/// The sums of a tile take three quarters of the registers.
fn choose_tile<S: Simd, I: Element, O: Element>(
    simd: S,
    device: &Device,
    mm: &Slices<'_, I, O>,
) -> Result<()> {
    if mm.m <= S::LANES {
        multiply_tiled::<S, I, O, 1, 12>(simd, device, mm)
    } else if const { S::REGISTERS >= 32 } {
        multiply_tiled::<S, I, O, 2, 12>(simd, device, mm)
    } else {
        multiply_tiled::<S, I, O, 2, 6>(simd, device, mm)
    }
}

/// A tile is `VECTORS` vectors of rows by `COLUMNS` columns.
fn multiply_tiled<S: Simd, I: Element, O: Element, const VECTORS: usize, const COLUMNS: usize>(
    simd: S,
    device: &Device,
    mm: &Slices<'_, I, O>,
) -> Result<()> {
    let tile_rows = VECTORS * S::LANES;
    let threaded = mm.is_worth_threads();
    let panel_len = tile_rows * mm.k;
    let mut panels = device.host_scratch::<f32>(mm.m.div_ceil(tile_rows) * panel_len)?;
    let pack = |(index, panel): (usize, &mut [f32])| pack_a::<S, I, O, VECTORS>(mm, index, panel);
    if threaded {
        panels.par_chunks_mut(panel_len).enumerate().for_each(pack);
    } else {
        panels.chunks_mut(panel_len).enumerate().for_each(pack);
    }

    let panels = &*panels;
    let column_blocks = mm.n.div_ceil(BLOCK_COLUMNS);
    run_tasks(
        mm.m.div_ceil(BLOCK_ROWS) * column_blocks,
        threaded,
        &|task| {
            let first_row = task / column_blocks * BLOCK_ROWS;
            let rows = BLOCK_ROWS.min(mm.m - first_row);
            let first_column = task % column_blocks * BLOCK_COLUMNS;
            let columns = first_column..mm.n.min(first_column + BLOCK_COLUMNS);
            let panels = &panels[first_row * mm.k..][..rows.div_ceil(tile_rows) * panel_len];
            let mut scratch =
                device.host_scratch::<f32>(COLUMNS * B_PITCH + BLOCK_ROWS * BLOCK_COLUMNS)?;
            let (wide, sums) = scratch.split_at_mut(COLUMNS * B_PITCH);
            simd.vectorize(
                #[inline(always)]
                || {
                    multiply_block::<S, I, O, VECTORS, COLUMNS>(
                        simd,
                        mm,
                        panels,
                        columns.clone(),
                        wide,
                        sums,
                    );
                    for row in 0..rows {
                        let own =
                            &sums[row / tile_rows * tile_rows * BLOCK_COLUMNS + row % tile_rows..];
                        let own = (0..columns.len()).map(|column| own[column * tile_rows]);
                        // SAFETY: the block lies inside the output, and belongs to this task alone.
                        unsafe { mm.store_row(first_row + row, first_column, own) };
                    }
                },
            );
            Ok(())
        },
    )
}

/// Writes the `index`th tile of rows of `A` as `panel[k][tile_rows]`, times their block scales,
/// and padded with zeros.
#[inline(always)]
fn pack_a<S: Simd, I: Element, O: Element, const VECTORS: usize>(
    mm: &Slices<'_, I, O>,
    index: usize,
    panel: &mut [f32],
) {
    /// Columns at a time, so that the part of the panel being written stays in L1.
    const STRIP: usize = 64;
    const { assert!(Scales::BLOCK.is_multiple_of(STRIP)) };
    let tile_rows = VECTORS * S::LANES;
    let first_row = index * tile_rows;
    let rows = tile_rows.min(mm.m - first_row);
    if rows < tile_rows {
        panel.fill(0.0);
    }
    for (first, strip) in (0..)
        .step_by(STRIP)
        .zip(panel.chunks_mut(STRIP * tile_rows))
    {
        for row in 0..rows {
            let values = &mm.a[first_row + row][first..];
            for (column, value) in strip.chunks_exact_mut(tile_rows).zip(values) {
                column[row] = value.widen();
            }
            if let Some((scales, _)) = &mm.block_scales {
                let scale = scales[first_row + row][first / Scales::BLOCK];
                for column in strip.chunks_exact_mut(tile_rows) {
                    column[row] *= scale;
                }
            }
        }
    }
}

/// Writes a part of `B` as `wide[column][B_PITCH]`, times its block scales, and padded with zeros.
/// Unless `B` is transposed, `b_rows` are its rows for `columns`.
#[inline(always)]
fn pack_b<I: Element, O: Element>(
    mm: &Slices<'_, I, O>,
    b_rows: &[&[I]],
    columns: Range<usize>,
    depths: Range<usize>,
    wide: &mut [f32],
) {
    wide[columns.len() * B_PITCH..].fill(0.0);
    if mm.is_b_transposed {
        for (depth, k) in depths.clone().enumerate() {
            for (wide, element) in wide
                .chunks_exact_mut(B_PITCH)
                .zip(&mm.b[k][columns.clone()])
            {
                wide[depth] = element.widen();
            }
        }
    } else {
        for (row, wide) in b_rows.iter().zip(wide.chunks_exact_mut(B_PITCH)) {
            widen_into(&row[depths.clone()], wide);
        }
    }

    let Some((_, scales)) = &mm.block_scales else {
        return;
    };
    for (column, wide) in columns.zip(wide.chunks_exact_mut(B_PITCH)) {
        let scales = &scales[column / Scales::BLOCK][depths.start / Scales::BLOCK..];
        for (block, scale) in wide[..depths.len()].chunks_mut(Scales::BLOCK).zip(scales) {
            for element in block {
                *element *= scale;
            }
        }
    }
}

/// Leaves `sums[panel][BLOCK_COLUMNS][tile rows]`.
#[inline(always)]
fn multiply_block<S: Simd, I: Element, O: Element, const VECTORS: usize, const COLUMNS: usize>(
    simd: S,
    mm: &Slices<'_, I, O>,
    panels: &[f32],
    columns: Range<usize>,
    wide: &mut [f32],
    sums: &mut [f32],
) {
    let tile_rows = VECTORS * S::LANES;
    let panel_len = tile_rows * mm.k;
    let prefetches_per_panel = COLUMNS.div_ceil(panels.len() / panel_len);
    let tile_from = |column: usize| column..columns.end.min(column + COLUMNS);
    let depths_from = |k: usize| k..mm.k.min(k + DEPTH);

    // Each row is found once, and not at every depth.
    let mut b_rows: [&[I]; BLOCK_COLUMNS] = [&[]; BLOCK_COLUMNS];
    if !mm.is_b_transposed {
        for (row, column) in b_rows.iter_mut().zip(columns.clone()) {
            *row = &mm.b[column];
        }
    }
    let rows_of = |tile: &Range<usize>| match mm.is_b_transposed {
        true => &[][..],
        false => &b_rows[tile.start - columns.start..][..tile.len()],
    };

    for depths in (0..mm.k).step_by(DEPTH).map(depths_from) {
        for tile in columns.clone().step_by(COLUMNS).map(tile_from) {
            pack_b(mm, rows_of(&tile), tile.clone(), depths.clone(), wide);

            // The next tile's rows are fetched a few per panel, while the multiplier is busy.
            let (next_tile, next_depths) = match tile.end < columns.end {
                true => (tile_from(tile.end), depths.clone()),
                false => (tile_from(columns.start), depths_from(depths.end)),
            };
            let mut upcoming = rows_of(&next_tile).iter();
            let each_panel = panels
                .chunks_exact(panel_len)
                .zip(sums.chunks_exact_mut(tile_rows * BLOCK_COLUMNS));
            for (panel, sums) in each_panel {
                for row in upcoming.by_ref().take(prefetches_per_panel) {
                    prefetch(&row[next_depths.clone()]);
                }
                let a = &panel[depths.start * tile_rows..depths.end * tile_rows];
                let sums = &mut sums[(tile.start - columns.start) * tile_rows..];
                multiply_tile::<S, VECTORS, COLUMNS>(simd, a, wide, sums, depths.start > 0);
            }
        }
    }
}

#[inline(always)]
fn multiply_tile<S: Simd, const VECTORS: usize, const COLUMNS: usize>(
    simd: S,
    a: &[f32],
    b: &[f32],
    sums: &mut [f32],
    resume: bool,
) {
    let (b, sums) = (
        &b[..COLUMNS * B_PITCH],
        &mut sums[..COLUMNS * VECTORS * S::LANES],
    );
    let mut tile = [[simd.splat(0.0); VECTORS]; COLUMNS];
    if resume {
        for (index, vector) in tile.as_flattened_mut().iter_mut().enumerate() {
            *vector = simd.load(&sums[index * S::LANES..]);
        }
    }
    for (k, a) in (0..DEPTH).zip(a.chunks_exact(VECTORS * S::LANES)) {
        for (column, vectors) in tile.iter_mut().enumerate() {
            let b = simd.splat(b[column * B_PITCH + k]);
            for (index, sum) in vectors.iter_mut().enumerate() {
                *sum = simd.mul_add(simd.load(&a[index * S::LANES..]), b, *sum);
            }
        }
    }
    for (index, &vector) in tile.as_flattened().iter().enumerate() {
        simd.store(vector, &mut sums[index * S::LANES..]);
    }
}
