//! A user's crate: a kernel of a built-in op, ops of its own, a kernel that is registered at run
//! time, and a bench plugin.
#![forbid(unsafe_code)]

pub mod scale;
pub mod spread;
pub mod topk;

use tokenspeed_kernel::{Device, Result, kernel, ops::gemm::Mm};

#[kernel(family = "gemm", mode = "mm", dtypes(fp32))]
fn naive_mm(_: &Device, op: Mm<'_>) -> Result<()> {
    let (n, k) = (op.n(), op.k());
    let (a, b) = (op.a().as_slice::<f32>()?, op.b().as_slice::<f32>()?);
    for (at, out) in op.into_out().into_slice::<f32>()?.iter_mut().enumerate() {
        *out = (0..k).map(|i| a[at / n * k + i] * b[at % n * k + i]).sum();
    }
    Ok(())
}
