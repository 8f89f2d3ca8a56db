//! The epilogue on the CPU, as a pass over a product that is kept in fp32.

use rayon::prelude::*;

use crate::{
    Device, Element, Result, RowsMut, View, ViewMut,
    ops::{
        host::{par_row_runs, rows_per_task},
        simd::exp,
    },
};

pub struct Epilogue<'a> {
    pub bias: Option<View<'a>>,
    pub has_swiglu: bool,
    pub residual: Option<View<'a>>,
    pub out: ViewMut<'a>,
}

impl Epilogue<'_> {
    /// Has `multiply` write the scaled product, and makes the output of it.
    pub fn follow<T: Element>(
        self,
        device: &Device,
        multiply: impl FnOnce(RowsMut<'_, f32>) -> Result<()>,
    ) -> Result<()> {
        let m = self.out.dims()[0];
        let width = self.out.dims()[1];
        let n = if self.has_swiglu { 2 * width } else { width };
        let mut product = device.host_scratch::<f32>(m * n)?;
        multiply(ViewMut::from_slice(&mut product, &[m, n])?.into_rows()?)?;

        let product = &*product;
        let bias = self.bias.map(|bias| bias.as_slice::<T>()).transpose()?;
        let residual = self.residual.map(|rows| rows.as_rows::<T>()).transpose()?;
        let biased = |row: usize, column: usize| {
            product[row * n + column] + bias.map_or(0.0, |bias| bias[column].widen())
        };
        let output = |row: usize, column: usize| {
            let mut value = biased(row, column);
            if self.has_swiglu {
                value = value / (1.0 + exp(-value)) * biased(row, width + column);
            }
            if let Some(residual) = &residual {
                value += residual[row][column].widen();
            }
            T::narrow(value)
        };

        let runs = par_row_runs(self.out.into_rows::<T>()?, rows_per_task(n));
        runs.for_each(|(first_row, rows)| {
            for (row, out) in (first_row..).zip(rows.into_slices()) {
                for (column, out) in out.iter_mut().enumerate() {
                    *out = output(row, column);
                }
            }
        });
        Ok(())
    }
}
