//! An op that is written by hand, `out = 3 · x`, and a kernel of it.

use tokenspeed_kernel::{
    Bindings, DType, Device, DeviceInfo, Expected, Key, Op, OperandSpec, Operands, Problem,
    Purpose, Result, Shape, View, ViewMut, kernel, shape,
};

pub struct Scale<'a> {
    x: View<'a>,
    out: ViewMut<'a>,
}

impl<'a> Op<'a> for Scale<'a> {
    const FAMILY: &'static str = "vector";
    const MODE: &'static str = "scale";
    const KEYS: &'static [Key] = &[Key::size("n")];
    const DTYPES: &'static [DType] = &[DType::F32];

    fn describe(&self) -> Problem {
        Problem::new(self.x.dtype(), shape!(n = self.x.len()))
    }

    fn operands(problem: &Problem) -> Result<Vec<OperandSpec>> {
        let dims = [problem.shape.size("n")?];
        Ok(vec![
            OperandSpec::input("x", problem.dtype, &dims),
            OperandSpec::output("out", problem.dtype, &dims),
        ])
    }

    fn bind(mut bindings: Bindings<'a>) -> Result<Self> {
        Ok(Self {
            x: bindings.input("x")?,
            out: bindings.output("out")?,
        })
    }

    fn reference(_: &Device, operands: &Operands) -> Result<Vec<Expected>> {
        let values = operands
            .get("x")?
            .to_f32()?
            .into_iter()
            .map(|x| 3.0 * f64::from(x))
            .collect();
        Ok(vec![Expected::within_roundings("out", values, 1)])
    }

    fn flops(problem: &Problem) -> Result<f64> {
        Ok(problem.shape.size("n")? as f64)
    }

    fn shapes(_: Purpose, _: DType, _: &DeviceInfo) -> Vec<Shape> {
        vec![shape!(n = 1 << 20)]
    }
}

#[kernel(family = "vector", mode = "scale", device = "cpu")]
fn scale(_: &Device, op: Scale<'_>) -> Result<()> {
    op.out
        .into_slice::<f32>()?
        .iter_mut()
        .zip(op.x.as_slice::<f32>()?)
        .for_each(|(out, x)| *out = 3.0 * x);
    Ok(())
}
