//! Hard inputs of attention.

mod merge;
mod packed;
mod paged;
mod scores;

pub(super) use merge::REGIMES as OF_MERGE;

use super::generated::{Packed, Paged};
use crate::Regime;

pub(super) const fn paged<O: Paged>() -> [Regime; 8] {
    [
        Regime::new("nan_in_unused_slots", paged::nan_in_unused_slots::<O>),
        Regime::new("padded_page_table", paged::padded_page_table::<O>),
        Regime::new("understated_length", paged::understated_length::<O>),
        Regime::new("shifted_scores", scores::shift_scores::<O>),
        Regime::new("spread_scores", paged::loud_unused_keys::<O>),
        Regime::new("wide_range", scores::spread_values::<O>),
        Regime::new("usual_cap", scores::usual_cap),
        Regime::new("far_sinks", scores::far_sinks),
    ]
}

pub(super) const fn packed<O: Packed>() -> [Regime; 7] {
    [
        Regime::new("uneven_sequences", packed::uneven_sequences::<O>),
        Regime::new("nan_neighbours", packed::nan_neighbours::<O>),
        Regime::new("shifted_scores", scores::shift_scores::<O>),
        Regime::new("spread_scores", scores::spread_scores::<O>),
        Regime::new("wide_range", scores::spread_values::<O>),
        Regime::new("usual_cap", scores::usual_cap),
        Regime::new("far_sinks", scores::far_sinks),
    ]
}

/// The regimes of an op without sinks. Theirs comes last in both lists.
pub(super) const fn without_sinks(regimes: &[Regime]) -> &[Regime] {
    regimes.split_at(regimes.len() - 1).0
}
