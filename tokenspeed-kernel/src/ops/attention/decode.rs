//! The op `attention.decode`.

use super::{
    Heads,
    heads::{check_heads, generated_scale, scale_option},
    lengths,
};
use crate::{
    DType, DeviceInfo, Error, Expected, Fill, Inputs, Key, Op, Problem, Purpose, Repetition,
    Result, Shape, View, ViewMut,
    ops::define::{MAX_SIZE, indices_in, permute, sizes},
    shape,
};

const OF_SEQUENCES: Repetition =
    Repetition::of(&["batch"]).with_indices(&[("page_table", &["pages"])]);

/// One new token per sequence attends to its keys in a paged cache, which already holds its own.
///
/// An empty sequence gives zeros. A length or a used page out of range is an error on the CPU,
/// and on a GPU makes that sequence's output NaN. Unused slots, pages and entries of the page table
/// may hold anything.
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
#[derive(Debug, Op)]
#[op(
    family = "attention",
    mode = "decode",
    dtypes(fp32, fp16, bf16),
    manual_new
)]
#[op(aliases = ["attn.decode", "attention.mha_decode_with_kvcache"])]
#[op(keys = [Key::flag("ragged").of_inputs(), Key::fixed("max_seqlen_q", 1)])]
#[op(check = check_pages(pages, pages_per_sequence, page_size, seq_len))]
#[op(check = lengths::check_longest(seq_len, longest_len))]
#[op(check = check_heads(num_q_heads, num_kv_heads, scale))]
#[op(reference = reference, flops_with = flops, bytes_with = moved_bytes, shapes_with = shapes)]
#[op(regimes = super::regimes::OF_DECODE, repetitions = &[OF_SEQUENCES])]
#[size(batch, aliases = ["batch_size"])]
#[size(seq_len, aliases = ["context_len"], bounds = ["max_seq_len", "max_seqlen_k"])]
#[size(num_q_heads, aliases = ["heads", "num_heads"])]
#[size(num_kv_heads, default = num_q_heads)]
#[size(head_dim)]
#[size(page_size, default = 64)]
#[size(pages_per_sequence, generated = lengths::bound(seq_len, longest_len, len_deviation).div_ceil(page_size))]
#[size(pages, generated = batch * pages_per_sequence.min(seq_len.div_ceil(page_size) + 1))]
pub struct Decode<'a> {
    /// `q[batch, query heads, head dim]`.
    #[input(dims = [batch, num_q_heads, head_dim], strided)]
    q: View<'a>,
    /// `k_cache[pages, page size, kv heads, head dim]`.
    #[input(dims = [pages, page_size, num_kv_heads, head_dim], strided)]
    k_cache: View<'a>,
    /// `v_cache`, like `k_cache`.
    #[input(dims = [pages, page_size, num_kv_heads, head_dim], strided)]
    v_cache: View<'a>,
    /// `page_table[batch, pages per sequence]`, of int32, uint32 or int64.
    #[input(dims = [batch, pages_per_sequence], dtype = index, strided, fill = Fill::Custom(scatter_pages))]
    page_table: View<'a>,
    /// `seq_lens[batch]`, of any of those dtypes.
    #[input(dims = [batch], dtype = index, fill = Fill::Custom(fill_lengths))]
    seq_lens: View<'a>,
    /// `out`, like `q`.
    #[output(dims = [batch, num_q_heads, head_dim], strided)]
    out: ViewMut<'a>,
    /// The mean length that the caller stated. No result may depend on it.
    #[size]
    seq_len: usize,
    /// How many of the last keys a token attends to, its own included.
    #[option]
    window: Option<usize>,
    #[option(generated = generated_scale(head_dim), manual)]
    scale: Option<f32>,
    /// The longest length, if the caller states it. It lets a capture replay an uneven batch, and
    /// no result may depend on it.
    #[option(hint)]
    longest_len: Option<usize>,
    /// The standard deviation of the lengths, likewise.
    #[option(hint)]
    len_deviation: Option<usize>,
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
        let op = Self {
            q,
            k_cache,
            v_cache,
            page_table,
            seq_lens,
            out,
            seq_len: seq_len.max(1),
            window: None,
            scale: None,
            longest_len: None,
            len_deviation: None,
        };
        op.checked()
    }

    /// Multiplies the scores by `scale` instead of 1/√head dim.
    pub fn with_scale(self, scale: f32) -> Result<Self> {
        let scale = scale_option(scale, self.heads().dim);
        Self { scale, ..self }.checked()
    }

    /// The heads, the scale and the window.
    pub fn heads(&self) -> Heads {
        let q = self.q.dims();
        Heads::new(
            [q[1], self.k_cache.dims()[2], q[2]],
            self.scale,
            self.window,
        )
    }

    /// The tokens of a page.
    pub fn page_size(&self) -> usize {
        self.k_cache.dims()[1]
    }
}

fn check_pages(
    pages: usize,
    pages_per_sequence: usize,
    page_size: usize,
    seq_len: usize,
) -> Result<()> {
    let most = pages.max(pages_per_sequence);
    if most.saturating_mul(page_size) > MAX_SIZE {
        return Err(Error::invalid(format!(
            "{most} pages of {page_size} are above the limit of {MAX_SIZE} tokens"
        )));
    }
    if seq_len > pages_per_sequence * page_size {
        return Err(Error::invalid(format!(
            "seq_len={seq_len} does not fit {pages_per_sequence} pages of {page_size}"
        )));
    }
    Ok(())
}

fn scatter_pages(problem: &Problem, table: &mut [f64]) -> Result<()> {
    let shape = &problem.shape;
    let [batch, mean, page_size] = sizes(shape, ["batch", "seq_len", "page_size"])?;
    let width = table.len() / batch;
    if width == mean.div_ceil(page_size) {
        permute(table);
        return Ok(());
    }

    // An uneven batch has fewer pages than its table has entries. The unused ones name page 0.
    let lengths = lengths::of_shape(shape)?;
    // A regime may have narrowed the table, which it then fills itself.
    let used = Vec::from_iter(lengths.iter().map(|len| len.div_ceil(page_size).min(width)));
    let mut pages = table[..used.iter().sum()].to_vec();
    permute(&mut pages);
    table.fill(0.0);
    for (row, count) in table.chunks_exact_mut(width).zip(used) {
        row[..count].copy_from_slice(&pages.split_off(pages.len() - count));
    }
    Ok(())
}

fn fill_lengths(problem: &Problem, values: &mut [f64]) -> Result<()> {
    for (value, len) in values.iter_mut().zip(lengths::of_shape(&problem.shape)?) {
        *value = len as f64;
    }
    Ok(())
}

fn reference(inputs: &Inputs<'_>) -> Result<Vec<Expected>> {
    let heads = Heads::of_inputs(inputs)?;
    let page_size = inputs.size("page_size")?;
    let table = indices_in(inputs.get("page_table")?)?;
    let lens = indices_in(inputs.get("seq_lens")?)?;
    let mut slots = Vec::new();
    let mut spans = Vec::new();
    for (pages, &len) in table.chunks(table.len() / lens.len()).zip(&lens) {
        let slot_of =
            |key: usize| pages[key / page_size] * page_size as i32 + (key % page_size) as i32;
        let first = slots.len() as i32;
        slots.extend(heads.visible(len as usize).map(slot_of));
        spans.push([first, slots.len() as i32]);
    }
    let tensors = [
        inputs.get("q")?,
        inputs.get("k_cache")?,
        inputs.get("v_cache")?,
    ];
    let out = super::reference::expected(inputs.device(), heads, tensors, &slots, &spans)?;
    Ok(vec![out])
}

fn visible_keys(shape: &Shape) -> Result<f64> {
    let [batch, len] = sizes(shape, ["batch", "seq_len"])?;
    let heads = Heads::of_shape(shape)?;
    let keys = |len| heads.visible(len).len() as f64;
    Ok(if lengths::are_even(shape) {
        batch as f64 * keys(len)
    } else {
        lengths::of_shape(shape)?.into_iter().map(keys).sum()
    })
}

fn flops(Problem { shape, .. }: &Problem) -> Result<f64> {
    let heads = Heads::of_shape(shape)?;
    Ok(4.0 * visible_keys(shape)? * (heads.q * heads.dim) as f64)
}

/// Only the keys that are seen count.
fn moved_bytes(Problem { dtype, shape }: &Problem) -> Result<f64> {
    let heads = Heads::of_shape(shape)?;
    let queries = (shape.size("batch")? * heads.q) as f64;
    let keys = visible_keys(shape)? * heads.kv as f64;
    // Each query has its output, and each key its value.
    Ok(2.0 * (queries + keys) * (heads.dim * dtype.size()) as f64)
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
        Purpose::Bench if device.id.is_cuda() => vec![
            llama((1, 1024)),
            llama((1, 32768)),
            llama((8, 4096)),
            llama((64, 2048)),
            llama((64, 2048)).with("len_deviation", 2048),
            llama((64, 1008)).with("longest_len", 32256),
        ],
        Purpose::Bench => vec![llama((4, 512))],
        Purpose::Large => vec![of(3, 1000, [8, 8, 128])],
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
            of(9, 200, [4, 2, 256])
                .with("longest_len", 1100)
                .with("len_deviation", 340)
                .with("page_size", 16),
        ],
    }
}
