//! The op `gemm.mm`.

use super::scales::{ScaleFormat, Scales, check_scales, scale_dims};
use crate::{
    DType, DeviceInfo, Error, Expected, Fill, Inputs, Op, Purpose, Repetition, Result, Shape, View,
    ViewMut, shape,
};

/// No power of two, so that it rounds.
const GENERATED_ALPHA: f32 = 0.37;
/// Far from 1 and from 0, so that a kernel which drops a scale cannot pass.
const GENERATED_SCALES: Fill = Fill::Uniform(0.25, 0.75);

/// `out[M,N] = alpha · A[M,K] · B[N,K]ᵀ + bias[N]`, accumulated in fp32.
///
/// `A`, `B`, `bias` and `out` share one dtype, except that fp8 inputs take [`Scales`] and give bf16.
/// `A` and `out` may have batch dimensions, which fold into M. A `B` that is stored as `[K,N]` is
/// passed as its [transpose](View::transpose).
///
/// The options that a kernel may declare are `bias`, `alpha`, `scales` (per channel),
/// `block_scales`, `strided` and `b_transposed`.
///
/// ```
/// use tokenspeed_kernel::{Device, View, ViewMut, ops::gemm::{Mm, mm}};
/// let (a, b, mut out) = ([1.0f32, 2.0], [3.0f32, 4.0], [0.0f32]);
/// let (a, b) = (View::from_slice(&a, &[1, 2])?, View::from_slice(&b, &[1, 2])?);
/// let op = Mm::new(a, b, ViewMut::from_slice(&mut out, &[1, 1])?)?.with_alpha(2.0);
/// mm(&Device::cpu(), op)?;
/// assert_eq!(out, [22.0]);
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
#[derive(Debug, Op)]
#[op(
    family = "gemm",
    mode = "mm",
    dtypes(fp32, fp16, bf16, fp8),
    manual_new
)]
#[op(check = check_scales(dtype, scale_format, has_block_scales), may_be_zero(N))]
#[op(reference = reference, flops = 2 * M * N * K, shapes_with = shapes)]
#[op(regimes = super::regimes::OF_MM, repetitions = &[Repetition::of(&["M"]), Repetition::of(&["N"])])]
#[size(M)]
#[size(N)]
#[size(K)]
pub struct Mm<'a> {
    /// `A[M,K]`.
    #[input(dims = [..M, K], strided)]
    a: View<'a>,
    /// `B[N,K]`.
    #[input(dims = [N, K], strided, transposed = "b_transposed", weight)]
    b: View<'a>,
    /// `out[M,N]`, for its dtype or its device address.
    #[output(dims = [..M, N], dtype = out_dtype(dtype), strided)]
    out: ViewMut<'a>,
    /// `bias[N]`, of the output's dtype, which is added to every row.
    #[input(dims = [N], dtype = out_dtype(dtype), weight)]
    bias: Option<View<'a>>,
    #[option(default = 1.0, generated = GENERATED_ALPHA, manual)]
    alpha: f32,
    #[option(name = "scales", manual)]
    scale_format: ScaleFormat,
    #[option(name = "block_scales", manual)]
    has_block_scales: bool,
    #[input(
        part = a, role = "a_scales", dtype = fp32, strided, fill = GENERATED_SCALES,
        dims_with = scale_dims(scale_format, has_block_scales, [M, N, K]).a,
        when = dtype == DType::F8E4M3, manual,
    )]
    #[input(
        part = b, role = "b_scales", dtype = fp32, strided, fill = GENERATED_SCALES,
        dims_with = scale_dims(scale_format, has_block_scales, [M, N, K]).b, weight,
    )]
    scales: Option<Scales<'a>>,
}

pub(super) fn out_dtype(input: DType) -> DType {
    if input == DType::F8E4M3 {
        DType::BF16
    } else {
        input
    }
}

impl<'a> Mm<'a> {
    /// A product of fp32, fp16 or bf16 matrices.
    #[inline]
    pub fn new(a: View<'a>, b: View<'a>, out: ViewMut<'a>) -> Result<Self> {
        if a.dtype() == DType::F8E4M3 {
            return Err(Error::invalid("fp8 inputs need scales: use `Mm::scaled`"));
        }
        Self::unchecked(a, b, out).checked()
    }

    /// A product of fp8 matrices, each times its scales, into bf16.
    pub fn scaled(
        a: View<'a>,
        a_scales: View<'a>,
        b: View<'a>,
        b_scales: View<'a>,
        out: ViewMut<'a>,
    ) -> Result<Self> {
        let scales = Scales::per_row(a_scales, &a, b_scales, &b)?;
        let op = Self {
            scale_format: ScaleFormat::of(&scales),
            scales: Some(scales),
            ..Self::unchecked(a, b, out)
        };
        op.checked()
    }

    /// A product of fp8 matrices into bf16, with `a_scales[M, ⌈K/128⌉]` and `b_scales[⌈N/128⌉, ⌈K/128⌉]`.
    pub fn block_scaled(
        a: View<'a>,
        a_scales: View<'a>,
        b: View<'a>,
        b_scales: View<'a>,
        out: ViewMut<'a>,
    ) -> Result<Self> {
        let op = Self {
            has_block_scales: true,
            scales: Some(Scales::per_block(a_scales, &a, b_scales)?),
            ..Self::unchecked(a, b, out)
        };
        op.checked()
    }

    #[inline]
    fn unchecked(a: View<'a>, b: View<'a>, out: ViewMut<'a>) -> Self {
        Self {
            a,
            b,
            out,
            bias: None,
            alpha: 1.0,
            scale_format: ScaleFormat::Tensor,
            has_block_scales: false,
            scales: None,
        }
    }

    /// Multiplies the product by `alpha`.
    #[must_use]
    pub fn with_alpha(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// The factor of the product.
    pub fn alpha(&self) -> f32 {
        self.alpha
    }

    /// The scales of fp8 inputs: each has one element, or one per row of its matrix.
    pub fn scales(&self) -> Option<&Scales<'a>> {
        self.scales.as_ref().filter(|_| !self.has_block_scales)
    }

    /// In place of those, scales by block. See [`block_scaled`](Self::block_scaled).
    pub fn block_scales(&self) -> Option<&Scales<'a>> {
        self.scales.as_ref().filter(|_| self.has_block_scales)
    }

    /// Whether `B` is stored as `[K,N]`. Its last stride is then the pitch of those K rows.
    pub fn is_b_transposed(&self) -> bool {
        self.b.strides()[1] != 1
    }

    /// Rows of `A` and of the output.
    pub fn m(&self) -> usize {
        self.a.dims()[0]
    }

    /// Rows of `B`, and columns of the output.
    pub fn n(&self) -> usize {
        self.b.dims()[0]
    }

    /// Columns of `A` and `B`.
    pub fn k(&self) -> usize {
        self.a.dims()[1]
    }

    /// The dtype of `A` and `B`.
    pub fn dtype(&self) -> DType {
        self.a.dtype()
    }
}

fn reference(inputs: &Inputs<'_>) -> Result<Vec<Expected>> {
    Ok(vec![super::reference::expected(
        inputs,
        inputs.scalar("alpha")?,
    )?])
}

fn shapes(purpose: Purpose, dtype: DType, device: &DeviceInfo) -> Vec<Shape> {
    let mnk = |(m, n, k): (usize, usize, usize)| shape!(M = m, N = n, K = k);
    match purpose {
        Purpose::Bench if device.id.is_cuda() => {
            [1, 16, 128, 512, 4096].map(|m| mnk((m, 4096, 4096))).into()
        }
        Purpose::Bench => [(1, 4096, 4096), (16, 2048, 2048), (512, 1024, 1024)]
            .map(mnk)
            .into(),
        // Repeated, these have two billion outputs, so a CPU gets few products for each.
        Purpose::Large if device.id.is_cuda() => [(384, 384, 384), (8, 384, 4096)].map(mnk).into(),
        Purpose::Large => [(48, 48, 48), (2, 48, 1024)].map(mnk).into(),
        Purpose::Verify => {
            let plain = [
                (1, 1, 1),
                (16, 16, 64),
                (17, 129, 257),
                (64, 128, 128),
                (256, 256, 512),
                (1, 256, 7168),
                (16, 2112, 7168),
            ];
            let with_options = [
                (3, 70, 144),
                (11, 3100, 1680),
                (130, 264, 400),
                (33, 65, 31),
            ]
            .map(|sizes| {
                let shape = mnk(sizes).with("bias", true).with("alpha", true);
                if dtype == DType::F8E4M3 {
                    shape.with("scales", "channel")
                } else {
                    shape
                }
            });
            let by_block =
                [(3, 130, 129), (140, 300, 656)].map(|sizes| mnk(sizes).with("block_scales", true));
            let by_block = by_block.into_iter().filter(|_| dtype == DType::F8E4M3);
            plain
                .map(mnk)
                .into_iter()
                .chain(with_options)
                .chain(by_block)
                .collect()
        }
    }
}
