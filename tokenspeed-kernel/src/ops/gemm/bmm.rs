//! The op `gemm.bmm`.

use crate::{
    Bindings, DType, Device, DeviceInfo, Expected, Key, Op, OperandSpec, Operands, Problem,
    Purpose, Result, Shape, View, ViewMut,
    ops::define::{Main, WIDE_FLOATS, define_op, dims, sizes},
    shape,
};

define_op! {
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
    pub struct Bmm {
        inputs {
            /// `A[batch,M,K]`.
            a,
            /// `B[batch,N,K]`.
            b,
        }
        outputs {
            /// `out[batch,M,N]`.
            out,
        }
    }
    pub fn bmm;
}

impl<'a> Bmm<'a> {
    /// All tensors have one dtype.
    pub fn new(a: View<'a>, b: View<'a>, out: ViewMut<'a>) -> Result<Self> {
        let (main, [batch, m, k], [_, n, _]) = (
            Main("a", &a),
            dims("a", &a, ["B", "M", "K"])?,
            dims("b", &b, ["B", "N", "K"])?,
        );
        main.has_dtype(Self::DTYPES)?;
        main.expect("b", &b, a.dtype(), &[batch, n, k])?;
        main.expect("out", &out, a.dtype(), &[batch, m, n])?;
        Ok(Self { a, b, out })
    }

    /// The batch, M, N and K.
    pub fn sizes(&self) -> [usize; 4] {
        [
            self.a.dims()[0],
            self.a.dims()[1],
            self.b.dims()[1],
            self.a.dims()[2],
        ]
    }

    /// `out`, to write on the host.
    pub fn into_out(self) -> ViewMut<'a> {
        self.out
    }
}

fn of([batch, m, n, k]: [usize; 4]) -> Shape {
    shape!(B = batch, M = m, N = n, K = k)
}

impl<'a> Op<'a> for Bmm<'a> {
    const FAMILY: &'static str = "gemm";
    const MODE: &'static str = "bmm";
    const KEYS: &'static [Key] = &[
        Key::size("B").aliases(&["batch"]),
        Key::size("M"),
        Key::size("N"),
        Key::size("K"),
    ];
    const DTYPES: &'static [DType] = WIDE_FLOATS;
    const ROLES: &'static [&'static str] = &["a", "b", "out"];

    fn describe(&self) -> Problem {
        Problem::new(self.a.dtype(), of(self.sizes()))
    }

    fn operands(&Problem { dtype, ref shape }: &Problem) -> Result<Vec<OperandSpec>> {
        let [batch, m, n, k] = sizes(shape, ["B", "M", "N", "K"])?;
        Ok(vec![
            OperandSpec::input("a", dtype, &[batch, m, k]),
            OperandSpec::input("b", dtype, &[batch, n, k]),
            OperandSpec::output("out", dtype, &[batch, m, n]),
        ])
    }

    fn bind(mut bindings: Bindings<'a>) -> Result<Self> {
        Self::new(
            bindings.input("a")?,
            bindings.input("b")?,
            bindings.output("out")?,
        )
    }

    fn reference(device: &Device, operands: &Operands) -> Result<Vec<Expected>> {
        Ok(vec![super::reference::expected(device, operands)?])
    }

    fn flops(problem: &Problem) -> Result<f64> {
        Ok(2.0
            * sizes(&problem.shape, ["B", "M", "N", "K"])?
                .iter()
                .map(|&size| size as f64)
                .product::<f64>())
    }

    fn shapes(purpose: Purpose, _: DType, device: &DeviceInfo) -> Vec<Shape> {
        match purpose {
            Purpose::Bench if device.id.is_cuda() => [
                [8, 16, 4096, 4096],
                [4, 64, 4096, 4096],
                [128, 256, 512, 128],
            ]
            .map(of)
            .into(),
            Purpose::Bench => vec![of([8, 16, 512, 512])],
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
}
