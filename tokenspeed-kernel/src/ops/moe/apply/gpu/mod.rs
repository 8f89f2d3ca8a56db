//! `moe.apply` on a GPU, in four launches: the routes are sorted by expert, each expert multiplies
//! twice, and each token's outputs are added up. The products sort a few routes themselves.

mod call;
mod mma;
mod sizes;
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

/// The most slots of a tile.
struct Width(usize);

impl FromStr for Width {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match numbers_after(["t"], name)? {
            [width @ (32 | 64 | 128 | 256)] => Ok(Self(width)),
            _ => Err(Error::invalid("a tile has 32, 64, 128 or 256 slots")),
        }
    }
}

/// Where experts have few tokens, or rows are not aligned, it runs the code of `mma_moe`.
///
/// A configuration is the most slots of a tile.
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
    configs = ["t32", "t64", "t128", "t256"],
)]
fn wgmma_moe(device: &Device, op: Apply<'_>) -> Result<()> {
    let width = match device.config_as()? {
        Some(Width(width)) => Some(width),
        None if wgmma::check(device, &op).is_ok() => wgmma::choose_width(Sizes::of(&op)),
        None => None,
    };
    match width {
        Some(width) => wgmma::run(device, &op, width),
        None => mma::run(device, &op, None),
    }
}
