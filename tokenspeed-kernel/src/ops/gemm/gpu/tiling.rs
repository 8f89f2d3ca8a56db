//! How the Hopper kernel divides a product among its blocks.

use super::params::Params;
use crate::{CudaScratch, DType};

/// The bytes of each row in one slice of K.
pub const ROW_BYTES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tiling {
    pub rows: usize,
    pub columns: usize,
    /// The blocks of a cluster, which share their columns: 1 or 2.
    pub pair: usize,
    /// The parts of K.
    pub splits: usize,
}

const TILES: [(usize, usize); 9] = [
    (128, 256),
    (128, 224),
    (128, 192),
    (128, 176),
    (128, 160),
    (128, 128),
    (64, 128),
    (128, 64),
    (64, 64),
];

impl Tiling {
    /// Counted in clusters.
    pub fn tiles(&self, params: &Params) -> usize {
        let [batch, m, n, _] = params.sizes();
        batch * m.div_ceil(self.rows * self.pair) * n.div_ceil(self.columns)
    }

    /// Whether wgmma.cu has this kernel, and it can take the problem.
    pub fn fits(&self, dtype: DType, params: &Params) -> bool {
        let exists = match (self.rows, self.columns) {
            (128, 160..=224) => dtype != DType::F8E4M3,
            (128, 64) | (64, 128) => params.scales_by_block == 0,
            _ => true,
        };
        let (jobs, can_split) = (
            self.tiles(params) * self.splits,
            self.pair == 1 && self.columns <= 128,
        );
        let splits_fit =
            can_split && jobs * 8 <= CudaScratch::COUNTERS && self.splits <= slices(dtype, params);
        exists && jobs < 1 << 31 && (self.splits == 1 || splits_fit)
    }

    /// The stages of the ring in a block's shared memory.
    pub fn stages(&self, dtype: DType, params: &Params, shared_bytes: usize) -> usize {
        // What is left after the alignment and the store buffers holds stages, each with two barriers.
        let room = (shared_bytes - 1024 - 2 * self.rows * ROW_BYTES)
            / ((self.rows + self.columns) * ROW_BYTES + 16);
        // With much of a short job in flight, its slices arrive together and their products are left for the end.
        if slices(dtype, params).div_ceil(self.splits) <= 64 {
            room.min(10)
        } else {
            room
        }
    }

    /// The nanoseconds that it takes, by a model with the rates of an H100.
    fn time(&self, dtype: DType, params: &Params, processors: usize) -> f64 {
        let ([batch, m, n, k], area) = (params.sizes(), (self.rows * self.columns) as f64);
        // A slice is bound by the tensor cores, by the path from L2, or by its barriers.
        let slice = (0.018 * area)
            .max(1.05 * (self.rows.min(m) + self.columns) as f64)
            .max(130.0);
        let waves = (self.tiles(params) * self.splits).div_ceil(processors) as f64;
        let multiplying = waves
            * (slices(dtype, params).div_ceil(self.splits) as f64 * slice + 300.0 + 0.03 * area);
        let reading = (batch * (m + n) * k * dtype.size()) as f64 / 3000.0;
        let joining = if self.splits == 1 {
            0.0
        } else {
            waves * (1500.0 + 0.04 * area * self.splits as f64)
        };
        // The two overlap, but not fully where they are close.
        (multiplying.powi(4) + reading.powi(4)).sqrt().sqrt() + joining
    }

    /// The tiling that the model finishes first.
    pub fn choose(dtype: DType, params: &Params, processors: usize) -> Self {
        let mut best = (
            f64::MAX,
            Self {
                rows: 128,
                columns: 256,
                pair: 1,
                splits: 1,
            },
        );
        for (rows, columns) in TILES {
            let tilings = [1, 2, 3, 4, 6, 8].into_iter().map(|splits| Self {
                rows,
                columns,
                pair: 1,
                splits,
            });
            for tiling in tilings.take_while(|tiling| tiling.fits(dtype, params)) {
                let time = tiling.time(dtype, params, processors);
                best = if time < best.0 { (time, tiling) } else { best };
            }
        }
        // A pair takes a microsecond longer to start and end, and saves power and L2 traffic meanwhile.
        let (time, tiling) = best;
        let pairs_up = time > 250_000.0
            && tiling.columns == 256
            && params.sizes()[1].div_ceil(tiling.rows).is_multiple_of(2);
        Self {
            pair: if pairs_up { 2 } else { 1 },
            ..tiling
        }
    }
}

fn slices(dtype: DType, params: &Params) -> usize {
    (params.sizes()[3] * dtype.size()).div_ceil(ROW_BYTES)
}
