//! How the Hopper kernel divides a product among its blocks.

use std::str::FromStr;

use super::params::Gemm;
use crate::{
    CudaScratch, DType, Error, Result,
    ops::launch::{
        HALF_BYTES, STAGE_BARRIER_BYTES, SWIZZLE_ALIGNMENT, SWIZZLE_BYTES, numbers_after,
    },
};

// These are the constants of the same names in wgmma.cu and its headers.
pub const K_BLOCK_BYTES: usize = SWIZZLE_BYTES;
pub const PANEL_COLUMNS: usize = SWIZZLE_BYTES / HALF_BYTES;
const MAX_SPLIT_TILE_N: usize = 128;
const STORE_BUFFERS: usize = 2;

/// Each has a counter for each tile that is split.
const MAX_CONSUMER_WARPS: usize = 8;
/// The rows and columns of the tiles that wgmma.cu has. Among equally fast ones, the earliest is chosen.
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
const SPLITS: [usize; 6] = [1, 2, 3, 4, 6, 8];

/// With much of a short job in flight, its K blocks arrive together and their products are left for the
/// end. So a job of up to so many K blocks gets fewer stages.
const SHORT_JOB_K_BLOCKS: usize = 64;
const SHORT_JOB_STAGES: usize = 10;

/// A model of the kernel's time, fitted to timings on an H100. The bench's `--configs` times each tiling.
mod h100 {
    /// The tensor cores' time for one K block of one output: 128 FLOPs near the peak of one multiprocessor.
    pub const MMA_NS_PER_OUTPUT: f64 = 0.018;
    /// The time for one row of a K block, 128 bytes, from L2 to one multiprocessor.
    pub const LOAD_NS_PER_ROW: f64 = 1.05;
    /// The round trip through a stage's barriers, which no K block beats.
    pub const MIN_K_BLOCK_NS: f64 = 130.0;
    /// What starting and storing a tile adds.
    pub const TILE_NS: f64 = 300.0;
    pub const STORE_NS_PER_OUTPUT: f64 = 0.03;
    /// The bandwidth of memory.
    pub const MEMORY_BYTES_PER_NS: f64 = 3000.0;
    /// What adding the splits of a tile adds: its round trips to L2, and each split's accumulators.
    pub const REDUCTION_NS: f64 = 1500.0;
    pub const REDUCTION_NS_PER_OUTPUT: f64 = 0.04;
    /// A cluster takes a microsecond longer to start and end, and saves power and L2 traffic meanwhile.
    /// That pays from this time on, with the widest tiles.
    pub const MIN_CLUSTER_NS: f64 = 250_000.0;
    pub const CLUSTER_COLUMNS: usize = 256;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tiling {
    pub rows: usize,
    pub columns: usize,
    /// The blocks of a cluster, which share their columns: 1 or 2.
    pub cluster_size: usize,
    /// The parts of K.
    pub splits: usize,
}

impl FromStr for Tiling {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let [rows, columns, cluster_size, splits] = numbers_after(["", "x", "c", "k"], name)?;
        if !TILES.contains(&(rows, columns)) || cluster_size > 2 {
            return Err(Error::invalid("the kernel has no such tile or cluster"));
        }
        Ok(Self {
            rows,
            columns,
            cluster_size,
            splits,
        })
    }
}

impl Tiling {
    /// The tiling that the model finishes first.
    pub fn choose(gemm: &Gemm, processors: usize) -> Self {
        let unclustered = |(rows, columns), splits| Self {
            rows,
            columns,
            cluster_size: 1,
            splits,
        };
        let mut best = unclustered(TILES[0], 1);
        let mut best_ns = f64::MAX;
        for tile in TILES {
            for splits in SPLITS {
                let tiling = unclustered(tile, splits);
                if !tiling.fits(gemm) {
                    break;
                }
                let ns = tiling.modelled_ns(gemm, processors);
                if ns < best_ns {
                    best = tiling;
                    best_ns = ns;
                }
            }
        }

        let [_, m, ..] = gemm.sizes();
        let has_even_tile_rows = m.div_ceil(best.rows).is_multiple_of(2);
        if best_ns > h100::MIN_CLUSTER_NS
            && best.columns == h100::CLUSTER_COLUMNS
            && has_even_tile_rows
        {
            best.cluster_size = 2;
        }
        best
    }

    /// The jobs that clusters take: one for each split of each of their tiles.
    pub fn jobs(&self, gemm: &Gemm) -> usize {
        let [batch, m, n, _] = gemm.sizes();
        batch * m.div_ceil(self.rows * self.cluster_size) * n.div_ceil(self.columns) * self.splits
    }

    /// Whether wgmma.cu has this kernel, and it can take the problem.
    pub fn fits(&self, gemm: &Gemm) -> bool {
        let is_built = match (self.rows, self.columns) {
            (128, 160..=224) => gemm.dtype != DType::F8E4M3,
            (128, 64) | (64, 128) => !gemm.has_block_scales(),
            _ => true,
        };
        let loads_whole_panels = self
            .columns
            .is_multiple_of(self.cluster_size * PANEL_COLUMNS);
        let jobs = self.jobs(gemm);
        let can_split = self.cluster_size == 1
            && self.columns <= MAX_SPLIT_TILE_N
            && self.splits <= k_blocks(gemm)
            && jobs <= CudaScratch::COUNTERS / MAX_CONSUMER_WARPS;

        is_built
            && (loads_whole_panels || !gemm.is_b_transposed)
            && i32::try_from(jobs).is_ok()
            && (self.splits == 1 || can_split)
    }

    /// The stages of the ring in a block's shared memory.
    pub fn stages(&self, gemm: &Gemm, shared_bytes: usize) -> usize {
        let store_bytes = STORE_BUFFERS * self.rows * SWIZZLE_BYTES;
        let stage_bytes = (self.rows + self.columns) * K_BLOCK_BYTES + STAGE_BARRIER_BYTES;
        let fitting = (shared_bytes - SWIZZLE_ALIGNMENT - store_bytes) / stage_bytes;
        if self.k_blocks_per_job(gemm) <= SHORT_JOB_K_BLOCKS {
            fitting.min(SHORT_JOB_STAGES)
        } else {
            fitting
        }
    }

    fn k_blocks_per_job(&self, gemm: &Gemm) -> usize {
        k_blocks(gemm).div_ceil(self.splits)
    }

    fn modelled_ns(&self, gemm: &Gemm, processors: usize) -> f64 {
        use h100::*;
        let [batch, m, n, k] = gemm.sizes();
        let outputs = (self.rows * self.columns) as f64;
        let loaded_rows = (self.rows.min(m) + self.columns) as f64;
        let waves = self.jobs(gemm).div_ceil(processors) as f64;

        let k_block_ns = (MMA_NS_PER_OUTPUT * outputs)
            .max(LOAD_NS_PER_ROW * loaded_rows)
            .max(MIN_K_BLOCK_NS);
        let main_loop_ns = self.k_blocks_per_job(gemm) as f64 * k_block_ns;
        let compute_ns = waves * (main_loop_ns + TILE_NS + STORE_NS_PER_OUTPUT * outputs);
        let memory_ns = (batch * (m + n) * k * gemm.dtype.size()) as f64 / MEMORY_BYTES_PER_NS;
        // The 4-norm is a soft maximum: the two overlap, but not fully where they are close.
        let overlapped_ns = (compute_ns.powi(4) + memory_ns.powi(4)).sqrt().sqrt();
        if self.splits == 1 {
            return overlapped_ns;
        }
        overlapped_ns
            + waves * (REDUCTION_NS + REDUCTION_NS_PER_OUTPUT * outputs * self.splits as f64)
    }
}

fn k_blocks(gemm: &Gemm) -> usize {
    let [.., k] = gemm.sizes();
    (k * gemm.dtype.size()).div_ceil(K_BLOCK_BYTES)
}
