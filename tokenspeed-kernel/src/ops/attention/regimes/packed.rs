//! Hard inputs of `attention.mha_prefill`.

use super::{shift_scores, spread_scores, spread_values};
use crate::{
    Draft, Regime, Result,
    ops::hard_values::{require, shuffled},
};

pub const REGIMES: &[Regime] = &[
    Regime::new("uneven_sequences", uneven_sequences),
    Regime::new("nan_neighbours", nan_neighbours),
    Regime::new("shifted_scores", |draft| shift_scores(draft, "k", "v")),
    Regime::new("spread_scores", |draft| spread_scores(draft, "k", "v")),
    Regime::new("wide_range", |draft| spread_values(draft, "v")),
];

fn offsets(draft: &mut Draft<'_>) -> Result<Vec<usize>> {
    let offsets = draft.values("cu_seqlens")?.iter();
    Ok(offsets.map(|&offset| offset as usize).collect())
}

/// Pairs of sequences trade tokens until one is empty or full. The shortest then comes first.
fn uneven_sequences(draft: &mut Draft<'_>) -> Result<()> {
    let longest = draft.size("max_seqlen")?;
    let offsets = offsets(draft)?;
    let mut lengths = Vec::from_iter(offsets.array_windows().map(|[start, end]| end - start));
    require(lengths.iter().any(|&length| length != longest))?;
    for [taker, giver] in lengths[1..].as_chunks_mut().0 {
        let traded = (longest - *taker).min(*giver);
        *taker += traded;
        *giver -= traded;
    }

    let order = shuffled(draft, lengths.len());
    let mut lengths = Vec::from_iter(order.into_iter().map(|sequence| lengths[sequence]));
    let shortest = (0..lengths.len()).min_by_key(|&sequence| lengths[sequence]);
    lengths.swap(0, shortest.unwrap_or(0));
    let mut end = 0;
    for (offset, length) in draft.values("cu_seqlens")?[1..].iter_mut().zip(lengths) {
        end += length;
        *offset = end as f64;
    }
    Ok(())
}

/// The values of every second sequence are NaN. A weight of zero does not keep them out.
fn nan_neighbours(draft: &mut Draft<'_>) -> Result<()> {
    require(draft.size("batch_size")? > 1)?;
    let width = draft.size("num_kv_heads")? * draft.size("head_dim")?;
    let offsets = offsets(draft)?;
    let values = draft.values("v")?;
    for [start, end] in offsets[1..].as_chunks().0 {
        values[start * width..end * width].fill(f64::NAN);
    }
    Ok(())
}
