//! The products for narrow tiles, from sm_80 on.

use std::str::FromStr;

use super::{
    super::{Apply, WeightFormat},
    call::{self, MMA_N, Modules, SLAB_ROWS, Sorter},
    sizes::Sizes,
};
use crate::{
    Device, Error, Result,
    cuda::{Launch, embed_ptx},
    launch::{VECTOR_BYTES, WARP_SIZE, cuda_struct, launch},
    ops::{divisor::Divisor, launch::numbers_after},
};

static MODULES: Modules = Modules {
    unquantized: [
        embed_ptx!("moe_mma_fp16", sm_80, sm_90),
        embed_ptx!("moe_mma_bf16", sm_80, sm_90),
    ],
    fp8: [
        embed_ptx!("moe_mma_fp8_fp16", sm_80, sm_90),
        embed_ptx!("moe_mma_fp8_bf16", sm_80, sm_90),
    ],
    mxfp4: [
        embed_ptx!("moe_mma_fp4_fp16", sm_80, sm_90),
        embed_ptx!("moe_mma_fp4_bf16", sm_80, sm_90),
    ],
};

// These are the constants of the same names in mma.cu and its headers.
const MAX_WARPS: usize = 8;
const STEP_BYTES: usize = 128;
const RING_BYTES: usize = 2 * SLAB_ROWS * STEP_BYTES;

/// That of the kernel `moe_mma_unaligned`.
const UNALIGNED_WIDTH: usize = 8;
/// Those of `moe_mma_8` that a multiprocessor has registers for.
const RESIDENT_WARPS: usize = 24;
/// Of a block. Small blocks end closer together.
const USUAL_WARPS: usize = 4;

cuda_struct! {
    /// `Sharing` of product.cuh.
    struct Sharing {
        row_blocks: Divisor,
        splits: u32,
        slabs_per_warp: u32,
    }
}

#[derive(Clone, Copy)]
pub struct Config {
    width: usize,
    warps: usize,
    /// That a warp should take in one task.
    steps: usize,
}

impl FromStr for Config {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let [width, warps, steps] = numbers_after(["t", "w", "s"], name)?;
        if ![8, 16, 32].contains(&width) || !warps.is_power_of_two() || warps > MAX_WARPS {
            return Err(Error::invalid(
                "a tile has 8, 16 or 32 slots, and a block 1, 2, 4 or 8 warps",
            ));
        }
        Ok(Self {
            width,
            warps,
            steps,
        })
    }
}

/// With fp4, a step has four times the inputs, and two slabs share their loads.
fn slabs_at_once(format: WeightFormat, width: usize) -> usize {
    if format == WeightFormat::Mxfp4 && width == 16 {
        2
    } else {
        1
    }
}

/// What a product has to do.
#[derive(Clone, Copy)]
struct Work {
    tiles: usize,
    /// Of each tile, in the groups that a warp takes at once.
    slabs: usize,
    row_steps: usize,
}

/// Most experts should fit one tile.
fn choose_width(sizes: Sizes) -> usize {
    match sizes.mean_load() {
        ..=5.0 => 8,
        ..=14.0 => 16,
        _ => 32,
    }
}

impl Config {
    fn choose(width: usize, format: WeightFormat, work: Work, processors: usize) -> Self {
        // Only a block's warps can split a slab, so few, long slabs need large blocks.
        let has_few_slabs = work.tiles * work.slabs * MAX_WARPS <= processors * RESIDENT_WARPS;
        let needs_large_blocks = has_few_slabs && work.row_steps >= MAX_WARPS;
        // Measured on Hopper: longer tasks repay their set-up only in fp8.
        let steps = match format {
            WeightFormat::Fp8 => 2 * width,
            _ => width / slabs_at_once(format, width),
        };
        Self {
            width,
            warps: if needs_large_blocks {
                MAX_WARPS
            } else {
                USUAL_WARPS
            },
            steps,
        }
    }

    fn sharing(self, work: Work, processors: usize) -> Sharing {
        let Work {
            tiles,
            slabs,
            row_steps,
        } = work;
        // A small product is cut finer, so that it fills the device once.
        let even_share = (tiles * slabs * row_steps).div_ceil(processors * RESIDENT_WARPS);
        let steps = self.steps.min(even_share).max(1);
        let splits = 1 << (row_steps / steps).clamp(1, self.warps).ilog2();
        let slabs_per_warp = (steps / row_steps.div_ceil(splits)).max(1);
        let block_slabs = self.warps / splits * slabs_per_warp;
        Sharing {
            row_blocks: Divisor::new(slabs.div_ceil(block_slabs)),
            splits: splits as u32,
            slabs_per_warp: slabs_per_warp as u32,
        }
    }
}

pub fn run(device: &Device, op: &Apply<'_>, config: Option<Config>) -> Result<()> {
    let sizes = Sizes::of(op);
    let width = config.map_or_else(|| choose_width(sizes), |config| config.width);
    let (name, width) = match call::has_aligned_rows(device, op)? {
        true => (format!("moe_mma_{width}"), width),
        false => ("moe_mma_unaligned".into(), UNALIGNED_WIDTH),
    };
    let tiles = sizes.likely_tiles(width);
    let at_once = slabs_at_once(sizes.format, width);
    let processors = device.info().processors;
    // The kernel has 32 bits for a place in an expert.
    let expert_bytes = op
        .w13()
        .dtype()
        .bytes_of(2 * sizes.intermediate * sizes.hidden);
    call::check_count("bytes in an expert's w13", expert_bytes)?;

    let sorter = Sorter::for_narrow_tiles(sizes);
    call::run(device, op, width, sorter, |device, product| {
        let row_bytes = op.w2().dtype().bytes_of(product.k as usize);
        let work = Work {
            tiles,
            slabs: product.slabs().div_ceil(at_once),
            row_steps: row_bytes.div_ceil(STEP_BYTES),
        };
        let config =
            config.unwrap_or_else(|| Config::choose(width, sizes.format, work, processors));
        let mut sharing = config.sharing(work, processors);
        sharing.slabs_per_warp *= at_once as u32;
        let row_blocks = sharing.row_blocks.value as usize;
        product.check_tasks(row_blocks)?;

        let threads = config.warps * WARP_SIZE;
        let split_sums_bytes = threads * width / MMA_N * VECTOR_BYTES;
        let shared_bytes = at_once * (config.warps * RING_BYTES + split_sums_bytes);
        // If there are more tiles, some blocks take several tasks.
        let grid =
            Launch::new(tiles * row_blocks, threads as u32).shared_bytes(shared_bytes as u32);
        // SAFETY: the arguments match mma.cu, and only aligned rows meet a kernel that needs them.
        unsafe { launch(device, MODULES.of(op), &name, grid, &[product, &sharing]) }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{launch::check_struct, ops::launch::source};

    fn work([tiles, slabs, row_steps]: [usize; 3]) -> Work {
        Work {
            tiles,
            slabs,
            row_steps,
        }
    }

    #[test]
    fn only_few_and_long_slabs_get_large_blocks() {
        let warps = |sizes| Config::choose(8, WeightFormat::Fp8, work(sizes), 132).warps;
        assert_eq!([[8, 24, 24], [8, 96, 24], [8, 24, 2]].map(warps), [8, 4, 4]);
    }

    #[test]
    fn the_blocks_cover_every_slab_and_each_warp_has_a_step() -> Result<()> {
        for name in ["t8w1s1", "t8w8s8", "t32w4s100"] {
            let config: Config = name.parse()?;
            for sizes @ [_, slabs, row_steps] in
                [[1, 1, 1], [8, 96, 32], [200, 448, 3], [3, 7, 225]]
            {
                let sharing = config.sharing(work(sizes), 132);
                let splits = sharing.splits as usize;
                assert!(splits.is_power_of_two() && splits <= row_steps.min(config.warps));
                let block_slabs = config.warps / splits * sharing.slabs_per_warp as usize;
                assert_eq!(
                    sharing.row_blocks.value as usize,
                    slabs.div_ceil(block_slabs)
                );
            }
        }
        Ok(())
    }

    #[test]
    fn long_rows_are_split_and_short_ones_joined() -> Result<()> {
        let config: Config = "t8w8s8".parse()?;
        let sharing = |row_steps| {
            let sharing = config.sharing(work([100, 256, row_steps]), 132);
            [sharing.splits, sharing.slabs_per_warp]
        };
        assert_eq!([64, 16, 2].map(sharing), [[8, 1], [2, 1], [1, 4]]);
        Ok(())
    }

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_struct_matches_the_cuda_source() -> Result<()> {
        check_struct::<Sharing>(&source("moe/apply/gpu/product.cuh"))
    }
}
