//! For many rows: a register-tiled product over cache-sized blocks.
//!
//! Vectors run along M, and elements of `B` are broadcast. So only `A`, the smaller matrix in
//! inference, has to be transposed; `B` is just converted, a few rows at a time.

use rayon::prelude::*;

use super::{Slices, with_slices};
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
    supports = ["bias", "alpha", "scales", "block_scales"],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_packed_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    run(device, op)
}

pub(super) fn run(device: &Device, op: Mm<'_>) -> Result<()> {
    with_slices!(multiply, device, op)
}

fn multiply<I: Element, O: Element>(device: &Device, mm: &Slices<'_, I, O>) -> Result<()> {
    with_simd!(device, |simd| choose_tile(simd, device, mm))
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
    let (tile_rows, threaded) = (VECTORS * S::LANES, mm.is_worth_threads());
    let panel_len = tile_rows * mm.k;
    let mut panels = device.host_scratch::<f32>(mm.m.div_ceil(tile_rows) * panel_len)?;
    let pack = |(panel, rows): (&mut [f32], &[I])| transpose(rows, mm.k, panel, tile_rows);
    if threaded {
        panels
            .par_chunks_mut(panel_len)
            .zip(mm.a.par_chunks(panel_len))
            .for_each(pack);
    } else {
        panels
            .chunks_mut(panel_len)
            .zip(mm.a.chunks(panel_len))
            .for_each(pack);
    }

    if let Some((a_scales, _)) = mm.block_scales {
        for (row, scales) in a_scales.chunks(mm.k.div_ceil(Scales::BLOCK)).enumerate() {
            let elements = panels[row / tile_rows * panel_len + row % tile_rows..]
                .iter_mut()
                .step_by(tile_rows);
            elements
                .zip(0..mm.k)
                .for_each(|(element, k)| *element *= scales[k / Scales::BLOCK]);
        }
    }

    let (panels, column_blocks) = (&*panels, mm.n.div_ceil(BLOCK_COLUMNS));
    run_tasks(
        mm.m.div_ceil(BLOCK_ROWS) * column_blocks,
        threaded,
        &|task| {
            let (first_row, first_column) = (
                task / column_blocks * BLOCK_ROWS,
                task % column_blocks * BLOCK_COLUMNS,
            );
            let (rows, columns) = (
                BLOCK_ROWS.min(mm.m - first_row),
                BLOCK_COLUMNS.min(mm.n - first_column),
            );
            let panels = &panels[first_row * mm.k..][..rows.div_ceil(tile_rows) * panel_len];
            let b = &mm.b[first_column * mm.k..][..columns * mm.k];
            let mut scratch =
                device.host_scratch::<f32>(COLUMNS * B_PITCH + BLOCK_ROWS * BLOCK_COLUMNS)?;
            let (wide, sums) = scratch.split_at_mut(COLUMNS * B_PITCH);
            let b_scales = |column: usize| {
                mm.block_scales.map(|(_, b)| {
                    &b[(first_column + column) / Scales::BLOCK * mm.k.div_ceil(Scales::BLOCK)..]
                })
            };
            simd.vectorize(
                #[inline(always)]
                || {
                    multiply_block::<S, I, VECTORS, COLUMNS>(
                        simd, panels, b, b_scales, mm.k, wide, sums,
                    );
                    for row in 0..rows {
                        let first =
                            &sums[row / tile_rows * tile_rows * BLOCK_COLUMNS + row % tile_rows..];
                        // SAFETY: the block lies inside the output, and belongs to this task alone.
                        unsafe {
                            mm.store_row(
                                first_row + row,
                                first_column,
                                (0..columns).map(|column| first[column * tile_rows]),
                            )
                        };
                    }
                },
            );
            Ok(())
        },
    )
}

/// Writes `rows` as `panel[k][tile_rows]`, padded with zeros.
#[inline(always)]
fn transpose<I: Element>(rows: &[I], k: usize, panel: &mut [f32], tile_rows: usize) {
    const STRIP: usize = 64;
    if rows.len() < panel.len() {
        panel.fill(0.0);
    }
    for (strip, panel) in panel.chunks_mut(STRIP * tile_rows).enumerate() {
        for (row, values) in rows.chunks_exact(k).enumerate() {
            panel
                .chunks_exact_mut(tile_rows)
                .zip(&values[strip * STRIP..])
                .for_each(|(to, from)| to[row] = from.widen());
        }
    }
}

/// Leaves `sums[panel][BLOCK_COLUMNS][tile rows]`.
#[inline(always)]
fn multiply_block<'a, S: Simd, I: Element, const VECTORS: usize, const COLUMNS: usize>(
    simd: S,
    panels: &[f32],
    b: &[I],
    b_scales: impl Fn(usize) -> Option<&'a [f32]>,
    k: usize,
    wide: &mut [f32],
    sums: &mut [f32],
) {
    let tile_rows = VECTORS * S::LANES;
    let rows_per_panel = COLUMNS.div_ceil(panels.len() / (tile_rows * k));
    for first in (0..k).step_by(DEPTH) {
        let depth = DEPTH.min(k - first);
        for (tile, rows) in b.chunks(COLUMNS * k).enumerate() {
            // The next tile's rows are fetched a few per panel, while the multiplier is busy.
            let (next, next_first) = match b
                .get((tile + 1) * COLUMNS * k..)
                .filter(|rest| !rest.is_empty())
            {
                Some(rest) => (rest, first),
                None => (b, first + depth),
            };
            let mut upcoming = next
                .chunks_exact(k)
                .take(COLUMNS)
                .map(|row| &row[next_first..k.min(next_first + DEPTH)]);
            wide[rows.len() / k * B_PITCH..].fill(0.0);
            for (index, (row, wide)) in rows
                .chunks_exact(k)
                .zip(wide.chunks_exact_mut(B_PITCH))
                .enumerate()
            {
                widen_into(&row[first..][..depth], wide);
                if let Some(scales) = b_scales(tile * COLUMNS + index) {
                    for (block, scale) in wide[..depth]
                        .chunks_mut(Scales::BLOCK)
                        .zip(&scales[first / Scales::BLOCK..])
                    {
                        block.iter_mut().for_each(|element| *element *= scale);
                    }
                }
            }
            for (panel, sums) in panels
                .chunks_exact(tile_rows * k)
                .zip(sums.chunks_exact_mut(tile_rows * BLOCK_COLUMNS))
            {
                let (a, sums) = (
                    &panel[first * tile_rows..][..depth * tile_rows],
                    &mut sums[tile * COLUMNS * tile_rows..],
                );
                upcoming.by_ref().take(rows_per_panel).for_each(prefetch);
                multiply_tile::<S, VECTORS, COLUMNS>(simd, a, wide, sums, first > 0);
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
