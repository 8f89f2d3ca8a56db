//! For few rows: dot products that stream `B` once, with no packing.

use super::{Slices, with_slices};
use crate::{
    Device, Element, Result, kernel,
    ops::{
        gemm::Mm,
        simd::{Simd, prefetch_at, run_tasks, widen_into, with_simd},
    },
};

/// Rows of `B` that are read side by side, so that several streams of loads are in flight.
const COLUMNS: usize = 4;
/// Elements that are converted at a time: a whole number of vectors on every instruction set.
const STEP: usize = 32;
const COLUMNS_PER_TASK: usize = 32;
const PREFETCH_BYTES: usize = 8 << 10;

#[kernel(
    family = "gemm",
    mode = "mm",
    solution = "cpu",
    priority = 12,
    tags = ["latency", "portability", "determinism"],
    device = "cpu",
    constraints(M <= 16),
    supports = ["bias", "alpha", "scales"],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_dot_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    run(device, op)
}

pub(super) fn run(device: &Device, op: Mm<'_>) -> Result<()> {
    with_slices!(multiply, device, op)
}

fn multiply<I: Element, O: Element>(device: &Device, mm: &Slices<'_, I, O>) -> Result<()> {
    let mut a = device.host_scratch::<f32>(mm.a.len())?;
    widen_into(mm.a, &mut a);
    let a = &*a;
    with_simd!(device, |simd| run_tasks(mm.n.div_ceil(COLUMNS_PER_TASK), mm.is_worth_threads(), &|task| {
        simd.vectorize(
            #[inline(always)]
            || multiply_columns(simd, mm, a, task * COLUMNS_PER_TASK),
        );
        Ok(())
    }))
}

#[inline(always)]
fn multiply_columns<S: Simd, I: Element, O: Element>(simd: S, mm: &Slices<'_, I, O>, a: &[f32], first: usize) {
    let end = mm.n.min(first + COLUMNS_PER_TASK);
    // Short rows side by side defeat the CPU's own prefetcher, so later ones are fetched in address order.
    let ahead = (COLUMNS * mm.k).max(PREFETCH_BYTES / size_of::<I>());
    for column in (first..end).step_by(COLUMNS) {
        // Past the edge the last row repeats, and its sums are not stored.
        let b: [&[I]; COLUMNS] = std::array::from_fn(|index| &mm.b[(column + index).min(end - 1) * mm.k..][..mm.k]);
        for (row, a) in a.chunks_exact(mm.k).enumerate() {
            let sums = dots(simd, a, b, b[0].as_ptr().wrapping_add(ahead));
            // SAFETY: the columns are below `end`, and belong to this task alone.
            unsafe { mm.store_row(row, column, sums.into_iter().take(end - column)) };
        }
    }
}

#[inline(always)]
fn dots<S: Simd, I: Element>(simd: S, a: &[f32], b: [&[I]; COLUMNS], upcoming: *const I) -> [f32; COLUMNS] {
    let (steps, rest) = a.as_chunks::<STEP>();
    let mut vectors = [[simd.splat(0.0); 2]; COLUMNS];
    for (step, a) in steps.iter().enumerate() {
        for column in 0..COLUMNS {
            for line in (0..STEP).step_by(64 / size_of::<I>()) {
                prefetch_at(upcoming.wrapping_add((step * COLUMNS + column) * STEP + line));
            }
            let mut wide = [0.0; STEP];
            widen_into(&b[column][step * STEP..][..STEP], &mut wide);
            for vector in 0..STEP / S::LANES {
                let (at, sum) = (vector * S::LANES, &mut vectors[column][vector % 2]);
                *sum = simd.mul_add(simd.load(&a[at..]), simd.load(&wide[at..]), *sum);
            }
        }
    }
    let mut sums = [0.0; COLUMNS];
    for column in 0..COLUMNS {
        let tail: f32 = rest.iter().zip(&b[column][steps.len() * STEP..]).map(|(a, b)| a * b.widen()).sum();
        sums[column] = simd.total(simd.mul_add(vectors[column][0], simd.splat(1.0), vectors[column][1])) + tail;
    }
    sums
}
