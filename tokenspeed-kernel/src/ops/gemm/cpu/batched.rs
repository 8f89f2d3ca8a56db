//! `gemm.bmm`, as one product after another.

use rayon::prelude::*;

use crate::{
    Device, Result, View, kernel,
    ops::{
        gemm::{Bmm, Mm},
        host::rows_per_task,
    },
};

/// With more rows, packing `A` pays.
const MAX_ROWS_FOR_DOTS: usize = 4;

#[kernel(
    family = "gemm",
    mode = "bmm",
    solution = "cpu",
    tags = ["portability", "determinism"],
    device = "cpu",
    supports = ["strided"],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_bmm(device: &Device, op: Bmm<'_>) -> Result<()> {
    let [batch, m, n, k] = op.sizes();
    let a = op.a().clone();
    let b = op.b().clone();
    let mut products = Vec::with_capacity(batch);
    let mut rest = op.into_out();
    for index in 0..batch {
        let (out, later) = rest.split_at(1)?;
        products.push(Mm::new(
            matrix(&a, index)?,
            matrix(&b, index)?,
            out.reshape(&[m, n])?,
        )?);
        rest = later;
    }
    let run = if m <= MAX_ROWS_FOR_DOTS {
        super::dot::run
    } else {
        super::packed::run
    };
    let tasks = products.into_par_iter().with_min_len(rows_per_task(n * k));
    tasks.try_for_each(|product| run(device, product))
}

fn matrix<'a>(batch: &View<'a>, index: usize) -> Result<View<'a>> {
    batch.rows(index..index + 1)?.reshape(&batch.dims()[1..])
}
