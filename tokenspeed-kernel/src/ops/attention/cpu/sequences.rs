//! Where each sequence's queries and keys lie, from indices that are checked on the way.

use std::ops::Range;

use crate::{
    Error, Result, View,
    ops::{attention::Heads, host::read_indices},
};

pub struct Sequence<'a> {
    pub queries: usize,
    pub keys: usize,
    place: Place<'a>,
}

enum Place<'a> {
    Packed { first_token: usize },
    Paged { pages: &'a [i64], page_size: usize },
}

impl Sequence<'_> {
    /// The sequences with these tokens in `q`, and in `k` and `v`.
    pub fn all_packed(queries: &[Range<usize>], keys: &[Range<usize>]) -> Vec<Self> {
        let sequence = |(queries, keys): (&Range<usize>, &Range<usize>)| Self {
            queries: queries.len(),
            keys: keys.len(),
            place: Place::Packed {
                first_token: keys.start,
            },
        };
        queries.iter().zip(keys).map(sequence).collect()
    }

    /// The token, or the slot of the cache, that holds one of its keys.
    #[inline(always)]
    pub fn token_of(&self, key: usize) -> usize {
        match self.place {
            Place::Packed { first_token } => first_token + key,
            Place::Paged { pages, page_size } => {
                pages[key / page_size] as usize * page_size + key % page_size
            }
        }
    }
}

/// Each sequence's tokens in `packed`, by the offsets of `role`.
pub fn packed_tokens(
    role: &str,
    offsets: &View<'_>,
    packed: &View<'_>,
) -> Result<Vec<Range<usize>>> {
    let offsets = read_indices(offsets)?;
    let tokens = packed.dims()[0];
    let spans_all = offsets.first() == Some(&0) && offsets.last() == Some(&(tokens as i64));
    if !spans_all || !offsets.is_sorted() {
        return Err(Error::invalid(format!(
            "{role} must rise from 0 to the {tokens} tokens"
        )));
    }
    let ranges = offsets.array_windows();
    Ok(ranges
        .map(|&[start, end]| start as usize..end as usize)
        .collect())
}

/// A GPU kernel may rely on the stated maximum, so a wrong one must show here too.
pub fn check_longest(role: &str, sequences: &[Range<usize>], key: &str, max: usize) -> Result<()> {
    match sequences.iter().position(|tokens| tokens.len() > max) {
        Some(at) => Err(Error::invalid(format!(
            "{role} gives sequence {at} {} tokens, but {key} is {max}",
            sequences[at].len()
        ))),
        None => Ok(()),
    }
}

/// A page table and its sequences' lengths.
pub struct Pages {
    table: Vec<i64>,
    lens: Vec<i64>,
    lens_role: &'static str,
    page_count: usize,
    page_size: usize,
}

impl Pages {
    pub fn read(
        table: &View<'_>,
        cache: &View<'_>,
        lens_role: &'static str,
        lens: &View<'_>,
    ) -> Result<Self> {
        Ok(Self {
            table: read_indices(table)?,
            lens: read_indices(lens)?,
            lens_role,
            page_count: cache.dims()[0],
            page_size: cache.dims()[1],
        })
    }

    /// As [`check_longest`], for `max_seqlen_k`.
    pub fn check_longest(&self, max: usize) -> Result<()> {
        match self.lens.iter().position(|&len| len > max as i64) {
            Some(at) => Err(Error::invalid(format!(
                "{}[{at}] is {}, but max_seqlen_k is {max}",
                self.lens_role, self.lens[at]
            ))),
            None => Ok(()),
        }
    }

    /// The sequences that have these numbers of queries.
    pub fn sequences(
        &self,
        heads: &Heads,
        queries: impl Iterator<Item = usize>,
    ) -> Result<Vec<Sequence<'_>>> {
        let page_size = self.page_size;
        let rows = self.table.chunks(self.table.len() / self.lens.len());
        let mut sequences = Vec::with_capacity(self.lens.len());
        for (sequence, (pages, queries)) in rows.zip(queries).enumerate() {
            let len = self.lens[sequence];
            // A negative length or page becomes too large.
            let keys = len as usize;
            let room = pages.len() * page_size;
            if keys > room {
                return Err(Error::invalid(format!(
                    "{}[{sequence}] is {len}, but page_table has room for {room}",
                    self.lens_role
                )));
            }

            let visible = heads.visible_to_any(queries, keys);
            let mut used = visible.start / page_size..visible.end.div_ceil(page_size);
            if let Some(at) = used.find(|&at| pages[at] as usize >= self.page_count) {
                return Err(Error::invalid(format!(
                    "page_table[{sequence}, {at}] is {}, but there are {} pages",
                    pages[at], self.page_count
                )));
            }
            sequences.push(Sequence {
                queries,
                keys,
                place: Place::Paged { pages, page_size },
            });
        }
        Ok(sequences)
    }
}
