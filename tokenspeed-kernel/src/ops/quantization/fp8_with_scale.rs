//! The op `quantization.fp8_with_scale`.

use rayon::prelude::*;

use crate::{
    Bindings, DType, Device, DeviceInfo, Expected, Fill, Key, Op, OperandSpec, Operands, Problem,
    Purpose, Result, Shape, View, ViewMut,
    ops::define::{Main, WIDE_FLOATS, define_op, dims, sizes},
    shape,
};

pub(super) const LARGEST_FP8: f32 = 448.0;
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
    const NAMES: &[&str] = &["token", "tensor", "token_group"];

    fn of(shape: &Shape) -> Self {
        let is_named = |granularity: &Self| {
            shape.get("granularity") == Some(Self::NAMES[*granularity as usize].into())
        };
        [Self::Tensor, Self::TokenGroup]
            .into_iter()
            .find(is_named)
            .unwrap_or(Self::Token)
    }

    fn scale_dims(self, m: usize, k: usize) -> smallvec::SmallVec<[usize; 2]> {
        match self {
            Self::Token => smallvec::smallvec![m],
            Self::Tensor => smallvec::smallvec![1],
            Self::TokenGroup => smallvec::smallvec![m, k.div_ceil(Self::GROUP)],
        }
    }
}

define_op! {
    /// `out = x / scale` in fp8, where `scale = max(max |x| / 448, 10⁻¹⁰)` over the elements that share it.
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
    pub struct Fp8WithScale {
        inputs {
            /// `x[M,K]`.
            x,
        }
        outputs {
            /// `out[M,K]`, of fp8.
            out,
            /// The scales, of fp32.
            scales,
        }
        values {
            /// Which elements share a scale.
            granularity: Granularity,
        }
    }
    pub fn fp8_with_scale;
}

impl<'a> Fp8WithScale<'a> {
    /// `out` is fp8, and `scales` is fp32 with the dims that [`Granularity`] gives.
    pub fn new(
        x: View<'a>,
        out: ViewMut<'a>,
        scales: ViewMut<'a>,
        granularity: Granularity,
    ) -> Result<Self> {
        let (main, [m, k]) = (Main("x", &x), dims("x", &x, ["M", "K"])?);
        main.has_dtype(Self::DTYPES)?;
        main.expect("out", &out, DType::F8E4M3, &[m, k])?;
        main.expect("scales", &scales, DType::F32, &granularity.scale_dims(m, k))?;
        Ok(Self {
            x,
            out,
            scales,
            granularity,
        })
    }

    /// `out` and `scales`, to write on the host.
    pub fn into_outputs(self) -> (ViewMut<'a>, ViewMut<'a>) {
        (self.out, self.scales)
    }
}

/// A row of zeros, as padding has, finds a kernel that divides by a scale of zero.
fn zero_third_row(problem: &Problem, x: &mut [f64]) -> Result<()> {
    x.chunks_exact_mut(problem.shape.size("K")?)
        .nth(2)
        .unwrap_or_default()
        .fill(0.0);
    Ok(())
}

impl<'a> Op<'a> for Fp8WithScale<'a> {
    const FAMILY: &'static str = "quantization";
    const MODE: &'static str = "fp8_with_scale";
    const KEYS: &'static [Key] = &[
        Key::size("M").aliases(&["num_tokens"]),
        Key::size("K").aliases(&["hidden_size"]),
        Key::choice("granularity", Granularity::NAMES),
        Key::fixed("group_size", Granularity::GROUP),
    ];
    const DTYPES: &'static [DType] = WIDE_FLOATS;
    const ROLES: &'static [&'static str] = &["x", "out", "scales"];

    fn describe(&self) -> Problem {
        let mut shape = shape!(M = self.x.dims()[0], K = self.x.dims()[1]);
        if self.granularity != Granularity::Token {
            shape.set("granularity", Granularity::NAMES[self.granularity as usize]);
        }
        Problem::new(self.x.dtype(), shape)
    }

    fn operands(&Problem { dtype, ref shape }: &Problem) -> Result<Vec<OperandSpec>> {
        let [m, k] = sizes(shape, ["M", "K"])?;
        Ok(vec![
            OperandSpec::input("x", dtype, &[m, k]).filled(Fill::Custom(zero_third_row)),
            OperandSpec::output("out", DType::F8E4M3, &[m, k]),
            OperandSpec::output(
                "scales",
                DType::F32,
                &Granularity::of(shape).scale_dims(m, k),
            ),
        ])
    }

    fn bind(mut bindings: Bindings<'a>) -> Result<Self> {
        let granularity = Granularity::of(&bindings.problem().shape);
        Self::new(
            bindings.input("x")?,
            bindings.output("out")?,
            bindings.output("scales")?,
            granularity,
        )
    }

    fn reference(_: &Device, operands: &Operands) -> Result<Vec<Expected>> {
        let (mut values, shape) = (operands.get("x")?.to_f64()?, &operands.problem().shape);
        let (row, group) = match Granularity::of(shape) {
            Granularity::Token => (shape.size("K")?, usize::MAX),
            Granularity::Tensor => (usize::MAX, usize::MAX),
            Granularity::TokenGroup => (shape.size("K")?, Granularity::GROUP),
        };
        let rescale = |group: &mut [f64]| {
            let largest = group
                .iter()
                .fold(0.0, |largest, value| value.abs().max(largest));
            let scale = (largest / f64::from(LARGEST_FP8)).max(SMALLEST_SCALE.into());
            group.iter_mut().for_each(|value| *value /= scale);
            scale
        };
        let scales = values
            .par_chunks_mut(row)
            .flat_map_iter(|row| row.chunks_mut(group).map(rescale))
            .collect();
        // Either division may be a product with a reciprocal.
        Ok(vec![
            Expected::within_roundings("out", values, 6),
            Expected::within_roundings("scales", scales, 2),
        ])
    }

    fn flops(problem: &Problem) -> Result<f64> {
        let [m, k] = sizes(&problem.shape, ["M", "K"])?;
        Ok(m as f64 * k as f64)
    }

    fn shapes(purpose: Purpose, _: DType, device: &DeviceInfo) -> Vec<Shape> {
        let shapes: &[_] = match purpose {
            Purpose::Bench if device.id.is_cuda() => &[(16, 7168), (16384, 4096)],
            Purpose::Bench => &[(128, 7168)],
            Purpose::Verify => &[(1, 1), (5, 577), (600, 1536), (3, 40008)],
        };
        let each = |&(m, k): &(usize, usize)| {
            Granularity::NAMES
                .iter()
                .map(move |&name| shape!(M = m, K = k, granularity = name))
        };
        shapes.iter().flat_map(each).collect()
    }
}
