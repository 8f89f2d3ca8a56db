//! The megakernel's twin, whose workers are threads. See [`tasks`](super::tasks).

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use rayon::prelude::*;

use super::{Decode, tasks::traced_call};
use crate::{
    Device, Element, Result, bf16, kernel,
    megakernel::Tracer,
    ops::{
        dots::{ROWS, dots},
        simd::{Simd, exp, with_simd},
    },
};

const ROWS_PER_TASK: usize = 32;

/// Values of fp32 that several threads write, in turns that `finished` orders.
struct Shared(Vec<AtomicU32>);

impl Shared {
    fn new(values: impl Iterator<Item = f32>) -> Self {
        Self(values.map(|value| value.to_bits().into()).collect())
    }

    fn get(&self, at: usize) -> f32 {
        f32::from_bits(self.0[at].load(Ordering::Relaxed))
    }

    fn set(&self, at: usize, value: f32) {
        self.0[at].store(value.to_bits(), Ordering::Relaxed);
    }
}

struct Stack<'a> {
    hidden: usize,
    inner: usize,
    eps: f32,
    norm_weights: &'a [bf16],
    gate_up: &'a [bf16],
    down: &'a [bf16],
    residual: Shared,
    activated: Shared,
    /// Of a block's two phases.
    phase_tasks: [usize; 2],
    tasks: usize,
    claimed: AtomicUsize,
    finished: AtomicUsize,
}

#[kernel(
    family = "mlp",
    mode = "decode",
    solution = "cpu",
    tags = ["latency", "portability", "determinism"],
    device = "cpu",
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_mega_mlp(device: &Device, op: Decode<'_>) -> Result<()> {
    let [tokens, hidden, inner, blocks] = op.sizes();
    let phase_tasks = [inner, hidden].map(|rows| rows.div_ceil(ROWS_PER_TASK));
    let stack = Stack {
        hidden,
        inner,
        eps: op.eps(),
        norm_weights: op.norm_weights().as_slice()?,
        gate_up: op.gate_up().as_slice()?,
        down: op.down().as_slice()?,
        residual: Shared::new(op.x().as_slice::<bf16>()?.iter().map(|x| x.widen())),
        activated: Shared::new(std::iter::repeat_n(0.0, tokens * inner)),
        phase_tasks,
        tasks: blocks * (phase_tasks[0] + phase_tasks[1]),
        claimed: 0.into(),
        finished: 0.into(),
    };
    let mut call = traced_call(
        device,
        "cpu_mega_mlp",
        rayon::current_num_threads(),
        stack.tasks,
        blocks,
    );
    with_simd!(device, |simd| call.tracers().into_par_iter().for_each(
        |tracer| {
            simd.vectorize(
                #[inline(always)]
                || stack.work(simd, tracer),
            );
        }
    ));
    call.complete();
    op.into_out()
        .into_slice()?
        .iter_mut()
        .zip(0..)
        .for_each(|(out, at)| *out = bf16::narrow(stack.residual.get(at)));
    Ok(())
}

impl Stack<'_> {
    #[inline(always)]
    fn work(&self, simd: impl Simd, mut tracer: Tracer<'_>) {
        let (mut input, mut current_phase, [first_down, downs]) =
            (Vec::new(), None, self.phase_tasks);
        while let Some(task) =
            Some(self.claimed.fetch_add(1, Ordering::Relaxed)).filter(|&task| task < self.tasks)
        {
            let (block, within) = (task / (first_down + downs), task % (first_down + downs));
            let (is_down, index) = if within < first_down {
                (false, within)
            } else {
                (true, within - first_down)
            };
            let (input_type, owner) = (2 * u32::from(is_down), block as u32);
            if current_phase.replace(task - index) != Some(task - index) {
                tracer.begin_wait(input_type + 1, owner, index as u32);
                while self.finished.load(Ordering::Acquire) < task - index {
                    std::thread::yield_now();
                }
                tracer.begin(input_type, owner, index as u32);
                self.read_input(is_down, block, &mut input);
            }
            tracer.begin(input_type + 1, owner, index as u32);
            self.multiply(simd, is_down, block, index * ROWS_PER_TASK, &input);
            tracer.end();
            self.finished.fetch_add(1, Ordering::Release);
        }
    }

    fn read_input(&self, is_down: bool, block: usize, input: &mut Vec<f32>) {
        let source = if is_down {
            &self.activated
        } else {
            &self.residual
        };
        input.clear();
        input.extend((0..source.0.len()).map(|at| source.get(at)));
        for x in input.chunks_mut(self.hidden).filter(|_| !is_down) {
            let factor = (x.iter().map(|x| x * x).sum::<f32>() / x.len() as f32 + self.eps)
                .sqrt()
                .recip();
            x.iter_mut()
                .zip(&self.norm_weights[block * self.hidden..])
                .for_each(|(x, weight)| *x *= factor * weight.widen());
        }
    }

    #[inline(always)]
    fn multiply(&self, simd: impl Simd, is_down: bool, block: usize, first: usize, input: &[f32]) {
        let (rows, columns) = if is_down {
            (self.hidden, self.inner)
        } else {
            (self.inner, self.hidden)
        };
        let (matrices, first_matrix) = if is_down {
            (self.down, block)
        } else {
            (self.gate_up, 2 * block)
        };
        // Past the end, the last row repeats.
        let row_of = |matrix: usize, row: usize| {
            &matrices[((first_matrix + matrix) * rows + row.min(rows - 1)) * columns..]
        };
        for row in (first..rows.min(first + ROWS_PER_TASK)).step_by(ROWS) {
            for (token, x) in input.chunks_exact(columns).enumerate() {
                let sums = dots(simd, x, |next| row_of(0, row + next));
                let ups = if is_down {
                    [0.0; ROWS]
                } else {
                    dots(simd, x, |next| row_of(1, row + next))
                };
                for (at, (sum, up)) in
                    (token * rows + row..(token + 1) * rows).zip(sums.into_iter().zip(ups))
                {
                    match is_down {
                        true => self.residual.set(at, self.residual.get(at) + sum),
                        false => self.activated.set(at, sum / (1.0 + exp(-sum)) * up),
                    }
                }
            }
        }
    }
}
