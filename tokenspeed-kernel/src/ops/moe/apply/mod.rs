//! The op `moe.apply`.

#[cfg(feature = "builtin")]
mod cpu;
mod format;
mod generated;
#[cfg(feature = "builtin")]
mod gpu;
mod reference;
mod regimes;
mod swiglu;

pub use format::WeightFormat;

use crate::{
    DType, Error, Fill, Key, Op, Repetition, Result, View, ViewMut, ops::define::check_positive,
};

// Those of gpt-oss.
const GENERATED_ALPHA: f32 = 1.702;
const GENERATED_BETA: f32 = 1.0;
/// Generated gates have a deviation of about 1, so many are beyond it.
const GENERATED_LIMIT: f32 = 1.25;

/// Each copy of the tokens has experts of its own.
const OF_LAYERS: Repetition =
    Repetition::of(&["tokens", "experts"]).with_indices(&[("topk_ids", &["experts"])]);

/// The scales of quantized experts, as [`WeightFormat`] lays them out.
#[derive(Debug)]
#[non_exhaustive]
pub struct ExpertScales<'a> {
    /// Those of `w13`.
    pub w13_scales: View<'a>,
    /// Those of `w2`.
    pub w2_scales: View<'a>,
}

/// What each expert adds to its two products.
#[derive(Debug)]
#[non_exhaustive]
pub struct ExpertBiases<'a> {
    /// `b13[experts, 2 · intermediate]`, in the order of the rows of `w13`.
    pub b13: View<'a>,
    /// `b2[experts, hidden]`.
    pub b2: View<'a>,
}

/// For each token, the weighted sum of its experts' MLPs.
///
/// An expert gives `w2 · swiglu(gate, up) + b2`, where gate and up come from `w13 · x + b13`, and
/// `swiglu = gate · sigmoid(alpha · gate) · (up + beta)`. A kernel may round a weight, the SwiGLU
/// and an expert's output to the dtype of `x`.
///
/// An id that no expert has adds nothing, whatever its weight. So under expert parallelism a rank
/// subtracts its first expert's id, and passes its own experts alone. An expert that no token
/// chooses may hold anything.
///
/// ```
/// use tokenspeed_kernel::{Device, View, ViewMut, ops::moe::{Apply, apply}};
/// let x = View::from_slice(&[10.0f32], &[1, 1])?;
/// // Two experts, each with one gate row and one up row.
/// let w13 = View::from_slice(&[9.0f32, 9.0, 5.0, 3.0], &[2, 2, 1])?;
/// let w2 = View::from_slice(&[9.0f32, 2.0], &[2, 1, 1])?;
/// let weights = View::from_slice(&[0.25f32, 0.75], &[1, 2])?;
/// let ids = View::from_slice(&[1, -1], &[1, 2])?;
/// let mut out = [0.0f32];
/// apply(&Device::cpu(), Apply::new(x, w13, w2, weights, ids, ViewMut::from_slice(&mut out, &[1, 1])?)?)?;
/// assert_eq!(out, [0.25 * 2.0 * 50.0 * 30.0]);
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
#[derive(Debug, Op)]
#[op(family = "moe", mode = "apply", dtypes(fp32, fp16, bf16), manual_new)]
#[op(keys = [Key::flag("skewed").of_inputs()])]
#[op(check = weight_format.check_widths(hidden, intermediate))]
#[op(check = check_swiglu(swiglu_alpha, swiglu_beta, swiglu_limit))]
#[op(check = check_active_experts(active_experts, experts, tokens.saturating_mul(top_k)))]
#[op(reference = reference::expected, shapes_with = generated::shapes)]
#[op(flops_with = generated::flops, bytes_with = generated::moved_bytes)]
#[op(regimes = regimes::REGIMES, repetitions = &[OF_LAYERS])]
#[size(tokens, aliases = ["num_tokens"])]
#[size(hidden, aliases = ["hidden_size"])]
#[size(intermediate, aliases = ["intermediate_size"])]
#[size(experts, aliases = ["num_experts"])]
#[size(top_k)]
pub struct Apply<'a> {
    /// `x[tokens, hidden]`.
    #[input(dims = [tokens, hidden], strided)]
    x: View<'a>,
    /// `w13[experts, 2 · intermediate, hidden]`: each expert's rows of gate, then those of up.
    #[input(
        dims = [experts, 2 * intermediate, hidden], dtype = weight_format.weight_dtype(dtype),
        fill = weight_format.generated_weights(hidden), weight,
    )]
    w13: View<'a>,
    /// `w2[experts, hidden, intermediate]`.
    #[input(
        dims = [experts, hidden, intermediate], dtype = weight_format.weight_dtype(dtype),
        fill = weight_format.generated_weights(intermediate), weight,
    )]
    w2: View<'a>,
    /// `topk_weights[tokens, top_k]`, of fp32.
    #[input(dims = [tokens, top_k], dtype = fp32, strided, fill = Fill::Uniform(0.05, 1.0))]
    topk_weights: View<'a>,
    /// `topk_ids[tokens, top_k]`, of int32, uint32 or int64. A token may name an expert twice.
    #[input(dims = [tokens, top_k], dtype = index, strided, fill = Fill::Custom(generated::route))]
    topk_ids: View<'a>,
    /// `out[tokens, hidden]`.
    #[output(dims = [tokens, hidden], strided)]
    out: ViewMut<'a>,
    #[option(manual)]
    weight_format: WeightFormat,
    #[input(
        part = w13_scales, dims_with = weight_format.scale_dims([experts, 2 * intermediate, hidden]),
        dtype = weight_format.scale_dtype(), fill = weight_format.generated_scales(hidden), weight,
        when = weight_format != WeightFormat::Unquantized, manual,
    )]
    #[input(
        part = w2_scales, dims_with = weight_format.scale_dims([experts, hidden, intermediate]),
        dtype = weight_format.scale_dtype(), fill = weight_format.generated_scales(intermediate), weight,
    )]
    scales: Option<ExpertScales<'a>>,
    /// The experts' biases.
    #[input(part = b13, dims = [experts, 2 * intermediate], weight)]
    #[input(part = b2, dims = [experts, hidden], weight)]
    bias: Option<ExpertBiases<'a>>,
    /// Whether the rows of `w13` take turns, gate first, as in gpt-oss.
    #[option]
    interleaved: bool,
    /// What the gate is multiplied by inside the sigmoid: by default 1.
    #[option(default = 1.0, generated = GENERATED_ALPHA)]
    swiglu_alpha: f32,
    /// What is added to up: by default 0.
    #[option(generated = GENERATED_BETA)]
    swiglu_beta: f32,
    /// The most that the gate and the magnitude of up may be, before all of that.
    #[option(generated = Some(GENERATED_LIMIT))]
    swiglu_limit: Option<f32>,
    /// How many experts the ids name, if the caller states it. It lets a capture replay the real
    /// work, and no result may depend on it.
    #[option(hint)]
    active_experts: Option<usize>,
}

impl<'a> Apply<'a> {
    /// With experts of the dtype of `x`.
    pub fn new(
        x: View<'a>,
        w13: View<'a>,
        w2: View<'a>,
        topk_weights: View<'a>,
        topk_ids: View<'a>,
        out: ViewMut<'a>,
    ) -> Result<Self> {
        Self::unchecked(x, [w13, w2], topk_weights, topk_ids, out).checked()
    }

    /// With experts of fp8 or fp4, each followed by its scales. Their dtype gives the
    /// [`WeightFormat`].
    pub fn quantized(
        x: View<'a>,
        (w13, w13_scales): (View<'a>, View<'a>),
        (w2, w2_scales): (View<'a>, View<'a>),
        topk_weights: View<'a>,
        topk_ids: View<'a>,
        out: ViewMut<'a>,
    ) -> Result<Self> {
        let weight_format = match w13.dtype() {
            DType::F8E4M3 => WeightFormat::Fp8,
            DType::F4E2M1 => WeightFormat::Mxfp4,
            other => {
                return Err(Error::invalid(format!(
                    "w13 must be fp8 or fp4 to have scales, not {other}"
                )));
            }
        };
        let op = Self {
            weight_format,
            scales: Some(ExpertScales {
                w13_scales,
                w2_scales,
            }),
            ..Self::unchecked(x, [w13, w2], topk_weights, topk_ids, out)
        };
        op.checked()
    }

    fn unchecked(
        x: View<'a>,
        [w13, w2]: [View<'a>; 2],
        topk_weights: View<'a>,
        topk_ids: View<'a>,
        out: ViewMut<'a>,
    ) -> Self {
        Self {
            x,
            w13,
            w2,
            topk_weights,
            topk_ids,
            out,
            weight_format: WeightFormat::Unquantized,
            scales: None,
            bias: None,
            interleaved: false,
            swiglu_alpha: 1.0,
            swiglu_beta: 0.0,
            swiglu_limit: None,
            active_experts: None,
        }
    }

    /// How the experts are stored.
    pub fn weight_format(&self) -> WeightFormat {
        self.weight_format
    }

    /// Their scales, if they are quantized.
    pub fn scales(&self) -> Option<&ExpertScales<'a>> {
        self.scales.as_ref()
    }
}

fn check_swiglu(alpha: f32, beta: f32, limit: Option<f32>) -> Result<()> {
    check_positive("swiglu_alpha", alpha)?;
    if !beta.is_finite() {
        return Err(Error::invalid(format!(
            "swiglu_beta must be finite, not {beta}"
        )));
    }
    limit.map_or(Ok(()), |limit| check_positive("swiglu_limit", limit))
}

fn check_active_experts(stated: Option<usize>, experts: usize, ids: usize) -> Result<()> {
    match stated {
        Some(active) if active > experts.min(ids) => Err(Error::invalid(format!(
            "active_experts={active} is more than {ids} ids can name of {experts} experts"
        ))),
        _ => Ok(()),
    }
}
