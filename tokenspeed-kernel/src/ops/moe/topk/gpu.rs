//! `moe.topk` on a GPU.

use super::TopK;
use crate::{
    Device, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    launch::{Indices, Matrix, WARP_SIZE, cuda_struct, launch, outer_strides},
    ops::launch::{address_or_null, check_shared_memory},
};

static MODULE: Module = embed_ptx!("topk", sm_80, sm_90);

cuda_struct! {
    /// `Rules` of token.cuh.
    struct Rules {
        bias: u64,
        experts: u32,
        top_k: u32,
        groups: u32,
        top_groups: u32,
        function: u32,
        renormalizes: u32,
        scale: f32,
    }

    /// `Params` of gpu.cu.
    struct Params {
        logits: Matrix,
        rules: Rules,
        weights: Matrix,
        ids: Indices,
        ids_pitch: u64,
    }
}

#[kernel(
    family = "moe",
    mode = "topk",
    solution = "cuda",
    tags = ["portability", "determinism"],
    min_arch = 80,
    supports = [
        "score_function", "bias", "groups", "top_groups", "renormalize", "scale", "strided", "topk_ids_dtype",
    ],
)]
fn cuda_topk(device: &Device, op: TopK<'_>) -> Result<()> {
    let tokens = op.logits().dims()[0];
    let experts = op.logits().dims()[1];
    let top_k = op.topk_ids().dims()[1];
    // The logits, ranks, group ranks and choice of a `Token` of token.cuh.
    let shared_bytes = (2 * experts + op.groups() + top_k) * size_of::<u32>();
    check_shared_memory(device, shared_bytes)?;

    let [ids_pitch] = outer_strides(op.topk_ids())?;
    let rules = Rules {
        bias: address_or_null(device, op.bias())?,
        experts: experts as u32,
        top_k: top_k as u32,
        groups: op.groups() as u32,
        top_groups: op.top_groups() as u32,
        function: op.score_function() as u32,
        renormalizes: op.renormalize().into(),
        scale: op.scale(),
    };
    let params = Params {
        logits: Matrix::new(device, op.logits())?,
        rules,
        weights: Matrix::new(device, op.topk_weights())?,
        ids: Indices::new(device, op.topk_ids())?,
        ids_pitch,
    };
    let name = format!("topk_{}", op.logits().dtype());
    let grid = Launch::new(tokens, WARP_SIZE as u32).shared_bytes(shared_bytes as u32);
    // SAFETY: the argument matches gpu.cu, and `TopK` checked the sizes.
    unsafe { launch(device, &MODULE, &name, grid, &[&params]) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{launch::check_struct, ops::launch::source};

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_structs_match_the_cuda_source() -> Result<()> {
        let source = source("moe/topk/gpu.cu");
        check_struct::<Rules>(&source)?;
        check_struct::<Params>(&source)
    }
}
