//! The op `gemm.bmm`.

use crate::{
    DType, DeviceInfo, Expected, Inputs, Op, Purpose, Repetition, Result, Shape, View, ViewMut,
    shape,
};

/// `out[i] = A[i] · B[i]ᵀ` for each matrix of a batch, accumulated in fp32.
///
/// ```
/// use tokenspeed_kernel::{Device, View, ViewMut, ops::gemm::{Bmm, bmm}};
/// let (a, b, mut out) = ([1.0f32, 2.0], [3.0f32, 4.0], [0.0f32; 2]);
/// let (a, b) = (View::from_slice(&a, &[2, 1, 1])?, View::from_slice(&b, &[2, 1, 1])?);
/// bmm(&Device::cpu(), Bmm::new(a, b, ViewMut::from_slice(&mut out, &[2, 1, 1])?)?)?;
/// assert_eq!(out, [3.0, 8.0]);
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
#[derive(Debug, Op)]
#[op(
    family = "gemm",
    mode = "bmm",
    dtypes(fp32, fp16, bf16),
    may_be_zero(M, N)
)]
#[op(reference = reference, flops = 2 * B * M * N * K, shapes_with = shapes)]
#[op(regimes = super::regimes::OF_BMM, repetitions = &[Repetition::of(&["B"])])]
#[size(B, aliases = ["batch"])]
#[size(M)]
#[size(N)]
#[size(K)]
pub struct Bmm<'a> {
    /// `A[batch,M,K]`.
    #[input(dims = [B, M, K], strided)]
    a: View<'a>,
    /// `B[batch,N,K]`.
    #[input(dims = [B, N, K], strided, weight)]
    b: View<'a>,
    /// `out[batch,M,N]`.
    #[output(dims = [B, M, N], strided)]
    out: ViewMut<'a>,
}

impl Bmm<'_> {
    /// The batch, M, N and K.
    pub fn sizes(&self) -> [usize; 4] {
        let a = self.a.dims();
        [a[0], a[1], self.b.dims()[1], a[2]]
    }
}

fn reference(inputs: &Inputs<'_>) -> Result<Vec<Expected>> {
    Ok(vec![super::reference::expected(inputs, 1.0)?])
}

fn shapes(purpose: Purpose, _: DType, device: &DeviceInfo) -> Vec<Shape> {
    let of = |[batch, m, n, k]: [usize; 4]| shape!(B = batch, M = m, N = n, K = k);
    match purpose {
        Purpose::Bench if device.id.is_cuda() => [
            [8, 16, 4096, 4096],
            [4, 64, 4096, 4096],
            [128, 256, 512, 128],
        ]
        .map(of)
        .into(),
        Purpose::Bench => vec![of([8, 16, 512, 512])],
        Purpose::Large => vec![of([3, 8, 256, 256])],
        Purpose::Verify => [
            [1, 4, 32, 64],
            [8, 2, 128, 128],
            [3, 17, 129, 257],
            [5, 130, 72, 200],
        ]
        .map(of)
        .into(),
    }
}
