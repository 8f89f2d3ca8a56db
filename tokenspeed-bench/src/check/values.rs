//! The seeded values of an operand.

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use rand_distr::StandardNormal;
use rayon::prelude::*;
use tokenspeed_kernel::{DType, Fill, OperandSpec, Problem};

use crate::Result;

/// Elements per random stream. Fixed, so that values do not depend on the number of threads.
const BLOCK: usize = 1 << 16;

/// The bytes of the problem's operand number `operand`; none for poison.
pub(super) fn generate(
    spec: &OperandSpec,
    problem: &Problem,
    seed: u64,
    operand: u64,
) -> Result<Vec<u8>> {
    if spec.fill.is_poison() {
        return Ok(Vec::new());
    }
    let mixed_seed: u64 = SmallRng::seed_from_u64(seed).random();
    let stream =
        |block: usize| SmallRng::seed_from_u64(mixed_seed ^ (operand << 48 | block as u64));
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
        Fill::Custom(shape_values) => {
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
            blocks.for_each(|(block, bytes)| {
                encode(dtype, values[block * BLOCK..].iter().copied(), bytes)
            });
        }
        _ => blocks.for_each(|(block, bytes)| encode(dtype, draws(block), bytes)),
    }
    Ok(bytes)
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
