//! Hard inputs of the ops on a paged cache.

use std::ops::Range;

use super::scores::{Loud, spread_scores};
use crate::{
    Draft, Result,
    ops::{
        attention::{Heads, generated::Paged},
        define::no_index,
        hard_values::{require, shuffled},
    },
};

/// Sequences of given lengths in a cache with one page to spare.
struct Paging {
    heads: Heads,
    page_size: usize,
    /// Per sequence, the keys that its queries see.
    visible: Vec<Range<usize>>,
    /// Per sequence, its pages.
    pages: Vec<Vec<usize>>,
}

impl Paging {
    /// Writes the lengths and the page table, whose unused entries name the spare page.
    fn lay_out<O: Paged>(
        draft: &mut Draft<'_>,
        lengths: Vec<usize>,
        spare_width: usize,
    ) -> Result<Self> {
        let page_size = draft.size("page_size")?;
        let pages_of = |length: &usize| length.div_ceil(page_size);
        let usual_width = draft.size("pages_per_sequence")?;
        let width = lengths.iter().map(pages_of).fold(usual_width, usize::max) + spare_width;
        let used: usize = lengths.iter().map(pages_of).sum();
        draft.set_size("pages_per_sequence", width)?;
        draft.set_size("pages", used + 1)?;

        let mut free = shuffled(draft, used + 1);
        let table = draft.values("page_table")?;
        table.fill(free[0] as f64);
        let mut pages = Vec::new();
        for (row, length) in table.chunks_exact_mut(width).zip(&lengths) {
            let own = free.split_off(free.len() - pages_of(length));
            for (entry, &page) in row.iter_mut().zip(&own) {
                *entry = page as f64;
            }
            pages.push(own);
        }
        for (value, &length) in draft.values(O::LENGTHS)?.iter_mut().zip(&lengths) {
            *value = length as f64;
        }

        let heads = O::heads_of(&draft.problem().shape)?;
        let queries = O::queries_of(&draft.problem().shape)?;
        let sequences = queries.iter().zip(lengths);
        let visible = sequences.map(|(queries, keys)| heads.visible_to_any(queries, keys));
        Ok(Self {
            heads,
            page_size,
            visible: visible.collect(),
            pages,
        })
    }

    /// Changes each head of each slot that no query sees.
    fn change_unused(&self, cache: &mut [f64], change: impl Fn(&mut [f64])) {
        let slot_len = self.heads.kv * self.heads.dim;
        let mut is_seen = vec![false; cache.len() / slot_len];
        for (pages, visible) in self.pages.iter().zip(&self.visible) {
            for key in visible.clone() {
                is_seen[pages[key / self.page_size] * self.page_size + key % self.page_size] = true;
            }
        }
        for (slot, is_seen) in cache.chunks_exact_mut(slot_len).zip(is_seen) {
            if !is_seen {
                slot.chunks_exact_mut(self.heads.dim).for_each(&change);
            }
        }
    }
}

/// Lengths up to the stated one, or else a sequence's queries. The first is near it, and ends
/// inside a page.
fn uneven_lengths<O: Paged>(draft: &mut Draft<'_>) -> Result<Vec<usize>> {
    let stated = O::stated_of(&draft.problem().shape)?;
    let ends_with_a_page = stated.mean.is_multiple_of(draft.size("page_size")?);
    let mut lengths = vec![stated.mean - usize::from(ends_with_a_page)];
    for _ in 1..stated.batch {
        lengths.push(1 + draft.below(stated.mean));
    }
    let queries = O::queries_of(&draft.problem().shape)?;
    for (length, queries) in lengths.iter_mut().zip(queries.iter()) {
        *length = queries.max(*length);
    }
    Ok(lengths)
}

/// After each length, before each window, and in the spare page.
pub(super) fn nan_in_unused_slots<O: Paged>(draft: &mut Draft<'_>) -> Result<()> {
    let lengths = uneven_lengths::<O>(draft)?;
    let paging = Paging::lay_out::<O>(draft, lengths, 0)?;
    for role in [O::KEYS, O::VALUES] {
        paging.change_unused(draft.values(role)?, |head| head.fill(f64::NAN));
    }
    Ok(())
}

/// The table is wider than any sequence, and has −1 for each page that holds no visible key.
pub(super) fn padded_page_table<O: Paged>(draft: &mut Draft<'_>) -> Result<()> {
    const SPARE_WIDTH: usize = 3;
    let lengths = uneven_lengths::<O>(draft)?;
    let paging = Paging::lay_out::<O>(draft, lengths, SPARE_WIDTH)?;
    let width = draft.size("pages_per_sequence")?;
    let none = no_index(draft.dtype_of("page_table")?);
    let rows = draft.values("page_table")?.chunks_exact_mut(width);
    for (row, visible) in rows.zip(&paging.visible) {
        row[..visible.start / paging.page_size].fill(none);
        row[visible.end.div_ceil(paging.page_size)..].fill(none);
    }
    Ok(())
}

/// One sequence is far longer than the stated mean, or as long as the stated maximum allows.
pub(super) fn understated_length<O: Paged>(draft: &mut Draft<'_>) -> Result<()> {
    let stated = O::stated_of(&draft.problem().shape)?;
    require(stated.max != Some(stated.mean))?;
    let far_longer = 2 * stated.mean + 2 * draft.size("page_size")? + 301;
    let mut lengths = uneven_lengths::<O>(draft)?;
    let longest = draft.below(lengths.len());
    lengths[longest] = stated.max.unwrap_or(far_longer);
    Paging::lay_out::<O>(draft, lengths, 0).map(drop)
}

/// As [`spread_scores`], and the keys that no query sees would win by far.
pub(super) fn loud_unused_keys<O: Paged>(draft: &mut Draft<'_>) -> Result<()> {
    /// Above any normal draw.
    const DEVIATIONS: f64 = 9.0;
    let lengths = uneven_lengths::<O>(draft)?;
    let paging = Paging::lay_out::<O>(draft, lengths, 0)?;
    spread_scores::<O>(draft)?;
    let loud = Loud::of::<O>(draft)?;
    paging.change_unused(draft.values(O::KEYS)?, |key| {
        key[loud.element] = DEVIATIONS * loud.factor
    });
    Ok(())
}
