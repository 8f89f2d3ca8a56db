//! The online softmax. A block of keys is converted once, for all the queries that share it.

use std::ops::Range;

use super::sequences::Sequence;
use crate::{
    DType, Element, F8E4M3, Result, Rows, View,
    ops::{
        attention::Heads,
        simd::{exp, larger, reduce, widen_into},
    },
};

/// Keys per block, and elements of a head that are summed in registers.
const BLOCK: usize = 64;

/// The inputs of a call, with a row per head.
pub struct Tensors<'a, T> {
    pub heads: Heads,
    pub q: Rows<'a, T>,
    pub k: Stored<'a, T>,
    pub v: Stored<'a, T>,
    pub sinks: Option<&'a [f32]>,
    /// The scale of the scores, times that of the stored keys.
    pub score_scale: f32,
    pub value_scale: f32,
}

/// Keys or values.
pub enum Stored<'a, T> {
    Plain(Rows<'a, T>),
    Fp8(Rows<'a, F8E4M3>),
}

impl<'a, T: Element> Stored<'a, T> {
    pub fn of(view: &View<'a>) -> Result<Self> {
        match view.dtype() {
            DType::F8E4M3 => view.as_rows().map(Self::Fp8),
            _ => view.as_rows().map(Self::Plain),
        }
    }

    /// Converts as much of a row as `to` holds.
    #[inline(always)]
    fn widen_into(&self, row: usize, to: &mut [f32]) {
        match self {
            Self::Plain(rows) => widen_into(&rows[row], to),
            Self::Fp8(rows) => widen_into(&rows[row], to),
        }
    }

    #[inline(always)]
    fn transpose_into(&self, row: usize, block: &mut [[f32; BLOCK]], column: usize) {
        match self {
            Self::Plain(rows) => fill_column(&rows[row], block, column),
            Self::Fp8(rows) => fill_column(&rows[row], block, column),
        }
    }
}

#[inline(always)]
fn fill_column<T: Element>(elements: &[T], block: &mut [[f32; BLOCK]], column: usize) {
    for (row, element) in block.iter_mut().zip(elements) {
        row[column] = element.widen();
    }
}

/// One head of one token.
pub struct Query<'a, T> {
    /// Its row in `q`.
    pub row: usize,
    pub visible: Range<usize>,
    pub out: &'a mut [T],
    pub lse: Option<&'a mut f32>,
}

/// Neighbouring tokens of one sequence, under one kv head.
pub struct Task<'a, T> {
    pub sequence: &'a Sequence<'a>,
    pub kv_head: usize,
    /// In the order of their tokens.
    pub queries: Vec<Query<'a, T>>,
}

impl<T> Task<'_, T> {
    /// The keys that any of its queries sees.
    pub fn keys(&self) -> Range<usize> {
        match (self.queries.first(), self.queries.last()) {
            (Some(first), Some(last)) => first.visible.start..last.visible.end,
            _ => 0..0,
        }
    }
}

/// What the softmax of one query has come to.
struct State<'a> {
    query: &'a mut [f32],
    /// The weighted sum of values, in whole blocks.
    sums: &'a mut [[f32; BLOCK]],
    /// The highest score.
    top: f32,
    /// The sum of weights.
    total: f32,
}

/// A block of keys and of values, and each query with its sums.
pub fn scratch_len(heads: &Heads, queries: usize) -> usize {
    let token_len = heads.dim + heads.value_dim.next_multiple_of(BLOCK);
    (BLOCK + queries) * token_len
}

/// `scratch` is [`scratch_len`] zeros.
#[inline(always)]
pub fn attend<T: Element>(tensors: &Tensors<'_, T>, task: Task<'_, T>, scratch: &mut [f32]) {
    let heads = &tensors.heads;
    let value_pitch = heads.value_dim.next_multiple_of(BLOCK);
    let (transposed_keys, rest) = scratch.split_at_mut(BLOCK * heads.dim);
    let (values, rest) = rest.split_at_mut(BLOCK * value_pitch);
    let transposed_keys = transposed_keys.as_chunks_mut::<BLOCK>().0;

    let mut states = Vec::with_capacity(task.queries.len());
    for (query, room) in task
        .queries
        .iter()
        .zip(rest.chunks_exact_mut(heads.dim + value_pitch))
    {
        let (wide_query, sums) = room.split_at_mut(heads.dim);
        widen_into(&tensors.q[query.row], wide_query);
        let sink = tensors
            .sinks
            .map_or(f32::NEG_INFINITY, |sinks| sinks[query.row % heads.q]);
        // It is finite, so that subtracting it from −∞ gives no NaN.
        let top = sink.max(f32::MIN);
        states.push(State {
            query: wide_query,
            sums: sums.as_chunks_mut().0,
            top,
            total: exp(sink - top),
        });
    }

    let keys = task.keys();
    for first in keys.clone().step_by(BLOCK) {
        for (column, key) in (first..keys.end).take(BLOCK).enumerate() {
            let row = task.sequence.token_of(key) * heads.kv + task.kv_head;
            tensors.k.transpose_into(row, transposed_keys, column);
            let value = &mut values[column * value_pitch..][..heads.value_dim];
            tensors.v.widen_into(row, value);
        }
        for (Query { visible, .. }, state) in task.queries.iter().zip(&mut states) {
            let columns =
                visible.start.saturating_sub(first)..visible.end.saturating_sub(first).min(BLOCK);
            if !columns.is_empty() {
                let mut scores = scores(tensors, state.query, transposed_keys, &columns);
                if let Some(cap) = heads.logit_cap {
                    scores = capped(scores, cap, columns.clone());
                }
                state.absorb(scores, values.as_chunks().0, columns);
            }
        }
    }

    for (query, state) in task.queries.into_iter().zip(states) {
        let share = if state.total == 0.0 {
            0.0
        } else {
            tensors.value_scale / state.total
        };
        for (out, sum) in query.out.iter_mut().zip(state.sums.as_flattened()) {
            *out = T::narrow(sum * share);
        }
        if let Some(lse) = query.lse {
            *lse = state.top + state.total.ln();
        }
    }
}

/// The scores of a block, with −∞ outside `columns`.
#[inline(always)]
fn scores<T>(
    tensors: &Tensors<'_, T>,
    query: &[f32],
    transposed_keys: &[[f32; BLOCK]],
    columns: &Range<usize>,
) -> [f32; BLOCK] {
    let mut scores = [0.0; BLOCK];
    for (element, row) in query.iter().zip(transposed_keys) {
        for column in 0..BLOCK {
            scores[column] += element * row[column];
        }
    }
    for (column, score) in (0u32..).zip(&mut scores) {
        *score = if (columns.start as u32..columns.end as u32).contains(&column) {
            *score * tensors.score_scale
        } else {
            f32::NEG_INFINITY
        };
    }
    scores
}

/// Out of line and by value, so that scores without a cap stay in registers.
#[inline(never)]
fn capped(mut scores: [f32; BLOCK], cap: f32, columns: Range<usize>) -> [f32; BLOCK] {
    for score in &mut scores[columns] {
        *score = cap * (*score / cap).tanh();
    }
    scores
}

impl State<'_> {
    #[inline(always)]
    fn absorb(&mut self, scores: [f32; BLOCK], values: &[[f32; BLOCK]], columns: Range<usize>) {
        let top = reduce(&scores, self.top, |score| score, larger);
        let mut weights = scores;
        for weight in &mut weights {
            *weight = exp(*weight - top);
        }
        let shrink = exp(self.top - top);
        self.top = top;
        self.total = self.total * shrink + reduce(&weights, 0.0, |weight| weight, |a, b| a + b);

        let parts = self.sums.len();
        for (part, sums) in self.sums.iter_mut().enumerate() {
            let mut added = [0.0; BLOCK];
            for column in columns.clone() {
                let weight = weights[column];
                let value = &values[column * parts + part];
                for lane in 0..BLOCK {
                    added[lane] += weight * value[lane];
                }
            }
            for lane in 0..BLOCK {
                sums[lane] = sums[lane] * shrink + added[lane];
            }
        }
    }
}
