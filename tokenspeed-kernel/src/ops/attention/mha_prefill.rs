//! The op `attention.mha_prefill`.

use super::{
    Heads,
    heads::{KV_HEADS, Q_HEADS},
    reference,
};
use crate::{
    Bindings, DType, Device, DeviceInfo, Error, Expected, Fill, Key, Op, OperandSpec, Operands,
    Problem, Purpose, Result, Shape, View, ViewMut,
    ops::define::{Main, WIDE_FLOATS, define_op, dims, sizes},
    shape,
};

define_op! {
    /// Causal attention within each of several sequences that are packed one after another.
    ///
    /// Offsets that do not rise from 0 to the number of tokens are an error on the CPU. A GPU then
    /// leaves the output undefined, but stays inside the tensors.
    ///
    /// ```
    /// use tokenspeed_kernel::{Device, View, ViewMut, ops::attention::{MhaPrefill, mha_prefill}};
    /// let (ones, values, mut out) = ([1.0f32; 3], [2.0f32, 4.0, 9.0], [0.0f32; 3]);
    /// let tokens = |elements| View::from_slice(elements, &[3, 1, 1]);
    /// let (offsets, out_view) = (View::from_slice(&[0, 2, 3], &[3])?, ViewMut::from_slice(&mut out, &[3, 1, 1])?);
    /// let op = MhaPrefill::new(tokens(&ones)?, tokens(&ones)?, tokens(&values)?, offsets, out_view, 2)?;
    /// mha_prefill(&Device::cpu(), op)?;
    /// assert_eq!(out, [2.0, 3.0, 9.0]);
    /// # Ok::<(), tokenspeed_kernel::Error>(())
    /// ```
    pub struct MhaPrefill {
        inputs {
            /// `q[tokens, query heads, head dim]`.
            q,
            /// `k[tokens, kv heads, head dim]`.
            k,
            /// `v`, like `k`.
            v,
            /// `cu_seqlens[batch + 1]`, of int32: where each sequence starts, then the number of tokens.
            cu_seqlens,
        }
        outputs {
            /// `out`, like `q`.
            out,
        }
        values {
            /// The heads, the scale and the window.
            heads: Heads,
            /// The length of the longest sequence, as the caller stated it.
            max_seqlen: usize,
        }
    }
    pub fn mha_prefill;
}

impl<'a> MhaPrefill<'a> {
    /// `max_seqlen` is the length of the longest sequence, which the host cannot see on a GPU.
    pub fn new(
        q: View<'a>,
        k: View<'a>,
        v: View<'a>,
        cu_seqlens: View<'a>,
        out: ViewMut<'a>,
        max_seqlen: usize,
    ) -> Result<Self> {
        let (main, [tokens, q_heads, dim]) = (
            Main("q", &q),
            dims("q", &q, ["total_q", "num_q_heads", "head_dim"])?,
        );
        let [_, kv_heads, _] = dims("k", &k, ["total_q", "num_kv_heads", "head_dim"])?;
        let [offsets] = dims("cu_seqlens", &cu_seqlens, ["batch_size + 1"])?;
        main.has_dtype(Self::DTYPES)?;
        main.expect("k", &k, q.dtype(), &[tokens, kv_heads, dim])?;
        main.expect("v", &v, q.dtype(), k.dims())?;
        main.expect("cu_seqlens", &cu_seqlens, DType::I32, &[offsets.max(2)])?;
        main.expect("out", &out, q.dtype(), q.dims())?;
        let (heads, max_seqlen) = (Heads::new(q_heads, kv_heads, dim)?, max_seqlen.min(tokens));
        check_lengths([offsets - 1, tokens, max_seqlen])?;
        Ok(Self {
            q,
            k,
            v,
            cu_seqlens,
            out,
            heads,
            max_seqlen,
        })
    }

    /// Multiplies the scores by `scale` instead of 1/√head dim.
    pub fn with_scale(self, scale: f32) -> Result<Self> {
        Ok(Self {
            heads: self.heads.with_scale(scale)?,
            ..self
        })
    }

    /// Each token attends only to the last `keys` keys, its own included.
    pub fn with_window(self, keys: usize) -> Result<Self> {
        Ok(Self {
            heads: self.heads.with_window(keys)?,
            ..self
        })
    }

    /// `out`, to write on the host.
    pub fn into_out(self) -> ViewMut<'a> {
        self.out
    }
}

fn check_lengths(lengths @ [batch, tokens, longest]: [usize; 3]) -> Result<[usize; 3]> {
    if !(longest..=batch * longest).contains(&tokens) {
        return Err(Error::invalid(format!(
            "{batch} sequences with max_seqlen={longest} cannot have total_q={tokens}"
        )));
    }
    Ok(lengths)
}

/// A generated problem's sequences, as counts of each length: the longest, then the rest spread evenly.
fn length_runs(shape: &Shape) -> Result<[(usize, usize); 3]> {
    let [batch, tokens, longest] =
        check_lengths(sizes(shape, ["batch_size", "total_q", "max_seqlen"])?)?;
    let (each, longer) = (
        (tokens - longest) / (batch - 1).max(1),
        (tokens - longest) % (batch - 1).max(1),
    );
    Ok([(1, longest), (batch - 1 - longer, each), (longer, each + 1)])
}

fn accumulate_lengths(problem: &Problem, offsets: &mut [f64]) -> Result<()> {
    let mut lengths = length_runs(&problem.shape)?
        .into_iter()
        .flat_map(|(count, len)| std::iter::repeat_n(len, count));
    let mut start = 0;
    for offset in offsets {
        *offset = start as f64;
        start += lengths.next().unwrap_or(0);
    }
    Ok(())
}

impl<'a> Op<'a> for MhaPrefill<'a> {
    const FAMILY: &'static str = "attention";
    const MODE: &'static str = "mha_prefill";
    const KEYS: &'static [Key] = &[
        Key::size("batch_size").aliases(&["batch"]),
        Key::size("total_q").aliases(&["num_tokens"]),
        Key::size("max_seqlen").default_to(|shape| {
            Some(
                shape
                    .size("total_q")
                    .ok()?
                    .div_ceil(shape.size("batch_size").ok()?),
            )
        }),
        Q_HEADS,
        KV_HEADS,
        Key::size("head_dim"),
        Key::optional_size("window"),
        Key::flag("scale"),
    ];
    const DTYPES: &'static [DType] = WIDE_FLOATS;
    const ROLES: &'static [&'static str] = &["q", "k", "v", "cu_seqlens", "out"];

    fn describe(&self) -> Problem {
        let shape = shape!(
            batch_size = self.cu_seqlens.len() - 1,
            total_q = self.q.dims()[0],
            max_seqlen = self.max_seqlen
        );
        Problem::new(self.q.dtype(), self.heads.describe(shape))
    }

    fn operands(&Problem { dtype, ref shape }: &Problem) -> Result<Vec<OperandSpec>> {
        let [batch, tokens, _] =
            check_lengths(sizes(shape, ["batch_size", "total_q", "max_seqlen"])?)?;
        let Heads { q, kv, dim, .. } = Heads::of(shape)?;
        Ok(vec![
            OperandSpec::input("q", dtype, &[tokens, q, dim]),
            OperandSpec::input("k", dtype, &[tokens, kv, dim]),
            OperandSpec::input("v", dtype, &[tokens, kv, dim]),
            OperandSpec::input("cu_seqlens", DType::I32, &[batch + 1])
                .filled(Fill::Custom(accumulate_lengths)),
            OperandSpec::output("out", dtype, &[tokens, q, dim]),
        ])
    }

    fn bind(mut bindings: Bindings<'a>) -> Result<Self> {
        let shape = &bindings.problem().shape;
        let [q, k, v, offsets] = ["q", "k", "v", "cu_seqlens"].map(|role| bindings.input(role));
        let op = Self::new(
            q?,
            k?,
            v?,
            offsets?,
            bindings.output("out")?,
            shape.size("max_seqlen")?,
        )?;
        Ok(Self {
            heads: op.heads.with_options_of(shape)?,
            ..op
        })
    }

    fn reference(device: &Device, operands: &Operands) -> Result<Vec<Expected>> {
        let (heads, offsets) = (
            Heads::of(&operands.problem().shape)?,
            operands.get("cu_seqlens")?.to_vec::<i32>()?,
        );
        let spans_of = |&[start, end]: &[i32; 2]| {
            (1..=end - start).map(move |keys| {
                [
                    start + heads.visible(keys as usize).start as i32,
                    start + keys,
                ]
            })
        };
        let spans: Vec<_> = offsets.array_windows().flat_map(spans_of).collect();
        let (rows, tensors) = (
            Vec::from_iter(0..spans.len() as i32),
            [operands.get("q")?, operands.get("k")?, operands.get("v")?],
        );
        Ok(vec![reference::expected(
            device, heads, tensors, &rows, &spans,
        )?])
    }

    /// Only the pairs of a query and a key that it sees count.
    fn flops(Problem { shape, .. }: &Problem) -> Result<f64> {
        let heads = Heads::of(shape)?;
        let pairs = |(count, len): (usize, usize)| {
            let widest = heads.visible(len).len() as f64;
            count as f64 * widest * (len as f64 - (widest - 1.0) / 2.0)
        };
        Ok(4.0 * length_runs(shape)?.map(pairs).iter().sum::<f64>() * (heads.q * heads.dim) as f64)
    }

    fn shapes(purpose: Purpose, _: DType, device: &DeviceInfo) -> Vec<Shape> {
        let of = |batch: usize, tokens: usize, [q, kv, dim]: [usize; 3]| {
            shape!(
                batch_size = batch,
                total_q = tokens,
                num_q_heads = q,
                num_kv_heads = kv,
                head_dim = dim
            )
        };
        match purpose {
            Purpose::Bench if device.id.is_cuda() => {
                [4, 1].map(|batch| of(batch, 8192, [32, 8, 128])).into()
            }
            Purpose::Bench => vec![of(2, 512, [9, 3, 64])],
            Purpose::Verify => vec![
                of(1, 1, [1, 1, 64]),
                of(2, 512, [4, 2, 128]),
                of(4, 700, [3, 1, 64]).with("max_seqlen", 391),
                of(3, 900, [2, 2, 128])
                    .with("max_seqlen", 600)
                    .with("window", 150)
                    .with("scale", true),
                of(70, 190, [2, 1, 128]).with("max_seqlen", 129),
            ],
        }
    }
}
