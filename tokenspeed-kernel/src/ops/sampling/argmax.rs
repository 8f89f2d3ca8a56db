//! The op `sampling.argmax`.

use rayon::prelude::*;

use crate::{
    Bindings, DType, Device, DeviceInfo, Expected, Fill, Key, Op, OperandSpec, Operands, Problem,
    Purpose, Result, Shape, View, ViewMut,
    ops::define::{Main, WIDE_FLOATS, define_op, dims, sizes},
    shape,
};

define_op! {
    /// The index of each row's largest value: the lowest on a tie. NaN is skipped, and a row of only NaN gives −1.
    ///
    /// ```
    /// use tokenspeed_kernel::{Device, View, ViewMut, ops::sampling::{Argmax, argmax}};
    /// let (logits, mut out) = ([f32::NAN, 2.0, -1.0, 2.0], [0]);
    /// let op = Argmax::new(View::from_slice(&logits, &[1, 4])?, ViewMut::from_slice(&mut out, &[1])?)?;
    /// argmax(&Device::cpu(), op)?;
    /// assert_eq!(out, [1]);
    /// # Ok::<(), tokenspeed_kernel::Error>(())
    /// ```
    pub struct Argmax {
        inputs {
            /// `logits[M,N]`.
            logits,
        }
        outputs {
            /// `out[M]`, of int32.
            out,
        }
    }
    pub fn argmax;
}

impl<'a> Argmax<'a> {
    /// `out` is int32.
    pub fn new(logits: View<'a>, out: ViewMut<'a>) -> Result<Self> {
        let (main, [m, _]) = (
            Main("logits", &logits),
            dims("logits", &logits, ["M", "N"])?,
        );
        main.has_dtype(Self::DTYPES)?;
        main.expect("out", &out, DType::I32, &[m])?;
        Ok(Self { logits, out })
    }

    /// `out`, to write on the host.
    pub fn into_out(self) -> ViewMut<'a> {
        self.out
    }
}

/// One index says little about a kernel, so the rows after the first each hold a trap.
fn plant_traps(problem: &Problem, logits: &mut [f64]) -> Result<()> {
    let n = problem.shape.size("N")?;
    for (index, row) in logits.chunks_exact_mut(n).enumerate() {
        let somewhere = |draw: f64| draw.to_bits() as usize % n;
        let (here, there) = (somewhere(row[0]), somewhere(row[n - 1]));
        match index % 16 {
            1 => (row[here], row[there]) = (9.0, 9.0),
            2 => (row[0], row[here], row[n - 1]) = (f64::NAN, f64::NAN, 9.0),
            3 => row.iter_mut().for_each(|logit| *logit = -1.0 - logit.abs()),
            4 => row.fill(f64::NAN),
            5 => row.iter_mut().enumerate().for_each(|(at, logit)| {
                *logit = if at < here {
                    f64::NAN
                } else {
                    f64::NEG_INFINITY
                }
            }),
            6 => row
                .iter_mut()
                .enumerate()
                .for_each(|(at, logit)| *logit = if at <= here { -0.0 } else { 0.0 }),
            _ => {}
        }
    }
    Ok(())
}

impl<'a> Op<'a> for Argmax<'a> {
    const FAMILY: &'static str = "sampling";
    const MODE: &'static str = "argmax";
    const KEYS: &'static [Key] = &[
        Key::size("M").aliases(&["batch"]),
        Key::size("N").aliases(&["vocab_size"]),
    ];
    const DTYPES: &'static [DType] = WIDE_FLOATS;
    const ROLES: &'static [&'static str] = &["logits", "out"];

    fn describe(&self) -> Problem {
        Problem::new(
            self.logits.dtype(),
            shape!(M = self.logits.dims()[0], N = self.logits.dims()[1]),
        )
    }

    fn operands(&Problem { dtype, ref shape }: &Problem) -> Result<Vec<OperandSpec>> {
        let [m, n] = sizes(shape, ["M", "N"])?;
        let logits = OperandSpec::input("logits", dtype, &[m, n]).filled(Fill::Custom(plant_traps));
        Ok(vec![logits, OperandSpec::output("out", DType::I32, &[m])])
    }

    fn bind(mut bindings: Bindings<'a>) -> Result<Self> {
        Self::new(bindings.input("logits")?, bindings.output("out")?)
    }

    fn reference(_: &Device, operands: &Operands) -> Result<Vec<Expected>> {
        let (logits, n) = (
            operands.get("logits")?.to_f32()?,
            operands.problem().shape.size("N")?,
        );
        let best_of = |row: &[f32]| {
            let numbers = row.iter().enumerate().filter(|(_, logit)| !logit.is_nan());
            numbers
                .reduce(|best, next| if next.1 > best.1 { next } else { best })
                .map_or(-1.0, |(at, _)| at as f64)
        };
        Ok(vec![Expected::within_roundings(
            "out",
            logits.par_chunks(n).map(best_of).collect(),
            0,
        )])
    }

    fn flops(_: &Problem) -> Result<f64> {
        Ok(0.0)
    }

    fn shapes(purpose: Purpose, _: DType, device: &DeviceInfo) -> Vec<Shape> {
        let shapes: &[_] = match purpose {
            Purpose::Bench if device.id.is_cuda() => &[(1, 128_256), (64, 128_256)],
            Purpose::Bench => &[(16, 128_256)],
            Purpose::Verify => &[(1, 1), (9, 7), (17, 50257), (1500, 300), (8, 128_256)],
        };
        shapes.iter().map(|&(m, n)| shape!(M = m, N = n)).collect()
    }
}
