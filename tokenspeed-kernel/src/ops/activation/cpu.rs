//! `activation.silu_and_mul` on the CPU.

use rayon::prelude::*;

use super::SiluAndMul;
use crate::{
    Device, Element, Result, kernel,
    ops::{
        host::{par_row_runs, rows_per_task},
        simd::{InstructionSet, exp, with_element},
    },
};

#[kernel(
    family = "activation",
    mode = "silu_and_mul",
    solution = "cpu",
    tags = ["portability", "determinism"],
    device = "cpu",
    supports = ["strided"],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_silu_and_mul(device: &Device, op: SiluAndMul<'_>) -> Result<()> {
    with_element!(op.x().dtype(), activate(InstructionSet::of(device)?, op))
}

fn activate<T: Element>(simd: InstructionSet, op: SiluAndMul<'_>) -> Result<()> {
    let x = op.x().as_rows::<T>()?;
    let out = op.into_out().into_rows::<T>()?;
    let n = out.width();
    par_row_runs(out, rows_per_task(n)).for_each(|(first, out)| {
        for (row, out) in (first..).zip(out.into_slices()) {
            let (gates, ups) = x[row].split_at(n);
            simd.vectorize(
                #[inline(always)]
                || activate_row(gates, ups, out),
            );
        }
    });
    Ok(())
}

#[inline(always)]
fn activate_row<T: Element>(gates: &[T], ups: &[T], out: &mut [T]) {
    for ((out, gate), up) in out.iter_mut().zip(gates).zip(ups) {
        let gate = gate.widen();
        *out = T::narrow(gate / (1.0 + exp(-gate)) * up.widen());
    }
}
