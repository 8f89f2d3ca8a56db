//! The Hopper kernel.

use std::str::FromStr;

use super::{
    super::MmW4,
    mma, model,
    params::{Modules, Params},
    plan::{Plan, Tiling},
    skinny,
    weights::{TILE_K, Tiles, prepare},
};
use crate::{
    Device, Error, Result,
    cuda::{Launch, embed_ptx},
    kernel,
    launch::{TensorMapSpec, cuda_struct, launch},
    ops::{gemm::gpu::wgmma::Card, launch::HALF_BYTES},
};

static MODULES: Modules = Modules {
    int4_fp16: embed_ptx!("w4_wgmma_int4_fp16", sm_90a),
    int4_bf16: embed_ptx!("w4_wgmma_int4_bf16", sm_90a),
    fp4_fp16: embed_ptx!("w4_wgmma_fp4_fp16", sm_90a),
    fp4_bf16: embed_ptx!("w4_wgmma_fp4_bf16", sm_90a),
};

cuda_struct! {
    /// `Schedule` of params.cuh.
    pub struct Schedule {
        stages: u32,
        stage_bytes: u32,
        consumers: u32,
        loaded_tokens: u32,
    }
}

#[derive(Clone, Copy)]
pub enum Config {
    Tiled(Tiling),
    Skinny(skinny::Limits),
}

impl FromStr for Config {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        if name.starts_with('r') {
            name.parse().map(Self::Skinny)
        } else {
            name.parse().map(Self::Tiled)
        }
    }
}

/// A configuration is a block's most tokens, its consumer warpgroups, and the parts of K. For the
/// code for few tokens, it is a block's most rows of weights, its warps, and each one's stages.
#[kernel(
    family = "gemm",
    mode = "mm_w4",
    solution = "cuda",
    priority = 12,
    tags = ["latency", "throughput", "determinism"],
    min_arch = 90,
    max_arch = 90,
    supports = ["group_size", "zero_points", "mxfp4", "bias", "swiglu", "residual", "strided"],
    configs = [
        "t32c2k4", "t64c1k1", "t64c1k2", "t64c1k4", "t64c1k8", "t64c2k1", "t64c2k2", "t64c2k3",
        "t64c2k4", "t64c2k6", "t64c2k8", "t64c3k2", "t64c4k1", "t64c4k2", "t64c4k4", "t64c4k8",
        "t96c2k2", "t128c2k1", "t128c2k4", "t128c3k1", "t192c2k1", "t256c1k1", "t256c2k1", "t256c2k2",
        "r64w16s2", "r64w8s3", "r32w8s2", "r16w4s4",
    ],
    prepare = prepare,
)]
fn wgmma_mm_w4(device: &Device, op: MmW4<'_>, tiles: &Tiles) -> Result<()> {
    let params = Params::new(device, &op, tiles)?;
    let config = device.config_as()?;
    let skinny_plan = match config {
        Some(Config::Tiled(_)) => None,
        Some(Config::Skinny(limits)) => skinny::plan(device, &params, Some(limits)),
        None => skinny::plan(device, &params, None),
    };
    if let Some(plan) = skinny_plan {
        return skinny::run(device, &op, &params, plan);
    }

    let [m, _, k] = op.sizes();
    let product = params.product();
    let card = Card::of(device)?;
    let plan = match config {
        Some(Config::Tiled(tiling)) => Some(
            Plan::new(product, tiling, &card.capacity)
                .ok_or_else(|| Error::unsupported("that tiling cannot take this problem"))?,
        ),
        _ => model::choose(device, product, &card)?,
    };
    let a_spec = |plan: &Plan| TensorMapSpec {
        address: params.a.data,
        element_bytes: HALF_BYTES,
        dims: [k, m, 1],
        strides: [params.a.pitch as usize, 0],
        box_dims: [TILE_K / 2, plan.loaded_tokens, 1],
    };
    // Prepared weights are tied to their kernel, so this one must take every call.
    let Some(plan) = plan.filter(|plan| a_spec(plan).check().is_ok()) else {
        return mma::run(device, &op, &params);
    };

    let a_map = a_spec(&plan).encode(device)?;
    let schedule = Schedule {
        stages: plan.stages as u32,
        stage_bytes: plan.stage_bytes as u32,
        consumers: plan.tiling.consumers as u32,
        loaded_tokens: plan.loaded_tokens as u32,
    };
    let grid = Launch::grid(plan.grid, plan.threads() as u32)
        .shared_bytes(plan.shared_bytes as u32)
        .cluster(plan.tiling.splits as u32);
    let name = format!("wgmma_mm_w4_{}", plan.tiling.width);
    // SAFETY: the arguments match wgmma.cu, the op checked the sizes, and the map describes `A`.
    unsafe {
        launch(
            device,
            MODULES.of(&op),
            &name,
            grid,
            &[&schedule, &params, &a_map],
        )
    }
}
