//! What the tasks of a step take.

use crate::{View, ViewMut};

/// What a task gives: a row for each sequence. Only later tasks of the same list can read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Activation {
    pub(super) task: usize,
    pub(super) width: usize,
}

impl Activation {
    /// Its RMSNorm with `weight[width]`, which the task that reads it takes on the way.
    pub fn normalized(self, weight: View<'_>, eps: f32) -> Input<'_> {
        Input {
            activation: self,
            norm: Some((weight, eps)),
        }
    }
}

/// What is multiplied by weights: an [`Activation`], as it is or [normalized](Activation::normalized).
#[derive(Clone, Debug)]
pub struct Input<'a> {
    pub(super) activation: Activation,
    pub(super) norm: Option<(View<'a>, f32)>,
}

impl From<Activation> for Input<'_> {
    fn from(activation: Activation) -> Self {
        Self {
            activation,
            norm: None,
        }
    }
}

/// One layer's paged cache, and where each sequence stands in it.
///
/// The task rotates the whole of each head of q and k, with the first half paired to the second. It
/// stores k and v as each sequence's last, and attends to all of them with a scale of 1 / √head size.
#[derive(Debug)]
pub struct Attention<'a> {
    pub(super) k_cache: ViewMut<'a>,
    pub(super) v_cache: ViewMut<'a>,
    pub(super) page_table: View<'a>,
    pub(super) seq_lens: View<'a>,
    pub(super) cos_sin: View<'a>,
    pub(super) qk_norm: Option<([View<'a>; 2], f32)>,
}

impl<'a> Attention<'a> {
    /// - The caches are `[pages, page size, kv heads, head size]`.
    /// - `page_table[sequences, pages of a sequence]` and `seq_lens[sequences]` are of int32, uint32
    ///   or int64. A length counts the new token.
    /// - `cos_sin[positions, head size]` is of fp32, as for [`Rope`](crate::ops::embedding::Rope).
    pub fn new(
        k_cache: ViewMut<'a>,
        v_cache: ViewMut<'a>,
        page_table: View<'a>,
        seq_lens: View<'a>,
        cos_sin: View<'a>,
    ) -> Self {
        Self {
            k_cache,
            v_cache,
            page_table,
            seq_lens,
            cos_sin,
            qk_norm: None,
        }
    }

    /// First takes the RMSNorm of each head of q and of k, with weights of `[head size]`.
    #[must_use]
    pub fn with_qk_norm(self, q_weight: View<'a>, k_weight: View<'a>, eps: f32) -> Self {
        Self {
            qk_norm: Some(([q_weight, k_weight], eps)),
            ..self
        }
    }

    /// The pages, their size, the kv heads and the head size.
    pub(super) fn cache_dims(&self) -> [usize; 4] {
        std::array::from_fn(|dim| self.k_cache.dims()[dim])
    }

    /// The longest sequence that both tables have room for.
    pub(super) fn max_len(&self) -> usize {
        let slots = self.page_table.dims()[1].saturating_mul(self.cache_dims()[1]);
        slots.min(self.cos_sin.dims()[0])
    }
}

/// A mixture of SwiGLU experts, each sequence's chosen by the softmax of a router.
#[derive(Clone, Debug)]
pub struct Experts<'a> {
    pub(super) router: View<'a>,
    pub(super) w13: View<'a>,
    pub(super) w2: View<'a>,
    pub(super) top_k: usize,
    pub(super) renormalizes: bool,
}

impl<'a> Experts<'a> {
    /// `router[experts, hidden]`, and the experts as for [`Apply`](crate::ops::moe::Apply).
    pub fn new(router: View<'a>, w13: View<'a>, w2: View<'a>, top_k: usize) -> Self {
        Self {
            router,
            w13,
            w2,
            top_k,
            renormalizes: false,
        }
    }

    /// Whether a sequence's weights are divided by their sum.
    #[must_use]
    pub fn with_renormalize(self, renormalizes: bool) -> Self {
        Self {
            renormalizes,
            ..self
        }
    }
}
