//! The sums on the host.

use rayon::prelude::*;

use super::{
    Shares,
    noise::{Noisy, activate, add_share, dot},
};
use crate::{
    DType, Inputs, Result, Tensor,
    ops::moe::apply::{WeightFormat, format::Matrix, swiglu::Swiglu},
};

/// One expert's bytes of an operand. Empty if the problem lacks it.
fn read_expert(inputs: &Inputs<'_>, role: &str, expert: usize) -> Result<Vec<u8>> {
    let read = |tensor: &Tensor| {
        let mut bytes = vec![0; tensor.byte_len() / tensor.dims()[0]];
        tensor.read_bytes(expert * bytes.len(), &mut bytes)?;
        Ok(bytes)
    };
    inputs.get(role).map_or(Ok(Vec::new()), read)
}

/// One of an expert's products, from `[tokens][columns]` to `[rows][tokens]`.
fn project(
    inputs: &Inputs<'_>,
    [weights, scales, bias]: [&str; 3],
    expert: usize,
    xs: &[Vec<Noisy>],
) -> Result<Vec<Vec<Noisy>>> {
    let dtype = inputs.problem().dtype;
    let tensor = inputs.get(weights)?;
    let matrix = Matrix {
        format: inputs.scalar("weight_format")?,
        dtype: tensor.dtype(),
        elements: &read_expert(inputs, weights, expert)?,
        scales: &read_expert(inputs, scales, expert)?,
        columns: tensor.dims()[2],
    };
    let bias = read_expert(inputs, bias, expert)?;
    // The other formats' weights are exact in every dtype.
    let weight_rounding = match matrix.format {
        WeightFormat::Fp8 => dtype.rounding_error(1.0),
        _ => 0.0,
    };

    let of_row = |row: usize| {
        let mut weights = vec![0.0; matrix.columns];
        matrix.read_row(row, &mut weights);
        let bias = (!bias.is_empty()).then(|| dtype.decode_at(&bias, row));
        let output = |x: &Vec<Noisy>| {
            let product = dot(&weights, x, weight_rounding);
            let Some(bias) = bias else { return product };
            let value = product.value + bias;
            let product = product.commonly_rounded(dtype);
            Noisy { value, ..product }.rounded(DType::F32)
        };
        xs.iter().map(output).collect()
    };
    Ok((0..tensor.dims()[1]).into_par_iter().map(of_row).collect())
}

pub fn sums(inputs: &Inputs<'_>, swiglu: &Swiglu, shares: &Shares) -> Result<Vec<Noisy>> {
    let dtype = inputs.problem().dtype;
    let hidden = inputs.size("hidden")?;
    let x = inputs.get("x")?.to_f64()?;
    let exact = |&value: &f64| Noisy {
        value,
        ..Noisy::default()
    };
    let input_of = |token: &usize| x[token * hidden..][..hidden].iter().map(exact).collect();

    let mut sums = vec![Noisy::default(); x.len()];
    for (&expert, shares) in shares {
        let xs = Vec::from_iter(shares.keys().map(input_of));
        let gates_and_ups = project(inputs, ["w13", "w13_scales", "b13"], expert, &xs)?;
        let activations_of = |place: usize| {
            let element = |element| {
                let [gate, up] = swiglu.rows_of(element).map(|row| gates_and_ups[row][place]);
                activate(swiglu, gate, up, dtype)
            };
            (0..swiglu.intermediate).map(element).collect()
        };
        let activated: Vec<_> = (0..xs.len()).into_par_iter().map(activations_of).collect();
        let outputs = project(inputs, ["w2", "w2_scales", "b2"], expert, &activated)?;
        for (place, (token, &share)) in shares.iter().enumerate() {
            for (sum, outputs) in sums[token * hidden..].iter_mut().zip(&outputs) {
                add_share(sum, outputs[place], share, dtype);
            }
        }
    }
    Ok(sums)
}
