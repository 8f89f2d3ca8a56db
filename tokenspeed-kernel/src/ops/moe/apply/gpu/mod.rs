//! `moe.apply` on a GPU, in four launches: the routes are sorted by expert, each expert multiplies
//! twice, and each token's outputs are added up. The products sort a few routes themselves.

mod call;
mod mma;
mod narrow;
mod sizes;
mod weights_map;
mod wgmma;

use std::str::FromStr;

use self::sizes::Sizes;
use super::Apply;
use crate::{Device, Error, Result, kernel, ops::launch::numbers_after};

/// A configuration is the most slots of a tile, a block's warps, and each one's steps of 128 bytes.
#[kernel(
    family = "moe",
    mode = "apply",
    solution = "cuda",
    tags = ["portability", "latency", "determinism"],
    min_arch = 80,
    dtypes(fp16, bf16),
    supports = [
        "weight_format", "bias", "interleaved", "swiglu_alpha", "swiglu_beta", "swiglu_limit",
        "strided", "topk_ids_dtype",
    ],
    configs = ["t8w4s4", "t8w4s16", "t8w8s16", "t16w4s8", "t16w4s16", "t32w4s16"],
)]
fn mma_moe(device: &Device, op: Apply<'_>) -> Result<()> {
    let config = device.config_as()?;
    mma::run(device, &op, config)
}

/// The code that runs the products of `wgmma_moe`.
enum Products {
    Mma,
    Narrow(narrow::Config),
    Wide { width: usize },
}

impl Products {
    fn choose(device: &Device, op: &Apply<'_>) -> Self {
        let sizes = Sizes::of(op);
        if let Some(width) = narrow::choose_width(sizes, device.info().processors)
            && narrow::check(device, op).is_ok()
        {
            return Self::Narrow(narrow::Config {
                width,
                splits: None,
            });
        }
        match wgmma::choose_width(sizes) {
            Some(width) if weights_map::check(device, op).is_ok() => Self::Wide { width },
            _ => Self::Mma,
        }
    }
}

impl FromStr for Products {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        if name.starts_with('n') {
            return match numbers_after(["n", "s"], name)? {
                [width @ (1..=8 | 16 | 24 | 32), splits @ (1 | 2 | 4 | 8)] => {
                    let splits = Some(splits);
                    Ok(Self::Narrow(narrow::Config { width, splits }))
                }
                _ => Err(Error::invalid(
                    "a narrow tile has 1 to 8, 16, 24 or 32 slots, and 1, 2, 4 or 8 splits",
                )),
            };
        }
        match numbers_after(["t"], name)? {
            [width @ (32 | 64 | 128 | 256)] => Ok(Self::Wide { width }),
            _ => Err(Error::invalid("a tile has 32, 64, 128 or 256 slots")),
        }
    }
}

/// It has code of its own for quantized experts with few tokens each. Where the work is small, or
/// rows are not aligned, it runs the code of `mma_moe`.
///
/// A configuration is the most slots of a tile. One that starts with `n` is of that narrow code,
/// and also gives the warps that split a row.
#[kernel(
    family = "moe",
    mode = "apply",
    solution = "cuda",
    priority = 12,
    tags = ["latency", "throughput", "determinism"],
    min_arch = 90,
    max_arch = 90,
    dtypes(fp16, bf16),
    supports = [
        "weight_format", "bias", "interleaved", "swiglu_alpha", "swiglu_beta", "swiglu_limit",
        "strided", "topk_ids_dtype",
    ],
    configs = ["t32", "t64", "t128", "t256", "n4s8", "n8s1", "n8s4", "n16s2", "n32s1"],
)]
fn wgmma_moe(device: &Device, op: Apply<'_>) -> Result<()> {
    let configured = device.config_as()?;
    match configured.unwrap_or_else(|| Products::choose(device, &op)) {
        Products::Mma => mma::run(device, &op, None),
        Products::Narrow(config) => narrow::run(device, &op, config),
        Products::Wide { width } => wgmma::run(device, &op, width),
    }
}
