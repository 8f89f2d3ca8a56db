//! The op `attention.decode`.

use super::{
    Heads, cost,
    generated::{
        Attention, DEFAULT_PAGE_SIZE, GENERATED_SINKS, Paged, check_pages, fill_lengths, pool_size,
        scatter_pages,
    },
    heads::{GENERATED_LOGIT_CAP, check_groups, check_scores, generated_scale, scale_option},
    lengths::{self, Stated},
    reference::paged_reference,
    regimes,
    runs::Runs,
};
use crate::{
    DType, DeviceInfo, Error, Fill, Key, Op, Purpose, Repetition, Result, Shape, View, ViewMut,
    ops::{
        define::MAX_SIZE,
        kv_cache::{GENERATED_K_SCALE, GENERATED_V_SCALE, cache_dtype, check_cache_scales},
    },
    shape,
};

const OF_SEQUENCES: Repetition =
    Repetition::of(&["batch"]).with_indices(&[("page_table", &["pages"])]);

/// One new token per sequence attends to its keys in a paged cache, which already holds its own.
/// [`Decode::speculative`] takes several. The [module's rules](super) apply.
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
#[op(keys = [Key::flag("ragged").of_inputs()], may_be_zero(batch))]
#[op(check = check_pages(pages, pages_per_sequence, page_size))]
#[op(check = check_room(pages_per_sequence, page_size, seq_len))]
#[op(check = check_tokens(batch, max_seqlen_q))]
#[op(check = lengths::check_longest(seq_len, longest_len))]
#[op(check = check_groups(num_q_heads, num_kv_heads), check = check_scores(scale, logit_cap))]
#[op(check = check_cache_scales(fp8_cache, k_scale, v_scale))]
#[op(reference = paged_reference::<Decode>, shapes_with = shapes)]
#[op(flops_with = cost::flops::<Decode>, bytes_with = cost::moved_bytes::<Decode>)]
#[op(regimes = &regimes::paged::<Decode>(), repetitions = &[OF_SEQUENCES])]
#[size(batch, aliases = ["batch_size"])]
#[size(seq_len, aliases = ["context_len"], bounds = ["max_seq_len", "max_seqlen_k"])]
#[size(num_q_heads, aliases = ["heads", "num_heads"])]
#[size(num_kv_heads, default = num_q_heads)]
#[size(head_dim)]
#[size(page_size, default = DEFAULT_PAGE_SIZE)]
#[size(pages_per_sequence, generated = lengths::bound(seq_len, longest_len, len_deviation).div_ceil(page_size))]
#[size(pages, generated = pool_size(batch, seq_len, page_size, pages_per_sequence))]
pub struct Decode<'a> {
    /// `q[batch · queries per sequence, query heads, head dim]`.
    #[input(dims = [tokens(batch, max_seqlen_q), num_q_heads, head_dim], strided)]
    q: View<'a>,
    /// `k_cache[pages, page size, kv heads, head dim]`, of `q`'s dtype or of fp8.
    #[input(dims = [pages, page_size, num_kv_heads, head_dim], dtype = cache_dtype(dtype, fp8_cache), strided)]
    k_cache: View<'a>,
    /// `v_cache`, like `k_cache`.
    #[input(dims = [pages, page_size, num_kv_heads, head_dim], dtype = cache_dtype(dtype, fp8_cache), strided)]
    v_cache: View<'a>,
    /// `page_table[batch, pages per sequence]`, of int32, uint32 or int64.
    #[input(dims = [batch, pages_per_sequence], dtype = index, strided, fill = Fill::Custom(scatter_pages::<Decode>))]
    page_table: View<'a>,
    /// `seq_lens[batch]`, of any of those dtypes.
    #[input(dims = [batch], dtype = index, fill = Fill::Custom(fill_lengths::<Decode>))]
    seq_lens: View<'a>,
    /// `out`, like `q`.
    #[output(dims = [tokens(batch, max_seqlen_q), num_q_heads, head_dim], strided)]
    out: ViewMut<'a>,
    /// The mean length that the caller stated. No result may depend on it.
    #[size]
    seq_len: usize,
    /// How many of the last keys a token attends to, its own included.
    #[option]
    window: Option<usize>,
    #[option(generated = Some(generated_scale(head_dim)), manual)]
    scale: Option<f32>,
    /// The longest length, if the caller states it. It lets a capture replay an uneven batch, and
    /// no result may depend on it.
    #[option(hint)]
    longest_len: Option<usize>,
    /// The standard deviation of the lengths, likewise.
    #[option(hint)]
    len_deviation: Option<usize>,
    #[option(default = 1, manual)]
    max_seqlen_q: usize,
    /// The bound that a tanh keeps the scores within.
    #[option(generated = GENERATED_LOGIT_CAP)]
    logit_cap: Option<f32>,
    /// `sinks[query heads]`, of fp32.
    #[input(dims = [num_q_heads], dtype = fp32, fill = GENERATED_SINKS)]
    sinks: Option<View<'a>>,
    /// `lse[rows of q, query heads]`, of fp32.
    #[output(dims = [tokens(batch, max_seqlen_q), num_q_heads], dtype = fp32, strided)]
    lse: Option<ViewMut<'a>>,
    #[option(manual)]
    fp8_cache: bool,
    /// What the keys of an fp8 cache are multiplied by.
    #[option(default = 1.0, generated = GENERATED_K_SCALE)]
    k_scale: f32,
    /// What its values are multiplied by.
    #[option(default = 1.0, generated = GENERATED_V_SCALE)]
    v_scale: f32,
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
        Self::unchecked(q, k_cache, v_cache, page_table, seq_lens, out, seq_len).checked()
    }

    /// Each sequence has an equal share of the rows of `q`, as when drafted tokens are verified.
    /// They attend causally, and `seq_lens` counts them all.
    ///
    /// ```
    /// use tokenspeed_kernel::{Device, View, ViewMut, ops::attention::{Decode, decode}};
    /// let cache = |elements| View::from_slice(elements, &[1, 3, 1, 1]);
    /// let mut out = [0.0f32; 2];
    /// // The last two of one sequence's three tokens are drafts.
    /// let op = Decode::speculative(
    ///     View::from_slice(&[5.0f32; 2], &[2, 1, 1])?,
    ///     cache(&[1.0f32; 3])?,
    ///     cache(&[2.0f32, 4.0, 9.0])?,
    ///     View::from_slice(&[0], &[1, 1])?,
    ///     View::from_slice(&[3], &[1])?,
    ///     ViewMut::from_slice(&mut out, &[2, 1, 1])?,
    ///     3,
    /// )?;
    /// decode(&Device::cpu(), op)?;
    /// assert_eq!(out, [3.0, 5.0]);
    /// # Ok::<(), tokenspeed_kernel::Error>(())
    /// ```
    pub fn speculative(
        q: View<'a>,
        k_cache: View<'a>,
        v_cache: View<'a>,
        page_table: View<'a>,
        seq_lens: View<'a>,
        out: ViewMut<'a>,
        seq_len: usize,
    ) -> Result<Self> {
        let rows = q.dims().first().copied().unwrap_or(0);
        let op = Self {
            max_seqlen_q: rows.checked_div(seq_lens.len()).unwrap_or(0).max(1),
            ..Self::unchecked(q, k_cache, v_cache, page_table, seq_lens, out, seq_len)
        };
        op.checked()
    }

    fn unchecked(
        q: View<'a>,
        k_cache: View<'a>,
        v_cache: View<'a>,
        page_table: View<'a>,
        seq_lens: View<'a>,
        out: ViewMut<'a>,
        seq_len: usize,
    ) -> Self {
        Self {
            fp8_cache: k_cache.dtype() == DType::F8E4M3,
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
            max_seqlen_q: 1,
            logit_cap: None,
            sinks: None,
            lse: None,
            k_scale: 1.0,
            v_scale: 1.0,
        }
    }

    /// Multiplies the scores by `scale` instead of 1/√head dim.
    pub fn with_scale(self, scale: f32) -> Result<Self> {
        let scale = scale_option(scale, self.heads().dim);
        Self { scale, ..self }.checked()
    }

    /// The heads, and how they weigh the keys.
    pub fn heads(&self) -> Heads {
        let q = self.q.dims();
        let heads = Heads {
            window: self.window,
            ..Heads::plain([q[1], self.k_cache.dims()[2], q[2]])
        };
        heads.scored_by(self.scale, self.logit_cap)
    }

    /// The tokens of a page.
    pub fn page_size(&self) -> usize {
        self.k_cache.dims()[1]
    }

    /// The queries of each sequence.
    pub fn max_seqlen_q(&self) -> usize {
        self.max_seqlen_q
    }

    /// `out`, to write on the host. A kernel that supports `lse` uses [`Self::into_outputs`].
    pub fn into_out(self) -> ViewMut<'a> {
        self.out
    }
}

impl Attention for Decode<'_> {
    const KEYS: &'static str = "k_cache";
    const VALUES: &'static str = "v_cache";

    fn heads_of(shape: &Shape) -> Result<Heads> {
        Heads::of_mha_shape(shape)
    }

    fn queries_of(shape: &Shape) -> Result<Runs> {
        let queries = shape.size("max_seqlen_q").unwrap_or(1);
        Ok(Runs::even(shape.size("batch")?, queries))
    }

    fn keys_of(shape: &Shape) -> Result<Runs> {
        Self::stated_of(shape)?.lengths()
    }
}

impl Paged for Decode<'_> {
    const LENGTHS: &'static str = "seq_lens";

    fn stated_of(shape: &Shape) -> Result<Stated> {
        Stated::by_mean(shape)
    }
}

fn tokens(batch: usize, queries_per_sequence: usize) -> usize {
    batch.saturating_mul(queries_per_sequence)
}

fn check_tokens(batch: usize, queries_per_sequence: usize) -> Result<()> {
    if tokens(batch, queries_per_sequence) > MAX_SIZE {
        return Err(Error::invalid(format!(
            "{batch} sequences with max_seqlen_q={queries_per_sequence} are above the limit of {MAX_SIZE} tokens"
        )));
    }
    Ok(())
}

fn check_room(pages_per_sequence: usize, page_size: usize, seq_len: usize) -> Result<()> {
    if seq_len > pages_per_sequence * page_size {
        return Err(Error::invalid(format!(
            "seq_len={seq_len} does not fit {pages_per_sequence} pages of {page_size}"
        )));
    }
    Ok(())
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
            of(5, 260, [8, 2, 128])
                .with("ragged", true)
                .with("max_seqlen_q", 4)
                .with("window", 70)
                .with("page_size", 16),
            of(4, 200, [16, 2, 64])
                .with("ragged", true)
                .with("sinks", true)
                .with("lse", true),
            of(2, 150, [4, 2, 128]).with("logit_cap", true),
            of(3, 330, [8, 2, 128])
                .with("fp8_cache", true)
                .with("k_scale", true)
                .with("v_scale", true),
        ],
    }
}
