//! The op `gemm.mm`.

use crate::{
    Bindings, DType, Device, DeviceInfo, Error, Expected, Fill, Key, Layout, Op, OperandSpec, Operands, Problem,
    Purpose, Result, Shape, Value, View, ViewMut, shape,
};

/// `out[M,N] = alpha · A[M,K] · B[N,K]ᵀ + bias[N]`, accumulated in fp32.
///
/// `A`, `B`, `bias` and `out` share one dtype, except that fp8 inputs take [`Scales`] and give
/// bf16. The options that a kernel may declare are `bias`, `alpha` and `scales` (per channel).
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
#[derive(Debug)]
pub struct Mm<'a> {
    a: View<'a>,
    b: View<'a>,
    out: ViewMut<'a>,
    bias: Option<View<'a>>,
    scales: Option<Scales<'a>>,
    alpha: f32,
}

/// The fp32 factors of fp8 inputs: each has one element, or one per row of its matrix.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scales<'a> {
    /// The factors of `A`: 1 or M.
    pub a: View<'a>,
    /// The factors of `B`: 1 or N.
    pub b: View<'a>,
}

/// Indexed by whether `A` and `B` are scaled per channel, as bits 0 and 1.
const SCALE_FORMATS: [&str; 4] = ["tensor", "a_channel", "b_channel", "channel"];

/// Kernels index each dimension with 32-bit integers, and round it up to a tile.
const MAX_SIZE: usize = (1 << 31) - (1 << 16);

fn out_dtype(input: DType) -> DType {
    if input == DType::F8E4M3 { DType::BF16 } else { input }
}

/// The `alpha` of a generated problem: no power of two, so that it rounds.
pub(super) fn generated_alpha(shape: &Shape) -> f32 {
    if shape.flag("alpha") { 0.37 } else { 1.0 }
}

fn sizes(shape: &Shape) -> Result<[usize; 3]> {
    let size = |key| match shape.size(key)? {
        size if size > MAX_SIZE => Err(Error::invalid(format!("{key}={size} is above the limit of {MAX_SIZE}"))),
        size => Ok(size),
    };
    Ok([size("M")?, size("N")?, size("K")?])
}

impl<'a> Mm<'a> {
    /// A product of fp32, fp16 or bf16 matrices.
    pub fn new(a: View<'a>, b: View<'a>, out: ViewMut<'a>) -> Result<Self> {
        if a.dtype() == DType::F8E4M3 {
            return Err(Error::invalid("fp8 inputs need scales: use `Mm::scaled`"));
        }
        Self::unscaled(a, b, out)
    }

    /// A product of fp8 matrices, each times its scales, into bf16.
    pub fn scaled(a: View<'a>, a_scales: View<'a>, b: View<'a>, b_scales: View<'a>, out: ViewMut<'a>) -> Result<Self> {
        let op = Self::unscaled(a, b, out)?;
        op.expect("a", &op.a, DType::F8E4M3, op.a.dims())?;
        for (role, scales, rows) in [("a_scales", &a_scales, op.m()), ("b_scales", &b_scales, op.n())] {
            let fitting: [&[usize]; 4] = [&[], &[1], &[1, 1], &[rows, 1]];
            let dims = fitting.into_iter().find(|dims| *dims == scales.dims());
            op.expect(role, scales, DType::F32, dims.unwrap_or(&[rows]))?;
        }
        Ok(Self { scales: Some(Scales { a: a_scales, b: b_scales }), ..op })
    }

    fn unscaled(a: View<'a>, b: View<'a>, out: ViewMut<'a>) -> Result<Self> {
        let (&[m, k], &[n, _]) = (a.dims(), b.dims()) else {
            return Err(Error::invalid(format!("a and b must be matrices, not {:?} and {:?}", a.dims(), b.dims())));
        };
        if !Self::DTYPES.contains(&a.dtype()) {
            return Err(Error::invalid(format!("gemm.mm has no {} form", a.dtype())));
        }
        if [m, n, k].iter().any(|size| !(1..=MAX_SIZE).contains(size)) {
            sizes(&shape!(M = m, N = n, K = k))?;
        }
        let op = Self { a, b, out, bias: None, scales: None, alpha: 1.0 };
        op.expect("b", &op.b, op.a.dtype(), &[n, k])?;
        op.expect("out", &op.out, out_dtype(op.a.dtype()), &[m, n])?;
        Ok(op)
    }

    fn expect(&self, role: &str, tensor: &Layout, dtype: DType, dims: &[usize]) -> Result<()> {
        if (tensor.dtype(), tensor.dims()) != (dtype, dims) {
            return Err(Error::invalid(format!(
                "{role} must be {dtype} {dims:?}, not {} {:?}",
                tensor.dtype(),
                tensor.dims()
            )));
        }
        if tensor.device() != self.a.device() {
            return Err(Error::invalid(format!("{role} is on {}, but a is on {}", tensor.device(), self.a.device())));
        }
        Ok(())
    }

    /// Adds `bias[N]`, of the output's dtype, to every row.
    pub fn with_bias(self, bias: View<'a>) -> Result<Self> {
        self.expect("bias", &bias, self.out.dtype(), &[self.n()])?;
        Ok(Self { bias: Some(bias), ..self })
    }

    /// Multiplies the product by `alpha`.
    #[must_use]
    pub fn with_alpha(self, alpha: f32) -> Self {
        Self { alpha, ..self }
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

    /// `A[M,K]`.
    pub fn a(&self) -> &View<'a> {
        &self.a
    }

    /// `B[N,K]`.
    pub fn b(&self) -> &View<'a> {
        &self.b
    }

    /// `bias[N]`, if there is one.
    pub fn bias(&self) -> Option<&View<'a>> {
        self.bias.as_ref()
    }

    /// The scales, which exactly the fp8 form has.
    pub fn scales(&self) -> Option<&Scales<'a>> {
        self.scales.as_ref()
    }

    /// The factor of the product.
    pub fn alpha(&self) -> f32 {
        self.alpha
    }

    /// `out[M,N]`, for its dtype or its device address.
    pub fn out(&self) -> &ViewMut<'a> {
        &self.out
    }

    /// `out[M,N]`, to write on the host.
    pub fn into_out(self) -> ViewMut<'a> {
        self.out
    }

    /// The same call for a shorter time, to pass on and still have afterwards.
    pub fn reborrow(&mut self) -> Mm<'_> {
        let Self { a, b, out, bias, scales, alpha } = self;
        Mm {
            a: a.clone(),
            b: b.clone(),
            out: out.reborrow(),
            bias: bias.clone(),
            scales: scales.clone(),
            alpha: *alpha,
        }
    }
}

impl<'a> Op<'a> for Mm<'a> {
    const FAMILY: &'static str = "gemm";
    const MODE: &'static str = "mm";
    const KEYS: &'static [Key] = &[
        Key::size("M"),
        Key::size("N"),
        Key::size("K"),
        Key::flag("bias"),
        Key::flag("alpha"),
        Key::choice("scales", &SCALE_FORMATS),
    ];
    const DTYPES: &'static [DType] = DType::FLOATS;
    const ROLES: &'static [&'static str] = &["a", "b", "out", "bias", "a_scales", "b_scales"];

    #[inline]
    fn describe(&self) -> Problem {
        let mut shape = shape!(M = self.m(), N = self.n(), K = self.k());
        for (option, is_on) in [("bias", self.bias.is_some()), ("alpha", self.alpha != 1.0)] {
            if is_on {
                shape.set(option, true);
            }
        }
        let format = self.scales().map(|scales| usize::from(scales.a.len() > 1) + 2 * usize::from(scales.b.len() > 1));
        if let Some(format @ 1..) = format {
            shape.set("scales", SCALE_FORMATS[format]);
        }
        Problem::new(self.dtype(), shape)
    }

    fn operands(&Problem { dtype, ref shape }: &Problem) -> Result<Vec<OperandSpec>> {
        let [m, n, k] = sizes(shape)?;
        let mut specs = vec![
            OperandSpec::input("a", dtype, &[m, k]),
            OperandSpec::input("b", dtype, &[n, k]),
            OperandSpec::output("out", out_dtype(dtype), &[m, n]),
        ];
        if shape.flag("bias") {
            specs.push(OperandSpec::input("bias", out_dtype(dtype), &[n]));
        }
        let format =
            SCALE_FORMATS.iter().position(|&format| shape.get("scales") == Some(Value::Text(format))).unwrap_or(0);
        if dtype == DType::F8E4M3 {
            for (role, per_channel, rows) in [("a_scales", format & 1 != 0, m), ("b_scales", format & 2 != 0, n)] {
                // Far from 1 and from 0, so that a kernel which drops a scale cannot pass.
                let fill = Fill::Uniform(0.25, 0.75);
                specs.push(OperandSpec::input(role, DType::F32, &[if per_channel { rows } else { 1 }]).filled(fill));
            }
        } else if format != 0 {
            return Err(Error::invalid(format!("scales={} needs fp8 inputs, not {dtype}", SCALE_FORMATS[format])));
        }
        Ok(specs)
    }

    fn bind(mut bindings: Bindings<'a>) -> Result<Self> {
        let Problem { dtype, shape } = bindings.problem();
        let (a, b, out) = (bindings.input("a")?, bindings.input("b")?, bindings.output("out")?);
        let op = match dtype {
            DType::F8E4M3 => Self::scaled(a, bindings.input("a_scales")?, b, bindings.input("b_scales")?, out)?,
            _ => Self::new(a, b, out)?,
        };
        let op = op.with_alpha(generated_alpha(shape));
        if shape.flag("bias") { op.with_bias(bindings.input("bias")?) } else { Ok(op) }
    }

    fn reference(device: &Device, operands: &Operands) -> Result<Vec<Expected>> {
        Ok(vec![super::reference::expected(device, operands)?])
    }

    fn flops(problem: &Problem) -> Result<f64> {
        Ok(2.0 * sizes(&problem.shape)?.iter().map(|&size| size as f64).product::<f64>())
    }

    fn shapes(purpose: Purpose, dtype: DType, device: &DeviceInfo) -> Vec<Shape> {
        let mnk = |(m, n, k): (usize, usize, usize)| shape!(M = m, N = n, K = k);
        match purpose {
            Purpose::Bench if device.id.is_cuda() => [1, 16, 128, 512, 4096].map(|m| mnk((m, 4096, 4096))).into(),
            Purpose::Bench => [(1, 4096, 4096), (16, 2048, 2048), (512, 1024, 1024)].map(mnk).into(),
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
                let with_options = [(3, 70, 144), (130, 264, 400), (33, 65, 31)].map(|sizes| {
                    let shape = mnk(sizes).with("bias", true).with("alpha", true);
                    if dtype == DType::F8E4M3 { shape.with("scales", "channel") } else { shape }
                });
                plain.map(mnk).into_iter().chain(with_options).collect()
            }
        }
    }
}
