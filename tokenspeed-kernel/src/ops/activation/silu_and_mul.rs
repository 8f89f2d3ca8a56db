//! The op `activation.silu_and_mul`.

use rayon::prelude::*;

use crate::{
    DType, DeviceInfo, Expected, Inputs, Op, Purpose, Result, Shape, View, ViewMut,
    ops::define::FP32_ROUNDING, shape,
};

/// `out = silu(gate) · up` in fp32, where each row of `x` is `gate` and then `up`.
///
/// ```
/// use tokenspeed_kernel::{Device, View, ViewMut, ops::activation::{SiluAndMul, silu_and_mul}};
/// let (x, mut out) = ([0.0f32, 50.0, 7.0, 2.0], [0.0f32; 2]);
/// let op = SiluAndMul::new(View::from_slice(&x, &[1, 4])?, ViewMut::from_slice(&mut out, &[1, 2])?)?;
/// silu_and_mul(&Device::cpu(), op)?;
/// assert_eq!(out, [0.0, 100.0]);
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
#[derive(Debug, Op)]
#[op(family = "activation", mode = "silu_and_mul", dtypes(fp32, fp16, bf16))]
#[op(reference = reference, flops = 4 * M * N, shapes_with = shapes)]
#[size(M, aliases = ["num_tokens"])]
#[size(N, aliases = ["intermediate_size"])]
pub struct SiluAndMul<'a> {
    /// `x[M,2·N]`.
    #[input(dims = [M, 2 * N], strided)]
    x: View<'a>,
    /// `out[M,N]`.
    #[output(dims = [M, N], strided)]
    out: ViewMut<'a>,
}

fn reference(inputs: &Inputs<'_>) -> Result<Vec<Expected>> {
    let x = inputs.get("x")?.to_f64()?;
    let n = inputs.size("N")?;
    let output = |at: usize| {
        let row = &x[at / n * 2 * n..];
        let gate = row[at % n];
        let up = row[n + at % n];
        let value = gate / (1.0 + (-gate).exp()) * up;
        // The exponential multiplies the rounding of its argument by that argument.
        let roundings = 2.0 * gate.abs() + 16.0;
        (value, (value.abs() * roundings * FP32_ROUNDING) as f32)
    };
    let (values, errors) = (0..x.len() / 2).into_par_iter().map(output).unzip();
    Ok(vec![Expected::new("out", values, errors)])
}

fn shapes(purpose: Purpose, _: DType, device: &DeviceInfo) -> Vec<Shape> {
    let shapes: &[_] = match purpose {
        Purpose::Bench if device.id.is_cuda() => &[(1, 14336), (16, 14336), (16384, 4096)],
        Purpose::Bench => &[(128, 8192)],
        Purpose::Verify => &[(1, 1), (3, 577), (600, 1536), (2, 40000)],
    };
    shapes.iter().map(|&(m, n)| shape!(M = m, N = n)).collect()
}
