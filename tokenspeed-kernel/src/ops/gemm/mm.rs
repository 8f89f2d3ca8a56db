//! The op `gemm.mm`.

use super::{
    epilogue::{REPETITIONS, check_halves, out_width},
    scales::{ScaleFormat, Scales, check_scales, scale_dims},
};
use crate::{
    DType, DeviceInfo, Error, Expected, Fill, Inputs, Op, Purpose, Result, Shape, View, ViewMut,
    shape,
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
/// [SwiGLU](Self::swiglu) and a [residual](Self::with_residual) may follow, in that order.
///
/// The options that a kernel may declare are `bias`, `alpha`, `scales` (per channel),
/// `block_scales`, `swiglu`, `residual`, `strided` and `b_transposed`.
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
#[op(check = check_halves(N, has_swiglu, if has_block_scales { Scales::BLOCK } else { 1 }))]
#[op(reference = reference, flops = 2 * M * N * K, shapes_with = shapes)]
#[op(regimes = super::regimes::OF_MM, repetitions = REPETITIONS)]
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
    /// `out[M,N]`, for its dtype or its device address. With SwiGLU it has N / 2 columns.
    #[output(dims = [..M, out_width(N, has_swiglu)], dtype = out_dtype(dtype), strided)]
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
    #[option(name = "swiglu", manual)]
    has_swiglu: bool,
    /// A tensor like the output, which is added to it last.
    #[input(dims = [..M, out_width(N, has_swiglu)], dtype = out_dtype(dtype), strided)]
    residual: Option<View<'a>>,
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
        Self::unchecked(a, b, out).without_scales()
    }

    /// A product of fp8 matrices, each times its scales, into bf16.
    pub fn scaled(
        a: View<'a>,
        a_scales: View<'a>,
        b: View<'a>,
        b_scales: View<'a>,
        out: ViewMut<'a>,
    ) -> Result<Self> {
        Self::unchecked(a, b, out).with_row_scales(a_scales, b_scales)
    }

    /// A product of fp8 matrices into bf16, with `a_scales[M, ⌈K/128⌉]` and `b_scales[⌈N/128⌉, ⌈K/128⌉]`.
    pub fn block_scaled(
        a: View<'a>,
        a_scales: View<'a>,
        b: View<'a>,
        b_scales: View<'a>,
        out: ViewMut<'a>,
    ) -> Result<Self> {
        Self::unchecked(a, b, out).with_block_scales(a_scales, b_scales)
    }

    /// `out[M,N/2] = silu(gate) · up`, where gate and up are the halves of the product's columns.
    ///
    /// So `B` holds the gate projection's rows, and then the up projection's.
    ///
    /// ```
    /// use tokenspeed_kernel::{Device, View, ViewMut, ops::gemm::{Mm, mm}};
    /// let a = View::from_slice(&[10.0f32], &[1, 1])?;
    /// let gate_and_up = View::from_slice(&[5.0f32, 3.0], &[2, 1])?;
    /// let mut out = [0.0f32];
    /// mm(&Device::cpu(), Mm::swiglu(a, gate_and_up, ViewMut::from_slice(&mut out, &[1, 1])?)?)?;
    /// assert_eq!(out, [50.0 * 30.0]);
    /// # Ok::<(), tokenspeed_kernel::Error>(())
    /// ```
    pub fn swiglu(a: View<'a>, b: View<'a>, out: ViewMut<'a>) -> Result<Self> {
        Self::unchecked_swiglu(a, b, out).without_scales()
    }

    /// [`scaled`](Self::scaled), followed by [SwiGLU](Self::swiglu).
    pub fn scaled_swiglu(
        a: View<'a>,
        a_scales: View<'a>,
        b: View<'a>,
        b_scales: View<'a>,
        out: ViewMut<'a>,
    ) -> Result<Self> {
        Self::unchecked_swiglu(a, b, out).with_row_scales(a_scales, b_scales)
    }

    /// [`block_scaled`](Self::block_scaled), followed by [SwiGLU](Self::swiglu). Each half of `B`
    /// must be whole blocks.
    pub fn block_scaled_swiglu(
        a: View<'a>,
        a_scales: View<'a>,
        b: View<'a>,
        b_scales: View<'a>,
        out: ViewMut<'a>,
    ) -> Result<Self> {
        Self::unchecked_swiglu(a, b, out).with_block_scales(a_scales, b_scales)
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
            has_swiglu: false,
            residual: None,
        }
    }

    fn unchecked_swiglu(a: View<'a>, b: View<'a>, out: ViewMut<'a>) -> Self {
        Self {
            has_swiglu: true,
            ..Self::unchecked(a, b, out)
        }
    }

    #[inline]
    fn without_scales(self) -> Result<Self> {
        if self.dtype() == DType::F8E4M3 {
            return Err(Error::invalid("fp8 inputs need scales: use `Mm::scaled`"));
        }
        self.checked()
    }

    fn with_row_scales(mut self, a_scales: View<'a>, b_scales: View<'a>) -> Result<Self> {
        let scales = Scales::per_row(a_scales, &self.a, b_scales, &self.b)?;
        self.scale_format = ScaleFormat::of(&scales);
        self.scales = Some(scales);
        self.checked()
    }

    fn with_block_scales(mut self, a_scales: View<'a>, b_scales: View<'a>) -> Result<Self> {
        self.has_block_scales = true;
        self.scales = Some(Scales::per_block(a_scales, &self.a, b_scales)?);
        self.checked()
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

    /// Whether [SwiGLU](Self::swiglu) follows the product.
    pub fn has_swiglu(&self) -> bool {
        self.has_swiglu
    }

    /// Whether `B` is stored as `[K,N]`. Its last stride is then the pitch of those K rows.
    pub fn is_b_transposed(&self) -> bool {
        self.b.strides()[1] != 1
    }

    /// Rows of `A` and of the output.
    pub fn m(&self) -> usize {
        self.a.dims()[0]
    }

    /// Rows of `B`, and columns of the product.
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

pub(super) fn mnk((m, n, k): (usize, usize, usize)) -> Shape {
    shape!(M = m, N = n, K = k)
}

fn shapes(purpose: Purpose, dtype: DType, device: &DeviceInfo) -> Vec<Shape> {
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
        Purpose::Verify => verified_shapes(dtype),
    }
}

fn verified_shapes(dtype: DType) -> Vec<Shape> {
    let is_fp8 = dtype == DType::F8E4M3;
    let with_terms = |sizes| {
        let shape = mnk(sizes).with("bias", true).with("alpha", true);
        if is_fp8 {
            shape.with("scales", "channel")
        } else {
            shape
        }
    };

    let plain = [
        (1, 1, 1),
        (16, 16, 64),
        (17, 129, 257),
        (64, 128, 128),
        (256, 256, 512),
        (1, 256, 7168),
        (16, 2112, 7168),
    ];
    let mut shapes = plain.map(mnk).to_vec();
    shapes.extend(
        [
            (3, 70, 144),
            (11, 3100, 1680),
            (130, 264, 400),
            (33, 65, 31),
        ]
        .map(with_terms),
    );
    shapes.extend([
        with_terms((5, 70, 144)).with("swiglu", true),
        with_terms((140, 336, 80))
            .with("swiglu", true)
            .with("residual", true),
        mnk((9, 136, 272)).with("residual", true),
    ]);
    if is_fp8 {
        let by_block = [
            mnk((3, 130, 129)),
            mnk((140, 300, 656)),
            mnk((20, 512, 272)).with("swiglu", true),
        ];
        shapes.extend(by_block.map(|shape| shape.with("block_scales", true)));
    }
    shapes
}
