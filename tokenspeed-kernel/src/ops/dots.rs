//! Dot products that stream a matrix once, with no packing.

use super::simd::{Simd, prefetch_at, widen_into};
use crate::Element;

/// Rows that are read side by side, which share their loads of the vector.
pub const ROWS: usize = 4;
/// Elements that are converted at a time: a whole number of vectors on every instruction set.
const STEP: usize = 32;
const PREFETCH_BYTES: usize = 8 << 10;

/// `x` times each of the rows that `row_at` gives for 0, 1, …
#[inline(always)]
pub fn dots<'a, S: Simd, T: Element>(
    simd: S,
    x: &[f32],
    row_at: impl Fn(usize) -> &'a [T],
) -> [f32; ROWS] {
    let k = x.len();
    let (steps, rest) = x.as_chunks::<STEP>();
    let rows: [&[T]; ROWS] = std::array::from_fn(|row| &row_at(row)[..k]);
    // Short rows side by side defeat the CPU's own prefetcher, so later ones are fetched in address order.
    let upcoming = rows[0]
        .as_ptr()
        .wrapping_add((ROWS * k).max(PREFETCH_BYTES / size_of::<T>()));
    let mut vectors = [[simd.splat(0.0); 2]; ROWS];
    for (step, x) in steps.iter().enumerate() {
        for row in 0..ROWS {
            for line in (0..STEP).step_by(64 / size_of::<T>()) {
                prefetch_at(upcoming.wrapping_add((step * ROWS + row) * STEP + line));
            }
            let mut wide = [0.0; STEP];
            widen_into(&rows[row][step * STEP..][..STEP], &mut wide);
            for vector in 0..STEP / S::LANES {
                let (at, sum) = (vector * S::LANES, &mut vectors[row][vector % 2]);
                *sum = simd.mul_add(simd.load(&x[at..]), simd.load(&wide[at..]), *sum);
            }
        }
    }
    let mut sums = [0.0; ROWS];
    for row in 0..ROWS {
        let tail: f32 = rest
            .iter()
            .zip(&rows[row][steps.len() * STEP..])
            .map(|(x, weight)| x * weight.widen())
            .sum();
        sums[row] =
            simd.total(simd.mul_add(vectors[row][0], simd.splat(1.0), vectors[row][1])) + tail;
    }
    sums
}
