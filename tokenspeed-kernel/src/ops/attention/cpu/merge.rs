//! `attention.attn_merge_state` on the CPU.

use rayon::prelude::*;

use crate::{
    Device, Element, Result, kernel,
    ops::{
        attention::MergeState,
        host::{par_row_runs, rows_per_task},
        simd::{InstructionSet, with_element},
    },
};

#[kernel(
    family = "attention",
    mode = "attn_merge_state",
    solution = "cpu",
    tags = ["portability", "determinism"],
    device = "cpu",
    supports = ["lse_scale_log2", "strided"],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_merge_state(device: &Device, op: MergeState<'_>) -> Result<()> {
    with_element!(op.out_a().dtype(), merge(InstructionSet::of(device)?, op))
}

fn merge<T: Element>(simd: InstructionSet, op: MergeState<'_>) -> Result<()> {
    let out_a = op.out_a().as_rows::<T>()?;
    let out_b = op.out_b().as_rows::<T>()?;
    let lse_a = op.lse_a().as_rows::<f32>()?;
    let lse_b = op.lse_b().as_rows::<f32>()?;
    let scale = op.lse_scale_log2();
    let heads = lse_a.width();
    let tokens_per_task = rows_per_task(heads * out_a.width());

    let (out, lse) = op.into_outputs();
    let outs = par_row_runs(out.into_rows::<T>()?, tokens_per_task * heads);
    let lses = par_row_runs(lse.into_rows::<f32>()?, tokens_per_task);
    outs.zip(lses).for_each(|((first, outs), (_, lses))| {
        let results = outs.into_slices().zip(lses.into_slices().flatten());
        for (row, (out, lse)) in (first..).zip(results) {
            let parts = [&lse_a, &lse_b].map(|lses| lses[row / heads][row % heads]);
            let (shares, merged_lse) = merge_lses(parts, scale);
            *lse = merged_lse;
            simd.vectorize(
                #[inline(always)]
                || mix(&out_a[row], &out_b[row], shares, out),
            );
        }
    });
    Ok(())
}

/// Each part's share of their union, and its LSE.
fn merge_lses([a, b]: [f32; 2], scale: f32) -> ([f32; 2], f32) {
    // It is finite, so that subtracting it from −∞ gives no NaN.
    let top = a.max(b).max(f32::MIN);
    let weights = [a, b].map(|lse| ((lse - top) * scale).exp2());
    let total = weights[0] + weights[1];
    // The total is below 1 only if both parts are empty.
    let shares = weights.map(|weight| weight / total.max(1.0));
    (shares, top + total.log2() / scale)
}

#[inline(always)]
fn mix<T: Element>(a: &[T], b: &[T], [share_a, share_b]: [f32; 2], out: &mut [T]) {
    // An empty part may hold NaN.
    let term = |share: f32, value: T| {
        if share == 0.0 {
            0.0
        } else {
            share * value.widen()
        }
    };
    for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
        *out = T::narrow(term(share_a, a) + term(share_b, b));
    }
}
