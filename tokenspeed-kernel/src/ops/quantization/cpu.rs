//! `quantization.fp8_with_scale` on the CPU.

use rayon::prelude::*;

use super::{
    Fp8WithScale, Granularity,
    fp8_with_scale::{LARGEST_FP8, SMALLEST_SCALE},
};
use crate::{
    Device, Element, F8E4M3, Result, kernel,
    ops::{
        host::{par_row_runs, rows_per_task},
        simd::{InstructionSet, larger, reduce, with_element},
    },
};

#[kernel(
    family = "quantization",
    mode = "fp8_with_scale",
    solution = "cpu",
    tags = ["portability", "determinism"],
    device = "cpu",
    supports = ["granularity", "strided"],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_fp8_with_scale(device: &Device, op: Fp8WithScale<'_>) -> Result<()> {
    with_element!(op.x().dtype(), quantize(InstructionSet::of(device)?, op))
}

fn quantize<T: Element>(simd: InstructionSet, op: Fp8WithScale<'_>) -> Result<()> {
    let x = op.x().as_rows::<T>()?;
    let granularity = op.granularity();
    let (out, scales) = op.into_outputs();
    let rows = rows_per_task(x.width());
    let tasks = par_row_runs(out.into_rows::<F8E4M3>()?, rows);

    if granularity == Granularity::Tensor {
        let each_row = (0..x.len()).into_par_iter().with_min_len(rows);
        let scale = each_row
            .map(|row| scale_of(simd, &x[row]))
            .reduce(|| 0.0, f32::max);
        scales.into_slice()?[0] = scale;
        tasks.for_each(|(first, out)| {
            for (row, out) in (first..).zip(out.into_slices()) {
                divide(simd, &x[row], scale, out);
            }
        });
        return Ok(());
    }

    let group = if granularity == Granularity::Token {
        x.width()
    } else {
        Granularity::GROUP
    };
    let scales = scales
        .reshape(&[x.len(), x.width().div_ceil(group)])?
        .into_rows::<f32>()?;
    tasks
        .zip(par_row_runs(scales, rows))
        .for_each(|((first, out), (_, mut scales))| {
            for (row, out) in out.into_slices().enumerate() {
                let groups = x[first + row].chunks(group).zip(out.chunks_mut(group));
                for ((x, out), scale) in groups.zip(&mut scales[row]) {
                    *scale = scale_of(simd, x);
                    divide(simd, x, *scale, out);
                }
            }
        });
    Ok(())
}

fn scale_of<T: Element>(simd: InstructionSet, x: &[T]) -> f32 {
    let largest = simd.vectorize(
        #[inline(always)]
        || reduce(x, 0.0, f32::abs, larger),
    );
    (largest / LARGEST_FP8).max(SMALLEST_SCALE)
}

fn divide<T: Element>(simd: InstructionSet, x: &[T], scale: f32, out: &mut [F8E4M3]) {
    let factor = scale.recip();
    simd.vectorize(
        #[inline(always)]
        move || {
            for (out, x) in out.iter_mut().zip(x) {
                *out = F8E4M3::narrow(x.widen() * factor);
            }
        },
    );
}
