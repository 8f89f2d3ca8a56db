//! Attention on the CPU. A block of keys is converted once, for all the queries that share it.

use std::ops::Range;

use rayon::prelude::*;

use super::{Decode, Heads, MhaPrefill};
use crate::{
    Device, Element, Error, Result, Rows, RowsMut, kernel,
    ops::{
        host::read_indices,
        simd::{InstructionSet, exp, larger, reduce, widen_into, with_element},
    },
};

/// Keys per block, and elements of a head that are summed in registers.
const BLOCK: usize = 64;
const TOKENS_PER_TASK: usize = 32;
/// Multiply-adds that are worth waking a thread for.
const THREADED_WORK: usize = 1 << 18;

#[kernel(
    family = "attention",
    mode = "decode",
    solution = "cpu",
    tags = ["portability", "determinism"],
    device = "cpu",
    supports = ["window", "scale", "strided", "page_table_dtype", "seq_lens_dtype"],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_decode(device: &Device, op: Decode<'_>) -> Result<()> {
    with_element!(op.q().dtype(), decode(device, op))
}

#[kernel(
    family = "attention",
    mode = "mha_prefill",
    solution = "cpu",
    tags = ["portability", "determinism"],
    device = "cpu",
    supports = ["window", "scale", "strided", "cu_seqlens_dtype"],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_prefill(device: &Device, op: MhaPrefill<'_>) -> Result<()> {
    with_element!(op.q().dtype(), prefill(device, op))
}

/// The inputs of a call, with a row per head.
struct Tensors<'a, T> {
    heads: Heads,
    q: Rows<'a, T>,
    k: Rows<'a, T>,
    v: Rows<'a, T>,
}

/// Neighbouring tokens of one sequence, under some of the kv heads.
struct Task<'a, T> {
    /// The row of `q` that goes with the first of `out`.
    first_query: usize,
    /// `[tokens, kv heads, group]` rows.
    out: RowsMut<'a, T>,
    kv_heads: Range<usize>,
    /// The keys of the sequence up to the first token's own.
    keys: usize,
    /// The sequence's keys lie in these pages of `page_size` tokens. A packed one has one page.
    pages: &'a [i64],
    page_size: usize,
    /// The tokens between the starts of pages 0 and 1.
    page_pitch: usize,
}

fn decode<T: Element>(device: &Device, op: Decode<'_>) -> Result<()> {
    let heads = op.heads();
    let tensors = Tensors::<T> {
        heads,
        q: op.q().as_rows()?,
        k: op.k_cache().as_rows()?,
        v: op.v_cache().as_rows()?,
    };
    let table = read_indices(op.page_table())?;
    let lens = read_indices(op.seq_lens())?;
    let page_count = op.k_cache().dims()[0];
    let page_size = op.page_size();

    let mut out = op.into_out().into_rows()?;
    let mut tasks = Vec::with_capacity(lens.len() * heads.kv);
    for (sequence, (pages, &len)) in table
        .chunks(table.len() / lens.len())
        .zip(&lens)
        .enumerate()
    {
        // A negative length or page becomes too large.
        let keys = len as usize;
        let room = pages.len() * page_size;
        if keys > room {
            return Err(Error::invalid(format!(
                "seq_lens[{sequence}] is {len}, but page_table has room for {room}"
            )));
        }
        let mut used = heads.visible(keys).start / page_size..keys.div_ceil(page_size);
        if let Some(at) = used.find(|&at| pages[at] as usize >= page_count) {
            let page = pages[at];
            return Err(Error::invalid(format!(
                "page_table[{sequence}, {at}] is {page}, but there are {page_count} pages"
            )));
        }
        tasks.extend((0..heads.kv).map(|head| Task {
            first_query: sequence * heads.q + head * heads.group(),
            out: out.take_front(heads.group()),
            kv_heads: head..head + 1,
            keys,
            pages,
            page_size,
            page_pitch: page_size,
        }));
    }
    run(device, &tensors, tasks)
}

fn prefill<T: Element>(device: &Device, op: MhaPrefill<'_>) -> Result<()> {
    let heads = op.heads();
    let tensors = Tensors::<T> {
        heads,
        q: op.q().as_rows()?,
        k: op.k().as_rows()?,
        v: op.v().as_rows()?,
    };
    let offsets = read_indices(op.cu_seqlens())?;
    let tokens = op.q().dims()[0];
    if offsets.first() != Some(&0)
        || offsets.last() != Some(&(tokens as i64))
        || !offsets.is_sorted()
    {
        return Err(Error::invalid(format!(
            "cu_seqlens must rise from 0 to the {tokens} tokens"
        )));
    }

    let mut out = op.into_out().into_rows()?;
    let mut tasks = Vec::new();
    for pages @ &[start, end] in offsets.array_windows() {
        let len = (end - start) as usize;
        tasks.extend((0..len).step_by(TOKENS_PER_TASK).map(|token| Task {
            first_query: (start as usize + token) * heads.q,
            out: out.take_front(TOKENS_PER_TASK.min(len - token) * heads.q),
            kv_heads: 0..heads.kv,
            keys: token + 1,
            pages,
            page_size: tokens,
            page_pitch: 1,
        }));
    }
    run(device, &tensors, tasks)
}

fn run<T: Element>(
    device: &Device,
    tensors: &Tensors<'_, T>,
    tasks: Vec<Task<'_, T>>,
) -> Result<()> {
    let simd = InstructionSet::of(device)?;
    let dim = tensors.heads.dim;
    let work: usize = tasks
        .iter()
        .map(|task| task.out.len() * dim * task.keys.max(8))
        .sum();
    let min_len = (THREADED_WORK * tasks.len()).div_ceil(work);
    let pitch = dim.next_multiple_of(BLOCK);
    tasks
        .into_par_iter()
        .with_min_len(min_len)
        .try_for_each(|mut task| {
            let queries = task.out.len() / task.kv_heads.len();
            let mut scratch =
                device.host_scratch::<f32>(2 * BLOCK * pitch + queries * (2 * pitch + 2))?;
            for kv_head in task.kv_heads.clone() {
                scratch.fill(0.0);
                simd.vectorize(
                    #[inline(always)]
                    || attend(tensors, &mut task, kv_head, &mut scratch),
                );
            }
            Ok(())
        })
}

/// `scratch` is zeros: a block of keys (transposed) and of values, then each query's state.
#[inline(always)]
fn attend<T: Element>(
    tensors: &Tensors<'_, T>,
    task: &mut Task<'_, T>,
    kv_head: usize,
    scratch: &mut [f32],
) {
    let Tensors { heads, q, k, v } = tensors;
    let group = heads.group();
    let pitch = heads.dim.next_multiple_of(BLOCK);
    let state_len = 2 * pitch + 2;
    let (block, states) = scratch.split_at_mut(2 * BLOCK * pitch);
    let (keys, values) = block.as_chunks_mut::<BLOCK>().0.split_at_mut(pitch);

    let rows_per_token = task.kv_heads.len() * group;
    let first_row = (kv_head - task.kv_heads.start) * group;
    let row_of = |query: usize| query / group * rows_per_token + first_row + query % group;
    for (query, state) in states.chunks_exact_mut(state_len).enumerate() {
        widen_into(&q[task.first_query + row_of(query)], state);
        state[2 * pitch] = f32::MIN;
    }

    let end = task.keys + states.len() / state_len / group - 1;
    for first in (heads.visible(task.keys).start..end).step_by(BLOCK) {
        for (column, key) in (first..end).take(BLOCK).enumerate() {
            let token =
                task.pages[key / task.page_size] as usize * task.page_pitch + key % task.page_size;
            let row = token * heads.kv + kv_head;
            for (transposed, element) in keys.iter_mut().zip(&k[row]) {
                transposed[column] = element.widen();
            }
            widen_into(&v[row], &mut values.as_flattened_mut()[column * pitch..]);
        }
        for (query, state) in states.chunks_exact_mut(state_len).enumerate() {
            let visible = heads.visible(task.keys + query / group);
            let columns =
                visible.start.saturating_sub(first)..visible.end.saturating_sub(first).min(BLOCK);
            if !columns.is_empty() {
                absorb(&keys[..heads.dim], values, columns, heads.scale, state);
            }
        }
    }

    for (query, state) in states.chunks_exact(state_len).enumerate() {
        let total = state[2 * pitch + 1];
        let share = if total == 0.0 { 0.0 } else { total.recip() };
        for (out, sum) in task.out[row_of(query)].iter_mut().zip(&state[pitch..]) {
            *out = T::narrow(sum * share);
        }
    }
}

/// `state` is the query, its weighted sum of values, its highest score, and its sum of weights.
#[inline(always)]
fn absorb(
    keys: &[[f32; BLOCK]],
    values: &[[f32; BLOCK]],
    columns: Range<usize>,
    scale: f32,
    state: &mut [f32],
) {
    let Some((vectors, [top, total])) = state.split_last_chunk_mut() else {
        return;
    };
    let (query, sums) = vectors.split_at_mut(vectors.len() / 2);
    let mut weights = [0.0; BLOCK];
    for (element, row) in query.iter().zip(keys) {
        for column in 0..BLOCK {
            weights[column] += element * row[column];
        }
    }
    for (column, weight) in (0u32..).zip(&mut weights) {
        *weight = if (columns.start as u32..columns.end as u32).contains(&column) {
            *weight * scale
        } else {
            f32::NEG_INFINITY
        };
    }
    let new_top = reduce(&weights, *top, |score| score, larger);
    for weight in &mut weights {
        *weight = exp(*weight - new_top);
    }
    let shrink = exp(*top - new_top);
    (*top, *total) = (
        new_top,
        *total * shrink + reduce(&weights, 0.0, |weight| weight, |a, b| a + b),
    );
    let parts = sums.len() / BLOCK;
    for (part, sums) in sums.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
        let mut added = [0.0; BLOCK];
        for column in columns.clone() {
            let (weight, value) = (weights[column], &values[column * parts + part]);
            for lane in 0..BLOCK {
                added[lane] += weight * value[lane];
            }
        }
        for lane in 0..BLOCK {
            sums[lane] = sums[lane] * shrink + added[lane];
        }
    }
}
