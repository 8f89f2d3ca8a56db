//! The op `moe.topk`.

#[cfg(feature = "builtin")]
mod cpu;
#[cfg(feature = "builtin")]
mod gpu;
mod reference;
mod regimes;

use crate::{
    Choice, DType, DeviceInfo, Error, Fill, Op, Purpose, Repetition, Result, Shape, View, ViewMut,
    ops::define::check_positive, shape,
};

/// What renormalising adds to the sum, so that scores which all underflow give zeros.
const SUM_GUARD: f32 = 1e-20;

/// DeepSeek-V3's.
const GENERATED_SCALE: f32 = 2.5;
/// Wide enough to change the choice, and narrow enough for the scores to matter.
const GENERATED_BIAS: Fill = Fill::Uniform(-0.1, 0.1);

/// What makes a router's logits into scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScoreFunction {
    /// The softmax over all experts.
    Softmax,
    /// The sigmoid of each logit.
    Sigmoid,
    /// √ln(1 + eˣ) of each logit.
    SqrtSoftplus,
}

impl Choice for ScoreFunction {
    const NAMES: &[&str] = &["softmax", "sigmoid", "sqrt_softplus"];
    const VALUES: &[Self] = &[Self::Softmax, Self::Sigmoid, Self::SqrtSoftplus];
}

/// Each token's `top_k` experts with the highest score + bias, and their scores as weights.
///
/// A kernel may list a token's experts in any order, and break ties in any way. A token with a NaN
/// score gets any weights, but still `top_k` different experts.
///
/// ```
/// use tokenspeed_kernel::{Device, View, ViewMut, ops::moe::{TopK, topk}};
/// let logits = View::from_slice(&[0.0f32, 5.0, -1.0, 5.0], &[1, 4])?;
/// let mut weights = [0.0f32; 2];
/// let mut ids = [0; 2];
/// let op = TopK::new(logits, ViewMut::from_slice(&mut weights, &[1, 2])?, ViewMut::from_slice(&mut ids, &[1, 2])?)?;
/// topk(&Device::cpu(), op.with_renormalize(true)?)?;
/// assert_eq!((ids, weights), ([1, 3], [0.5, 0.5]));
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
#[derive(Debug, Op)]
#[op(family = "moe", mode = "topk", dtypes(fp32, fp16, bf16))]
#[op(requires(top_k <= experts), check = check_positive("scale", scale))]
#[op(check = check_groups(experts, top_k, groups, top_groups))]
#[op(reference = reference::expected, flops = 3 * tokens * experts, shapes_with = shapes)]
#[op(regimes = regimes::REGIMES, repetitions = &[Repetition::of(&["tokens"])])]
#[size(tokens, aliases = ["num_tokens"])]
#[size(experts, aliases = ["num_experts"])]
#[size(top_k)]
pub struct TopK<'a> {
    /// `logits[tokens, experts]`.
    #[input(dims = [tokens, experts], strided)]
    logits: View<'a>,
    /// `topk_weights[tokens, top_k]`, of fp32.
    #[output(dims = [tokens, top_k], dtype = fp32, strided)]
    topk_weights: ViewMut<'a>,
    /// `topk_ids[tokens, top_k]`, of int32, uint32 or int64.
    #[output(dims = [tokens, top_k], dtype = index, strided)]
    topk_ids: ViewMut<'a>,
    /// What makes the scores: by default a softmax.
    #[option]
    score_function: ScoreFunction,
    /// `bias[experts]`, of fp32. It changes which experts are chosen, and not their weights.
    #[input(dims = [experts], dtype = fp32, fill = GENERATED_BIAS)]
    bias: Option<View<'a>>,
    /// The equal runs of experts that [`with_groups`](Self::with_groups) chooses among.
    #[option(manual)]
    groups: Option<usize>,
    #[option(manual)]
    top_groups: Option<usize>,
    /// Whether a token's weights are divided by their sum + 10⁻²⁰.
    #[option]
    renormalize: bool,
    /// What the weights are multiplied by last.
    #[option(default = 1.0, generated = GENERATED_SCALE)]
    scale: f32,
}

impl TopK<'_> {
    /// Cuts the experts into `groups` equal runs, and chooses only within the `top_groups` best.
    ///
    /// With a bias, a group counts as the sum of its two highest score + bias, as in DeepSeek-V3.
    /// Without one it counts as its highest score, as in DeepSeek-V2.
    pub fn with_groups(self, groups: usize, top_groups: usize) -> Result<Self> {
        let op = Self {
            groups: Some(groups),
            top_groups: Some(top_groups),
            ..self
        };
        op.checked()
    }

    /// The groups of experts: 1 unless [`with_groups`](Self::with_groups) says otherwise.
    pub fn groups(&self) -> usize {
        self.groups.unwrap_or(1)
    }

    /// How many of them a token's experts may come from.
    pub fn top_groups(&self) -> usize {
        self.top_groups.unwrap_or(1)
    }
}

/// How many of a group's best experts rank it.
fn leaders_of_a_group(has_bias: bool) -> usize {
    if has_bias { 2 } else { 1 }
}

fn check_groups(
    experts: usize,
    top_k: usize,
    groups: Option<usize>,
    top_groups: Option<usize>,
) -> Result<()> {
    let (groups, top_groups) = match (groups, top_groups) {
        (None, None) => return Ok(()),
        (Some(groups), Some(top_groups)) => (groups, top_groups),
        _ => return Err(Error::invalid("groups and top_groups go together")),
    };
    if !experts.is_multiple_of(groups) {
        return Err(Error::invalid(format!(
            "groups={groups} must divide experts={experts}"
        )));
    }
    if top_groups > groups {
        return Err(Error::invalid(format!(
            "top_groups={top_groups} is more than groups={groups}"
        )));
    }
    let eligible = experts / groups * top_groups;
    if top_k > eligible {
        return Err(Error::invalid(format!(
            "top_k={top_k} is more than the {eligible} experts of top_groups={top_groups}"
        )));
    }
    Ok(())
}

fn shapes(purpose: Purpose, _: DType, _: &DeviceInfo) -> Vec<Shape> {
    let plain = |tokens: usize, experts: usize, top_k: usize| {
        shape!(tokens = tokens, experts = experts, top_k = top_k)
    };
    let qwen3 = |tokens| plain(tokens, 128, 8).with("renormalize", true);
    let deepseek_v3 = |tokens| {
        plain(tokens, 256, 8)
            .with("score_function", "sigmoid")
            .with("bias", true)
            .with("groups", 8usize)
            .with("top_groups", 4usize)
            .with("renormalize", true)
            .with("scale", true)
    };
    match purpose {
        Purpose::Bench => vec![qwen3(256), deepseek_v3(256)],
        Purpose::Large => vec![plain(9, 4096, 2)],
        Purpose::Verify => vec![
            plain(1, 1, 1),
            qwen3(33),
            deepseek_v3(70),
            plain(5, 160, 6)
                .with("groups", 8usize)
                .with("top_groups", 3usize),
            plain(300, 37, 5)
                .with("score_function", "sqrt_softplus")
                .with("bias", true),
        ],
    }
}
