//! What decode and prefill have in common.

use crate::{Error, Inputs, Result, Shape, ops::define::sizes};

/// A generated scale is this multiple of the usual one, so that a kernel which ignores it cannot pass.
const GENERATED_SCALE_FACTOR: f32 = 2.7;

/// The heads of an attention call, and how they weigh the keys.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Heads {
    /// Query heads: a multiple of `kv`.
    pub q: usize,
    /// Key and value heads.
    pub kv: usize,
    /// Elements per head.
    pub dim: usize,
    /// The factor of each score, which is positive. Any but 1/√`dim` is the option `scale`.
    pub scale: f32,
    /// The option `window`: how many keys a query sees, its own included.
    pub window: Option<usize>,
}

impl Heads {
    pub(super) fn new([q, kv, dim]: [usize; 3], scale: Option<f32>, window: Option<usize>) -> Self {
        Self {
            q,
            kv,
            dim,
            scale: scale.unwrap_or(usual_scale(dim)),
            window,
        }
    }

    /// Those that a problem's cost depends on: the scale is the usual one.
    pub(super) fn of_shape(shape: &Shape) -> Result<Self> {
        let sizes = sizes(shape, ["num_q_heads", "num_kv_heads", "head_dim"])?;
        Ok(Self::new(sizes, None, shape.size("window").ok()))
    }

    pub(super) fn of_inputs(inputs: &Inputs<'_>) -> Result<Self> {
        let heads = Self::of_shape(&inputs.problem().shape)?;
        let sizes = [heads.q, heads.kv, heads.dim];
        Ok(Self::new(
            sizes,
            inputs.scalar("scale")?,
            inputs.scalar("window")?,
        ))
    }

    /// The query heads that share a kv head.
    pub fn group(&self) -> usize {
        self.q / self.kv
    }

    /// The keys that are seen by a query whose own key is the last of `keys`.
    pub fn visible(&self, keys: usize) -> std::ops::Range<usize> {
        keys.saturating_sub(self.window.unwrap_or(keys))..keys
    }
}

pub(super) fn usual_scale(dim: usize) -> f32 {
    (dim as f64).sqrt().recip() as f32
}

pub(super) fn generated_scale(dim: usize) -> Option<f32> {
    Some(usual_scale(dim) * GENERATED_SCALE_FACTOR)
}

/// The option `scale`, which is off for the usual value.
pub(super) fn scale_option(scale: f32, dim: usize) -> Option<f32> {
    (scale != usual_scale(dim)).then_some(scale)
}

pub(super) fn check_heads(q: usize, kv: usize, scale: Option<f32>) -> Result<()> {
    if !q.is_multiple_of(kv) {
        return Err(Error::invalid(format!(
            "num_q_heads={q} must be a multiple of num_kv_heads={kv}"
        )));
    }
    match scale {
        Some(scale) if scale <= 0.0 || !scale.is_finite() => Err(Error::invalid(format!(
            "scale must be positive and finite, not {scale}"
        ))),
        _ => Ok(()),
    }
}
