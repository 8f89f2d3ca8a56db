//! `mlp.decode` in f64, and how far from it a right kernel may be.
//!
//! Worst cases would multiply from block to block, so each value carries the variance of its error
//! instead. Every step that may round adds that of one rounding, and random weights keep the errors
//! that they sum independent. A kernel may be six standard deviations away.

use rayon::prelude::*;

use crate::{DType, Element, Expected, Inputs, Result, Tensor, bf16};

#[derive(Clone, Copy)]
struct Noisy {
    value: f64,
    variance: f64,
}

/// The error of a rounding is uniform, within 2⁻⁸ of the value at most.
fn rounded(value: f64, variance: f64) -> Noisy {
    Noisy {
        value,
        variance: variance + (value * DType::BF16.rounding_error(1.0)).powi(2) / 3.0,
    }
}

fn of_block(tensor: &Tensor, block: usize, weights: &mut Vec<bf16>) -> Result<()> {
    weights.resize(tensor.len() / tensor.dims()[0], bf16::ZERO);
    tensor.read_bytes(
        block * size_of_val(&weights[..]),
        bytemuck::cast_slice_mut(weights),
    )
}

fn product(matrix: &[bf16], x: &[Noisy]) -> Vec<Noisy> {
    let dot = |row: &[bf16]| {
        let terms = row.iter().map(|weight| f64::from(weight.widen())).zip(x);
        let (value, variance) = terms.fold((0.0, 0.0), |sums, (weight, x)| {
            (
                sums.0 + weight * x.value,
                sums.1 + weight * weight * x.variance,
            )
        });
        rounded(value, variance)
    };
    matrix.par_chunks(x.len()).map(dot).collect()
}

fn add_block(x: &mut [Noisy], [norm, gate_up, down]: &[Vec<bf16>; 3], eps: f64) {
    let root = (x.iter().map(|x| x.value * x.value).sum::<f64>() / x.len() as f64 + eps).sqrt();
    let factors = norm.iter().map(|weight| f64::from(weight.widen()) / root);
    let normed: Vec<_> = x
        .iter()
        .zip(factors)
        .map(|(x, factor)| rounded(x.value * factor, x.variance * factor * factor))
        .collect();
    let both = product(gate_up, &normed);
    let activate = |(gate, up): (&Noisy, &Noisy)| {
        let sigmoid = 1.0 / (1.0 + (-gate.value).exp());
        let (silu, slope) = (
            gate.value * sigmoid,
            sigmoid * (1.0 + gate.value * (1.0 - sigmoid)),
        );
        rounded(
            silu * up.value,
            (slope * up.value).powi(2) * gate.variance + silu * silu * up.variance,
        )
    };
    let activated: Vec<_> = both
        .iter()
        .zip(&both[both.len() / 2..])
        .map(activate)
        .collect();
    for (x, delta) in x.iter_mut().zip(product(down, &activated)) {
        *x = rounded(x.value + delta.value, x.variance + delta.variance);
    }
}

pub(super) fn reference(inputs: &Inputs<'_>) -> Result<Vec<Expected>> {
    let hidden = inputs.size("hidden")?;
    let eps = inputs.scalar("eps")?;
    let mut xs: Vec<_> = inputs
        .get("x")?
        .to_f64()?
        .into_iter()
        .map(|value| Noisy {
            value,
            variance: 0.0,
        })
        .collect();
    let mut weights = [Vec::new(), Vec::new(), Vec::new()];
    for block in 0..inputs.size("blocks")? {
        for (role, weights) in ["norm_weights", "gate_up", "down"]
            .into_iter()
            .zip(&mut weights)
        {
            of_block(inputs.get(role)?, block, weights)?;
        }
        xs.chunks_mut(hidden)
            .for_each(|x| add_block(x, &weights, eps));
    }
    let (values, errors) = xs
        .iter()
        .map(|x| (x.value, 6.0 * x.variance.sqrt() as f32))
        .unzip();
    Ok(vec![Expected::new("out", values, errors)])
}
