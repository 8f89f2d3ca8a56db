//! An op with one kernel, which takes only some M. So no timing changes what `tune` finds.

use tokenspeed_kernel::{Device, Expected, Inputs, Op, Result, View, ViewMut, kernel, shape};

/// `out = x`.
#[derive(Op)]
#[op(family = "test", mode = "copy", dtypes(fp32), reference = reference, flops = M)]
#[op(shapes = [shape!(M = 8)])]
#[size(M)]
struct Duplicate<'a> {
    #[input(dims = [M])]
    x: View<'a>,
    #[output(dims = [M])]
    out: ViewMut<'a>,
}

fn reference(inputs: &Inputs<'_>) -> Result<Vec<Expected>> {
    let values = inputs.get("x")?.to_f64()?;
    Ok(vec![Expected::within_roundings("out", values, 0)])
}

#[kernel(family = "test", mode = "copy", device = "cpu", constraints(M <= 256))]
fn copy_few(_: &Device, op: Duplicate<'_>) -> Result<()> {
    let values = op.x.as_slice::<f32>()?;
    op.out.into_slice::<f32>()?.copy_from_slice(values);
    Ok(())
}
