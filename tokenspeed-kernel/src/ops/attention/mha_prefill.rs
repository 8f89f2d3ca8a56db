//! The op `attention.mha_prefill`.

use super::{
    Heads, cost,
    generated::{Attention, GENERATED_SINKS, Packed, fill_query_offsets},
    heads::{GENERATED_LOGIT_CAP, check_groups, check_scores, generated_scale, scale_option},
    reference::packed_reference,
    regimes,
    runs::Runs,
};
use crate::{
    DType, DeviceInfo, Error, Fill, Op, Purpose, Repetition, Result, Shape, View, ViewMut,
    ops::define::sizes, shape,
};

const OF_SEQUENCES: Repetition =
    Repetition::of(&["batch_size", "total_q"]).with_indices(&[("cu_seqlens", &["total_q"])]);

/// Causal attention within each of several sequences that are packed one after another. The
/// [module's rules](super) apply.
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
#[derive(Debug, Op)]
#[op(
    family = "attention",
    mode = "mha_prefill",
    dtypes(fp32, fp16, bf16),
    manual_new
)]
#[op(check = check_groups(num_q_heads, num_kv_heads), check = check_scores(scale, logit_cap))]
#[op(check = check_lengths(batch_size, total_q, max_seqlen))]
#[op(reference = packed_reference::<MhaPrefill>, flops_with = cost::flops::<MhaPrefill>, shapes_with = shapes)]
#[op(regimes = &regimes::packed::<MhaPrefill>(), repetitions = &[OF_SEQUENCES])]
#[size(batch_size, aliases = ["batch"])]
#[size(total_q, aliases = ["num_tokens"])]
#[size(max_seqlen, default = total_q.div_ceil(batch_size))]
#[size(num_q_heads, aliases = ["heads", "num_heads"])]
#[size(num_kv_heads, default = num_q_heads)]
#[size(head_dim)]
pub struct MhaPrefill<'a> {
    /// `q[tokens, query heads, head dim]`.
    #[input(dims = [total_q, num_q_heads, head_dim], strided)]
    q: View<'a>,
    /// `k[tokens, kv heads, head dim]`.
    #[input(dims = [total_q, num_kv_heads, head_dim], strided)]
    k: View<'a>,
    /// `v`, like `k`.
    #[input(dims = [total_q, num_kv_heads, head_dim], strided)]
    v: View<'a>,
    /// `cu_seqlens[batch + 1]`, of int32, uint32 or int64: where each sequence starts, then the
    /// number of tokens.
    #[input(dims = [batch_size + 1], dtype = index, fill = Fill::Custom(fill_query_offsets::<MhaPrefill>))]
    cu_seqlens: View<'a>,
    /// `out`, like `q`.
    #[output(dims = [total_q, num_q_heads, head_dim], strided)]
    out: ViewMut<'a>,
    /// The length of the longest sequence, as the caller stated it.
    #[size]
    max_seqlen: usize,
    /// How many of the last keys a token attends to, its own included.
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
        let tokens = q.dims().first().copied().unwrap_or(0);
        let op = Self {
            q,
            k,
            v,
            cu_seqlens,
            out,
            max_seqlen: max_seqlen.min(tokens),
            window: None,
            scale: None,
            logit_cap: None,
            sinks: None,
            lse: None,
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
            ..Heads::plain([q[1], self.k.dims()[1], q[2]])
        };
        heads.scored_by(self.scale, self.logit_cap)
    }

    /// `out`, to write on the host. A kernel that supports `lse` uses [`Self::into_outputs`].
    pub fn into_out(self) -> ViewMut<'a> {
        self.out
    }
}

impl Attention for MhaPrefill<'_> {
    const KEYS: &'static str = "k";
    const VALUES: &'static str = "v";

    fn heads_of(shape: &Shape) -> Result<Heads> {
        Heads::of_mha_shape(shape)
    }

    fn queries_of(shape: &Shape) -> Result<Runs> {
        let [batch, tokens, longest] = sizes(shape, ["batch_size", "total_q", "max_seqlen"])?;
        check_lengths(batch, tokens, longest)?;
        Ok(Runs::packed(batch, tokens, longest))
    }

    fn keys_of(shape: &Shape) -> Result<Runs> {
        Self::queries_of(shape)
    }
}

impl Packed for MhaPrefill<'_> {
    const QUERY_OFFSETS: &'static str = "cu_seqlens";
    const KEY_OFFSETS: &'static str = "cu_seqlens";
    const MAX_QUERIES: &'static str = "max_seqlen";
    const MAX_KEYS: &'static str = "max_seqlen";
}

fn check_lengths(batch: usize, tokens: usize, longest: usize) -> Result<()> {
    if !(longest..=batch * longest).contains(&tokens) {
        return Err(Error::invalid(format!(
            "{batch} sequences with max_seqlen={longest} cannot have total_q={tokens}"
        )));
    }
    Ok(())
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
        Purpose::Large if device.id.is_cuda() => vec![of(3, 450, [8, 8, 128])],
        Purpose::Large => vec![of(3, 21, [8, 8, 128])],
        Purpose::Verify => vec![
            of(1, 1, [1, 1, 64]),
            of(2, 512, [4, 2, 128]),
            of(4, 700, [3, 1, 64]).with("max_seqlen", 391),
            of(3, 900, [2, 2, 128])
                .with("max_seqlen", 600)
                .with("window", 150)
                .with("scale", true),
            of(70, 190, [2, 1, 128]).with("max_seqlen", 129),
            of(2, 150, [2, 1, 256]).with("max_seqlen", 83),
            of(3, 260, [8, 2, 64])
                .with("window", 40)
                .with("sinks", true)
                .with("lse", true),
            of(2, 170, [2, 1, 128]).with("logit_cap", true),
        ],
    }
}
