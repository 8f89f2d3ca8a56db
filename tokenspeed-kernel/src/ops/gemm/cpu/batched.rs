//! `gemm.bmm`, as one product after another.

use rayon::prelude::*;

use crate::{
    Device, Element, Result, View, ViewMut, kernel,
    ops::{
        gemm::{Bmm, Mm},
        simd::{rows_per_task, with_element},
    },
};

#[kernel(
    family = "gemm",
    mode = "bmm",
    solution = "cpu",
    tags = ["portability", "determinism"],
    device = "cpu",
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_bmm(device: &Device, op: Bmm<'_>) -> Result<()> {
    with_element!(op.a().dtype(), multiply(device, op))
}

fn multiply<T: Element>(device: &Device, op: Bmm<'_>) -> Result<()> {
    let ([_, m, n, k], a, b) = (op.sizes(), op.a().as_slice::<T>()?, op.b().as_slice::<T>()?);
    let run = if m <= 4 {
        super::dot::run
    } else {
        super::packed::run
    };
    let matrices = a
        .par_chunks(m * k)
        .zip(b.par_chunks(n * k))
        .zip(op.into_out().into_slice::<T>()?.par_chunks_mut(m * n));
    matrices
        .with_min_len(rows_per_task(n * k))
        .try_for_each(|((a, b), out)| {
            run(
                device,
                Mm::new(
                    View::from_slice(a, &[m, k])?,
                    View::from_slice(b, &[n, k])?,
                    ViewMut::from_slice(out, &[m, n])?,
                )?,
            )
        })
}
