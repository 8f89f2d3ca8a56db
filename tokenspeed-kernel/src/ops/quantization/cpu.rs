//! `quantization.fp8_with_scale` on the CPU.

use rayon::prelude::*;

use super::{
    Fp8WithScale, Granularity,
    fp8_with_scale::{LARGEST_FP8, SMALLEST_SCALE},
};
use crate::{
    Device, Element, F8E4M3, Result, kernel,
    ops::simd::{InstructionSet, larger, reduce, rows_per_task, with_element},
};

#[kernel(
    family = "quantization",
    mode = "fp8_with_scale",
    solution = "cpu",
    tags = ["portability", "determinism"],
    device = "cpu",
    supports = ["granularity"],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_fp8_with_scale(device: &Device, op: Fp8WithScale<'_>) -> Result<()> {
    with_element!(op.x().dtype(), quantize(InstructionSet::of(device)?, op))
}

fn quantize<T: Element>(simd: InstructionSet, op: Fp8WithScale<'_>) -> Result<()> {
    let (x, k, granularity) = (op.x().as_slice::<T>()?, op.x().dims()[1], op.granularity());
    let (out, scales) = op.into_outputs();
    let (out, scales) = (out.into_slice::<F8E4M3>()?, scales.into_slice::<f32>()?);
    let scale_of = |x: &[T]| {
        let largest = simd.vectorize(
            #[inline(always)]
            || reduce(x, 0.0, f32::abs, larger),
        );
        (largest / LARGEST_FP8).max(SMALLEST_SCALE)
    };
    let divide = |x: &[T], scale: f32, out: &mut [F8E4M3]| {
        simd.vectorize(
            #[inline(always)]
            || {
                out.iter_mut()
                    .zip(x)
                    .for_each(|(out, x)| *out = F8E4M3::narrow(x.widen() * scale.recip()))
            },
        );
    };
    let rows = x
        .par_chunks(k)
        .zip(out.par_chunks_mut(k))
        .with_min_len(rows_per_task(k));
    if granularity == Granularity::Tensor {
        scales[0] = x
            .par_chunks(k)
            .with_min_len(rows_per_task(k))
            .map(scale_of)
            .reduce(|| 0.0, f32::max);
        rows.for_each(|(x, out)| divide(x, scales[0], out));
        return Ok(());
    }
    let group = if granularity == Granularity::Token {
        k
    } else {
        Granularity::GROUP
    };
    rows.zip(scales.par_chunks_mut(k.div_ceil(group)))
        .for_each(|((x, out), scales)| {
            for ((x, out), scale) in x.chunks(group).zip(out.chunks_mut(group)).zip(scales) {
                *scale = scale_of(x);
                divide(x, *scale, out);
            }
        });
    Ok(())
}
