//! `sampling.argmax` on the CPU.

use rayon::prelude::*;

use super::Argmax;
use crate::{
    Device, Element, Result, kernel,
    ops::simd::{InstructionSet, larger, reduce, rows_per_task, with_element},
};

/// Only the first block that holds the maximum is searched element by element.
const BLOCK: usize = 1024;

#[kernel(
    family = "sampling",
    mode = "argmax",
    solution = "cpu",
    tags = ["portability", "determinism"],
    device = "cpu",
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_argmax(device: &Device, op: Argmax<'_>) -> Result<()> {
    with_element!(op.logits().dtype(), search(InstructionSet::of(device)?, op))
}

fn search<T: Element>(simd: InstructionSet, op: Argmax<'_>) -> Result<()> {
    let (logits, n) = (op.logits().as_slice::<T>()?, op.logits().dims()[1]);
    let rows = op
        .into_out()
        .into_slice::<i32>()?
        .par_iter_mut()
        .zip(logits.par_chunks(n));
    rows.with_min_len(rows_per_task(n)).for_each(|(out, row)| {
        let (mut best, mut first) = (f32::NEG_INFINITY, 0);
        for (index, block) in row.chunks(BLOCK).enumerate() {
            let largest = simd.vectorize(
                #[inline(always)]
                || reduce(block, f32::NEG_INFINITY, |logit| logit, larger),
            );
            if largest > best {
                (best, first) = (largest, index * BLOCK);
            }
        }
        *out = row[first..]
            .iter()
            .position(|logit| logit.widen() == best)
            .map_or(-1, |at| (first + at) as i32);
    });
    Ok(())
}
