//! Attention on the CPU. A block of keys is converted once, for all the queries that share it.

use std::ops::Range;

use rayon::prelude::*;

use super::{Decode, Heads, MhaPrefill};
use crate::{
    Device, Element, Error, Result, kernel,
    ops::simd::{InstructionSet, exp, larger, reduce, widen_into, with_element},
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
    supports = ["window", "scale"],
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
    supports = ["window", "scale"],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_prefill(device: &Device, op: MhaPrefill<'_>) -> Result<()> {
    with_element!(op.q().dtype(), prefill(device, op))
}

/// Neighbouring tokens of one sequence, under some of the kv heads.
struct Task<'a, T> {
    /// `[tokens, kv heads, group, dim]`.
    q: &'a [T],
    out: &'a mut [T],
    kv_heads: Range<usize>,
    /// The keys of the sequence up to the first token's own.
    keys: usize,
    /// The sequence's keys lie in these pages of `page_size` tokens. A packed one has one page.
    pages: &'a [i32],
    page_size: usize,
    /// The tokens between the starts of pages 0 and 1.
    page_pitch: usize,
}

fn decode<T: Element>(device: &Device, op: Decode<'_>) -> Result<()> {
    let (q, k, v) = (
        op.q().as_slice::<T>()?,
        op.k_cache().as_slice()?,
        op.v_cache().as_slice()?,
    );
    let (table, lens, heads) = (
        op.page_table().as_slice::<i32>()?,
        op.seq_lens().as_slice::<i32>()?,
        op.heads(),
    );
    let (page_count, page_size, group_len) = (
        op.k_cache().dims()[0],
        op.page_size(),
        heads.group() * heads.dim,
    );
    let mut groups = q
        .chunks(group_len)
        .zip(op.into_out().into_slice()?.chunks_mut(group_len));
    let mut tasks = Vec::with_capacity(lens.len() * heads.kv);
    for (sequence, (pages, &len)) in table.chunks(table.len() / lens.len()).zip(lens).enumerate() {
        let (keys, room) = (len as usize, pages.len() * page_size);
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
        let task = |(head, (q, out))| Task {
            q,
            out,
            kv_heads: head..head + 1,
            keys,
            pages,
            page_size,
            page_pitch: page_size,
        };
        tasks.extend((0..heads.kv).zip(groups.by_ref()).map(task));
    }
    run(device, heads, k, v, tasks)
}

fn prefill<T: Element>(device: &Device, op: MhaPrefill<'_>) -> Result<()> {
    let (q, k, v) = (
        op.q().as_slice::<T>()?,
        op.k().as_slice()?,
        op.v().as_slice()?,
    );
    let (offsets, heads, tokens) = (
        op.cu_seqlens().as_slice::<i32>()?,
        op.heads(),
        op.q().dims()[0],
    );
    if (offsets[0], offsets[offsets.len() - 1] as usize) != (0, tokens) || !offsets.is_sorted() {
        return Err(Error::invalid(format!(
            "cu_seqlens must rise from 0 to the {tokens} tokens"
        )));
    }
    let (mut rest, mut tasks, token_len) =
        (op.into_out().into_slice()?, Vec::new(), heads.q * heads.dim);
    for pages @ &[start, end] in offsets.array_windows() {
        let (own, later) = rest.split_at_mut((end - start) as usize * token_len);
        let (q, task_len) = (
            &q[start as usize * token_len..][..own.len()],
            TOKENS_PER_TASK * token_len,
        );
        let task = |(keys, (q, out))| Task {
            q,
            out,
            kv_heads: 0..heads.kv,
            keys,
            pages,
            page_size: tokens,
            page_pitch: 1,
        };
        tasks.extend(
            (1..)
                .step_by(TOKENS_PER_TASK)
                .zip(q.chunks(task_len).zip(own.chunks_mut(task_len)))
                .map(task),
        );
        rest = later;
    }
    run(device, heads, k, v, tasks)
}

fn run<T: Element>(
    device: &Device,
    heads: Heads,
    k: &[T],
    v: &[T],
    tasks: Vec<Task<'_, T>>,
) -> Result<()> {
    let (simd, work) = (
        InstructionSet::of(device)?,
        tasks
            .iter()
            .map(|task| task.q.len() * task.keys.max(8))
            .sum::<usize>(),
    );
    let (min_len, pitch) = (
        (THREADED_WORK * tasks.len()).div_ceil(work),
        heads.dim.next_multiple_of(BLOCK),
    );
    tasks
        .into_par_iter()
        .with_min_len(min_len)
        .try_for_each(|mut task| {
            let queries = task.q.len() / heads.dim / task.kv_heads.len();
            let mut scratch =
                device.host_scratch::<f32>(2 * BLOCK * pitch + queries * (2 * pitch + 2))?;
            for kv_head in task.kv_heads.clone() {
                scratch.fill(0.0);
                simd.vectorize(
                    #[inline(always)]
                    || attend(heads, [k, v], &mut task, kv_head, &mut scratch),
                );
            }
            Ok(())
        })
}

/// `scratch` is zeros: a block of keys (transposed) and of values, then each query's state.
#[inline(always)]
fn attend<T: Element>(
    heads: Heads,
    [k, v]: [&[T]; 2],
    task: &mut Task<'_, T>,
    kv_head: usize,
    scratch: &mut [f32],
) {
    let (dim, group, pitch) = (heads.dim, heads.group(), heads.dim.next_multiple_of(BLOCK));
    let (block, states) = scratch.split_at_mut(2 * BLOCK * pitch);
    let (keys, values) = block.as_chunks_mut::<BLOCK>().0.split_at_mut(pitch);
    let (
        state_len,
        Range {
            start: first_head,
            end: end_head,
        },
    ) = (2 * pitch + 2, task.kv_heads.clone());
    let start_of = |query: usize| {
        ((query / group * (end_head - first_head) + kv_head - first_head) * group + query % group)
            * dim
    };
    for (query, state) in states.chunks_exact_mut(state_len).enumerate() {
        widen_into(&task.q[start_of(query)..][..dim], state);
        state[2 * pitch] = f32::MIN;
    }

    let end = task.keys + states.len() / state_len / group - 1;
    for first in (heads.visible(task.keys).start..end).step_by(BLOCK) {
        for (column, key) in (first..end).take(BLOCK).enumerate() {
            let token =
                task.pages[key / task.page_size] as usize * task.page_pitch + key % task.page_size;
            let start = (token * heads.kv + kv_head) * dim;
            keys.iter_mut()
                .zip(&k[start..][..dim])
                .for_each(|(row, element)| row[column] = element.widen());
            widen_into(
                &v[start..][..dim],
                &mut values.as_flattened_mut()[column * pitch..],
            );
        }
        for (query, state) in states.chunks_exact_mut(state_len).enumerate() {
            let visible = heads.visible(task.keys + query / group);
            let columns =
                visible.start.saturating_sub(first)..visible.end.saturating_sub(first).min(BLOCK);
            if !columns.is_empty() {
                absorb(&keys[..dim], values, columns, heads.scale, state);
            }
        }
    }

    for (query, state) in states.chunks_exact(state_len).enumerate() {
        let total = state[2 * pitch + 1];
        let share = if total == 0.0 { 0.0 } else { total.recip() };
        task.out[start_of(query)..][..dim]
            .iter_mut()
            .zip(&state[pitch..])
            .for_each(|(out, sum)| *out = T::narrow(sum * share));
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
