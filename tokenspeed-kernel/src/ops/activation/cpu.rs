//! `activation.silu_and_mul` on the CPU.

use rayon::prelude::*;

use super::SiluAndMul;
use crate::{
    Device, Element, Result, kernel,
    ops::simd::{InstructionSet, exp, rows_per_task, with_element},
};

#[kernel(
    family = "activation",
    mode = "silu_and_mul",
    solution = "cpu",
    tags = ["portability", "determinism"],
    device = "cpu",
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_silu_and_mul(device: &Device, op: SiluAndMul<'_>) -> Result<()> {
    with_element!(op.x().dtype(), activate(InstructionSet::of(device)?, op))
}

fn activate<T: Element>(simd: InstructionSet, op: SiluAndMul<'_>) -> Result<()> {
    let (x, n) = (op.x().as_slice::<T>()?, op.out().dims()[1]);
    let rows = op
        .into_out()
        .into_slice::<T>()?
        .par_chunks_mut(n)
        .zip(x.par_chunks(2 * n));
    rows.with_min_len(rows_per_task(n)).for_each(|(out, x)| {
        simd.vectorize(
            #[inline(always)]
            || {
                for ((out, gate), up) in out.iter_mut().zip(&x[..n]).zip(&x[n..]) {
                    *out = T::narrow(gate.widen() / (1.0 + exp(-gate.widen())) * up.widen());
                }
            },
        );
    });
    Ok(())
}
