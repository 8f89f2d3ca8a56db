//! `draw`: shapes as a server meets them, by seed.

mod models;

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tokenspeed_kernel::{Shape, shape};

use self::models::{MODELS, Model};
use crate::{App, Result, files};

/// The tokens of one step, from a lone decode to a whole chunk of prefill.
const MAX_TOKENS: usize = 8192;
/// A dense model up to this width is served on one or two GPUs, and any other on up to eight.
const MAX_SMALL_HIDDEN: usize = 4096;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    /// The projections of attention and of the dense MLP, for gemm.mm
    Gemm,
}

#[derive(clap::Args)]
struct Flags {
    /// What to draw shapes for
    kind: Kind,
    /// The same seed gives the same shapes
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many shapes
    #[arg(long, default_value_t = 40, value_parser = clap::value_parser!(u16).range(1..))]
    count: u16,
}

/// Adds the command `draw`.
pub fn draw(app: &mut App) {
    app.add_command(
        "draw",
        "Print shapes of published models under random loads, as JSON for --shapes",
        run,
    );
}

fn run(flags: Flags) -> Result<()> {
    // Unlike `StdRng`, a generator that is named gives the same numbers in every version.
    let mut draws = Draws(Xoshiro256PlusPlus::seed_from_u64(flags.seed));
    let attempts = std::iter::repeat_with(|| match flags.kind {
        Kind::Gemm => draws.gemm(),
    });
    let shapes: Vec<_> = attempts.flatten().take(flags.count.into()).collect();
    files::print_json(&shapes)
}

struct Draws(Xoshiro256PlusPlus);

impl Draws {
    fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.0.random_range(0..choices.len())]
    }

    /// From 1 to `most`, with each doubling as likely as any other.
    fn log_uniform(&mut self, most: usize) -> usize {
        let exponent: f64 = self.0.random();
        ((most + 1) as f64).powf(exponent) as usize
    }

    /// A model, and the GPUs that tensor parallelism splits it over.
    fn deployment(&mut self) -> (&'static Model, usize) {
        let model = self.pick(MODELS);
        let is_small = model.hidden <= MAX_SMALL_HIDDEN && !model.has_experts;
        let gpu_counts: &[usize] = if is_small { &[1, 2] } else { &[1, 2, 4, 8] };
        (model, *self.pick(gpu_counts))
    }

    /// `None` if the model lacks the projection that was drawn.
    fn gemm(&mut self) -> Option<Shape> {
        let (model, gpus) = self.deployment();
        let hidden = model.hidden;
        let intermediate = model.intermediate.map(|width| width / gpus);
        let q_and_kv_widths = model.attention.map(|heads| {
            let q_width = heads.q_heads / gpus * heads.head_dim;
            // Where the GPUs outnumber the KV heads, each has a copy of one.
            let kv_width = heads.kv_heads.div_ceil(gpus) * heads.head_dim;
            (q_width, kv_width)
        });

        let qkv = q_and_kv_widths.map(|(q, kv)| (q + 2 * kv, hidden));
        let attention_output = q_and_kv_widths.map(|(q, _)| (hidden, q));
        let gate_and_up = intermediate.map(|width| (2 * width, hidden));
        let down = intermediate.map(|width| (hidden, width));
        let (n, k) = (*self.pick(&[qkv, attention_output, gate_and_up, down]))?;
        Some(shape!(M = self.log_uniform(MAX_TOKENS), N = n, K = k))
    }
}
