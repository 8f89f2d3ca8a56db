//! Which tokens each query sees, from the indices of a call.

use super::Visible;
use crate::{
    Expected, Inputs, Result,
    ops::{
        attention::{
            Heads,
            generated::{Attention, Packed, Paged},
        },
        define::indices_in,
    },
};

/// The heads with the scale and the logit cap that kernels are given.
fn heads_of<O: Attention>(inputs: &Inputs<'_>) -> Result<Heads> {
    let heads = O::heads_of(&inputs.problem().shape)?;
    Ok(heads.scored_by(inputs.scalar("scale")?, inputs.scalar("logit_cap")?))
}

impl Visible {
    /// Adds the queries of one sequence. `token_of` gives the token that holds one of its keys.
    fn push(
        &mut self,
        heads: &Heads,
        queries: usize,
        keys: usize,
        token_of: impl Fn(usize) -> i32,
    ) {
        let seen = heads.visible_to_any(queries, keys);
        let first = self.tokens.len();
        let place_of = |key: usize| (first + key - seen.start) as i32;
        for query in 0..queries {
            let visible = heads.visible_to(query, queries, keys);
            self.spans.push([visible.start, visible.end].map(place_of));
        }
        self.tokens.extend(seen.map(token_of));
    }
}

pub(in crate::ops::attention) fn paged_reference<O: Paged>(
    inputs: &Inputs<'_>,
) -> Result<Vec<Expected>> {
    let heads = heads_of::<O>(inputs)?;
    let page_size = inputs.size("page_size")?;
    let table = indices_in(inputs.get("page_table")?)?;
    let lens = indices_in(inputs.get(O::LENGTHS)?)?;
    let query_counts = O::queries_of(&inputs.problem().shape)?;

    let mut visible = Visible::default();
    let sequences = table.chunks(table.len() / lens.len()).zip(lens);
    for ((pages, len), queries) in sequences.zip(query_counts.iter()) {
        let slot_of =
            |key: usize| pages[key / page_size] * page_size as i32 + (key % page_size) as i32;
        visible.push(&heads, queries, len as usize, slot_of);
    }
    super::expected(inputs, heads, [O::KEYS, O::VALUES], &visible)
}

pub(in crate::ops::attention) fn packed_reference<O: Packed>(
    inputs: &Inputs<'_>,
) -> Result<Vec<Expected>> {
    let heads = heads_of::<O>(inputs)?;
    let query_offsets = indices_in(inputs.get(O::QUERY_OFFSETS)?)?;
    let key_offsets = indices_in(inputs.get(O::KEY_OFFSETS)?)?;

    let mut visible = Visible::default();
    let sequences = query_offsets
        .array_windows()
        .zip(key_offsets.array_windows());
    for ([first_query, query_end], &[first_key, key_end]) in sequences {
        let queries = (query_end - first_query) as usize;
        let keys = (key_end - first_key) as usize;
        visible.push(&heads, queries, keys, |key| first_key + key as i32);
    }
    super::expected(inputs, heads, [O::KEYS, O::VALUES], &visible)
}
