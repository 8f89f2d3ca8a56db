//! New values for each timed call, made fast enough to do so every time.
//!
//! A large operand of plain draws gets random entries of a table of such draws, on its own device.

use rand::{Rng, SeedableRng, rngs::SmallRng};
use rayon::prelude::*;
use tokenspeed_kernel::{DType, Device, Fill, OperandSpec, Problem, Tensor};

use super::values::{generate, stream_seed};
use crate::{Result, gpu};

/// Up to this many elements are drawn and copied as fast as a table is read.
const SMALL_OPERAND: usize = 1 << 14;
/// Bytes per random stream on the host. Fixed, so that values do not depend on the threads.
const BLOCK_BYTES: usize = 1 << 16;

/// Where one operand's values come from.
pub enum Source {
    /// The same way as for any other check.
    Drawn,
    HostTable(Vec<u8>),
    GpuTable(Tensor),
}

impl Source {
    pub fn of(spec: &OperandSpec, problem: &Problem, device: &Device, seed: u64) -> Result<Self> {
        let fill = match spec.fill {
            Fill::Normal | Fill::Planted(_) => Fill::Normal,
            uniform @ Fill::Uniform(..) => uniform,
            _ => return Ok(Self::Drawn),
        };
        let dtype = spec.dtype;
        let has_table = dtype == DType::F32 || matches!(dtype.bits(), 8 | 16);
        let is_small = spec.dims.iter().product::<usize>() <= SMALL_OPERAND;
        if !has_table || is_small || spec.dims.len() > gpu::TABLE_FILL_RANK {
            return Ok(Self::Drawn);
        }

        let dims = [gpu::TABLE_ENTRIES + 1];
        let table_spec = OperandSpec::input(spec.role, dtype, &dims).filled(fill);
        let mut table = generate(&table_spec, problem, seed, 0)?;
        if dtype == DType::F32 {
            // Values are taken between neighbours, or a row would have ties that fp32 seldom has.
            let entries = table.as_chunks_mut().0;
            entries.sort_by(|a, b| f32::from_ne_bytes(*a).total_cmp(&f32::from_ne_bytes(*b)));
        }
        Ok(match device.id().is_cuda() {
            true => Self::GpuTable(Tensor::from_bytes(device, dtype, &table, &dims)?),
            false => Self::HostTable(table),
        })
    }
}

/// Fills operands from their sources.
pub struct FreshValues {
    sources: Vec<Source>,
    /// Kept, since fresh pages would cost more than filling them.
    staging: Vec<u8>,
}

impl FreshValues {
    pub fn new(
        specs: &[OperandSpec],
        problem: &Problem,
        device: &Device,
        seed: u64,
    ) -> Result<Self> {
        let source =
            |(operand, spec)| Source::of(spec, problem, device, stream_seed(seed, operand));
        Ok(Self {
            sources: specs
                .iter()
                .enumerate()
                .map(source)
                .collect::<Result<_>>()?,
            staging: Vec::new(),
        })
    }

    /// The same seed gives the same values again.
    pub fn fill(
        &mut self,
        device: &Device,
        problem: &Problem,
        (operand, spec): (usize, &OperandSpec),
        tensor: &mut Tensor,
        seed: u64,
    ) -> Result<()> {
        let own_seed = stream_seed(seed, operand);
        match &self.sources[operand] {
            Source::Drawn => tensor.write_bytes(&generate(spec, problem, seed, operand)?)?,
            Source::GpuTable(table) => gpu::fill_from_table(device, tensor, table, own_seed)?,
            Source::HostTable(table) => {
                let len = tensor.byte_len();
                self.staging.resize(self.staging.len().max(len), 0);
                fill_from_table(&mut self.staging[..len], spec.dtype, table, own_seed);
                tensor.write_bytes(&self.staging[..len])?;
            }
        }
        Ok(())
    }
}

fn fill_from_table(bytes: &mut [u8], dtype: DType, table: &[u8], seed: u64) {
    let blocks = bytes.par_chunks_mut(BLOCK_BYTES).enumerate();
    blocks.for_each(|(block, bytes)| {
        let mut random = SmallRng::seed_from_u64(seed ^ block as u64);
        match dtype.size() {
            1 => pick_entries::<1>(bytes, table, &mut random),
            2 => pick_entries::<2>(bytes, table, &mut random),
            _ => pick_between_entries(bytes, table, &mut random),
        }
    });
}

fn pick_entries<const SIZE: usize>(bytes: &mut [u8], table: &[u8], random: &mut SmallRng) {
    let table = &table.as_chunks::<SIZE>().0[..gpu::TABLE_ENTRIES];
    for four in bytes.as_chunks_mut::<SIZE>().0.chunks_mut(4) {
        let indices: [u16; 4] = bytemuck::cast(random.next_u64());
        for (element, index) in four.iter_mut().zip(indices) {
            *element = table[usize::from(index)];
        }
    }
}

fn pick_between_entries(bytes: &mut [u8], table: &[u8], random: &mut SmallRng) {
    let table = table.as_chunks().0;
    for element in bytes.as_chunks_mut().0 {
        let [index, fraction]: [u16; 2] = bytemuck::cast(random.next_u32());
        let low = f32::from_ne_bytes(table[usize::from(index)]);
        let high = f32::from_ne_bytes(table[usize::from(index) + 1]);
        let share = f32::from(fraction) / gpu::TABLE_ENTRIES as f32;
        *element = (low + (high - low) * share).to_ne_bytes();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use tokenspeed_kernel::Shape;

    use super::*;

    const LEN: usize = 200_001;

    fn values(dtype: DType, fill: Fill, seed: u64) -> Vec<f64> {
        let device = Device::cpu();
        let problem = Problem::new(dtype, Shape::new());
        let specs = [OperandSpec::input("x", dtype, &[LEN]).filled(fill)];
        let mut fresh = FreshValues::new(&specs, &problem, &device, 7).unwrap();
        assert!(matches!(fresh.sources[0], Source::HostTable(_)));
        let mut tensor = Tensor::zeros(&device, dtype, &[LEN]).unwrap();
        fresh
            .fill(&device, &problem, (0, &specs[0]), &mut tensor, seed)
            .unwrap();
        tensor.to_f64().unwrap()
    }

    #[test]
    fn each_seed_gives_its_own_normal_draws() {
        for dtype in [DType::F32, DType::BF16, DType::F8E4M3] {
            let [first, second] = [1, 2].map(|seed| values(dtype, Fill::Normal, seed));
            assert_eq!(first, values(dtype, Fill::Normal, 1));
            let mean_product = |a: &[f64], b: &[f64]| {
                a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>() / LEN as f64
            };
            assert!((mean_product(&first, &first) - 1.0).abs() < 0.03, "{dtype}");
            assert!(mean_product(&first, &second).abs() < 0.02, "{dtype}");
        }
    }

    #[test]
    fn fp32_stays_in_its_range_and_has_more_values_than_the_table() {
        let values = values(DType::F32, Fill::Uniform(0.1, 0.9), 1);
        assert!(values.iter().all(|value| (0.1..=0.9).contains(value)));
        let distinct: HashSet<_> = values.iter().map(|value| value.to_bits()).collect();
        assert!(distinct.len() > LEN * 9 / 10);
    }
}
