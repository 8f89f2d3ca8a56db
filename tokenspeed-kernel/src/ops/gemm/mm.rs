//! The op `gemm.mm`.

use crate::{
    Bindings, DType, Device, DeviceInfo, Error, Expected, Fill, Key, Op, OperandSpec, Operands,
    Problem, Purpose, Result, Shape, Value, View, ViewMut,
    ops::define::{Main, define_op, dims, sizes, with_flags},
    shape,
};

define_op! {
    /// `out[M,N] = alpha · A[M,K] · B[N,K]ᵀ + bias[N]`, accumulated in fp32.
    ///
    /// `A`, `B`, `bias` and `out` share one dtype, except that fp8 inputs take [`Scales`] and give bf16.
    /// The options that a kernel may declare are `bias`, `alpha`, `scales` (per channel) and `block_scales`.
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
    pub struct Mm {
        inputs {
            /// `A[M,K]`.
            a,
            /// `B[N,K]`.
            b,
        }
        outputs {
            /// `out[M,N]`, for its dtype or its device address.
            out,
        }
        optional {
            /// `bias[N]`, if there is one.
            bias: View,
            /// The scales of fp8 inputs: each has one element, or one per row of its matrix.
            scales: Scales,
            /// In place of those, scales by block. See [`block_scaled`](Self::block_scaled).
            block_scales: Scales,
        }
        values {
            /// The factor of the product.
            alpha: f32,
        }
    }
    pub fn mm;
}

/// The fp32 factors of fp8 inputs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scales<'a> {
    /// The factors of `A`.
    pub a: View<'a>,
    /// The factors of `B`.
    pub b: View<'a>,
}

impl Scales<'_> {
    /// The side of a block that shares a scale.
    pub const BLOCK: usize = 128;

    fn reborrow(&self) -> Scales<'_> {
        self.clone()
    }
}

fn block_scale_dims([m, n, k]: [usize; 3]) -> [[usize; 2]; 2] {
    [m, n.div_ceil(Scales::BLOCK)].map(|rows| [rows, k.div_ceil(Scales::BLOCK)])
}

/// Indexed by whether `A` and `B` are scaled per channel, as bits 0 and 1.
const SCALE_FORMATS: [&str; 4] = ["tensor", "a_channel", "b_channel", "channel"];

pub(super) fn out_dtype(input: DType) -> DType {
    if input == DType::F8E4M3 {
        DType::BF16
    } else {
        input
    }
}

/// The `alpha` of a generated problem: no power of two, so that it rounds.
pub(super) fn generated_alpha(shape: &Shape) -> f32 {
    if shape.flag("alpha") { 0.37 } else { 1.0 }
}

impl<'a> Mm<'a> {
    /// A product of fp32, fp16 or bf16 matrices.
    pub fn new(a: View<'a>, b: View<'a>, out: ViewMut<'a>) -> Result<Self> {
        if a.dtype() == DType::F8E4M3 {
            return Err(Error::invalid("fp8 inputs need scales: use `Mm::scaled`"));
        }
        Self::unscaled(a, b, out, Self::DTYPES)
    }

    /// A product of fp8 matrices, each times its scales, into bf16.
    pub fn scaled(
        a: View<'a>,
        a_scales: View<'a>,
        b: View<'a>,
        b_scales: View<'a>,
        out: ViewMut<'a>,
    ) -> Result<Self> {
        let op = Self::unscaled(a, b, out, &[DType::F8E4M3])?;
        for (role, scales, rows) in [
            ("a_scales", &a_scales, op.m()),
            ("b_scales", &b_scales, op.n()),
        ] {
            let fitting: [&[usize]; 4] = [&[], &[1], &[1, 1], &[rows, 1]];
            let dims = fitting.into_iter().find(|dims| *dims == scales.dims());
            Main("a", &op.a).expect(role, scales, DType::F32, dims.unwrap_or(&[rows]))?;
        }
        Ok(Self {
            scales: Some(Scales {
                a: a_scales,
                b: b_scales,
            }),
            ..op
        })
    }

    /// A product of fp8 matrices into bf16, with `a_scales[M, ⌈K/128⌉]` and `b_scales[⌈N/128⌉, ⌈K/128⌉]`.
    pub fn block_scaled(
        a: View<'a>,
        a_scales: View<'a>,
        b: View<'a>,
        b_scales: View<'a>,
        out: ViewMut<'a>,
    ) -> Result<Self> {
        let op = Self::unscaled(a, b, out, &[DType::F8E4M3])?;
        let [a_dims, b_dims] = block_scale_dims([op.m(), op.n(), op.k()]);
        Main("a", &op.a).expect("a_scales", &a_scales, DType::F32, &a_dims)?;
        Main("a", &op.a).expect("b_scales", &b_scales, DType::F32, &b_dims)?;
        Ok(Self {
            block_scales: Some(Scales {
                a: a_scales,
                b: b_scales,
            }),
            ..op
        })
    }

    fn unscaled(a: View<'a>, b: View<'a>, out: ViewMut<'a>, dtypes: &[DType]) -> Result<Self> {
        let (main, [m, k], [n, _]) = (
            Main("a", &a),
            dims("a", &a, ["M", "K"])?,
            dims("b", &b, ["N", "K"])?,
        );
        main.has_dtype(dtypes)?;
        main.expect("b", &b, a.dtype(), &[n, k])?;
        main.expect("out", &out, out_dtype(a.dtype()), &[m, n])?;
        Ok(Self {
            a,
            b,
            out,
            bias: None,
            scales: None,
            block_scales: None,
            alpha: 1.0,
        })
    }

    /// Adds `bias[N]`, of the output's dtype, to every row.
    pub fn with_bias(self, bias: View<'a>) -> Result<Self> {
        Main("a", &self.a).expect("bias", &bias, self.out.dtype(), &[self.n()])?;
        Ok(Self {
            bias: Some(bias),
            ..self
        })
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

    /// `out[M,N]`, to write on the host.
    pub fn into_out(self) -> ViewMut<'a> {
        self.out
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
        Key::flag("block_scales"),
    ];
    const DTYPES: &'static [DType] = DType::FLOATS;
    const ROLES: &'static [&'static str] = &["a", "b", "out", "bias", "a_scales", "b_scales"];

    #[inline]
    fn describe(&self) -> Problem {
        let flags = [
            ("bias", self.bias.is_some()),
            ("alpha", self.alpha != 1.0),
            ("block_scales", self.block_scales.is_some()),
        ];
        let mut shape = with_flags(shape!(M = self.m(), N = self.n(), K = self.k()), flags);
        let format = self
            .scales()
            .map(|scales| usize::from(scales.a.len() > 1) + 2 * usize::from(scales.b.len() > 1));
        if let Some(format @ 1..) = format {
            shape.set("scales", SCALE_FORMATS[format]);
        }
        Problem::new(self.dtype(), shape)
    }

    fn operands(&Problem { dtype, ref shape }: &Problem) -> Result<Vec<OperandSpec>> {
        let [m, n, k] = sizes(shape, ["M", "N", "K"])?;
        let mut specs = vec![
            OperandSpec::input("a", dtype, &[m, k]),
            OperandSpec::input("b", dtype, &[n, k]),
            OperandSpec::output("out", out_dtype(dtype), &[m, n]),
        ];
        if shape.flag("bias") {
            specs.push(OperandSpec::input("bias", out_dtype(dtype), &[n]));
        }
        let format = SCALE_FORMATS
            .iter()
            .position(|&format| shape.get("scales") == Some(Value::Text(format)))
            .unwrap_or(0);
        // Far from 1 and from 0, so that a kernel which drops a scale cannot pass.
        let scales = |role, dims: &[usize]| {
            OperandSpec::input(role, DType::F32, dims).filled(Fill::Uniform(0.25, 0.75))
        };
        match (dtype == DType::F8E4M3, format, shape.flag("block_scales")) {
            (false, 0, false) => {}
            (false, ..) => {
                return Err(Error::invalid(format!(
                    "scales need fp8 inputs, not {dtype}"
                )));
            }
            (true, 1.., true) => {
                return Err(Error::invalid(
                    "block_scales cannot go with per-channel scales",
                ));
            }
            (true, _, true) => {
                let [a_dims, b_dims] = block_scale_dims([m, n, k]);
                specs.extend([scales("a_scales", &a_dims), scales("b_scales", &b_dims)]);
            }
            (true, _, false) => {
                let count = |bit, rows| if format & bit == 0 { 1 } else { rows };
                specs.extend([
                    scales("a_scales", &[count(1, m)]),
                    scales("b_scales", &[count(2, n)]),
                ]);
            }
        }
        Ok(specs)
    }

    fn bind(mut bindings: Bindings<'a>) -> Result<Self> {
        let Problem { dtype, shape } = bindings.problem();
        let (a, b, out) = (
            bindings.input("a")?,
            bindings.input("b")?,
            bindings.output("out")?,
        );
        let scaled = if shape.flag("block_scales") {
            Self::block_scaled
        } else {
            Self::scaled
        };
        let op = match dtype {
            DType::F8E4M3 => scaled(
                a,
                bindings.input("a_scales")?,
                b,
                bindings.input("b_scales")?,
                out,
            )?,
            _ => Self::new(a, b, out)?,
        };
        let op = op.with_alpha(generated_alpha(shape));
        if shape.flag("bias") {
            op.with_bias(bindings.input("bias")?)
        } else {
            Ok(op)
        }
    }

    fn reference(device: &Device, operands: &Operands) -> Result<Vec<Expected>> {
        Ok(vec![super::reference::expected(device, operands)?])
    }

    fn flops(problem: &Problem) -> Result<f64> {
        Ok(2.0
            * sizes(&problem.shape, ["M", "N", "K"])?
                .iter()
                .map(|&size| size as f64)
                .product::<f64>())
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
                let by_block = [(3, 130, 129), (140, 300, 656)]
                    .map(|sizes| mnk(sizes).with("block_scales", true));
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
}
