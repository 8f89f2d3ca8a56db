//! The CPU kernels. Both convert to fp32 as they read, and accumulate in fp32.

mod batched;
mod dot;
mod packed;

use std::ops::Deref;

use crate::{
    DType, Device, Element, F8E4M3, Result, Rows, RowsMut, bf16, f16,
    ops::gemm::{Mm, Scales, epilogue::cpu::Epilogue},
};

/// How a kernel computes a product.
trait Method {
    fn multiply<I: Element, O: Element>(device: &Device, mm: &Slices<'_, I, O>) -> Result<()>;
}

fn run<M: Method>(device: &Device, op: Mm<'_>) -> Result<()> {
    match op.dtype() {
        DType::F16 => run_typed::<M, f16, f16>(device, op),
        DType::BF16 => run_typed::<M, bf16, bf16>(device, op),
        DType::F8E4M3 => run_typed::<M, F8E4M3, bf16>(device, op),
        _ => run_typed::<M, f32, f32>(device, op),
    }
}

fn run_typed<M: Method, I: Element, O: Element>(device: &Device, op: Mm<'_>) -> Result<()> {
    let factors = Factors::<I>::new(&op)?;
    if !op.has_swiglu() && op.residual().is_none() {
        let bias = op.bias().map(|bias| bias.as_slice::<O>()).transpose()?;
        let out = op.into_out().into_rows()?;
        return M::multiply(device, &Slices { factors, bias, out });
    }

    let epilogue = Epilogue {
        bias: op.bias().cloned(),
        has_swiglu: op.has_swiglu(),
        residual: op.residual().cloned(),
        out: op.into_out(),
    };
    epilogue.follow::<O>(device, |out| {
        let bias = None;
        M::multiply(device, &Slices { factors, bias, out })
    })
}

/// What is multiplied, as rows on the host.
struct Factors<'a, I> {
    a: Rows<'a, I>,
    /// N rows, or K if it is transposed.
    b: Rows<'a, I>,
    is_b_transposed: bool,
    m: usize,
    n: usize,
    k: usize,
    alpha: f32,
    scales: Option<(&'a [f32], &'a [f32])>,
    block_scales: Option<(Rows<'a, f32>, Rows<'a, f32>)>,
}

impl<'a, I: Element> Factors<'a, I> {
    fn new(op: &Mm<'a>) -> Result<Self> {
        let slices =
            |scales: &Scales<'a>| -> Result<_> { Ok((scales.a.as_slice()?, scales.b.as_slice()?)) };
        let rows =
            |scales: &Scales<'a>| -> Result<_> { Ok((scales.a.as_rows()?, scales.b.as_rows()?)) };
        let b = match op.is_b_transposed() {
            true => op.b().transpose(0, 1)?.as_rows()?,
            false => op.b().as_rows()?,
        };
        Ok(Self {
            a: op.a().as_rows()?,
            b,
            is_b_transposed: op.is_b_transposed(),
            m: op.m(),
            n: op.n(),
            k: op.k(),
            alpha: op.alpha(),
            scales: op.scales().map(slices).transpose()?,
            block_scales: op.block_scales().map(rows).transpose()?,
        })
    }
}

/// A product of inputs `I`, and its output of `O`.
struct Slices<'a, I, O> {
    factors: Factors<'a, I>,
    bias: Option<&'a [O]>,
    /// Tasks write blocks of it, which are not whole rows and so cannot be split off.
    out: RowsMut<'a, O>,
}

impl<'a, I, O> Deref for Slices<'a, I, O> {
    type Target = Factors<'a, I>;

    fn deref(&self) -> &Self::Target {
        &self.factors
    }
}

impl<I: Element, O: Element> Slices<'_, I, O> {
    /// Whether the work outweighs waking other threads.
    fn is_worth_threads(&self) -> bool {
        self.m.max(8).saturating_mul(self.n * self.k) > 1 << 21
    }

    /// Finishes and stores the sums of `row` from `first_column` on.
    ///
    /// # Safety
    /// Those elements must exist, and no other thread may store them.
    #[inline(always)]
    unsafe fn store_row(
        &self,
        row: usize,
        first_column: usize,
        sums: impl ExactSizeIterator<Item = f32>,
    ) {
        // SAFETY: the caller vouches for the range.
        let out = unsafe {
            std::slice::from_raw_parts_mut(self.out.start_of(row).add(first_column), sums.len())
        };
        if self.scales.is_none() && self.bias.is_none() {
            return out
                .iter_mut()
                .zip(sums)
                .for_each(|(out, sum)| *out = O::narrow(sum * self.alpha));
        }
        let at = |scales: &[f32], index: usize| scales[index.min(scales.len() - 1)];
        for (column, (out, sum)) in (first_column..).zip(out.iter_mut().zip(sums)) {
            let factor = self
                .scales
                .map_or(self.alpha, |(a, b)| self.alpha * at(a, row) * at(b, column));
            *out = O::narrow(sum * factor + self.bias.map_or(0.0, |bias| bias[column].widen()));
        }
    }
}
