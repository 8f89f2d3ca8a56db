//! Deals a call's queries out to threads.

use rayon::prelude::*;

use super::{
    blocks::{self, Query, Stored, Task, Tensors},
    sequences::Sequence,
};
use crate::{
    Device, Element, Result, View, ViewMut,
    ops::{
        attention::Heads,
        simd::{InstructionSet, with_element},
    },
};

const TOKENS_PER_TASK: usize = 32;
/// Multiply-adds that are worth waking a thread for.
const THREADED_WORK: usize = 1 << 18;
/// A query costs at least as much as this many keys do.
const MIN_KEYS: usize = 8;

/// `out`, and `lse` if the call has it.
type Outputs<'a> = (ViewMut<'a>, Option<ViewMut<'a>>);

pub struct Inputs<'a> {
    pub heads: Heads,
    pub q: View<'a>,
    pub k: View<'a>,
    pub v: View<'a>,
    pub sinks: Option<View<'a>>,
    pub k_scale: f32,
    pub v_scale: f32,
}

impl<'a> Inputs<'a> {
    pub fn new(heads: Heads, q: &View<'a>, k: &View<'a>, v: &View<'a>) -> Self {
        Self {
            heads,
            q: q.clone(),
            k: k.clone(),
            v: v.clone(),
            sinks: None,
            k_scale: 1.0,
            v_scale: 1.0,
        }
    }

    /// The sequences' queries are all the tokens of `q`, in their order.
    pub fn attend(
        &self,
        device: &Device,
        sequences: &[Sequence<'_>],
        outputs: Outputs<'_>,
    ) -> Result<()> {
        with_element!(self.q.dtype(), attend(device, self, sequences, outputs))
    }
}

fn attend<T: Element>(
    device: &Device,
    inputs: &Inputs<'_>,
    sequences: &[Sequence<'_>],
    outputs: Outputs<'_>,
) -> Result<()> {
    let heads = inputs.heads;
    let tensors = Tensors::<T> {
        heads,
        q: inputs.q.as_rows()?,
        k: Stored::of(&inputs.k)?,
        v: Stored::of(&inputs.v)?,
        sinks: inputs.sinks.as_ref().map(View::as_slice).transpose()?,
        score_scale: heads.scale * inputs.k_scale,
        value_scale: inputs.v_scale,
    };
    let simd = InstructionSet::of(device)?;
    let tasks = tasks_of(&heads, sequences, outputs)?;

    let work_of =
        |task: &Task<'_, T>| task.queries.len() * heads.dim * task.keys().len().max(MIN_KEYS);
    let work: usize = tasks.iter().map(work_of).sum();
    let min_len = (THREADED_WORK * tasks.len()).div_ceil(work);
    let run = |task: Task<'_, T>| {
        let mut scratch = device.host_scratch(blocks::scratch_len(&heads, task.queries.len()))?;
        scratch.fill(0.0);
        simd.vectorize(
            #[inline(always)]
            || blocks::attend(&tensors, task, &mut scratch),
        );
        Ok(())
    };
    tasks
        .into_par_iter()
        .with_min_len(min_len)
        .try_for_each(run)
}

/// A task for each kv head of each run of a sequence's tokens.
fn tasks_of<'a, T: Element>(
    heads: &Heads,
    sequences: &'a [Sequence<'a>],
    (out, lse): Outputs<'a>,
) -> Result<Vec<Task<'a, T>>> {
    let lse = lse.map(ViewMut::into_rows::<f32>).transpose()?;
    let mut lses = lse
        .into_iter()
        .flat_map(|rows| rows.into_slices().flatten());
    let mut outs = out.into_rows::<T>()?.into_slices().enumerate();

    let mut tasks = Vec::new();
    for sequence in sequences {
        let tokens = sequence.queries;
        for token in 0..tokens {
            if token % TOKENS_PER_TASK == 0 {
                tasks.extend((0..heads.kv).map(|kv_head| Task {
                    sequence,
                    kv_head,
                    queries: Vec::with_capacity(TOKENS_PER_TASK.min(tokens) * heads.group()),
                }));
            }
            let first_task = tasks.len() - heads.kv;
            for task in &mut tasks[first_task..] {
                let group = outs.by_ref().take(heads.group());
                task.queries.extend(group.map(|(row, out)| Query {
                    row,
                    visible: heads.visible_to(token, tokens, sequence.keys),
                    out,
                    lse: lses.next(),
                }));
            }
        }
    }
    Ok(tasks)
}
