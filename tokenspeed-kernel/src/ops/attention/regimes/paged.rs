//! Hard inputs of `attention.decode`.

use super::{LOUD_KEY, shift_scores, spread_scores, spread_values};
use crate::{
    Draft, Regime, Result,
    ops::{attention::Heads, define::no_index, hard_values::shuffled},
};

pub const REGIMES: &[Regime] = &[
    Regime::new("nan_in_unused_slots", nan_in_unused_slots),
    Regime::new("padded_page_table", padded_page_table),
    Regime::new("understated_length", understated_length),
    Regime::new("shifted_scores", |draft| {
        shift_scores(draft, "k_cache", "v_cache")
    }),
    Regime::new("spread_scores", loud_unused_keys),
    Regime::new("wide_range", |draft| spread_values(draft, "v_cache")),
];

/// Sequences of given lengths in a cache with one page to spare.
struct Paging {
    heads: Heads,
    page_size: usize,
    lengths: Vec<usize>,
    /// Per sequence, its pages.
    pages: Vec<Vec<usize>>,
}

impl Paging {
    /// Writes the lengths and the page table, whose unused entries name the spare page.
    fn lay_out(draft: &mut Draft<'_>, lengths: Vec<usize>, spare_width: usize) -> Result<Self> {
        let page_size = draft.size("page_size")?;
        let pages_of = |length: &usize| length.div_ceil(page_size);
        let stated = pages_of(&draft.size("seq_len")?);
        let width = lengths.iter().map(pages_of).fold(stated, usize::max) + spare_width;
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
        for (value, &length) in draft.values("seq_lens")?.iter_mut().zip(&lengths) {
            *value = length as f64;
        }
        Ok(Self {
            heads: Heads::of_shape(&draft.problem().shape)?,
            page_size,
            lengths,
            pages,
        })
    }

    /// Changes each head of each slot that no query sees.
    fn change_unused(&self, cache: &mut [f64], change: impl Fn(&mut [f64])) {
        let slot_len = self.heads.kv * self.heads.dim;
        let mut is_seen = vec![false; cache.len() / slot_len];
        for (pages, &length) in self.pages.iter().zip(&self.lengths) {
            for key in self.heads.visible(length) {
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

/// Lengths up to the stated one. The first is near it, and ends inside a page.
fn uneven_lengths(draft: &mut Draft<'_>) -> Result<Vec<usize>> {
    let stated = draft.size("seq_len")?;
    let ends_with_a_page = stated > 1 && stated.is_multiple_of(draft.size("page_size")?);
    let mut lengths = vec![stated - usize::from(ends_with_a_page)];
    for _ in 1..draft.size("batch")? {
        lengths.push(1 + draft.below(stated));
    }
    Ok(lengths)
}

/// After each length, before each window, and in the spare page.
fn nan_in_unused_slots(draft: &mut Draft<'_>) -> Result<()> {
    let lengths = uneven_lengths(draft)?;
    let paging = Paging::lay_out(draft, lengths, 0)?;
    for role in ["k_cache", "v_cache"] {
        paging.change_unused(draft.values(role)?, |head| head.fill(f64::NAN));
    }
    Ok(())
}

/// The table is wider than any sequence, and has −1 for each page that holds no visible key.
fn padded_page_table(draft: &mut Draft<'_>) -> Result<()> {
    const SPARE_WIDTH: usize = 3;
    let lengths = uneven_lengths(draft)?;
    let paging = Paging::lay_out(draft, lengths, SPARE_WIDTH)?;
    let width = draft.size("pages_per_sequence")?;
    let none = no_index(draft.dtype_of("page_table")?);
    let rows = draft.values("page_table")?.chunks_exact_mut(width);
    for (row, &length) in rows.zip(&paging.lengths) {
        let visible = paging.heads.visible(length);
        row[..visible.start / paging.page_size].fill(none);
        row[visible.end.div_ceil(paging.page_size)..].fill(none);
    }
    Ok(())
}

/// One sequence is far longer than the stated mean.
fn understated_length(draft: &mut Draft<'_>) -> Result<()> {
    let mut lengths = uneven_lengths(draft)?;
    let longest = draft.below(lengths.len());
    lengths[longest] = 2 * draft.size("seq_len")? + 2 * draft.size("page_size")? + 301;
    Paging::lay_out(draft, lengths, 0).map(drop)
}

/// As [`spread_scores`], and the keys that no query sees would win by far.
fn loud_unused_keys(draft: &mut Draft<'_>) -> Result<()> {
    /// Above any normal draw.
    const DEVIATIONS: f64 = 9.0;
    let lengths = uneven_lengths(draft)?;
    let paging = Paging::lay_out(draft, lengths, 0)?;
    spread_scores(draft, "k_cache", "v_cache")?;
    paging.change_unused(draft.values("k_cache")?, |key| {
        key[0] = DEVIATIONS * LOUD_KEY
    });
    Ok(())
}
