//! What a shape of each op stands for, and the indices and sinks that are generated from it.

use super::{Heads, lengths::Stated, runs::Runs};
use crate::{
    Error, Fill, Problem, Result, Shape,
    ops::define::{MAX_SIZE, permute},
};

pub(super) const DEFAULT_PAGE_SIZE: usize = 64;

/// About as heavy as all the keys of a long sequence, so that a kernel which ignores them cannot pass.
pub(super) const GENERATED_SINKS: Fill = Fill::Uniform(4.0, 9.0);

/// What the shared reference, costs and regimes need to know of an op.
pub(super) trait Attention {
    /// The role of its keys.
    const KEYS: &'static str;
    /// The role of its values.
    const VALUES: &'static str;

    /// Whether each value is the first elements of its key, as in an MLA cache.
    fn values_are_in_keys() -> bool {
        Self::KEYS == Self::VALUES
    }

    /// With the usual scale and no logit cap.
    fn heads_of(shape: &Shape) -> Result<Heads>;

    /// The queries of each sequence.
    fn queries_of(shape: &Shape) -> Result<Runs>;

    /// The keys of each sequence.
    fn keys_of(shape: &Shape) -> Result<Runs>;
}

/// An op on a paged cache. It has a `page_table`, and generates the sizes `pages` and
/// `pages_per_sequence`.
pub(super) trait Paged: Attention {
    /// The role of its sequences' lengths.
    const LENGTHS: &'static str;

    fn stated_of(shape: &Shape) -> Result<Stated>;
}

/// An op whose keys are packed one sequence after another.
pub(super) trait Packed: Attention {
    /// The role of the offsets of its queries.
    const QUERY_OFFSETS: &'static str;
    /// The role of the offsets of its keys.
    const KEY_OFFSETS: &'static str;
    /// The size that no sequence's queries exceed.
    const MAX_QUERIES: &'static str;
    /// The size that no sequence's keys exceed.
    const MAX_KEYS: &'static str;
}

pub(super) fn check_pages(pages: usize, pages_per_sequence: usize, page_size: usize) -> Result<()> {
    let most = pages.max(pages_per_sequence);
    if most.saturating_mul(page_size) > MAX_SIZE {
        return Err(Error::invalid(format!(
            "{most} pages of {page_size} are above the limit of {MAX_SIZE} tokens"
        )));
    }
    Ok(())
}

/// Enough pages for sequences of any lengths with this `mean`, and no more than fill the table.
pub(super) fn pool_size(batch: usize, mean: usize, page_size: usize, table_width: usize) -> usize {
    batch * table_width.min(mean.div_ceil(page_size).saturating_add(1))
}

pub(super) fn scatter_pages<O: Paged>(problem: &Problem, table: &mut [f64]) -> Result<()> {
    let stated = O::stated_of(&problem.shape)?;
    let page_size = problem.shape.size("page_size")?;
    let width = table.len() / stated.batch;
    if width == stated.mean.div_ceil(page_size) {
        permute(table);
        return Ok(());
    }

    // An uneven batch has fewer pages than its table has entries. The unused ones name page 0.
    let lengths = O::keys_of(&problem.shape)?;
    let used = Vec::from_iter(lengths.iter().map(|len| len.div_ceil(page_size)));
    let mut pages = table[..used.iter().sum()].to_vec();
    permute(&mut pages);
    table.fill(0.0);
    for (row, count) in table.chunks_exact_mut(width).zip(used) {
        row[..count].copy_from_slice(&pages.split_off(pages.len() - count));
    }
    Ok(())
}

pub(super) fn fill_lengths<O: Paged>(problem: &Problem, values: &mut [f64]) -> Result<()> {
    for (value, len) in values.iter_mut().zip(O::keys_of(&problem.shape)?.iter()) {
        *value = len as f64;
    }
    Ok(())
}

pub(super) fn fill_query_offsets<O: Attention>(
    problem: &Problem,
    values: &mut [f64],
) -> Result<()> {
    accumulate(O::queries_of(&problem.shape)?.iter(), values);
    Ok(())
}

pub(super) fn fill_key_offsets<O: Attention>(problem: &Problem, values: &mut [f64]) -> Result<()> {
    accumulate(O::keys_of(&problem.shape)?.iter(), values);
    Ok(())
}

/// Writes where each sequence starts, and then the sum of the lengths.
pub(super) fn accumulate(mut lengths: impl Iterator<Item = usize>, offsets: &mut [f64]) {
    let mut start = 0;
    for offset in offsets {
        *offset = start as f64;
        start += lengths.next().unwrap_or(0);
    }
}
