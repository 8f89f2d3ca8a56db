//! The op `quantization.fp8_with_scale`.

use rayon::prelude::*;

pub(super) use crate::ops::define::LARGEST_FP8;
use crate::{
    Choice, DType, DeviceInfo, Expected, Fill, Inputs, Judgement, Key, Op, Problem, Purpose,
    Repetition, Result, Shape, View, ViewMut, shape, tensor::strides::Dims,
};

pub(super) const SMALLEST_SCALE: f32 = 1e-10;

/// Which elements share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Granularity {
    /// A row: the scales are `[M]`.
    Token,
    /// All: the scale is `[1]`.
    Tensor,
    /// [`GROUP`](Self::GROUP) neighbours in a row: the scales are `[M, ⌈K/128⌉]`.
    TokenGroup,
}

impl Granularity {
    /// The size of a token group.
    pub const GROUP: usize = 128;

    fn scale_dims(self, m: usize, k: usize) -> Dims {
        match self {
            Self::Token => Dims::from_slice(&[m]),
            Self::Tensor => Dims::from_slice(&[1]),
            Self::TokenGroup => Dims::from_slice(&[m, k.div_ceil(Self::GROUP)]),
        }
    }
}

impl Choice for Granularity {
    const NAMES: &[&str] = &["token", "tensor", "token_group"];
    const VALUES: &[Self] = &[Self::Token, Self::Tensor, Self::TokenGroup];
}

/// `out = x / scale` in fp8, where `scale = max(max |x| / 448, 10⁻¹⁰)` over the elements that share it.
///
/// Where those elements are all zero, any finite scale that is not negative is right.
///
/// The results are what [`Mm::scaled`](crate::ops::gemm::Mm::scaled) takes, or for token groups
/// [`Mm::block_scaled`](crate::ops::gemm::Mm::block_scaled).
///
/// ```
/// use tokenspeed_kernel::{Device, F8E4M3, View, ViewMut, ops::quantization::*};
/// let (x, mut fp8, mut scale) = ([896.0f32, -3.0], [F8E4M3::ZERO; 2], [0.0f32]);
/// let (out, scales) = (ViewMut::from_slice(&mut fp8, &[1, 2])?, ViewMut::from_slice(&mut scale, &[1])?);
/// let op = Fp8WithScale::new(View::from_slice(&x, &[1, 2])?, out, scales, Granularity::Token)?;
/// fp8_with_scale(&Device::cpu(), op)?;
/// assert_eq!((fp8.map(|value| value.to_f32()), scale), ([448.0, -1.5], [2.0]));
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
#[derive(Debug, Op)]
#[op(
    family = "quantization",
    mode = "fp8_with_scale",
    dtypes(fp32, fp16, bf16)
)]
#[op(reference = reference, flops = M * K, shapes_with = shapes)]
#[op(keys = [Key::fixed("group_size", Granularity::GROUP)])]
#[op(regimes = super::regimes::REGIMES, repetitions = &[Repetition::of(&["M"])])]
#[size(M, aliases = ["num_tokens"])]
#[size(K, aliases = ["hidden_size"])]
pub struct Fp8WithScale<'a> {
    /// `x[M,K]`.
    #[input(dims = [M, K], strided, fill = Fill::Planted(zero_third_row))]
    x: View<'a>,
    /// `out[M,K]`, of fp8.
    #[output(dims = [M, K], dtype = fp8, strided)]
    out: ViewMut<'a>,
    /// The scales, of fp32, with the dims that [`Granularity`] gives.
    #[output(dims_with = granularity.scale_dims(M, K), dtype = fp32, strided)]
    scales: ViewMut<'a>,
    /// Which elements share a scale.
    #[option(required)]
    granularity: Granularity,
}

/// A row of zeros, as padding has, finds a kernel that divides by a scale of zero.
fn zero_third_row(problem: &Problem, x: &mut [f64]) -> Result<()> {
    if let Some(row) = x.chunks_exact_mut(problem.shape.size("K")?).nth(2) {
        row.fill(0.0);
    }
    Ok(())
}

fn reference(inputs: &Inputs<'_>) -> Result<Vec<Expected>> {
    let mut values = inputs.get("x")?.to_f64()?;
    let k = inputs.size("K")?;
    let (row_len, group_len) = match inputs.scalar("granularity")? {
        Granularity::Token => (k, k),
        Granularity::Tensor => (values.len(), values.len()),
        Granularity::TokenGroup => (k, Granularity::GROUP),
    };
    let rescale = |group: &mut [f64]| {
        let largest = group
            .iter()
            .fold(0.0, |largest, value| value.abs().max(largest));
        let scale = (largest / f64::from(LARGEST_FP8)).max(SMALLEST_SCALE.into());
        for value in group {
            *value /= scale;
        }
        (scale, largest == 0.0)
    };
    let rows = values.par_chunks_mut(row_len);
    let (scales, is_zero): (_, Vec<_>) = rows
        .flat_map_iter(|row| row.chunks_mut(group_len).map(rescale))
        .unzip();
    let any_scale_of_zeros = move |judgement: &mut Judgement<'_>| {
        for group in (0..is_zero.len()).filter(|&group| is_zero[group]) {
            if (0.0..f64::INFINITY).contains(&judgement.actual("scales", group)?) {
                judgement.accept("scales", group)?;
            }
        }
        Ok(())
    };
    // Either division may be a product with a reciprocal.
    Ok(vec![
        Expected::within_roundings("out", values, 6),
        Expected::within_roundings("scales", scales, 2).judged_by(any_scale_of_zeros),
    ])
}

fn shapes(purpose: Purpose, _: DType, device: &DeviceInfo) -> Vec<Shape> {
    let shapes: &[_] = match purpose {
        Purpose::Bench if device.id.is_cuda() => &[(16, 7168), (16384, 4096)],
        Purpose::Bench => &[(128, 7168)],
        Purpose::Large => &[(37, 1536)],
        Purpose::Verify => &[(1, 1), (5, 577), (600, 1536), (3, 40008)],
    };
    let each = |&(m, k): &(usize, usize)| {
        Granularity::NAMES
            .iter()
            .map(move |&name| shape!(M = m, K = k, granularity = name))
    };
    shapes.iter().flat_map(each).collect()
}
