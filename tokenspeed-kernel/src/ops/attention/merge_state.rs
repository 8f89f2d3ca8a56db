//! The op `attention.attn_merge_state`.

use std::f32::consts::LOG2_E;

use crate::{
    DType, DeviceInfo, Expected, Inputs, Op, Purpose, Repetition, Result, Shape, View, ViewMut,
    ops::define::{FP32_ROUNDING, check_positive},
    shape,
};

/// Joins attention over two parts of the keys into attention over both.
///
/// A part whose LSE is −∞ is empty, and adds nothing whatever its output holds. Two empty parts give
/// zeros and −∞. Give a sink to one part only.
///
/// ```
/// use tokenspeed_kernel::{Device, View, ViewMut, ops::attention::{MergeState, attn_merge_state}};
/// let mut out = [0.0f32];
/// let mut lse = [0.0f32];
/// let op = MergeState::new(
///     View::from_slice(&[2.0f32], &[1, 1, 1])?,
///     View::from_slice(&[7.0f32], &[1, 1])?,
///     View::from_slice(&[4.0f32], &[1, 1, 1])?,
///     View::from_slice(&[7.0f32], &[1, 1])?,
///     ViewMut::from_slice(&mut out, &[1, 1, 1])?,
///     ViewMut::from_slice(&mut lse, &[1, 1])?,
/// )?;
/// // These LSEs are logarithms to the base 2.
/// attn_merge_state(&Device::cpu(), op.with_lse_scale_log2(1.0)?)?;
/// assert_eq!((out, lse), ([3.0], [8.0]));
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
#[derive(Debug, Op)]
#[op(
    family = "attention",
    mode = "attn_merge_state",
    dtypes(fp32, fp16, bf16)
)]
#[op(check = check_positive("lse_scale_log2", lse_scale_log2))]
#[op(reference = reference, flops = 3 * total_q * num_heads * head_dim, shapes_with = shapes)]
#[op(regimes = super::regimes::OF_MERGE, repetitions = &[Repetition::of(&["total_q"])])]
#[size(total_q)]
#[size(num_heads, aliases = ["heads", "num_q_heads"])]
#[size(head_dim)]
pub struct MergeState<'a> {
    /// `out_a[tokens, heads, head dim]`.
    #[input(dims = [total_q, num_heads, head_dim], strided)]
    out_a: View<'a>,
    /// `lse_a[tokens, heads]`, of fp32.
    #[input(dims = [total_q, num_heads], dtype = fp32, strided)]
    lse_a: View<'a>,
    /// `out_b`, like `out_a`.
    #[input(dims = [total_q, num_heads, head_dim], strided)]
    out_b: View<'a>,
    /// `lse_b`, like `lse_a`.
    #[input(dims = [total_q, num_heads], dtype = fp32, strided)]
    lse_b: View<'a>,
    /// `out`, like `out_a`.
    #[output(dims = [total_q, num_heads, head_dim], strided)]
    out: ViewMut<'a>,
    /// `lse`, like `lse_a`.
    #[output(dims = [total_q, num_heads], dtype = fp32, strided)]
    lse: ViewMut<'a>,
    /// What turns an LSE into a logarithm to the base 2. The default suits natural logarithms.
    #[option(default = LOG2_E, generated = 1.0)]
    lse_scale_log2: f32,
}

/// The shares of two parts in their union, and its LSE.
struct Merged {
    shares: [f64; 2],
    /// The most that fp32 errs in the ratio of the shares.
    ratio_error: f64,
    lse: f64,
    lse_error: f64,
}

impl Merged {
    fn of(lses: [f64; 2], scale: f64) -> Self {
        let [a, b] = lses.map(|lse| lse * scale);
        let top = a.max(b).max(f64::MIN);
        let weights = [a, b].map(|exponent| (exponent - top).exp2());
        let total = weights[0] + weights[1];
        let size = |exponent: f64| {
            if exponent.is_finite() {
                exponent.abs()
            } else {
                0.0
            }
        };
        Self {
            shares: weights.map(|weight| weight / total.max(1.0)),
            ratio_error: (2.0 * (size(a) + size(b)) + 8.0) * FP32_ROUNDING,
            lse: (top + total.log2()) / scale,
            lse_error: (4.0 * size(a.max(b)) + 16.0) * FP32_ROUNDING / scale,
        }
    }
}

fn unless_empty(lse: f64, value: f64) -> f64 {
    if lse == f64::NEG_INFINITY { 0.0 } else { value }
}

fn reference(inputs: &Inputs<'_>) -> Result<Vec<Expected>> {
    let scale = f64::from(inputs.scalar::<f32>("lse_scale_log2")?);
    let dim = inputs.size("head_dim")?;
    let outs_a = inputs.get("out_a")?.to_f64()?;
    let outs_b = inputs.get("out_b")?.to_f64()?;
    let lses_a = inputs.get("lse_a")?.to_f64()?;
    let lses_b = inputs.get("lse_b")?.to_f64()?;

    let mut out = Expected::new("out", Vec::new(), Vec::new());
    let mut lse = Expected::new("lse", Vec::new(), Vec::new());
    for (head, (lse_a, lse_b)) in lses_a.into_iter().zip(lses_b).enumerate() {
        let merged = Merged::of([lse_a, lse_b], scale);
        lse.values.push(merged.lse);
        lse.arithmetic_errors.push(merged.lse_error as f32);

        let [share_a, share_b] = merged.shares;
        for at in head * dim..(head + 1) * dim {
            let a = unless_empty(lse_a, outs_a[at]);
            let b = unless_empty(lse_b, outs_b[at]);
            let from_ratio = merged.ratio_error * share_a * share_b * (a - b).abs();
            let from_sum = 8.0 * FP32_ROUNDING * (share_a * a.abs() + share_b * b.abs());
            out.values.push(share_a * a + share_b * b);
            out.arithmetic_errors.push((from_ratio + from_sum) as f32);
        }
    }
    Ok(vec![out, lse])
}

fn shapes(purpose: Purpose, _: DType, device: &DeviceInfo) -> Vec<Shape> {
    let of = |tokens: usize, heads: usize, dim: usize| {
        shape!(total_q = tokens, num_heads = heads, head_dim = dim)
    };
    match purpose {
        Purpose::Bench if device.id.is_cuda() => vec![of(64, 32, 128), of(8192, 128, 128)],
        Purpose::Bench => vec![of(512, 16, 128)],
        Purpose::Large => vec![of(37, 16, 128)],
        Purpose::Verify => vec![
            of(1, 1, 1),
            of(130, 16, 128),
            of(7, 3, 512),
            of(19, 5, 77).with("lse_scale_log2", true),
        ],
    }
}
