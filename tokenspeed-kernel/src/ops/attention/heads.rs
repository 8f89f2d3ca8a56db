//! The heads of a call, and the keys that each query sees.

use std::ops::Range;

use crate::{
    Error, Result, Shape,
    ops::define::{check_positive, sizes},
};

/// A generated scale is this multiple of the usual one, so that a kernel which ignores it cannot pass.
const GENERATED_SCALE_FACTOR: f32 = 2.7;

/// So low that it bends the scores of normal draws.
pub(super) const GENERATED_LOGIT_CAP: Option<f32> = Some(2.0);

/// The heads of an attention call, and how they weigh the keys.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Heads {
    /// Query heads: a multiple of `kv`.
    pub q: usize,
    /// Key and value heads.
    pub kv: usize,
    /// Elements per head of the queries and keys.
    pub dim: usize,
    /// The factor of each score, which is positive. Any but 1/√`dim` is the option `scale`.
    pub scale: f32,
    /// The option `window`: how many keys up to its own a query sees, its own included.
    pub window: Option<usize>,
    /// Elements per head of the values and the output. Only in MLA does it differ from `dim`.
    pub value_dim: usize,
    /// The option `logit_cap`.
    pub logit_cap: Option<f32>,
    /// Whether a query sees no key after its own.
    pub is_causal: bool,
}

impl Heads {
    /// Causal, with the usual scale and no other option.
    pub(super) fn plain([q, kv, dim]: [usize; 3]) -> Self {
        Self {
            q,
            kv,
            dim,
            scale: usual_scale(dim),
            window: None,
            value_dim: dim,
            logit_cap: None,
            is_causal: true,
        }
    }

    /// Those of a shape with the keys of multi-head attention.
    pub(super) fn of_mha_shape(shape: &Shape) -> Result<Self> {
        Ok(Self {
            window: shape.size("window").ok(),
            ..Self::plain(sizes(shape, ["num_q_heads", "num_kv_heads", "head_dim"])?)
        })
    }

    /// The heads with the options that shapes do not hold the values of.
    pub(super) fn scored_by(self, scale: Option<f32>, logit_cap: Option<f32>) -> Self {
        Self {
            scale: scale.unwrap_or(self.scale),
            logit_cap,
            ..self
        }
    }

    /// The query heads that share a kv head.
    pub fn group(&self) -> usize {
        self.q / self.kv
    }

    /// The keys that are seen by a query whose own key is the last of `keys`.
    pub fn visible(&self, keys: usize) -> Range<usize> {
        keys.saturating_sub(self.window.unwrap_or(keys))..keys
    }

    /// The keys that query number `query` sees, in a sequence of so many `queries` and `keys`. The
    /// last query's own key is the last key.
    pub fn visible_to(&self, query: usize, queries: usize, keys: usize) -> Range<usize> {
        let up_to_own = self.visible((keys + query + 1).saturating_sub(queries));
        if self.is_causal {
            up_to_own
        } else {
            up_to_own.start..keys
        }
    }

    /// The keys that any of a sequence's queries sees.
    pub fn visible_to_any(&self, queries: usize, keys: usize) -> Range<usize> {
        match queries {
            0 => 0..0,
            _ => self.visible_to(0, queries, keys).start..keys,
        }
    }
}

fn usual_scale(dim: usize) -> f32 {
    (dim as f64).sqrt().recip() as f32
}

pub(super) fn generated_scale(dim: usize) -> f32 {
    usual_scale(dim) * GENERATED_SCALE_FACTOR
}

/// The option `scale`, which is off for the usual value.
pub(super) fn scale_option(scale: f32, dim: usize) -> Option<f32> {
    (scale != usual_scale(dim)).then_some(scale)
}

pub(super) fn check_groups(q: usize, kv: usize) -> Result<()> {
    if !q.is_multiple_of(kv) {
        return Err(Error::invalid(format!(
            "num_q_heads={q} must be a multiple of num_kv_heads={kv}"
        )));
    }
    Ok(())
}

pub(super) fn check_scores(scale: Option<f32>, logit_cap: Option<f32>) -> Result<()> {
    check_positive("scale", scale.unwrap_or(1.0))?;
    check_positive("logit_cap", logit_cap.unwrap_or(1.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_align_at_the_end() {
        let seen = |window, is_causal, keys| {
            let heads = Heads {
                window,
                is_causal,
                ..Heads::plain([1, 1, 1])
            };
            [0, 1, 2].map(|query| heads.visible_to(query, 3, keys))
        };
        assert_eq!(seen(None, true, 10), [0..8, 0..9, 0..10]);
        assert_eq!(seen(Some(2), true, 10), [6..8, 7..9, 8..10]);
        assert_eq!(seen(Some(2), false, 10), [6..10, 7..10, 8..10]);
        assert_eq!(seen(None, true, 1), [0..0, 0..0, 0..1]);
        assert_eq!(seen(Some(1), false, 2), [0..2, 0..2, 1..2]);
    }
}
