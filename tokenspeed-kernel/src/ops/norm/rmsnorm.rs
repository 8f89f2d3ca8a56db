//! The op `norm.rmsnorm`.

use rayon::prelude::*;

use crate::{
    DType, DeviceInfo, Expected, Inputs, Op, Purpose, Repetition, Result, Shape, View, ViewMut,
    ops::define::{GENERATED_EPS, check_eps, rmsnorm_roundings},
    shape,
};

/// `out = x · weight / √(mean(x²) + eps)` for each row, in fp32.
///
/// With the option `residual`, `x + residual` takes the place of `x`, and is written back to `residual`.
///
/// ```
/// use tokenspeed_kernel::{Device, View, ViewMut, ops::norm::{RmsNorm, rmsnorm}};
/// let (x, weight, mut out) = ([2.0f32, -2.0], [1.0f32, 3.0], [0.0f32; 2]);
/// let (x, weight) = (View::from_slice(&x, &[1, 2])?, View::from_slice(&weight, &[2])?);
/// rmsnorm(&Device::cpu(), RmsNorm::new(x, weight, ViewMut::from_slice(&mut out, &[1, 2])?, 0.0)?)?;
/// assert_eq!(out, [1.0, -3.0]);
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
#[derive(Debug, Op)]
#[op(family = "norm", mode = "rmsnorm", dtypes(fp32, fp16, bf16), check = check_eps(eps))]
#[op(reference = reference, flops = 4 * M * N, shapes_with = shapes)]
#[op(regimes = super::regimes::REGIMES, repetitions = &[Repetition::of(&["M"])])]
#[size(M, aliases = ["num_tokens"])]
#[size(N, aliases = ["hidden_size"])]
pub struct RmsNorm<'a> {
    /// `x[M,N]`.
    #[input(dims = [M, N], strided)]
    x: View<'a>,
    /// `weight[N]`.
    #[input(dims = [N], weight)]
    weight: View<'a>,
    /// `out[M,N]`.
    #[output(dims = [M, N], strided)]
    out: ViewMut<'a>,
    /// `residual[M,N]`, to which `x` is added in place. That sum is normalised before it is rounded.
    #[in_place(dims = [M, N], strided)]
    residual: Option<ViewMut<'a>>,
    /// What is added to the mean square.
    #[scalar(generated = GENERATED_EPS)]
    eps: f32,
}

fn reference(inputs: &Inputs<'_>) -> Result<Vec<Expected>> {
    let weight = inputs.get("weight")?.to_f64()?;
    let eps: f64 = inputs.scalar("eps")?;
    let mut values = inputs.get("x")?.to_f64()?;
    let mut outputs = Vec::new();
    if let Ok(residual) = inputs.get("residual") {
        let pairs = values.par_iter_mut().zip(residual.to_f64()?);
        pairs.for_each(|(value, residual)| *value += residual);
        outputs.push(Expected::within_roundings("residual", values.clone(), 1));
    }
    let dtype = inputs.problem().dtype;
    let has_residual = !outputs.is_empty();
    let mut intermediate_errors = vec![0.0; values.len()];
    let rows = values.par_chunks_mut(weight.len());
    let rows = rows.zip(intermediate_errors.par_chunks_mut(weight.len()));
    rows.for_each(|(row, intermediate_errors)| {
        let mean_square = row.iter().map(|value| value * value).sum::<f64>() / row.len() as f64;
        let root = (mean_square + eps).sqrt();
        // Hugging Face's rounds the sum with the residual, and the row before it meets the weight.
        let sum_error = |value: f64| {
            if has_residual {
                dtype.rounding_error(value)
            } else {
                0.0
            }
        };
        let square_errors = row.iter().map(|&value| value.abs() * sum_error(value));
        // The share by which those errors can move the root.
        let root_share = square_errors.sum::<f64>() / row.len() as f64 / (root * root);
        for ((value, weight), error) in row.iter_mut().zip(&weight).zip(intermediate_errors) {
            let normed = *value / root;
            let normed_error = sum_error(*value) / root + normed.abs() * root_share;
            let rounding = dtype.rounding_error(normed.abs() + normed_error);
            *error = ((normed_error + rounding) * weight.abs()) as f32;
            *value = normed * weight;
        }
    });
    let roundings = rmsnorm_roundings(weight.len());
    let out = Expected::within_roundings("out", values, roundings);
    outputs.push(out.with_intermediate_errors(intermediate_errors));
    Ok(outputs)
}

fn shapes(purpose: Purpose, _: DType, device: &DeviceInfo) -> Vec<Shape> {
    let shapes: &[_] = match purpose {
        Purpose::Bench if device.id.is_cuda() => {
            &[(1, 4096, true), (16, 4096, false), (16384, 4096, false)]
        }
        Purpose::Bench => &[(512, 4096, true)],
        Purpose::Large => &[(37, 2048, false), (37, 2048, true)],
        Purpose::Verify => &[
            (1, 1, false),
            (3, 577, true),
            (600, 2048, true),
            (2, 40000, false),
            (2, 9001, true),
        ],
    };
    let shape = |&(m, n, residual)| shape!(M = m, N = n, residual = residual);
    shapes.iter().map(shape).collect()
}
