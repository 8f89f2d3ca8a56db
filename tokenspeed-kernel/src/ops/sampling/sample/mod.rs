//! The op `sampling.sample`.

#[cfg(feature = "builtin")]
mod cpu;
#[cfg(feature = "builtin")]
mod gpu;
mod reference;
mod regimes;
mod settings;
mod uniformity;

use crate::{
    DType, DeviceInfo, Fill, Op, Problem, Purpose, Repetition, Result, Shape, View, ViewMut, shape,
};

/// So far, the bench's f64 holds every integer.
const GENERATED_SEEDS: Fill = Fill::Uniform(0.0, (1u64 << 53) as f64);

/// Draws one token from each row of logits.
///
/// A row's tokens are ranked by their logits, and by the lower id on a tie. NaN is skipped.
///
/// 1. Only the first `top_k` stay.
/// 2. Their probabilities are the softmax of logit / `temperature`. Logits of +∞ share it evenly.
/// 3. A token stays if those ranked before it have less than `top_p` together, and if it is at
///    least `min_p` times as likely as the first. The first always stays.
/// 4. One of those is drawn, in proportion to its probability. A row in which every logit is NaN or
///    −∞ gives −1.
///
/// The draw follows from the row's seed and offset, so give a request one seed, and count its
/// tokens in the offset. Another kernel may draw another token from them.
///
/// ```
/// use tokenspeed_kernel::{Device, View, ViewMut, ops::sampling::{Sample, sample}};
/// let logits = View::from_slice(&[1.0f32, 3.0, 2.9, 0.0], &[1, 4])?;
/// let seeds = View::from_slice(&[42i64], &[1])?;
/// let offsets = View::from_slice(&[0], &[1])?;
/// let mut out = [0];
/// let op = Sample::new(logits, seeds, offsets, ViewMut::from_slice(&mut out, &[1])?)?;
/// sample(&Device::cpu(), op.with_top_k(View::from_slice(&[2], &[1])?)?)?;
/// assert!(out == [1] || out == [2]);
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
#[derive(Debug, Op)]
#[op(family = "sampling", mode = "sample", dtypes(fp32, fp16, bf16))]
#[op(reference = reference::expected, shapes_with = shapes)]
#[op(regimes = regimes::REGIMES, repetitions = &[Repetition::of(&["M"])])]
#[size(M, aliases = ["batch"])]
#[size(N, aliases = ["vocab_size"])]
pub struct Sample<'a> {
    /// `logits[M,N]`.
    #[input(dims = [M, N], strided, fill = Fill::Planted(sharpen))]
    logits: View<'a>,
    /// `seeds[M]`, of int64.
    #[input(dims = [M], dtype = int64, fill = GENERATED_SEEDS)]
    seeds: View<'a>,
    /// `offsets[M]`, of int32, uint32 or int64.
    #[input(dims = [M], dtype = index, range = 0..100_000)]
    offsets: View<'a>,
    /// `out[M]`, likewise. In uint32, −1 is the largest value.
    #[output(dims = [M], dtype = index)]
    out: ViewMut<'a>,
    /// `temperature[M]`, of fp32, finite and not negative. With 0 a row gives its first token.
    #[input(dims = [M], dtype = fp32, fill = Fill::Uniform(0.4, 1.2))]
    temperature: Option<View<'a>>,
    /// `top_k[M]`, of int32, uint32 or int64. With 0 or less, every token stays.
    #[input(dims = [M], dtype = index, range = 1..100)]
    top_k: Option<View<'a>>,
    /// `top_p[M]`, of fp32, from 0 to 1.
    #[input(dims = [M], dtype = fp32, fill = Fill::Uniform(0.5, 1.0))]
    top_p: Option<View<'a>>,
    /// `min_p[M]`, of fp32, from 0 to 1.
    #[input(dims = [M], dtype = fp32, fill = Fill::Uniform(0.0, 0.2))]
    min_p: Option<View<'a>>,
}

/// As in a model's logits, a few tokens then have much of the probability.
fn sharpen(_: &Problem, logits: &mut [f64]) -> Result<()> {
    for logit in logits {
        *logit *= 2.5;
    }
    Ok(())
}

fn shapes(purpose: Purpose, _: DType, device: &DeviceInfo) -> Vec<Shape> {
    let of = |m: usize, n: usize, options: &[&'static str]| {
        let with = |shape: Shape, &option| shape.with(option, true);
        options.iter().fold(shape!(M = m, N = n), with)
    };
    let usual = ["temperature", "top_k", "top_p"];
    let all = ["temperature", "top_k", "top_p", "min_p"];
    match purpose {
        Purpose::Bench if device.id.is_cuda() => [1, 64].map(|m| of(m, 128_256, &usual)).into(),
        Purpose::Bench => vec![of(2, 128_256, &usual)],
        Purpose::Large => vec![of(9, 50257, &usual)],
        // Only many rows can show a wrong distribution.
        Purpose::Verify => vec![
            of(1, 1, &[]),
            of(20_000, 13, &["temperature"]),
            of(10_000, 40, &all),
            of(200, 1031, &["top_p"]),
            of(3, 128_256, &usual),
        ],
    }
}
