//! Hard inputs of the ops whose sequences are packed.

use crate::{
    Draft, Result,
    ops::{
        attention::generated::{Packed, accumulate},
        hard_values::{require, shuffled},
    },
};

fn offsets(draft: &mut Draft<'_>, role: &str) -> Result<Vec<usize>> {
    let offsets = draft.values(role)?.iter();
    Ok(offsets.map(|&offset| offset as usize).collect())
}

/// The lengths after pairs of sequences have traded tokens until one is empty or full.
fn traded_lengths(draft: &mut Draft<'_>, role: &str, longest: usize) -> Result<Vec<usize>> {
    let offsets = offsets(draft, role)?;
    let mut lengths = Vec::from_iter(offsets.array_windows().map(|[start, end]| end - start));
    for [taker, giver] in lengths[1..].as_chunks_mut().0 {
        let traded = (longest - *taker).min(*giver);
        *taker += traded;
        *giver -= traded;
    }
    Ok(lengths)
}

/// Empty and full sequences in any order, but with the shortest first.
pub(super) fn uneven_sequences<O: Packed>(draft: &mut Draft<'_>) -> Result<()> {
    let max_queries = draft.size(O::MAX_QUERIES)?;
    let max_keys = draft.size(O::MAX_KEYS)?;
    let queries = traded_lengths(draft, O::QUERY_OFFSETS, max_queries)?;
    let keys = traded_lengths(draft, O::KEY_OFFSETS, max_keys)?;
    let is_uneven = |lengths: &[usize]| lengths.iter().any(|&length| length != lengths[0]);
    require(is_uneven(&queries) || is_uneven(&keys))?;

    let mut order = shuffled(draft, queries.len());
    let shortest = (0..order.len()).min_by_key(|&place| queries[order[place]]);
    order.swap(0, shortest.unwrap_or(0));
    for (role, lengths) in [(O::QUERY_OFFSETS, queries), (O::KEY_OFFSETS, keys)] {
        let reordered = order.iter().map(|&sequence| lengths[sequence]);
        accumulate(reordered, draft.values(role)?);
    }
    Ok(())
}

/// The values of every second sequence are NaN. A weight of zero does not keep them out.
pub(super) fn nan_neighbours<O: Packed>(draft: &mut Draft<'_>) -> Result<()> {
    require(draft.size("batch_size")? > 1)?;
    let heads = O::heads_of(&draft.problem().shape)?;
    let width = heads.kv * heads.value_dim;
    let offsets = offsets(draft, O::KEY_OFFSETS)?;
    let values = draft.values(O::VALUES)?;
    for [start, end] in offsets[1..].as_chunks().0 {
        values[start * width..end * width].fill(f64::NAN);
    }
    Ok(())
}
