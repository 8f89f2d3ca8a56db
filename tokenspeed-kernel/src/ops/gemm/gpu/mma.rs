//! The portable tensor-core kernel.

use std::str::FromStr;

use super::params::Gemm;
use crate::{
    Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    launch::launch,
    ops::gemm::{Bmm, Mm},
};

static MODULE: Module = embed_ptx!("mma", sm_80, sm_90);
static FUSED: Module = embed_ptx!("mma_fused", sm_80, sm_90);
static TRANSPOSED: Module = embed_ptx!("mma_transposed", sm_80, sm_90);

// These are the constants of the same names in mma.cu.
const STAGES: usize = 3;
const K_BLOCK_BYTES: usize = 128;
const THREADS: u32 = 256;

/// The share of the multiprocessors that large tiles must keep busy, in percent.
const MIN_BUSY_PERCENT: usize = 75;

/// A block's square of the output.
#[derive(Clone, Copy)]
struct Tile {
    side: usize,
}

impl Tile {
    const SMALL: Self = Self { side: 64 };
    const LARGE: Self = Self { side: 128 };

    fn choose(device: &Device, gemm: &Gemm) -> Self {
        let [_, m, ..] = gemm.sizes();
        let fills_device =
            100 * Self::LARGE.blocks(gemm) >= MIN_BUSY_PERCENT * device.info().processors;
        if m > Self::SMALL.side && fills_device {
            Self::LARGE
        } else {
            Self::SMALL
        }
    }

    fn blocks(self, gemm: &Gemm) -> usize {
        let [batch, m, n, _] = gemm.sizes();
        batch * m.div_ceil(self.side) * n.div_ceil(self.side)
    }
}

impl FromStr for Tile {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "64x64" => Ok(Self::SMALL),
            "128x128" => Ok(Self::LARGE),
            _ => Err(Error::invalid("expected 64x64 or 128x128")),
        }
    }
}

#[kernel(
    family = "gemm",
    mode = "mm",
    solution = "cuda",
    priority = 8,
    tags = ["portability", "determinism", "measured_on_hopper"],
    min_arch = 80,
    dtypes(fp16, bf16, fp8),
    supports = [
        "bias", "alpha", "scales", "block_scales", "swiglu", "residual", "strided", "b_transposed",
    ],
    configs = ["64x64", "128x128"],
)]
fn mma_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    run(device, &Gemm::of_mm(device, &op)?)
}

#[kernel(
    family = "gemm",
    mode = "bmm",
    solution = "cuda",
    priority = 8,
    tags = ["portability", "determinism", "measured_on_hopper"],
    min_arch = 80,
    dtypes(fp16, bf16),
    supports = ["strided"],
    configs = ["64x64", "128x128"],
)]
fn mma_bmm(device: &Device, op: Bmm<'_>) -> Result<()> {
    run(device, &Gemm::of_bmm(device, &op)?)
}

fn run(device: &Device, gemm: &Gemm) -> Result<()> {
    let wanted = device
        .config_as()?
        .unwrap_or_else(|| Tile::choose(device, gemm));
    // Block scales need a second set of accumulators, for which only the small tile has the registers.
    let (kind, tile) = if gemm.has_block_scales() {
        ("block", Tile::SMALL)
    } else {
        (gemm.dtype.name(), wanted)
    };
    let module = if gemm.is_b_transposed {
        &TRANSPOSED
    } else if gemm.is_fused() {
        &FUSED
    } else {
        &MODULE
    };
    let name = format!("mma_mm_{kind}_{}", tile.side);

    // A stage holds a tile of each input.
    let shared_bytes = STAGES * 2 * tile.side * K_BLOCK_BYTES;
    let grid = Launch::new(tile.blocks(gemm), THREADS).shared_bytes(shared_bytes as u32);
    // SAFETY: the op checked the sizes, and the kernel handles any alignment.
    unsafe { launch(device, module, &name, grid, &[&gemm.params]) }
}
