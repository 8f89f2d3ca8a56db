//! What SwiGLU and a residual mean, worked by hand apart from the products' references.

use tokenspeed_kernel::{
    DType, Device, Result, Tensor, bf16,
    ops::gemm::{Mm, MmW4, mm, mm_w4},
};

const K: usize = 8;
/// The first weight of each of two gates and their ups. The others are 0.
const WEIGHTS: [i8; 4] = [5, -6, 3, 7];
const BIASES: [f32; 4] = [4.0, 0.0, -2.0, 0.0];
/// The first value of each of two tokens.
const TOKENS: [f32; 2] = [12.0, -4.0];
const RESIDUALS: [f32; 4] = [-128.0, 1.0, 2.0, 32.0];
/// The gates are 64, −72, −16 and 24, at which the sigmoid is 1 or 0 in bf16. Their ups are 34, 84,
/// −14 and −28.
const EXPECTED: [f32; 4] = [64.0 * 34.0 - 128.0, 1.0, 2.0, 24.0 * -28.0 + 32.0];

pub fn check_all(device: &Device) -> Result<()> {
    let tensor = |values: &[f32], dims: &[usize]| {
        let values = Vec::from_iter(values.iter().copied().map(bf16::from_f32));
        Tensor::from_slice(device, &values, dims)
    };
    let rows = |firsts: &[f32], dims: &[usize]| {
        let mut values = vec![0.0; firsts.len() * K];
        for (row, first) in values.chunks_mut(K).zip(firsts) {
            row[0] = *first;
        }
        tensor(&values, dims)
    };
    // The tokens are a batch of two sequences.
    let a = rows(&TOKENS, &[2, 1, K])?;
    let residual = tensor(&RESIDUALS, &[2, 1, 2])?;
    let bias = tensor(&BIASES, &[4])?;

    let b = rows(&WEIGHTS.map(f32::from), &[4, K])?;
    let mut out = Tensor::zeros(device, DType::BF16, &[2, 1, 2])?;
    let op = Mm::swiglu(a.view(), b.view(), out.view_mut())?;
    mm(
        device,
        op.with_bias(bias.view())?.with_residual(residual.view())?,
    )?;
    assert_eq!(out.to_f32()?, EXPECTED, "gemm.mm");

    let bytes = WEIGHTS.map(|weight| [weight as u8 % 16, 0, 0, 0]);
    let b = Tensor::from_slice(device, bytes.as_flattened(), &[4, K / 2])?;
    let b = b.view().reinterpret(DType::I4)?;
    let scales = tensor(&[1.0; 4], &[4, 1])?;
    let mut out = Tensor::zeros(device, DType::BF16, &[2, 1, 2])?;
    let op = MmW4::int4_swiglu(a.view(), b, scales.view(), 128, out.view_mut())?;
    mm_w4(
        device,
        op.with_bias(bias.view())?.with_residual(residual.view())?,
    )?;
    assert_eq!(out.to_f32()?, EXPECTED, "gemm.mm_w4");
    Ok(())
}
