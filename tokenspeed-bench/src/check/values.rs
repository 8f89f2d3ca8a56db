//! The seeded values of an operand.

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use rand_distr::StandardNormal;
use rayon::prelude::*;
use tokenspeed_kernel::{__private::Draws, DType, Fill, OperandSpec, Problem, Result};

/// Elements per random stream. Fixed, so that values do not depend on the number of threads.
const BLOCK: usize = 1 << 16;

/// The bytes of the problem's operand number `operand`; none for poison.
pub(super) fn generate(
    spec: &OperandSpec,
    problem: &Problem,
    seed: u64,
    operand: usize,
) -> Result<Vec<u8>> {
    if spec.fill.is_poison() {
        return Ok(Vec::new());
    }
    let own_seed = stream_seed(seed, operand);
    let stream = |block: usize| SmallRng::seed_from_u64(own_seed ^ block as u64);
    let draws = |block: usize| {
        let mut random = stream(block);
        std::iter::repeat_with(move || match spec.fill {
            Fill::Uniform(low, high) => low + (high - low) * random.random::<f64>(),
            _ => random.sample(StandardNormal),
        })
    };

    let dtype = spec.dtype;
    let mut bytes = vec![0; spec.byte_len()?];
    let blocks = bytes.par_chunks_mut(dtype.bytes_of(BLOCK)).enumerate();
    match spec.fill {
        Fill::Bits => blocks.for_each(|(block, bytes)| stream(block).fill(bytes)),
        Fill::Custom(shape_values) | Fill::Planted(shape_values) => {
            let mut values = vec![0.0; spec.dims.iter().product()];
            values
                .par_chunks_mut(BLOCK)
                .enumerate()
                .for_each(|(block, values)| {
                    for (value, draw) in values.iter_mut().zip(draws(block)) {
                        *value = draw;
                    }
                });
            shape_values(problem, &mut values)?;
            return Ok(encode_all(dtype, &values));
        }
        _ => blocks.for_each(|(block, bytes)| encode(dtype, draws(block), bytes)),
    }
    Ok(bytes)
}

/// The seed of one operand's values. Its low bits are left to number its blocks.
pub(super) fn stream_seed(seed: u64, operand: usize) -> u64 {
    let mixed_seed: u64 = SmallRng::seed_from_u64(seed).random();
    mixed_seed ^ (operand as u64) << 48
}

/// Swaps a few pairs of an operand's elements, unless their order may matter to its op.
pub(super) fn swap_a_few(spec: &OperandSpec, bytes: &mut [u8], seed: u64, operand: usize) {
    const PAIRS: usize = 2;
    let size = spec.dtype.size();
    let len = bytes.len() / size;
    if len == 0 || matches!(spec.fill, Fill::Custom(_)) {
        return;
    }
    let mut random = SmallRng::seed_from_u64(!stream_seed(seed, operand));
    for _ in 0..PAIRS {
        let first = random.random_range(0..len) * size;
        let second = random.random_range(0..len) * size;
        for byte in 0..size {
            bytes.swap(first + byte, second + byte);
        }
    }
}

/// What a regime draws from.
pub(super) struct SeededDraws<'a> {
    problem: &'a Problem,
    seed: u64,
    random: SmallRng,
}

impl<'a> SeededDraws<'a> {
    pub fn new(problem: &'a Problem, seed: u64) -> Self {
        Self {
            problem,
            seed,
            random: SmallRng::seed_from_u64(seed),
        }
    }
}

impl Draws for SeededDraws<'_> {
    fn values(&mut self, operand: usize, spec: &OperandSpec) -> Result<Vec<f64>> {
        // Rounded to a narrow dtype first, the draws would leave a regime few values to scale.
        let mut wide = spec.clone();
        if spec.dtype.has_nan() && !matches!(spec.fill, Fill::Bits) {
            wide.dtype = DType::F32;
        }
        let bytes = generate(&wide, self.problem, self.seed, operand)?;
        let indices = (0..spec.dims.iter().product()).into_par_iter();
        Ok(indices.map(|at| wide.dtype.decode_at(&bytes, at)).collect())
    }

    fn uniform(&mut self) -> f64 {
        self.random.random()
    }
}

pub(super) fn encode_all(dtype: DType, values: &[f64]) -> Vec<u8> {
    let mut bytes = vec![0; dtype.bytes_of(values.len())];
    let blocks = bytes.par_chunks_mut(dtype.bytes_of(BLOCK));
    let blocks = blocks.zip(values.par_chunks(BLOCK));
    blocks.for_each(|(bytes, values)| encode(dtype, values.iter().copied(), bytes));
    bytes
}

/// Fills `bytes` with the first of `values`.
fn encode(dtype: DType, values: impl Iterator<Item = f64>, bytes: &mut [u8]) {
    let len = bytes.len() * 8 / dtype.bits();
    for (index, value) in values.take(len).enumerate() {
        let value = if dtype.is_integer() {
            value.floor()
        } else {
            value
        };
        dtype.encode_at(value, bytes, index);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use tokenspeed_kernel::Shape;

    use super::*;

    fn bytes_of(spec: &OperandSpec) -> Vec<u8> {
        generate(spec, &Problem::new(spec.dtype, Shape::new()), 1, 0).unwrap()
    }

    #[test]
    fn integers_with_no_range_use_every_value_of_every_nibble() {
        for &dtype in DType::ALL.iter().filter(|dtype| !dtype.has_nan()) {
            let bytes = bytes_of(&OperandSpec::input("x", dtype, &[1 << 14]));
            for place in 0..dtype.size() {
                let seen = BTreeSet::from_iter(bytes.iter().skip(place).step_by(dtype.size()));
                assert_eq!(seen.len(), 256, "byte {place} of {dtype}");
            }
        }
    }

    #[test]
    fn a_range_gives_exactly_its_integers() {
        for dtype in [DType::I4, DType::I8, DType::I64] {
            let spec = OperandSpec::input("x", dtype, &[1000]).filled(Fill::Uniform(-2.0, 3.0));
            let bytes = bytes_of(&spec);
            let seen =
                BTreeSet::from_iter((0..1000).map(|index| dtype.decode_at(&bytes, index) as i64));
            assert_eq!(seen, BTreeSet::from_iter(-2..3), "{dtype}");
        }
    }
}
