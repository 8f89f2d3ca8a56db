//! The bandwidth-bound kernel for at most 16 rows.

use std::str::FromStr;

use super::{params::Gemm, staging::Staging};
use crate::{
    DType, Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    launch::{WARP_SIZE, launch},
    ops::{
        gemm::{Bmm, Mm},
        launch::{check_shared_memory, numbers_after},
    },
};

static MODULE: Module = embed_ptx!("skinny", sm_80, sm_89, sm_90);
static PORTABLE: Module = embed_ptx!("skinny", sm_80);
static FUSED: Module = embed_ptx!("skinny_fused", sm_80, sm_89, sm_90);
static PORTABLE_FUSED: Module = embed_ptx!("skinny_fused", sm_80);

// These are the constants of the same names in skinny.cu.
const K_BLOCK_BYTES: usize = 256;
const MAX_B_ROWS: usize = 32;

/// The rows of `A` that one MMA takes. A kernel is built for one or two of those.
const MMA_N: usize = 8;
const MAX_M: usize = 2 * MMA_N;
/// The first architecture that converts fp8 in hardware.
const FP8_ARCH: u32 = 89;
/// Each block reads all of `A`, so only up to so many rows there allow blocks of half as many rows of `B`.
const MAX_NARROW_M: usize = 4;
/// A lone block of up to so many rows of `B` needs the most warps to keep enough loads in flight.
const FEW_B_ROWS: usize = 8;

/// The rings of one block.
#[derive(Clone, Copy)]
struct Rings {
    warps: usize,
    stages: usize,
}

impl Rings {
    const fn new(warps: usize, stages: usize) -> Self {
        Self { warps, stages }
    }

    fn choose(device: &Device, waves: usize, b_rows: usize, m: usize) -> Self {
        let shared_bytes = device.info().shared_bytes;
        // Over several waves, a second block per multiprocessor covers the start and end of the first.
        let room = if waves == 1 {
            shared_bytes
        } else {
            shared_bytes / 2
        };
        let preferred: &[Self] = match waves {
            1 if b_rows <= FEW_B_ROWS => &[Self::new(16, 2), Self::new(8, 2)],
            1 => &[Self::new(8, 2)],
            _ => &[Self::new(8, 2), Self::new(4, 3)],
        };
        let fitting = preferred
            .iter()
            .find(|rings| rings.bytes(b_rows, m) <= room);
        fitting.copied().unwrap_or(Self::new(4, 2))
    }

    fn bytes(self, b_rows: usize, m: usize) -> usize {
        self.warps * self.stages * (b_rows + m) * K_BLOCK_BYTES
    }
}

/// What is `None` is chosen for the problem.
#[derive(Default)]
struct Config {
    max_b_rows: Option<usize>,
    rings: Option<Rings>,
    is_portable: bool,
}

impl Config {
    /// A few waves of small rings run all at once, so that no block is left to run alone at the end.
    fn choose(device: &Device, all_b_rows: usize, m: usize) -> Self {
        let info = device.info();
        let rings = Rings::new(4, 2);
        let waves = all_b_rows.div_ceil(MAX_B_ROWS * info.processors);
        if waves == 1 || waves * rings.bytes(MAX_B_ROWS, m) > info.shared_bytes {
            return Self::default();
        }
        Self {
            max_b_rows: Some(MAX_B_ROWS),
            rings: Some(rings),
            is_portable: false,
        }
    }
}

impl FromStr for Config {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        if name == "portable" {
            return Ok(Self {
                is_portable: true,
                ..Self::default()
            });
        }
        match numbers_after(["r", "w", "s"], name)? {
            [rows @ ..=MAX_B_ROWS, warps @ (4 | 8 | 16), stages @ 2..=4] => Ok(Self {
                max_b_rows: Some(rows),
                rings: Some(Rings { warps, stages }),
                is_portable: false,
            }),
            _ => Err(Error::invalid(
                "a block has up to 32 rows, 4, 8 or 16 warps, and 2 to 4 stages",
            )),
        }
    }
}

/// A configuration is a block's most rows of `B`, its warps, and each one's stages.
/// `portable` is the code for sm_80, which converts fp8 by hand.
#[kernel(
    family = "gemm",
    mode = "mm",
    solution = "cuda",
    priority = 14,
    tags = ["latency", "portability", "determinism"],
    min_arch = 80,
    dtypes(fp16, bf16, fp8),
    constraints(M <= 16, K % 8 == 0),
    supports = ["bias", "alpha", "scales", "swiglu", "residual", "strided"],
    configs = [
        "r32w4s2", "r32w4s3", "r32w8s2", "r32w16s2", "r16w4s3", "r16w8s2", "r8w8s2", "portable",
    ],
)]
fn skinny_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    run(device, &Gemm::of_mm(device, &op)?)
}

#[kernel(
    family = "gemm",
    mode = "bmm",
    solution = "cuda",
    priority = 14,
    tags = ["latency", "portability", "determinism"],
    min_arch = 80,
    dtypes(fp16, bf16),
    constraints(M <= 16, K % 8 == 0),
    supports = ["strided"],
)]
fn skinny_bmm(device: &Device, op: Bmm<'_>) -> Result<()> {
    run(device, &Gemm::of_bmm(device, &op)?)
}

fn run(device: &Device, gemm: &Gemm) -> Result<()> {
    gemm.check_alignment()?;
    let info = device.info();
    let [batch, m, n, _] = gemm.sizes();
    let all_b_rows = batch * n;
    let config = device
        .config_as()?
        .unwrap_or_else(|| Config::choose(device, all_b_rows, m));

    // Whole waves of equal blocks.
    let default_max_b_rows = if m <= MAX_NARROW_M {
        MAX_B_ROWS / 2
    } else {
        MAX_B_ROWS
    };
    let max_b_rows = config.max_b_rows.unwrap_or(default_max_b_rows);
    let waves = all_b_rows.div_ceil(max_b_rows * info.processors);
    let mut b_rows = all_b_rows.div_ceil(waves * info.processors).min(n);
    if gemm.has_swiglu() {
        b_rows = b_rows.next_multiple_of(2);
    }

    let rings = config
        .rings
        .unwrap_or_else(|| Rings::choose(device, waves, b_rows, m));
    let shared_bytes = rings.bytes(b_rows, m);
    check_shared_memory(device, shared_bytes)?;
    let staging = Staging::new(device, b_rows, all_b_rows, rings.stages);

    let module = match (config.is_portable, gemm.is_fused()) {
        (false, false) => &MODULE,
        (false, true) => &FUSED,
        (true, false) => &PORTABLE,
        (true, true) => &PORTABLE_FUSED,
    };
    // Code that converts fp8 by hand has only the kernel for the most rows.
    let converts_by_hand =
        gemm.dtype == DType::F8E4M3 && (config.is_portable || info.arch < FP8_ARCH);
    let max_m = if converts_by_hand {
        MAX_M
    } else {
        m.next_multiple_of(MMA_N)
    };
    let name = format!("skinny_mm_{}_{max_m}", gemm.dtype);

    let threads = rings.warps * WARP_SIZE;
    let grid = Launch::grid([n.div_ceil(b_rows), batch, 1], threads as u32)
        .shared_bytes(shared_bytes as u32);
    // SAFETY: the op checked the sizes, the rows are aligned, and the registry checked that M ≤ 16.
    unsafe { launch(device, module, &name, grid, &[&staging, &gemm.params]) }
}
