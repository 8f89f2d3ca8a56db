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
    let (dtype, mut bytes) = (
        spec.dtype,
        vec![
            0;
            if spec.fill.is_poison() {
                0
            } else {
                spec.byte_len()?
            }
        ],
    );
    let draws = |block: usize| {
        let mut random = SmallRng::seed_from_u64(
            SmallRng::seed_from_u64(seed).random::<u64>() ^ (operand << 48 | block as u64),
        );
        std::iter::repeat_with(move || match spec.fill {
            Fill::Uniform(low, high) => low + (high - low) * random.random::<f64>(),
            _ => random.sample(StandardNormal),
        })
    };
    let encode = |(element, value): (&mut [u8], f64)| {
        dtype.encode(
            if dtype == DType::I32 {
                value.floor()
            } else {
                value
            },
            element,
        );
    };
    if let Fill::Custom(shape_values) = spec.fill {
        let mut values = vec![0.0; bytes.len() / dtype.size()];
        values
            .par_chunks_mut(BLOCK)
            .enumerate()
            .for_each(|(block, values)| {
                values
                    .iter_mut()
                    .zip(draws(block))
                    .for_each(|(value, draw)| *value = draw);
            });
        shape_values(problem, &mut values)?;
        bytes
            .par_chunks_exact_mut(dtype.size())
            .zip(values)
            .for_each(encode);
    } else {
        bytes
            .par_chunks_mut(BLOCK * dtype.size())
            .enumerate()
            .for_each(|(block, bytes)| {
                bytes
                    .chunks_exact_mut(dtype.size())
                    .zip(draws(block))
                    .for_each(encode);
            });
    }
    Ok(bytes)
}
