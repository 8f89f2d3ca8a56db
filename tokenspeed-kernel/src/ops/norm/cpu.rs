//! `norm.rmsnorm` on the CPU.

use rayon::prelude::*;

use super::RmsNorm;
use crate::{
    Device, Element, Result, RowsMut, kernel,
    ops::{
        host::{par_row_runs, rows_per_task},
        simd::{InstructionSet, inverse_rms, widen_into, with_element},
    },
};

#[kernel(
    family = "norm",
    mode = "rmsnorm",
    solution = "cpu",
    tags = ["portability", "determinism"],
    device = "cpu",
    supports = ["residual", "strided"],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_rmsnorm(device: &Device, op: RmsNorm<'_>) -> Result<()> {
    with_element!(op.x().dtype(), normalize(device, op))
}

fn normalize<T: Element>(device: &Device, op: RmsNorm<'_>) -> Result<()> {
    let simd = InstructionSet::of(device)?;
    let x = op.x().as_rows::<T>()?;
    let weight = op.weight().as_slice()?;
    let eps = op.eps();
    let (out, residual) = op.into_outputs();

    let run_task = |first: usize, out: RowsMut<'_, T>, mut residual: Option<RowsMut<'_, T>>| {
        let mut wide = device.host_scratch::<f32>(weight.len())?;
        for (row, out) in out.into_slices().enumerate() {
            let residual = residual.as_mut().map_or(&mut [][..], |rows| &mut rows[row]);
            simd.vectorize(
                #[inline(always)]
                || normalize_row(&x[first + row], weight, eps, residual, &mut wide, out),
            );
        }
        Ok(())
    };
    let rows = rows_per_task(weight.len());
    let tasks = par_row_runs(out.into_rows()?, rows);
    match residual {
        Some(residual) => tasks
            .zip(par_row_runs(residual.into_rows()?, rows))
            .try_for_each(|((first, out), (_, residual))| run_task(first, out, Some(residual))),
        None => tasks.try_for_each(|(first, out)| run_task(first, out, None)),
    }
}

/// `residual` is empty if there is none.
#[inline(always)]
fn normalize_row<T: Element>(
    x: &[T],
    weight: &[T],
    eps: f32,
    residual: &mut [T],
    wide: &mut [f32],
    out: &mut [T],
) {
    widen_into(x, wide);
    for (wide, residual) in wide.iter_mut().zip(residual) {
        *wide += residual.widen();
        *residual = T::narrow(*wide);
    }
    let factor = inverse_rms(wide, eps);
    for ((out, wide), weight) in out.iter_mut().zip(wide).zip(weight) {
        *out = T::narrow(*wide * factor * weight.widen());
    }
}
