//! How the Hopper kernel divides a product among its blocks.

use std::str::FromStr;

use super::weights::{TILE_K, TILE_ROWS};
use crate::{
    Error, Result,
    launch::WARP_SIZE,
    ops::{
        gemm::gpu::wgmma::{Capacity, MAX_SPLITS},
        launch::{HALF_BYTES, SWIZZLE_ALIGNMENT, WARPGROUP_SIZE, numbers_after},
    },
};

/// The tokens of a block, for which wgmma.cu has kernels.
pub const WIDTHS: [usize; 9] = [8, 16, 32, 48, 64, 96, 128, 192, 256];
// These are the constants of the same names in wgmma.cu.
const MAX_STAGES: usize = 16;
const BARRIERS_BYTES: usize = SWIZZLE_ALIGNMENT;
const SUMS_PADDING: usize = 4;

/// One is read, one is still held, and one is on its way.
const MIN_STAGES: usize = 3;
/// What the driver keeps of a multiprocessor's shared memory for each block.
const RESERVED_SHARED_BYTES: usize = 1024;
const MAX_GRID_SIDE: usize = 65535;

/// All of a call that decides its tiling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub m: usize,
    pub n: usize,
    pub k_tiles: usize,
    pub tile_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    /// A block's tokens.
    pub width: usize,
    /// Warpgroups, each of which has 64 rows of the weights.
    pub consumers: usize,
    /// Of K, among the blocks of a cluster.
    pub splits: usize,
}

impl FromStr for Tiling {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let [width, consumers, splits] = numbers_after(["t", "c", "k"], name)?;
        if !WIDTHS.contains(&width) || consumers > max_consumers(width) || splits > MAX_SPLITS {
            return Err(Error::invalid("the kernel has no such tiling"));
        }
        Ok(Self {
            width,
            consumers,
            splits,
        })
    }
}

/// `MAX_CONSUMERS` of wgmma.cu.
pub fn max_consumers(width: usize) -> usize {
    match width {
        ..=64 => 4,
        65..=128 => 3,
        _ => 2,
    }
}

/// `PRODUCER_THREADS` of wgmma.cu.
fn producer_threads(width: usize) -> usize {
    if width > 128 {
        WARPGROUP_SIZE
    } else {
        WARP_SIZE
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// The one asked for, cut down to what the product has room for.
    pub tiling: Tiling,
    pub loaded_tokens: usize,
    /// The splits, by the blocks along N, by those along M.
    pub grid: [usize; 3],
    pub stages: usize,
    pub stage_bytes: usize,
    pub shared_bytes: usize,
    /// How many of them a multiprocessor runs at once.
    pub resident_blocks: usize,
}

impl Plan {
    /// `None` if the grid or the shared memory would be too large.
    pub fn new(product: Product, asked: Tiling, capacity: &Capacity) -> Option<Self> {
        let row_tiles = product.n.div_ceil(TILE_ROWS);
        let holds_all_tokens = WIDTHS.into_iter().find(|&width| width >= product.m);
        let tiling = Tiling {
            width: holds_all_tokens.map_or(asked.width, |width| width.min(asked.width)),
            consumers: asked.consumers.min(row_tiles),
            splits: asked.splits.min(product.k_tiles),
        };
        let Tiling {
            width,
            consumers,
            splits,
        } = tiling;
        let grid = [
            splits,
            row_tiles.div_ceil(consumers),
            product.m.div_ceil(width),
        ];
        let clusters_at_once = capacity.resident_clusters[splits - 1];
        if grid.iter().any(|&side| side > MAX_GRID_SIDE) || clusters_at_once == 0 {
            return None;
        }

        let stage_bytes = (width * TILE_K * HALF_BYTES + consumers * product.tile_bytes)
            .next_multiple_of(SWIZZLE_ALIGNMENT);
        let sums_bytes = width * (consumers * TILE_ROWS + SUMS_PADDING) * size_of::<f32>();
        let steps = product.k_tiles.div_ceil(splits);
        let sharing_with = |resident_blocks: usize| {
            let share = (capacity.shared_bytes + RESERVED_SHARED_BYTES) / resident_blocks;
            let room = share.checked_sub(RESERVED_SHARED_BYTES + BARRIERS_BYTES)?;
            let stages = (room / stage_bytes).min(MAX_STAGES).min(steps);
            let fits = stages >= MIN_STAGES.min(steps) && sums_bytes <= room;
            fits.then_some(Self {
                tiling,
                loaded_tokens: width.min(product.m),
                grid,
                stages,
                stage_bytes,
                shared_bytes: BARRIERS_BYTES + sums_bytes.max(stages * stage_bytes),
                resident_blocks,
            })
        };

        // The registers are those of the largest block, whose producer counts as a whole warpgroup.
        let thread_room = (max_consumers(width) + 1) * WARPGROUP_SIZE;
        let by_registers = thread_room / (consumers * WARPGROUP_SIZE + producer_threads(width));
        let for_one_wave = (grid[1] * grid[2]).div_ceil(clusters_at_once);
        (1..=by_registers.min(for_one_wave))
            .rev()
            .find_map(sharing_with)
    }

    pub fn threads(&self) -> usize {
        self.tiling.consumers * WARPGROUP_SIZE + producer_threads(self.tiling.width)
    }
}
