//! The CPU kernel: a few rows of weights are dequantized at a time, and meet every row of `A`.

use super::{MmW4, weights::HostWeights};
use crate::{
    DType, Device, Element, Result, RowsMut, bf16, f16, kernel,
    ops::{
        dots::{ROWS, dots},
        gemm::epilogue::cpu::Epilogue,
        simd::{Simd, run_tasks, widen_into, with_simd},
    },
};

const COLUMNS_PER_TASK: usize = 32;
/// Fewer weights are not worth waking other threads for.
const MIN_THREADED_WEIGHTS: usize = 1 << 18;

#[kernel(
    family = "gemm",
    mode = "mm_w4",
    solution = "cpu",
    priority = 10,
    tags = ["portability", "determinism"],
    device = "cpu",
    supports = ["group_size", "zero_points", "mxfp4", "bias", "swiglu", "residual", "strided"],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_mm_w4(device: &Device, op: MmW4<'_>) -> Result<()> {
    match op.a().dtype() {
        DType::F16 => multiply::<f16>(device, op),
        _ => multiply::<bf16>(device, op),
    }
}

struct Product<'a> {
    a: &'a [f32],
    weights: HostWeights<'a>,
    /// Tasks write columns of it, which cannot be split off.
    sums: RowsMut<'a, f32>,
    n: usize,
    k: usize,
}

fn multiply<T: Element>(device: &Device, op: MmW4<'_>) -> Result<()> {
    let [m, n, k] = op.sizes();
    let mut a = device.host_scratch::<f32>(m * k)?;
    for (row, wide) in op.a().as_rows::<T>()?.iter().zip(a.chunks_exact_mut(k)) {
        widen_into(row, wide);
    }
    let weights = HostWeights::new(op.b(), op.scales(), op.zero_points(), op.group_size())?;
    let epilogue = Epilogue {
        bias: op.bias().cloned(),
        has_swiglu: op.has_swiglu(),
        residual: op.residual().cloned(),
        out: op.into_out(),
    };
    epilogue.follow::<T>(device, |sums| {
        let product = Product {
            a: &a,
            weights,
            sums,
            n,
            k,
        };
        product.multiply(device)
    })
}

impl Product<'_> {
    fn multiply(&self, device: &Device) -> Result<()> {
        let tasks = self.n.div_ceil(COLUMNS_PER_TASK);
        let is_threaded = self.n * self.k >= MIN_THREADED_WEIGHTS;
        with_simd!(device, |simd| run_tasks(tasks, is_threaded, &|task| {
            simd.vectorize(
                #[inline(always)]
                || self.multiply_columns(simd, task * COLUMNS_PER_TASK),
            );
            Ok(())
        }))
    }

    #[inline(always)]
    fn multiply_columns<S: Simd>(&self, simd: S, first: usize) {
        let k = self.k;
        let end = self.n.min(first + COLUMNS_PER_TASK);
        let mut weights = vec![0.0f32; ROWS * k];
        for first in (first..end).step_by(ROWS) {
            for (column, weights) in (first..end).zip(weights.chunks_exact_mut(k)) {
                self.weights.dequantize(column, weights);
            }
            for (row, a) in self.a.chunks_exact(k).enumerate() {
                let sums = dots(simd, a, |next| &weights[next * k..]);
                for (column, sum) in (first..end).zip(sums) {
                    // SAFETY: the column is below N, and belongs to this task alone.
                    unsafe { *self.sums.start_of(row).add(column) = sum };
                }
            }
        }
    }
}
