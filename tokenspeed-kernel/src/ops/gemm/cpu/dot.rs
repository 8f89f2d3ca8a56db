//! For few rows: dot products that stream `B` once, with no packing.

use super::{Slices, with_slices};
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
            // SAFETY: the columns are below `end`, and belong to this task alone.
            unsafe {
                mm.store_row(
                    row,
                    column,
                    dots(simd, a, mm.b, column).into_iter().take(end - column),
                )
            };
        }
    }
}
