//! What decode and prefill have in common.

use crate::{Error, Key, Result, Shape, ops::define::sizes};

pub(super) const Q_HEADS: Key = Key::size("num_q_heads").aliases(&["heads", "num_heads"]);
pub(super) const KV_HEADS: Key =
    Key::size("num_kv_heads").default_to(|shape| shape.size("num_q_heads").ok());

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
    pub(super) fn new(q: usize, kv: usize, dim: usize) -> Result<Self> {
        if !q.is_multiple_of(kv) {
            return Err(Error::invalid(format!(
                "num_q_heads={q} must be a multiple of num_kv_heads={kv}"
            )));
        }
        Ok(Self {
            q,
            kv,
            dim,
            scale: usual_scale(dim),
            window: None,
        })
    }

    /// Those of a generated problem.
    pub(super) fn of(shape: &Shape) -> Result<Self> {
        let [q, kv, dim] = sizes(shape, ["num_q_heads", "num_kv_heads", "head_dim"])?;
        let scale = usual_scale(dim) * if shape.flag("scale") { 2.7 } else { 1.0 };
        Ok(Self {
            scale,
            window: shape.size("window").ok(),
            ..Self::new(q, kv, dim)?
        })
    }

    pub(super) fn with_options_of(self, shape: &Shape) -> Result<Self> {
        Self::of(shape).map(|Self { scale, window, .. }| Self {
            scale,
            window,
            ..self
        })
    }

    pub(super) fn with_scale(self, scale: f32) -> Result<Self> {
        match scale > 0.0 && scale.is_finite() {
            true => Ok(Self { scale, ..self }),
            false => Err(Error::invalid(format!(
                "scale must be positive and finite, not {scale}"
            ))),
        }
    }

    pub(super) fn with_window(self, keys: usize) -> Result<Self> {
        match keys {
            0 => Err(Error::invalid("window must be a positive integer, not 0")),
            _ => Ok(Self {
                window: Some(keys),
                ..self
            }),
        }
    }

    pub(super) fn describe(&self, shape: Shape) -> Shape {
        let mut shape = shape
            .with("num_q_heads", self.q)
            .with("num_kv_heads", self.kv)
            .with("head_dim", self.dim);
        if self.scale != usual_scale(self.dim) {
            shape.set("scale", true);
        }
        self.window
            .into_iter()
            .fold(shape, |shape, keys| shape.with("window", keys))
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

fn usual_scale(dim: usize) -> f32 {
    (dim as f64).sqrt().recip() as f32
}
