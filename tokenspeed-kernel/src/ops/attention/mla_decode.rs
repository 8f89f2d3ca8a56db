//! The op `attention.mla_decode_with_kvcache`.

use super::{
    Heads, cost,
    generated::{
        Attention, DEFAULT_PAGE_SIZE, Paged, check_pages, fill_lengths, pool_size, scatter_pages,
    },
    heads::{GENERATED_LOGIT_CAP, check_scores, generated_scale},
    lengths::{self, Stated},
    reference::paged_reference,
    regimes,
    runs::Runs,
};
use crate::{
    DType, DeviceInfo, Error, Fill, Key, Op, Purpose, Repetition, Result, Shape, View, ViewMut,
    ops::define::sizes, shape,
};

// The two parts of a row in DeepSeek-V3's cache.
const DEEPSEEK_LATENT: usize = 512;
const DEEPSEEK_ROTATED: usize = 64;

const OF_SEQUENCES: Repetition =
    Repetition::of(&["batch_size"]).with_indices(&[("page_table", &["pages"])]);

/// Decode of multi-head latent attention, with the projections absorbed into `q` and applied to
/// `out` afterwards. The [module's rules](super) apply.
///
/// A token has one row in the cache for all heads: its latent, then its rotated part. The whole row
/// is the key, and the latent is the value. Several queries of a sequence attend causally. Unused
/// slots, pages and entries of the page table may hold anything.
///
/// ```
/// use tokenspeed_kernel::{Device, View, ViewMut, ops::attention::{MlaDecode, mla_decode_with_kvcache}};
/// let mut out = [0.0f32];
/// // Two tokens, with the latents 2 and 4. The query weighs only their equal rotated parts.
/// let op = MlaDecode::new(
///     View::from_slice(&[0.0f32, 5.0], &[1, 1, 1, 2])?,
///     View::from_slice(&[2.0f32, 1.0, 4.0, 1.0], &[1, 2, 1, 2])?,
///     View::from_slice(&[0], &[1, 1])?,
///     View::from_slice(&[2], &[1])?,
///     ViewMut::from_slice(&mut out, &[1, 1, 1, 1])?,
///     2,
///     0.07,
/// )?;
/// mla_decode_with_kvcache(&Device::cpu(), op)?;
/// assert_eq!(out, [3.0]);
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
#[derive(Debug, Op)]
#[op(
    family = "attention",
    mode = "mla_decode_with_kvcache",
    dtypes(fp32, fp16, bf16),
    manual_new
)]
#[op(keys = [Key::flag("ragged").of_inputs()])]
#[op(check = check_pages(pages, pages_per_sequence, page_size))]
#[op(check = check_queries(q_len, max_seqlen_k), check = check_scores(Some(scale), logit_cap))]
#[op(check = lengths::check_hints(max_seqlen_k, seq_len, longest_len, len_deviation))]
#[op(reference = paged_reference::<MlaDecode>, shapes_with = shapes)]
#[op(flops_with = cost::flops::<MlaDecode>, bytes_with = cost::moved_bytes::<MlaDecode>)]
#[op(regimes = regimes::without_sinks(&regimes::paged::<MlaDecode>()), repetitions = &[OF_SEQUENCES])]
#[size(batch_size, aliases = ["batch"])]
#[size(q_len, default = 1)]
#[size(max_seqlen_k)]
#[size(num_q_heads, aliases = ["heads", "num_heads"])]
#[size(kv_lora_rank, default = DEEPSEEK_LATENT)]
#[size(qk_rope_head_dim, default = DEEPSEEK_ROTATED)]
#[size(page_size, default = DEFAULT_PAGE_SIZE)]
#[size(pages_per_sequence, generated = max_seqlen_k.div_ceil(page_size))]
#[size(pages, generated = pool_size(batch_size, seq_len.unwrap_or(max_seqlen_k), page_size, pages_per_sequence))]
pub struct MlaDecode<'a> {
    /// `q[batch, queries per sequence, heads, latent + rotated]`.
    #[input(dims = [batch_size, q_len, num_q_heads, kv_lora_rank + qk_rope_head_dim], strided)]
    q: View<'a>,
    /// `kv_cache[pages, page size, 1, latent + rotated]`.
    #[input(dims = [pages, page_size, 1, kv_lora_rank + qk_rope_head_dim], strided)]
    kv_cache: View<'a>,
    /// `page_table[batch, pages per sequence]`, of int32, uint32 or int64.
    #[input(dims = [batch_size, pages_per_sequence], dtype = index, strided, fill = Fill::Custom(scatter_pages::<MlaDecode>))]
    page_table: View<'a>,
    /// `cache_seqlens[batch]`, likewise: each sequence's keys, the new ones included.
    #[input(dims = [batch_size], dtype = index, fill = Fill::Custom(fill_lengths::<MlaDecode>))]
    cache_seqlens: View<'a>,
    /// `out[batch, queries per sequence, heads, latent]`.
    #[output(dims = [batch_size, q_len, num_q_heads, kv_lora_rank], strided)]
    out: ViewMut<'a>,
    /// The elements of a row after its latent.
    #[size]
    qk_rope_head_dim: usize,
    /// No sequence has more keys.
    #[size]
    max_seqlen_k: usize,
    /// The factor of each score.
    #[scalar(generated = generated_scale(kv_lora_rank + qk_rope_head_dim))]
    scale: f32,
    /// How many of the last keys a token attends to, its own included.
    #[option]
    window: Option<usize>,
    /// The bound that a tanh keeps the scores within.
    #[option(generated = GENERATED_LOGIT_CAP)]
    logit_cap: Option<f32>,
    /// `lse[batch, queries per sequence, heads]`, of fp32.
    #[output(dims = [batch_size, q_len, num_q_heads], dtype = fp32, strided)]
    lse: Option<ViewMut<'a>>,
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

impl<'a> MlaDecode<'a> {
    /// `max_seqlen_k` bounds `cache_seqlens`, which the host cannot see on a GPU. The model's
    /// `scale` is that of its heads before the absorption, so the operands do not give it.
    pub fn new(
        q: View<'a>,
        kv_cache: View<'a>,
        page_table: View<'a>,
        cache_seqlens: View<'a>,
        out: ViewMut<'a>,
        max_seqlen_k: usize,
        scale: f32,
    ) -> Result<Self> {
        let [row, latent] = [q.dims(), out.dims()].map(|dims| dims.last().copied().unwrap_or(0));
        if latent >= row {
            return Err(Error::invalid(format!(
                "a head of out must be narrower than one of q, but they have {latent} and {row} elements"
            )));
        }
        let op = Self {
            q,
            kv_cache,
            page_table,
            cache_seqlens,
            out,
            qk_rope_head_dim: row - latent,
            max_seqlen_k,
            scale,
            window: None,
            logit_cap: None,
            lse: None,
            seq_len: None,
            longest_len: None,
            len_deviation: None,
        };
        op.checked()
    }

    /// The heads, and how they weigh the keys.
    pub fn heads(&self) -> Heads {
        let q = self.q.dims();
        let heads = Heads {
            value_dim: self.out.dims()[3],
            window: self.window,
            ..Heads::plain([q[2], 1, q[3]])
        };
        heads.scored_by(Some(self.scale), self.logit_cap)
    }

    /// The tokens of a page.
    pub fn page_size(&self) -> usize {
        self.kv_cache.dims()[1]
    }
}

impl Attention for MlaDecode<'_> {
    const KEYS: &'static str = "kv_cache";
    const VALUES: &'static str = "kv_cache";

    fn heads_of(shape: &Shape) -> Result<Heads> {
        let keys = ["num_q_heads", "kv_lora_rank", "qk_rope_head_dim"];
        let [heads, latent, rotated] = sizes(shape, keys)?;
        Ok(Heads {
            value_dim: latent,
            window: shape.size("window").ok(),
            ..Heads::plain([heads, 1, latent + rotated])
        })
    }

    fn queries_of(shape: &Shape) -> Result<Runs> {
        Ok(Runs::even(shape.size("batch_size")?, shape.size("q_len")?))
    }

    fn keys_of(shape: &Shape) -> Result<Runs> {
        Self::stated_of(shape)?.lengths()
    }
}

impl Paged for MlaDecode<'_> {
    const LENGTHS: &'static str = "cache_seqlens";

    fn stated_of(shape: &Shape) -> Result<Stated> {
        Stated::by_max(shape)
    }
}

fn check_queries(queries: usize, max_keys: usize) -> Result<()> {
    if queries > max_keys {
        return Err(Error::invalid(format!(
            "max_seqlen_k={max_keys} must count the new tokens, of which q_len={queries}"
        )));
    }
    Ok(())
}

fn shapes(purpose: Purpose, _: DType, device: &DeviceInfo) -> Vec<Shape> {
    let of = |batch: usize, keys: usize, heads: usize| {
        shape!(batch_size = batch, max_seqlen_k = keys, num_q_heads = heads)
    };
    match purpose {
        Purpose::Bench if device.id.is_cuda() => vec![
            of(1, 32768, 16),
            of(64, 4096, 16),
            of(64, 4096, 128),
            of(64, 32768, 16)
                .with("seq_len", 4096)
                .with("len_deviation", 4096),
        ],
        Purpose::Bench => vec![of(4, 512, 16)],
        Purpose::Large => vec![of(3, 500, 2)],
        Purpose::Verify => vec![
            of(1, 1, 1),
            of(1, 900, 16),
            of(2, 70, 128),
            of(4, 200, 5)
                .with("ragged", true)
                .with("q_len", 3)
                .with("lse", true)
                .with("page_size", 16),
            of(3, 400, 8)
                .with("seq_len", 150)
                .with("longest_len", 333)
                .with("window", 90)
                .with("logit_cap", true),
        ],
    }
}
