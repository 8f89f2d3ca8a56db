//! The op `norm.rmsnorm`.

use rayon::prelude::*;

use crate::{
    Bindings, Cost, DType, Device, DeviceInfo, Expected, Fill, Key, Op, OperandSpec, Operands,
    Problem, Purpose, Result, Shape, View, ViewMut,
    ops::define::{
        GENERATED_EPS, Main, WIDE_FLOATS, check_eps, define_op, dims, sizes, with_flags,
    },
    shape,
};

define_op! {
    /// `out = x · weight / √(mean(x²) + eps)` for each row, in fp32.
    ///
    /// With the option `residual`, `x + residual` takes the place of `x`, and is written back to `residual`.
    ///
    /// ```
    /// use tokenspeed_kernel::{Device, View, ViewMut, ops::norm::{RmsNorm, rmsnorm}};
    /// let (x, weight, mut out) = ([2.0f32, -2.0], [1.0f32, 3.0], [0.0f32; 2]);
    /// let (x, weight) = (View::from_slice(&x, &[1, 2])?, View::from_slice(&weight, &[2])?);
    /// rmsnorm(&Device::cpu(), RmsNorm::new(x, weight, ViewMut::from_slice(&mut out, &[1, 2])?, 0.0)?)?;
    /// assert_eq!(out, [1.0, -3.0]);
    /// # Ok::<(), tokenspeed_kernel::Error>(())
    /// ```
    pub struct RmsNorm {
        inputs {
            /// `x[M,N]`.
            x,
            /// `weight[N]`.
            weight,
        }
        outputs {
            /// `out[M,N]`.
            out,
        }
        optional {
            /// `residual[M,N]`, if there is one.
            residual: ViewMut,
        }
        values {
            /// What is added to the mean square.
            eps: f32,
        }
    }
    pub fn rmsnorm;
}

impl<'a> RmsNorm<'a> {
    /// All tensors have one dtype.
    pub fn new(x: View<'a>, weight: View<'a>, out: ViewMut<'a>, eps: f32) -> Result<Self> {
        let (main, [m, n]) = (Main("x", &x), dims("x", &x, ["M", "N"])?);
        main.has_dtype(Self::DTYPES)?;
        main.expect("weight", &weight, x.dtype(), &[n])?;
        main.expect("out", &out, x.dtype(), &[m, n])?;
        check_eps(eps)?;
        Ok(Self {
            x,
            weight,
            out,
            residual: None,
            eps,
        })
    }

    /// Adds `x` to `residual[M,N]` in place, and normalises that sum before it is rounded.
    pub fn with_residual(self, residual: ViewMut<'a>) -> Result<Self> {
        Main("x", &self.x).expect("residual", &residual, self.x.dtype(), self.x.dims())?;
        Ok(Self {
            residual: Some(residual),
            ..self
        })
    }

    /// `out` and `residual`, to write on the host.
    pub fn into_outputs(self) -> (ViewMut<'a>, Option<ViewMut<'a>>) {
        (self.out, self.residual)
    }
}

impl<'a> Op<'a> for RmsNorm<'a> {
    const FAMILY: &'static str = "norm";
    const MODE: &'static str = "rmsnorm";
    const KEYS: &'static [Key] = &[
        Key::size("M").aliases(&["num_tokens"]),
        Key::size("N").aliases(&["hidden_size"]),
        Key::flag("residual"),
    ];
    const DTYPES: &'static [DType] = WIDE_FLOATS;
    const ROLES: &'static [&'static str] = &["x", "weight", "out", "residual"];

    fn describe(&self) -> Problem {
        let shape = shape!(M = self.x.dims()[0], N = self.x.dims()[1]);
        Problem::new(
            self.x.dtype(),
            with_flags(shape, [("residual", self.residual.is_some())]),
        )
    }

    fn operands(&Problem { dtype, ref shape }: &Problem) -> Result<Vec<OperandSpec>> {
        let [m, n] = sizes(shape, ["M", "N"])?;
        let mut specs = vec![
            OperandSpec::input("x", dtype, &[m, n]),
            OperandSpec::input("weight", dtype, &[n]),
            OperandSpec::output("out", dtype, &[m, n]),
        ];
        specs.extend(
            shape
                .flag("residual")
                .then(|| OperandSpec::output("residual", dtype, &[m, n]).filled(Fill::Normal)),
        );
        Ok(specs)
    }

    fn bind(mut bindings: Bindings<'a>) -> Result<Self> {
        let op = Self::new(
            bindings.input("x")?,
            bindings.input("weight")?,
            bindings.output("out")?,
            GENERATED_EPS,
        )?;
        if bindings.problem().shape.flag("residual") {
            op.with_residual(bindings.output("residual")?)
        } else {
            Ok(op)
        }
    }

    fn reference(_: &Device, operands: &Operands) -> Result<Vec<Expected>> {
        let (weight, mut values) = (
            operands.get("weight")?.to_f64()?,
            operands.get("x")?.to_f64()?,
        );
        let mut outputs = Vec::new();
        if let Ok(residual) = operands.get("residual") {
            values
                .par_iter_mut()
                .zip(residual.to_f64()?)
                .for_each(|(value, residual)| *value += residual);
            outputs.push(Expected::within_roundings("residual", values.clone(), 1));
        }
        values.par_chunks_mut(weight.len()).for_each(|row| {
            let mean_square = row.iter().map(|value| value * value).sum::<f64>() / row.len() as f64;
            let root = (mean_square + f64::from(GENERATED_EPS)).sqrt();
            row.iter_mut()
                .zip(&weight)
                .for_each(|(value, weight)| *value *= weight / root);
        });
        // The additions err like a random walk. The rest covers an approximate root and the products.
        outputs.push(Expected::within_roundings(
            "out",
            values,
            weight.len().isqrt() as u32 + 12,
        ));
        Ok(outputs)
    }

    fn flops(problem: &Problem) -> Result<f64> {
        let [m, n] = sizes(&problem.shape, ["M", "N"])?;
        Ok(4.0 * m as f64 * n as f64)
    }

    fn cost(problem: &Problem) -> Result<Cost> {
        let [m, n] = sizes(&problem.shape, ["M", "N"])?.map(|size| size as f64);
        // The residual is both read and written.
        let passes = if problem.shape.flag("residual") {
            4.0
        } else {
            2.0
        };
        Ok(Cost::new(
            Self::flops(problem)?,
            (passes * m + 1.0) * n * problem.dtype.size() as f64,
        ))
    }

    fn shapes(purpose: Purpose, _: DType, device: &DeviceInfo) -> Vec<Shape> {
        let shapes: &[_] = match purpose {
            Purpose::Bench if device.id.is_cuda() => {
                &[(1, 4096, true), (16, 4096, false), (16384, 4096, false)]
            }
            Purpose::Bench => &[(512, 4096, true)],
            Purpose::Verify => &[
                (1, 1, false),
                (3, 577, true),
                (600, 2048, true),
                (2, 40000, false),
                (2, 9001, true),
            ],
        };
        shapes
            .iter()
            .map(|&(m, n, residual)| shape!(M = m, N = n, residual = residual))
            .collect()
    }
}
