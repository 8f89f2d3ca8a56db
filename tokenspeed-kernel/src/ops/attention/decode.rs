//! The op `attention.decode`.

use super::{
    Heads,
    heads::{KV_HEADS, Q_HEADS},
    reference,
};
use crate::{
    Bindings, Cost, DType, Device, DeviceInfo, Error, Expected, Fill, Key, Op, OperandSpec,
    Operands, Problem, Purpose, Result, Shape, View, ViewMut,
    ops::define::{MAX_SIZE, Main, WIDE_FLOATS, define_op, dims, permute, sizes},
    shape,
};

define_op! {
    /// One new token per sequence attends to its keys in a paged cache, which already holds its own.
    ///
    /// An empty sequence gives zeros. A length or a used page out of range is an error on the CPU,
    /// and on a GPU makes that sequence's output NaN. Unused pages and slots may hold anything.
    ///
    /// ```
    /// use tokenspeed_kernel::{Device, View, ViewMut, ops::attention::{Decode, decode}};
    /// let (keys, values, mut out) = ([1.0f32, 1.0], [2.0f32, 4.0], [0.0f32]);
    /// let cache = |elements| View::from_slice(elements, &[2, 1, 1, 1]);
    /// let (q, page_table) = (View::from_slice(&[5.0f32], &[1, 1, 1])?, View::from_slice(&[1, 0], &[1, 2])?);
    /// let (lens, out_view) = (View::from_slice(&[2], &[1])?, ViewMut::from_slice(&mut out, &[1, 1, 1])?);
    /// decode(&Device::cpu(), Decode::new(q, cache(&keys)?, cache(&values)?, page_table, lens, out_view, 2)?)?;
    /// assert_eq!(out, [3.0]);
    /// # Ok::<(), tokenspeed_kernel::Error>(())
    /// ```
    pub struct Decode {
        inputs {
            /// `q[batch, query heads, head dim]`.
            q,
            /// `k_cache[pages, page size, kv heads, head dim]`.
            k_cache,
            /// `v_cache`, like `k_cache`.
            v_cache,
            /// `page_table[batch, pages per sequence]`, of int32.
            page_table,
            /// `seq_lens[batch]`, of int32.
            seq_lens,
        }
        outputs {
            /// `out`, like `q`.
            out,
        }
        values {
            /// The heads, the scale and the window.
            heads: Heads,
            /// The mean length that the caller stated. No result may depend on it.
            seq_len: usize,
        }
    }
    pub fn decode;
}

impl<'a> Decode<'a> {
    /// `seq_len` is the mean of `seq_lens`, which the host cannot see on a GPU. It is what profiles
    /// and captures record; no result depends on it.
    pub fn new(
        q: View<'a>,
        k_cache: View<'a>,
        v_cache: View<'a>,
        page_table: View<'a>,
        seq_lens: View<'a>,
        out: ViewMut<'a>,
        seq_len: usize,
    ) -> Result<Self> {
        let (main, [batch, q_heads, dim]) = (
            Main("q", &q),
            dims("q", &q, ["batch", "num_q_heads", "head_dim"])?,
        );
        let [pages, page_size, kv_heads, _] = dims(
            "k_cache",
            &k_cache,
            ["pages", "page_size", "num_kv_heads", "head_dim"],
        )?;
        let [_, width] = dims("page_table", &page_table, ["batch", "pages per sequence"])?;
        main.has_dtype(Self::DTYPES)?;
        main.expect(
            "k_cache",
            &k_cache,
            q.dtype(),
            &[pages, page_size, kv_heads, dim],
        )?;
        main.expect("v_cache", &v_cache, q.dtype(), k_cache.dims())?;
        main.expect("page_table", &page_table, DType::I32, &[batch, width])?;
        main.expect("seq_lens", &seq_lens, DType::I32, &[batch])?;
        main.expect("out", &out, q.dtype(), q.dims())?;
        check_slots(pages.max(width), page_size)?;
        if seq_len > width * page_size {
            return Err(Error::invalid(format!(
                "seq_len={seq_len} does not fit {width} pages of {page_size}"
            )));
        }
        let heads = Heads::new(q_heads, kv_heads, dim)?;
        Ok(Self {
            q,
            k_cache,
            v_cache,
            page_table,
            seq_lens,
            out,
            heads,
            seq_len: seq_len.max(1),
        })
    }

    /// Multiplies the scores by `scale` instead of 1/√head dim.
    pub fn with_scale(self, scale: f32) -> Result<Self> {
        Ok(Self {
            heads: self.heads.with_scale(scale)?,
            ..self
        })
    }

    /// Attends only to the last `keys` keys, the token's own included.
    pub fn with_window(self, keys: usize) -> Result<Self> {
        Ok(Self {
            heads: self.heads.with_window(keys)?,
            ..self
        })
    }

    /// The tokens of a page.
    pub fn page_size(&self) -> usize {
        self.k_cache.dims()[1]
    }

    /// `out`, to write on the host.
    pub fn into_out(self) -> ViewMut<'a> {
        self.out
    }
}

fn check_slots(pages: usize, page_size: usize) -> Result<()> {
    match pages.saturating_mul(page_size) {
        ..=MAX_SIZE => Ok(()),
        _ => Err(Error::invalid(format!(
            "{pages} pages of {page_size} are above the limit of {MAX_SIZE} tokens"
        ))),
    }
}

/// The lengths of a generated problem. Ragged ones start with a full and an empty sequence.
fn lengths(shape: &Shape) -> Result<impl Iterator<Item = usize>> {
    let ([batch, len], is_ragged) = (sizes(shape, ["batch", "seq_len"])?, shape.flag("ragged"));
    Ok((0..batch).map(move |sequence| match sequence {
        1 if is_ragged => 0,
        2.. if is_ragged => sequence * 2_654_435_761 % (len + 1),
        _ => len,
    }))
}

fn visible_keys(shape: &Shape) -> Result<f64> {
    let ([batch, len], heads) = (sizes(shape, ["batch", "seq_len"])?, Heads::of(shape)?);
    let keys = |len| heads.visible(len).len() as f64;
    Ok(if shape.flag("ragged") {
        lengths(shape)?.map(keys).sum()
    } else {
        batch as f64 * keys(len)
    })
}

impl<'a> Op<'a> for Decode<'a> {
    const FAMILY: &'static str = "attention";
    const MODE: &'static str = "decode";
    const ALIASES: &'static [&'static str] = &["attn.decode", "attention.mha_decode_with_kvcache"];
    const KEYS: &'static [Key] = &[
        Key::size("batch").aliases(&["batch_size"]),
        Key::size("seq_len")
            .aliases(&["context_len"])
            .bounds(&["max_seq_len", "max_seqlen_k"]),
        Q_HEADS,
        KV_HEADS,
        Key::size("head_dim"),
        Key::size("page_size").default_to(|_| Some(64)),
        Key::optional_size("window"),
        Key::flag("scale"),
        Key::flag("ragged").of_inputs(),
        Key::fixed("max_seqlen_q", 1),
    ];
    const DTYPES: &'static [DType] = WIDE_FLOATS;
    const ROLES: &'static [&'static str] =
        &["q", "k_cache", "v_cache", "page_table", "seq_lens", "out"];

    fn describe(&self) -> Problem {
        let shape = shape!(
            batch = self.seq_lens.len(),
            seq_len = self.seq_len,
            page_size = self.page_size()
        );
        Problem::new(self.q.dtype(), self.heads.describe(shape))
    }

    fn operands(&Problem { dtype, ref shape }: &Problem) -> Result<Vec<OperandSpec>> {
        let ([batch, len, page_size], heads) = (
            sizes(shape, ["batch", "seq_len", "page_size"])?,
            Heads::of(shape)?,
        );
        let (width, queries) = (len.div_ceil(page_size), [batch, heads.q, heads.dim]);
        check_slots(batch * width, page_size)?;
        let cache = [batch * width, page_size, heads.kv, heads.dim];
        let scattered = Fill::Custom(|_, pages| {
            permute(pages);
            Ok(())
        });
        let lens = Fill::Custom(|problem, lens| {
            lens.iter_mut()
                .zip(lengths(&problem.shape)?)
                .for_each(|(value, len)| *value = len as f64);
            Ok(())
        });
        Ok(vec![
            OperandSpec::input("q", dtype, &queries),
            OperandSpec::input("k_cache", dtype, &cache),
            OperandSpec::input("v_cache", dtype, &cache),
            OperandSpec::input("page_table", DType::I32, &[batch, width]).filled(scattered),
            OperandSpec::input("seq_lens", DType::I32, &[batch]).filled(lens),
            OperandSpec::output("out", dtype, &queries),
        ])
    }

    fn bind(mut bindings: Bindings<'a>) -> Result<Self> {
        let shape = &bindings.problem().shape;
        let [q, k, v, table, lens] =
            ["q", "k_cache", "v_cache", "page_table", "seq_lens"].map(|role| bindings.input(role));
        let op = Self::new(
            q?,
            k?,
            v?,
            table?,
            lens?,
            bindings.output("out")?,
            shape.size("seq_len")?,
        )?;
        Ok(Self {
            heads: op.heads.with_options_of(shape)?,
            ..op
        })
    }

    fn reference(device: &Device, operands: &Operands) -> Result<Vec<Expected>> {
        let (shape, table) = (
            &operands.problem().shape,
            operands.get("page_table")?.to_vec::<i32>()?,
        );
        let (heads, page_size, lens) = (
            Heads::of(shape)?,
            shape.size("page_size")?,
            operands.get("seq_lens")?.to_vec::<i32>()?,
        );
        let (mut rows, mut spans) = (Vec::new(), Vec::new());
        for (pages, &len) in table.chunks(table.len() / lens.len()).zip(&lens) {
            let first = rows.len() as i32;
            rows.extend(
                heads.visible(len as usize).map(|key| {
                    pages[key / page_size] * page_size as i32 + (key % page_size) as i32
                }),
            );
            spans.push([first, rows.len() as i32]);
        }
        let tensors = [
            operands.get("q")?,
            operands.get("k_cache")?,
            operands.get("v_cache")?,
        ];
        Ok(vec![reference::expected(
            device, heads, tensors, &rows, &spans,
        )?])
    }

    fn flops(Problem { shape, .. }: &Problem) -> Result<f64> {
        let heads = Heads::of(shape)?;
        Ok(4.0 * visible_keys(shape)? * (heads.q * heads.dim) as f64)
    }

    /// Only the keys that are seen count.
    fn cost(problem @ Problem { dtype, shape }: &Problem) -> Result<Cost> {
        let heads = Heads::of(shape)?;
        let head_rows =
            (shape.size("batch")? * heads.q) as f64 + visible_keys(shape)? * heads.kv as f64;
        Ok(Cost::new(
            Self::flops(problem)?,
            2.0 * head_rows * (heads.dim * dtype.size()) as f64,
        ))
    }

    fn shapes(purpose: Purpose, _: DType, device: &DeviceInfo) -> Vec<Shape> {
        let of = |batch: usize, len: usize, [q, kv, dim]: [usize; 3]| {
            shape!(
                batch = batch,
                seq_len = len,
                num_q_heads = q,
                num_kv_heads = kv,
                head_dim = dim
            )
        };
        let llama = |(batch, len)| of(batch, len, [32, 8, 128]);
        match purpose {
            Purpose::Bench if device.id.is_cuda() => [(1, 1024), (1, 32768), (8, 4096), (64, 2048)]
                .map(llama)
                .into(),
            Purpose::Bench => vec![llama((4, 512))],
            Purpose::Verify => vec![
                of(1, 1, [1, 1, 64]),
                llama((1, 3000)),
                of(7, 300, [9, 3, 64])
                    .with("ragged", true)
                    .with("page_size", 5),
                of(5, 700, [40, 2, 128])
                    .with("ragged", true)
                    .with("window", 130)
                    .with("scale", true),
                of(150, 70, [2, 2, 64])
                    .with("ragged", true)
                    .with("page_size", 1),
            ],
        }
    }
}
