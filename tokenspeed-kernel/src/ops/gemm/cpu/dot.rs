//! For few rows: dot products that stream `B` once, with no packing.

use super::{Method, Slices};
use crate::{
    Device, Element, Result, kernel,
    ops::{
        dots::{ROWS, dots},
        gemm::Mm,
        simd::{Simd, run_tasks, widen_into, with_simd},
    },
};

const COLUMNS_PER_TASK: usize = 32;

#[kernel(
    family = "gemm",
    mode = "mm",
    solution = "cpu",
    priority = 12,
    tags = ["latency", "portability", "determinism"],
    device = "cpu",
    constraints(M <= 16),
    supports = ["bias", "alpha", "scales", "swiglu", "residual", "strided"],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_dot_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    run(device, op)
}

pub(super) fn run(device: &Device, op: Mm<'_>) -> Result<()> {
    super::run::<Dots>(device, op)
}

struct Dots;

impl Method for Dots {
    fn multiply<I: Element, O: Element>(device: &Device, mm: &Slices<'_, I, O>) -> Result<()> {
        let mut a = device.host_scratch::<f32>(mm.m * mm.k)?;
        for (row, wide) in mm.a.iter().zip(a.chunks_exact_mut(mm.k)) {
            widen_into(row, wide);
        }
        let a = &*a;
        with_simd!(device, |simd| run_tasks(
            mm.n.div_ceil(COLUMNS_PER_TASK),
            mm.is_worth_threads(),
            &|task| {
                simd.vectorize(
                    #[inline(always)]
                    || multiply_columns(simd, mm, a, task * COLUMNS_PER_TASK),
                );
                Ok(())
            }
        ))
    }
}

#[inline(always)]
fn multiply_columns<S: Simd, I: Element, O: Element>(
    simd: S,
    mm: &Slices<'_, I, O>,
    a: &[f32],
    first: usize,
) {
    let end = mm.n.min(first + COLUMNS_PER_TASK);
    for column in (first..end).step_by(ROWS) {
        for (row, a) in a.chunks_exact(mm.k).enumerate() {
            // Past the end, the last row of `B` repeats.
            let sums = dots(simd, a, |next| &mm.b[(column + next).min(mm.n - 1)]);
            // SAFETY: the columns are below `end`, and belong to this task alone.
            unsafe { mm.store_row(row, column, sums.into_iter().take(end - column)) };
        }
    }
}
