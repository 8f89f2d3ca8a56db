//! The cost of attention. Only the keys that a query sees count.

use super::{Heads, generated::Attention, runs::Sequences};
use crate::{Problem, Result, Shape, ops::kv_cache::cache_dtype};

/// The sum of `of_one` over all sequences.
fn total<O: Attention>(shape: &Shape, of_one: impl Fn(Sequences) -> f64) -> Result<f64> {
    let runs = O::queries_of(shape)?.with_keys(O::keys_of(shape)?);
    let of_run = |run: Sequences| run.count as f64 * of_one(run);
    Ok(runs.into_iter().map(of_run).sum())
}

/// The pairs of a query and a key that it sees, in one sequence.
fn pairs(heads: &Heads, queries: usize, keys: usize) -> f64 {
    // Each count is over the first `len` tokens as queries, so the prefix is subtracted from it.
    let causal_pairs = |len: usize| len as u128 * (len as u128 + 1) / 2;
    let pairs_before_window = |len: usize| causal_pairs(heads.visible(len).start);
    let prefix = keys.saturating_sub(queries);

    let without_window = if heads.is_causal {
        causal_pairs(keys) - causal_pairs(prefix)
    } else {
        queries as u128 * keys as u128
    };
    let hidden_by_window = pairs_before_window(keys) - pairs_before_window(prefix);
    (without_window - hidden_by_window) as f64
}

pub(super) fn flops<O: Attention>(Problem { shape, .. }: &Problem) -> Result<f64> {
    let heads = O::heads_of(shape)?;
    let pairs = total::<O>(shape, |run| pairs(&heads, run.queries, run.keys))?;
    Ok(2.0 * pairs * heads.q as f64 * (heads.dim + heads.value_dim) as f64)
}

/// For an op on a paged cache, of which only a part is read.
pub(super) fn moved_bytes<O: Attention>(Problem { dtype, shape }: &Problem) -> Result<f64> {
    let heads = O::heads_of(shape)?;
    let lse_bytes = usize::from(shape.flag("lse")) * size_of::<f32>();
    let query_bytes = (heads.dim + heads.value_dim) * dtype.size() + lse_bytes;
    let stored_value_dim = if O::values_are_in_keys() {
        0
    } else {
        heads.value_dim
    };
    let element_bytes = cache_dtype(*dtype, shape.flag("fp8_cache")).size();
    let key_bytes = (heads.dim + stored_value_dim) * element_bytes;

    total::<O>(shape, |run| {
        let queries = (run.queries * heads.q) as f64;
        let keys = (heads.visible_to_any(run.queries, run.keys).len() * heads.kv) as f64;
        queries * query_bytes as f64 + keys * key_bytes as f64
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pairs_are_those_that_the_mask_admits() {
        for window in [None, Some(1), Some(3), Some(50)] {
            for is_causal in [true, false] {
                let heads = Heads {
                    window,
                    is_causal,
                    ..Heads::plain([1, 1, 1])
                };
                for (queries, keys) in [(0, 4), (1, 0), (1, 9), (4, 9), (9, 9), (7, 5)] {
                    let seen = |query| heads.visible_to(query, queries, keys).len() as f64;
                    let counted: f64 = (0..queries).map(seen).sum();
                    assert_eq!(pairs(&heads, queries, keys), counted, "{heads:?}");
                }
            }
        }
    }
}
