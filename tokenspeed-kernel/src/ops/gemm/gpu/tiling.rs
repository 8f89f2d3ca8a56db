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

/// Each tile, with the nanoseconds that a slice takes on an H100.
const TILES: [(usize, usize, f64); 8] = [
    (128, 256, 585.0),
    (128, 224, 515.0),
    (128, 192, 445.0),
    (128, 160, 375.0),
    (128, 128, 305.0),
    (64, 128, 190.0),
    (128, 64, 200.0),
    (64, 64, 150.0),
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
            (128, 160 | 192 | 224) => dtype != DType::F8E4M3,
            (128, 64) | (64, 128) => params.scales_by_block == 0,
            _ => true,
        };
        let (jobs, can_split) = (self.tiles(params) * self.splits, self.pair == 1 && self.columns <= 128);
        let splits_fit = can_split && jobs * 8 <= CudaScratch::COUNTERS && self.splits <= slices(dtype, params);
        exists && jobs < 1 << 31 && (self.splits == 1 || splits_fit)
    }

    /// The tiling that a model of its waves finishes first.
    pub fn choose(dtype: DType, params: &Params, processors: usize) -> Self {
        let mut best = (f64::MAX, Self { rows: 128, columns: 256, pair: 1, splits: 1 });
        for (rows, columns, slice_ns) in TILES {
            for splits in [1, 2, 3, 4, 6, 8] {
                let tiling = Self { rows, columns, pair: 1, splits };
                let (area, waves) = ((rows * columns) as f64, (tiling.tiles(params) * splits).div_ceil(processors));
                let joining = if splits == 1 { 0.0 } else { 1500.0 + splits as f64 * (250.0 + 0.03 * area) };
                let per_job = slices(dtype, params).div_ceil(splits) as f64 * slice_ns + 300.0 + 0.03 * area + joining;
                if waves as f64 * per_job < best.0 && tiling.fits(dtype, params) {
                    best = (waves as f64 * per_job, tiling);
                }
            }
        }
        // A pair takes a microsecond longer to start and end, and saves power and L2 traffic meanwhile.
        let (time, tiling) = best;
        let pairs_up =
            time > 120_000.0 && tiling.splits == 1 && params.sizes()[1].div_ceil(tiling.rows).is_multiple_of(2);
        Self { pair: if pairs_up { 2 } else { 1 }, ..tiling }
    }
}

fn slices(dtype: DType, params: &Params) -> usize {
    (params.sizes()[3] * dtype.size()).div_ceil(ROW_BYTES)
}
