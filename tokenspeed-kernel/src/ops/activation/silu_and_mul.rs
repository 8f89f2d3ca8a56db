//! The op `activation.silu_and_mul`.

use rayon::prelude::*;

use crate::{
    Bindings, DType, Device, DeviceInfo, Expected, Key, Op, OperandSpec, Operands, Problem,
    Purpose, Result, Shape, View, ViewMut,
    ops::define::{FP32_ROUNDING, Main, WIDE_FLOATS, define_op, dims, sizes},
    shape,
};

define_op! {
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
    pub struct SiluAndMul {
        inputs {
            /// `x[M,2·N]`.
            x,
        }
        outputs {
            /// `out[M,N]`.
            out,
        }
    }
    pub fn silu_and_mul;
}

impl<'a> SiluAndMul<'a> {
    /// Both tensors have one dtype.
    pub fn new(x: View<'a>, out: ViewMut<'a>) -> Result<Self> {
        let (main, [m, n]) = (Main("out", &out), dims("out", &out, ["M", "N"])?);
        main.has_dtype(Self::DTYPES)?;
        main.expect("x", &x, out.dtype(), &[m, 2 * n])?;
        Ok(Self { x, out })
    }

    /// `out`, to write on the host.
    pub fn into_out(self) -> ViewMut<'a> {
        self.out
    }
}

impl<'a> Op<'a> for SiluAndMul<'a> {
    const FAMILY: &'static str = "activation";
    const MODE: &'static str = "silu_and_mul";
    const KEYS: &'static [Key] = &[
        Key::size("M").aliases(&["num_tokens"]),
        Key::size("N").aliases(&["intermediate_size"]),
    ];
    const DTYPES: &'static [DType] = WIDE_FLOATS;
    const ROLES: &'static [&'static str] = &["x", "out"];

    fn describe(&self) -> Problem {
        Problem::new(
            self.x.dtype(),
            shape!(M = self.out.dims()[0], N = self.out.dims()[1]),
        )
    }

    fn operands(&Problem { dtype, ref shape }: &Problem) -> Result<Vec<OperandSpec>> {
        let [m, n] = sizes(shape, ["M", "N"])?;
        Ok(vec![
            OperandSpec::input("x", dtype, &[m, 2 * n]),
            OperandSpec::output("out", dtype, &[m, n]),
        ])
    }

    fn bind(mut bindings: Bindings<'a>) -> Result<Self> {
        Self::new(bindings.input("x")?, bindings.output("out")?)
    }

    fn reference(_: &Device, operands: &Operands) -> Result<Vec<Expected>> {
        let (x, n) = (
            operands.get("x")?.to_f64()?,
            operands.problem().shape.size("N")?,
        );
        let output = |at: usize| {
            let (gate, up) = (x[at + at / n * n], x[at + at / n * n + n]);
            let value = gate / (1.0 + (-gate).exp()) * up;
            // The exponential multiplies the rounding of its argument by that argument.
            (
                value,
                (value.abs() * (2.0 * gate.abs() + 16.0) * FP32_ROUNDING) as f32,
            )
        };
        let (values, errors) = (0..x.len() / 2).into_par_iter().map(output).unzip();
        Ok(vec![Expected::new("out", values, errors)])
    }

    fn flops(problem: &Problem) -> Result<f64> {
        let [m, n] = sizes(&problem.shape, ["M", "N"])?;
        Ok(4.0 * m as f64 * n as f64)
    }

    fn shapes(purpose: Purpose, _: DType, device: &DeviceInfo) -> Vec<Shape> {
        let shapes: &[_] = match purpose {
            Purpose::Bench if device.id.is_cuda() => &[(1, 14336), (16, 14336), (16384, 4096)],
            Purpose::Bench => &[(128, 8192)],
            Purpose::Verify => &[(1, 1), (3, 577), (600, 1536), (2, 40000)],
        };
        shapes.iter().map(|&(m, n)| shape!(M = m, N = n)).collect()
    }
}
