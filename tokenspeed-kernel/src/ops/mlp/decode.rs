//! The op `mlp.decode`.

use crate::{
    Bindings, DType, Device, DeviceInfo, Error, Expected, Fill, Key, Op, OperandSpec, Operands,
    Problem, Purpose, Result, Shape, View, ViewMut,
    ops::define::{GENERATED_EPS, Main, check_eps, define_op, dims, sizes},
    shape,
};

const MAX_TOKENS: usize = 8;

define_op! {
    /// A stack of Llama MLP blocks for up to 8 tokens. Each block adds `down · (silu(gate · n) × (up · n))`
    /// to `x`, where `n` is the rmsnorm of `x`. A kernel may round to bf16 between any two of those steps.
    ///
    /// ```
    /// use tokenspeed_kernel::{DType, Device, Tensor, ops::mlp::{Decode, decode}};
    /// let zeros = |dims: &[usize]| Tensor::zeros(&Device::cpu(), DType::BF16, dims);
    /// let (x, mut out, norms) = (zeros(&[1, 64])?, zeros(&[1, 64])?, zeros(&[2, 64])?);
    /// let (gate_up, down) = (zeros(&[2, 256, 64])?, zeros(&[2, 64, 128])?);
    /// decode(&Device::cpu(), Decode::new(x.view(), norms.view(), gate_up.view(), down.view(), out.view_mut(), 1e-5)?)?;
    /// # Ok::<(), tokenspeed_kernel::Error>(())
    /// ```
    pub struct Decode {
        inputs {
            /// `x[M, hidden]`.
            x,
            /// `norm_weights[blocks, hidden]`.
            norm_weights,
            /// `gate_up[blocks, 2 · intermediate, hidden]`: the rows of gate, then those of up.
            gate_up,
            /// `down[blocks, hidden, intermediate]`.
            down,
        }
        outputs {
            /// `out[M, hidden]`: `x` after the last block.
            out,
        }
        values {
            /// What each rmsnorm adds to the mean square.
            eps: f32,
        }
    }
    pub fn decode;
}

fn check_tokens(tokens: usize) -> Result<()> {
    if tokens > MAX_TOKENS {
        Err(Error::invalid(format!(
            "M={tokens} is above the limit of {MAX_TOKENS}"
        )))
    } else {
        Ok(())
    }
}

impl<'a> Decode<'a> {
    /// All tensors are bf16.
    pub fn new(
        x: View<'a>,
        norm_weights: View<'a>,
        gate_up: View<'a>,
        down: View<'a>,
        out: ViewMut<'a>,
        eps: f32,
    ) -> Result<Self> {
        let (main, [tokens, hidden]) = (Main("x", &x), dims("x", &x, ["M", "hidden"])?);
        let [blocks, _, inner] = dims("down", &down, ["blocks", "hidden", "intermediate"])?;
        main.has_dtype(Self::DTYPES)?;
        main.expect("norm_weights", &norm_weights, x.dtype(), &[blocks, hidden])?;
        main.expect("gate_up", &gate_up, x.dtype(), &[blocks, 2 * inner, hidden])?;
        main.expect("down", &down, x.dtype(), &[blocks, hidden, inner])?;
        main.expect("out", &out, x.dtype(), x.dims())?;
        check_tokens(tokens).and(check_eps(eps))?;
        Ok(Self {
            x,
            norm_weights,
            gate_up,
            down,
            out,
            eps,
        })
    }

    /// M, hidden, intermediate and blocks.
    pub fn sizes(&self) -> [usize; 4] {
        [
            self.x.dims()[0],
            self.x.dims()[1],
            self.down.dims()[2],
            self.down.dims()[0],
        ]
    }

    /// `out`, to write on the host.
    pub fn into_out(self) -> ViewMut<'a> {
        self.out
    }
}

fn of([tokens, hidden, inner, blocks]: [usize; 4]) -> Shape {
    shape!(
        M = tokens,
        hidden = hidden,
        intermediate = inner,
        blocks = blocks
    )
}

pub(super) fn geometry(shape: &Shape) -> Result<[usize; 4]> {
    sizes(shape, ["M", "hidden", "intermediate", "blocks"])
}

impl<'a> Op<'a> for Decode<'a> {
    const FAMILY: &'static str = "mlp";
    const MODE: &'static str = "decode";
    const KEYS: &'static [Key] = &[
        Key::size("M").aliases(&["num_tokens"]),
        Key::size("hidden").aliases(&["hidden_size"]),
        Key::size("intermediate").aliases(&["intermediate_size"]),
        Key::size("blocks"),
    ];
    const DTYPES: &'static [DType] = &[DType::BF16];
    const ROLES: &'static [&'static str] = &["x", "norm_weights", "gate_up", "down", "out"];

    fn describe(&self) -> Problem {
        Problem::new(self.x.dtype(), of(self.sizes()))
    }

    fn operands(&Problem { dtype, ref shape }: &Problem) -> Result<Vec<OperandSpec>> {
        let [tokens, hidden, inner, blocks] = geometry(shape)?;
        check_tokens(tokens)?;
        // A product then keeps the size of its input.
        let matrices = |role, rows, columns: usize| {
            let limit = (3.0 / columns as f64).sqrt();
            OperandSpec::input(role, dtype, &[blocks, rows, columns])
                .filled(Fill::Uniform(-limit, limit))
        };
        Ok(vec![
            OperandSpec::input("x", dtype, &[tokens, hidden]),
            OperandSpec::input("norm_weights", dtype, &[blocks, hidden]),
            matrices("gate_up", 2 * inner, hidden),
            matrices("down", hidden, inner),
            OperandSpec::output("out", dtype, &[tokens, hidden]),
        ])
    }

    fn bind(mut bindings: Bindings<'a>) -> Result<Self> {
        let [x, norm_weights, gate_up, down] =
            ["x", "norm_weights", "gate_up", "down"].map(|role| bindings.input(role));
        Self::new(
            x?,
            norm_weights?,
            gate_up?,
            down?,
            bindings.output("out")?,
            GENERATED_EPS,
        )
    }

    fn reference(_: &Device, operands: &Operands) -> Result<Vec<Expected>> {
        Ok(vec![super::reference::expected(operands)?])
    }

    fn flops(problem: &Problem) -> Result<f64> {
        Ok(6.0
            * geometry(&problem.shape)?
                .iter()
                .map(|&size| size as f64)
                .product::<f64>())
    }

    fn shapes(purpose: Purpose, _: DType, device: &DeviceInfo) -> Vec<Shape> {
        match purpose {
            Purpose::Bench if device.id.is_cuda() => vec![of([1, 2048, 8192, 16])],
            Purpose::Bench => vec![of([1, 576, 1536, 8])],
            Purpose::Verify => [
                [1, 64, 64, 1],
                [3, 96, 160, 5],
                [8, 576, 1536, 2],
                [2, 2112, 4160, 1],
            ]
            .map(of)
            .into(),
        }
    }
}
