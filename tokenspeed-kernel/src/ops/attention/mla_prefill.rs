//! The op `attention.mla_prefill`.

use super::{
    Heads, cost,
    generated::{Attention, Packed, fill_key_offsets, fill_query_offsets},
    heads::{GENERATED_LOGIT_CAP, check_groups, check_scores, generated_scale},
    reference::packed_reference,
    regimes,
    runs::{Runs, check_packing},
};
use crate::{
    DType, DeviceInfo, Fill, Op, Purpose, Repetition, Result, Shape, View, ViewMut,
    ops::define::sizes, shape,
};

// The heads of DeepSeek-V3.
const DEEPSEEK_QK_DIM: usize = 192;
const DEEPSEEK_V_DIM: usize = 128;

const OF_SEQUENCES: Repetition = Repetition::of(&["batch_size", "total_q", "total_kv"])
    .with_indices(&[
        ("cu_seqlens_q", &["total_q"]),
        ("cu_seqlens_kv", &["total_kv"]),
    ]);

/// Prefill of multi-head latent attention, on keys and values that are already projected from the
/// latents. Its values are narrower than its keys. The [module's rules](super) apply.
///
/// It is causal unless `non_causal` is on. Run a cached prefix in chunks with that option and
/// `lse`, and join the results with [`MergeState`](super::MergeState).
///
/// ```
/// use tokenspeed_kernel::{Device, View, ViewMut, ops::attention::{MlaPrefill, mla_prefill}};
/// let mut out = [0.0f32; 2];
/// // The last two of three tokens are queries.
/// let op = MlaPrefill::new(
///     View::from_slice(&[1.0f32; 4], &[2, 1, 2])?,
///     View::from_slice(&[1.0f32; 6], &[3, 1, 2])?,
///     View::from_slice(&[2.0f32, 4.0, 9.0], &[3, 1, 1])?,
///     View::from_slice(&[0, 2], &[2])?,
///     View::from_slice(&[0, 3], &[2])?,
///     ViewMut::from_slice(&mut out, &[2, 1, 1])?,
///     2,
///     3,
///     0.07,
/// )?;
/// mla_prefill(&Device::cpu(), op)?;
/// assert_eq!(out, [3.0, 5.0]);
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
#[derive(Debug, Op)]
#[op(family = "attention", mode = "mla_prefill", dtypes(fp32, fp16, bf16))]
#[op(check = check_packing(batch_size, ("total_q", total_q), ("max_seqlen_q", max_seqlen_q)))]
#[op(check = check_packing(batch_size, ("total_kv", total_kv), ("max_seqlen_kv", max_seqlen_kv)))]
#[op(check = check_groups(num_q_heads, num_kv_heads), check = check_scores(Some(scale), logit_cap))]
#[op(reference = packed_reference::<MlaPrefill>, flops_with = cost::flops::<MlaPrefill>, shapes_with = shapes)]
#[op(regimes = regimes::without_sinks(&regimes::packed::<MlaPrefill>()), repetitions = &[OF_SEQUENCES])]
#[size(batch_size, aliases = ["batch"])]
#[size(total_q, aliases = ["num_tokens"])]
#[size(total_kv, default = total_q)]
#[size(max_seqlen_q, default = total_q.div_ceil(batch_size))]
#[size(max_seqlen_kv, default = total_kv.div_ceil(batch_size).max(max_seqlen_q))]
#[size(num_q_heads, aliases = ["heads", "num_heads"])]
#[size(num_kv_heads, default = num_q_heads)]
#[size(qk_head_dim, default = DEEPSEEK_QK_DIM)]
#[size(v_head_dim, default = DEEPSEEK_V_DIM)]
pub struct MlaPrefill<'a> {
    /// `q[queries, query heads, qk head dim]`.
    #[input(dims = [total_q, num_q_heads, qk_head_dim], strided)]
    q: View<'a>,
    /// `k[keys, kv heads, qk head dim]`.
    #[input(dims = [total_kv, num_kv_heads, qk_head_dim], strided)]
    k: View<'a>,
    /// `v[keys, kv heads, v head dim]`.
    #[input(dims = [total_kv, num_kv_heads, v_head_dim], strided)]
    v: View<'a>,
    /// `cu_seqlens_q[batch + 1]`, of int32, uint32 or int64: where each sequence starts in `q`,
    /// then the number of queries.
    #[input(dims = [batch_size + 1], dtype = index, fill = Fill::Custom(fill_query_offsets::<MlaPrefill>))]
    cu_seqlens_q: View<'a>,
    /// `cu_seqlens_kv`, the same for `k` and `v`.
    #[input(dims = [batch_size + 1], dtype = index, fill = Fill::Custom(fill_key_offsets::<MlaPrefill>))]
    cu_seqlens_kv: View<'a>,
    /// `out[queries, query heads, v head dim]`.
    #[output(dims = [total_q, num_q_heads, v_head_dim], strided)]
    out: ViewMut<'a>,
    /// No sequence has more queries.
    #[size]
    max_seqlen_q: usize,
    /// No sequence has more keys.
    #[size]
    max_seqlen_kv: usize,
    /// The factor of each score.
    #[scalar(generated = generated_scale(qk_head_dim))]
    scale: f32,
    /// Whether each query sees all the keys of its sequence.
    #[option]
    non_causal: bool,
    /// The bound that a tanh keeps the scores within.
    #[option(generated = GENERATED_LOGIT_CAP)]
    logit_cap: Option<f32>,
    /// `lse[queries, query heads]`, of fp32.
    #[output(dims = [total_q, num_q_heads], dtype = fp32, strided)]
    lse: Option<ViewMut<'a>>,
}

impl MlaPrefill<'_> {
    /// The heads, and how they weigh the keys.
    pub fn heads(&self) -> Heads {
        let q = self.q.dims();
        let heads = Heads {
            value_dim: self.v.dims()[2],
            is_causal: !self.non_causal,
            ..Heads::plain([q[1], self.k.dims()[1], q[2]])
        };
        heads.scored_by(Some(self.scale), self.logit_cap)
    }
}

impl Attention for MlaPrefill<'_> {
    const KEYS: &'static str = "k";
    const VALUES: &'static str = "v";

    fn heads_of(shape: &Shape) -> Result<Heads> {
        let sizes = sizes(shape, ["num_q_heads", "num_kv_heads", "qk_head_dim"])?;
        Ok(Heads {
            value_dim: shape.size("v_head_dim")?,
            is_causal: !shape.flag("non_causal"),
            ..Heads::plain(sizes)
        })
    }

    fn queries_of(shape: &Shape) -> Result<Runs> {
        let [batch, tokens, longest] = sizes(shape, ["batch_size", "total_q", "max_seqlen_q"])?;
        Ok(Runs::packed(batch, tokens, longest))
    }

    fn keys_of(shape: &Shape) -> Result<Runs> {
        let [batch, tokens, longest] = sizes(shape, ["batch_size", "total_kv", "max_seqlen_kv"])?;
        Ok(Runs::packed(batch, tokens, longest))
    }
}

impl Packed for MlaPrefill<'_> {
    const QUERY_OFFSETS: &'static str = "cu_seqlens_q";
    const KEY_OFFSETS: &'static str = "cu_seqlens_kv";
    const MAX_QUERIES: &'static str = "max_seqlen_q";
    const MAX_KEYS: &'static str = "max_seqlen_kv";
}

fn shapes(purpose: Purpose, _: DType, device: &DeviceInfo) -> Vec<Shape> {
    let of = |batch: usize, tokens: usize, heads: usize| {
        shape!(batch_size = batch, total_q = tokens, num_q_heads = heads)
    };
    let of_prefix = |shape: Shape, keys: usize| {
        shape
            .with("total_kv", keys)
            .with("non_causal", true)
            .with("lse", true)
    };
    match purpose {
        Purpose::Bench if device.id.is_cuda() => vec![
            of(1, 8192, 16),
            of(4, 8192, 128),
            of_prefix(of(2, 2048, 16), 32768),
        ],
        Purpose::Bench => vec![of(2, 512, 4)],
        Purpose::Large => vec![of(3, 21, 8)],
        Purpose::Verify => vec![
            of(1, 1, 1),
            of(3, 400, 2).with("max_seqlen_q", 271),
            of(2, 90, 4)
                .with("num_kv_heads", 2)
                .with("total_kv", 330)
                .with("logit_cap", true),
            // Two of its sequences have no prefix.
            of_prefix(of(4, 150, 2), 201).with("max_seqlen_kv", 200),
        ],
    }
}
