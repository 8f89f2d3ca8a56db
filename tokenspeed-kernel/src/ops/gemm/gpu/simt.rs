//! The fp32 kernel.

use std::str::FromStr;

use super::params::Gemm;
use crate::{
    Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    ops::gemm::Mm,
};

static MODULE: Module = embed_ptx!("simt", sm_80);
static TRANSPOSED: Module = embed_ptx!("simt_transposed", sm_80);

/// `THREADS` of simt.cu.
const THREADS: u32 = 256;
/// With no more rows than this, most of a large tile would be wasted.
const MAX_DOTS_M: usize = 32;

/// One of the two kernels of simt.cu.
struct Method {
    entry: &'static str,
    /// The side of a block's square of the output.
    tile: usize,
}

impl Method {
    const TILED: Self = Self {
        entry: "simt_mm_tiled",
        tile: 128,
    };
    const DOTS: Self = Self {
        entry: "simt_mm_dots",
        tile: 4,
    };
}

impl FromStr for Method {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "tiled" => Ok(Self::TILED),
            "dots" => Ok(Self::DOTS),
            _ => Err(Error::invalid("expected tiled or dots")),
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
    dtypes(fp32),
    supports = ["bias", "alpha", "swiglu", "residual", "strided", "b_transposed"],
    configs = ["tiled", "dots"],
)]
fn simt_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    let gemm = Gemm::of_mm(device, &op)?;
    let default = if op.m() <= MAX_DOTS_M {
        Method::DOTS
    } else {
        Method::TILED
    };
    let method = device.config_as()?.unwrap_or(default);
    let module = if gemm.is_b_transposed {
        &TRANSPOSED
    } else {
        &MODULE
    };

    let stream = device.stream()?;
    let function = module.function(stream, method.entry)?;
    let blocks = op.m().div_ceil(method.tile) * op.n().div_ceil(method.tile);
    // SAFETY: `Mm` checked the sizes, and the kernel handles any alignment.
    unsafe { function.launch(stream, Launch::new(blocks, THREADS), &[&gemm.params]) }
}
