//! The op `attention.mha_extend_with_kvcache`.

use super::{
    Heads, cost,
    generated::{
        Attention, DEFAULT_PAGE_SIZE, GENERATED_SINKS, Paged, check_pages, fill_lengths,
        fill_query_offsets, pool_size, scatter_pages,
    },
    heads::{GENERATED_LOGIT_CAP, check_groups, check_scores, generated_scale, scale_option},
    lengths::{self, Stated},
    reference::paged_reference,
    regimes,
    runs::{Runs, check_packing},
};
use crate::{
    DType, DeviceInfo, Error, Fill, Key, Op, Purpose, Repetition, Result, Shape, View, ViewMut,
    ops::{
        define::sizes,
        kv_cache::{GENERATED_K_SCALE, GENERATED_V_SCALE, cache_dtype, check_cache_scales},
    },
    shape,
};

const OF_SEQUENCES: Repetition = Repetition::of(&["batch_size", "total_q"])
    .with_indices(&[("cu_seqlens_q", &["total_q"]), ("page_table", &["pages"])]);

/// Chunked prefill: each sequence's new tokens attend to its keys in a paged cache, which already
/// holds their own. It is causal only with `is_causal`. The [module's rules](super) apply.
///
/// A sequence may have no queries. Unused slots, pages and entries of the page table may hold
/// anything. An offset, a length or a used page out of range is an error on the CPU.
///
/// ```
/// use tokenspeed_kernel::{Device, View, ViewMut, ops::attention::{MhaExtend, mha_extend_with_kvcache}};
/// let cache = |elements| View::from_slice(elements, &[1, 3, 1, 1]);
/// let mut out = [0.0f32; 2];
/// // Two new tokens follow one that was cached before.
/// let op = MhaExtend::new(
///     View::from_slice(&[5.0f32; 2], &[2, 1, 1])?,
///     View::from_slice(&[0, 2], &[2])?,
///     cache(&[1.0f32; 3])?,
///     cache(&[2.0f32, 4.0, 9.0])?,
///     View::from_slice(&[0], &[1, 1])?,
///     View::from_slice(&[3], &[1])?,
///     ViewMut::from_slice(&mut out, &[2, 1, 1])?,
///     2,
///     3,
/// )?;
/// mha_extend_with_kvcache(&Device::cpu(), op.with_is_causal(true)?)?;
/// assert_eq!(out, [3.0, 5.0]);
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
#[derive(Debug, Op)]
#[op(
    family = "attention",
    mode = "mha_extend_with_kvcache",
    dtypes(fp32, fp16, bf16),
    manual_new
)]
#[op(keys = [Key::flag("ragged").of_inputs()])]
#[op(check = check_pages(pages, pages_per_sequence, page_size))]
#[op(check = check_queries(batch_size, total_q, max_seqlen_q, max_seqlen_k))]
#[op(check = lengths::check_hints(max_seqlen_k, seq_len, longest_len, len_deviation))]
#[op(check = check_groups(num_q_heads, num_kv_heads), check = check_scores(scale, logit_cap))]
#[op(check = check_cache_scales(fp8_cache, k_scale, v_scale))]
#[op(reference = paged_reference::<MhaExtend>, shapes_with = shapes)]
#[op(flops_with = cost::flops::<MhaExtend>, bytes_with = cost::moved_bytes::<MhaExtend>)]
#[op(regimes = &regimes::paged::<MhaExtend>(), repetitions = &[OF_SEQUENCES])]
#[size(batch_size, aliases = ["batch"])]
#[size(total_q, aliases = ["num_tokens"])]
#[size(max_seqlen_q, default = total_q.div_ceil(batch_size))]
#[size(max_seqlen_k)]
#[size(num_q_heads, aliases = ["heads", "num_heads"])]
#[size(num_kv_heads, default = num_q_heads)]
#[size(head_dim)]
#[size(page_size, default = DEFAULT_PAGE_SIZE)]
#[size(pages_per_sequence, generated = max_seqlen_k.div_ceil(page_size))]
// A sequence whose drawn length is below its queries gets more keys.
#[size(pages, generated = pool_size(
    batch_size,
    seq_len.unwrap_or(max_seqlen_k).saturating_add(total_q.div_ceil(batch_size)),
    page_size,
    pages_per_sequence,
))]
pub struct MhaExtend<'a> {
    /// `q[tokens, query heads, head dim]`: the sequences' new tokens, one sequence after another.
    #[input(dims = [total_q, num_q_heads, head_dim], strided)]
    q: View<'a>,
    /// `cu_seqlens_q[batch + 1]`, of int32, uint32 or int64: where each sequence starts in `q`,
    /// then the number of tokens.
    #[input(dims = [batch_size + 1], dtype = index, fill = Fill::Custom(fill_query_offsets::<MhaExtend>))]
    cu_seqlens_q: View<'a>,
    /// `k_cache[pages, page size, kv heads, head dim]`, of `q`'s dtype or of fp8.
    #[input(dims = [pages, page_size, num_kv_heads, head_dim], dtype = cache_dtype(dtype, fp8_cache), strided)]
    k_cache: View<'a>,
    /// `v_cache`, like `k_cache`.
    #[input(dims = [pages, page_size, num_kv_heads, head_dim], dtype = cache_dtype(dtype, fp8_cache), strided)]
    v_cache: View<'a>,
    /// `page_table[batch, pages per sequence]`, of any of the index dtypes.
    #[input(dims = [batch_size, pages_per_sequence], dtype = index, strided, fill = Fill::Custom(scatter_pages::<MhaExtend>))]
    page_table: View<'a>,
    /// `cache_seqlens[batch]`, likewise: each sequence's keys, the new ones included.
    #[input(dims = [batch_size], dtype = index, fill = Fill::Custom(fill_lengths::<MhaExtend>))]
    cache_seqlens: View<'a>,
    /// `out`, like `q`.
    #[output(dims = [total_q, num_q_heads, head_dim], strided)]
    out: ViewMut<'a>,
    /// No sequence has more queries.
    #[size]
    max_seqlen_q: usize,
    /// No sequence has more keys.
    #[size]
    max_seqlen_k: usize,
    /// Whether a token sees no later one.
    #[option]
    is_causal: bool,
    /// How many of the keys up to its own a token attends to, its own included.
    #[option]
    window: Option<usize>,
    #[option(generated = Some(generated_scale(head_dim)), manual)]
    scale: Option<f32>,
    /// The bound that a tanh keeps the scores within.
    #[option(generated = GENERATED_LOGIT_CAP)]
    logit_cap: Option<f32>,
    /// `sinks[query heads]`, of fp32.
    #[input(dims = [num_q_heads], dtype = fp32, fill = GENERATED_SINKS)]
    sinks: Option<View<'a>>,
    /// `lse[tokens, query heads]`, of fp32.
    #[output(dims = [total_q, num_q_heads], dtype = fp32, strided)]
    lse: Option<ViewMut<'a>>,
    #[option(manual)]
    fp8_cache: bool,
    /// What the keys of an fp8 cache are multiplied by.
    #[option(default = 1.0, generated = GENERATED_K_SCALE)]
    k_scale: f32,
    /// What its values are multiplied by.
    #[option(default = 1.0, generated = GENERATED_V_SCALE)]
    v_scale: f32,
    /// The mean of `cache_seqlens`, if the caller states it. It lets a capture replay the real
    /// work, and no result may depend on it.
    #[option(hint)]
    seq_len: Option<usize>,
    /// Their maximum, likewise. It needs `seq_len`.
    #[option(hint)]
    longest_len: Option<usize>,
    /// Their standard deviation, likewise.
    #[option(hint)]
    len_deviation: Option<usize>,
}

impl<'a> MhaExtend<'a> {
    /// The two maxima bound each sequence's queries and keys, which the host cannot see on a GPU.
    #[expect(clippy::too_many_arguments, reason = "they are the op's operands")]
    pub fn new(
        q: View<'a>,
        cu_seqlens_q: View<'a>,
        k_cache: View<'a>,
        v_cache: View<'a>,
        page_table: View<'a>,
        cache_seqlens: View<'a>,
        out: ViewMut<'a>,
        max_seqlen_q: usize,
        max_seqlen_k: usize,
    ) -> Result<Self> {
        let op = Self {
            fp8_cache: k_cache.dtype() == DType::F8E4M3,
            q,
            cu_seqlens_q,
            k_cache,
            v_cache,
            page_table,
            cache_seqlens,
            out,
            max_seqlen_q,
            max_seqlen_k,
            is_causal: false,
            window: None,
            scale: None,
            logit_cap: None,
            sinks: None,
            lse: None,
            k_scale: 1.0,
            v_scale: 1.0,
            seq_len: None,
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

    /// The heads, and how they weigh the keys.
    pub fn heads(&self) -> Heads {
        let q = self.q.dims();
        let heads = Heads {
            window: self.window,
            is_causal: self.is_causal,
            ..Heads::plain([q[1], self.k_cache.dims()[2], q[2]])
        };
        heads.scored_by(self.scale, self.logit_cap)
    }

    /// The tokens of a page.
    pub fn page_size(&self) -> usize {
        self.k_cache.dims()[1]
    }
}

impl Attention for MhaExtend<'_> {
    const KEYS: &'static str = "k_cache";
    const VALUES: &'static str = "v_cache";

    fn heads_of(shape: &Shape) -> Result<Heads> {
        Ok(Heads {
            is_causal: shape.flag("is_causal"),
            ..Heads::of_mha_shape(shape)?
        })
    }

    fn queries_of(shape: &Shape) -> Result<Runs> {
        let [batch, tokens, longest] = sizes(shape, ["batch_size", "total_q", "max_seqlen_q"])?;
        Ok(Runs::packed(batch, tokens, longest))
    }

    fn keys_of(shape: &Shape) -> Result<Runs> {
        let stated = Self::stated_of(shape)?.lengths()?;
        let sequences = Self::queries_of(shape)?.with_keys(stated);
        // The cache holds at least the new tokens.
        let runs = sequences
            .iter()
            .map(|it| (it.count, it.keys.max(it.queries)));
        Ok(Runs::of_counts(runs))
    }
}

impl Paged for MhaExtend<'_> {
    const LENGTHS: &'static str = "cache_seqlens";

    fn stated_of(shape: &Shape) -> Result<Stated> {
        Stated::by_max(shape)
    }
}

fn check_queries(batch: usize, tokens: usize, max_queries: usize, max_keys: usize) -> Result<()> {
    check_packing(batch, ("total_q", tokens), ("max_seqlen_q", max_queries))?;
    if max_queries.min(tokens) > max_keys {
        return Err(Error::invalid(format!(
            "max_seqlen_k={max_keys} must count the new tokens, of which max_seqlen_q={max_queries}"
        )));
    }
    Ok(())
}

fn shapes(purpose: Purpose, _: DType, device: &DeviceInfo) -> Vec<Shape> {
    let of = |batch: usize, tokens: usize, keys: usize, [q, kv, dim]: [usize; 3]| {
        shape!(
            batch_size = batch,
            total_q = tokens,
            max_seqlen_k = keys,
            num_q_heads = q,
            num_kv_heads = kv,
            head_dim = dim,
            is_causal = true
        )
    };
    match purpose {
        Purpose::Bench if device.id.is_cuda() => vec![
            of(1, 2048, 16384, [32, 8, 128]),
            of(8, 4096, 4096, [32, 8, 128]).with("page_size", 16),
            // One prompt's chunk beside 63 sequences that decode.
            of(64, 2048 + 63, 4096, [32, 8, 128]).with("max_seqlen_q", 2048),
        ],
        Purpose::Bench => vec![of(2, 256, 512, [9, 3, 64])],
        Purpose::Large => vec![of(3, 21, 1000, [8, 8, 128])],
        Purpose::Verify => vec![
            of(1, 1, 1, [1, 1, 64]),
            of(2, 300, 420, [4, 2, 128]),
            of(6, 144, 300, [6, 2, 64])
                .with("max_seqlen_q", 141)
                .with("ragged", true)
                .with("page_size", 5),
            of(3, 100, 260, [2, 1, 128])
                .with("is_causal", false)
                .with("window", 50)
                .with("scale", true)
                .with("lse", true),
            of(4, 90, 700, [8, 1, 64])
                .with("seq_len", 150)
                .with("len_deviation", 100)
                .with("sinks", true)
                .with("page_size", 16),
            of(2, 70, 200, [2, 1, 256])
                .with("logit_cap", true)
                .with("fp8_cache", true)
                .with("k_scale", true)
                .with("v_scale", true),
        ],
    }
}
