//! `norm.rmsnorm` on the CPU.

use rayon::prelude::*;

use super::RmsNorm;
use crate::{
    Device, Element, Result, ViewMut, kernel,
    ops::simd::{InstructionSet, reduce, rows_per_task, widen_into, with_element},
};

#[kernel(
    family = "norm",
    mode = "rmsnorm",
    solution = "cpu",
    tags = ["portability", "determinism"],
    device = "cpu",
    supports = ["residual"],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_rmsnorm(device: &Device, op: RmsNorm<'_>) -> Result<()> {
    with_element!(op.x().dtype(), normalize(device, op))
}

fn normalize<T: Element>(device: &Device, op: RmsNorm<'_>) -> Result<()> {
    let (simd, x, weight, eps) = (
        InstructionSet::of(device)?,
        op.x().as_slice::<T>()?,
        op.weight().as_slice()?,
        op.eps(),
    );
    let (out, residual) = op.into_outputs();
    let (out, residual) = (
        out.into_slice::<T>()?,
        residual.map(ViewMut::into_slice).transpose()?,
    );
    let (n, task_len) = (weight.len(), rows_per_task(weight.len()) * weight.len());
    let task = |x: &[T], out: &mut [T], residual: &mut [T]| {
        let (mut wide, mut residual) =
            (device.host_scratch::<f32>(n)?, residual.chunks_exact_mut(n));
        for (x, out) in x.chunks_exact(n).zip(out.chunks_exact_mut(n)) {
            simd.vectorize(
                #[inline(always)]
                || {
                    normalize_row(
                        x,
                        weight,
                        eps,
                        residual.next().unwrap_or_default(),
                        &mut wide,
                        out,
                    )
                },
            );
        }
        Ok(())
    };
    let tasks = x.par_chunks(task_len).zip(out.par_chunks_mut(task_len));
    match residual {
        Some(residual) => tasks
            .zip(residual.par_chunks_mut(task_len))
            .try_for_each(|((x, out), rest)| task(x, out, rest)),
        None => tasks.try_for_each(|(x, out)| task(x, out, &mut [])),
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
    let factor = (reduce(wide, 0.0, |value| value * value, |a, b| a + b) / x.len() as f32 + eps)
        .sqrt()
        .recip();
    for ((out, wide), weight) in out.iter_mut().zip(wide).zip(weight) {
        *out = T::narrow(*wide * factor * weight.widen());
    }
}
