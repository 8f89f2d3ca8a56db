//! The prefill kernels.

use super::HeadParams;
use crate::{
    Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    launch::{HeadTensor, Indices, TensorMapSpec, cuda_struct, launch},
    ops::{
        attention::MhaPrefill,
        launch::{
            HALF_BYTES, STAGE_BARRIER_BYTES, SWIZZLE_ALIGNMENT, SWIZZLE_BYTES, WARPGROUP_SIZE,
            check_shared_memory,
        },
    },
};

static MMA: Module = embed_ptx!("prefill_mma", sm_80, sm_90);
static MMA_UNALIGNED: Module = embed_ptx!("prefill_mma_unaligned", sm_80, sm_90);
static WGMMA: Module = embed_ptx!("prefill_wgmma", sm_90a);

/// `TILE` of prefill_mma.cu.
const MMA_TILE: usize = 64;
const MMA_THREADS: u32 = 128;
/// `TILE` of prefill_wgmma.cu.
const WGMMA_TILE: usize = 128;
const WGMMA_THREADS: u32 = 3 * WARPGROUP_SIZE as u32;
/// The tiles of keys and of values that both kernels hold: two stages of each.
const SLOTS: usize = 4;

cuda_struct! {
    /// `Params` of prefill.cuh.
    struct Params {
        q: HeadTensor,
        k: HeadTensor,
        v: HeadTensor,
        out: HeadTensor,
        cu_seqlens: Indices,
        heads: HeadParams,
        batch: i32,
        tokens: i32,
    }
}

impl Params {
    fn new(device: &Device, op: &MhaPrefill<'_>) -> Result<Self> {
        Ok(Self {
            q: HeadTensor::new(device, op.q())?,
            k: HeadTensor::new(device, op.k())?,
            v: HeadTensor::new(device, op.v())?,
            out: HeadTensor::new(device, op.out())?,
            cu_seqlens: Indices::new(device, op.cu_seqlens())?,
            heads: op.heads().into(),
            batch: op.cu_seqlens().len() as i32 - 1,
            tokens: op.q().dims()[0] as i32,
        })
    }

    /// The blocks that `QueryTile` of prefill.cuh expects.
    fn blocks(&self, tile: usize) -> usize {
        let tiles = (self.tokens as usize).div_ceil(tile) + self.batch as usize - 1;
        tiles * self.heads.q as usize
    }
}

#[kernel(
    family = "attention",
    mode = "mha_prefill",
    solution = "cuda",
    priority = 8,
    tags = ["portability", "determinism"],
    min_arch = 80,
    dtypes(fp16, bf16),
    constraints(head_dim == 64 || head_dim == 128 || head_dim == 256),
    supports = ["window", "scale", "strided", "cu_seqlens_dtype"],
)]
fn mma_prefill(device: &Device, op: MhaPrefill<'_>) -> Result<()> {
    let params = Params::new(device, &op)?;
    let tensors = [params.q, params.k, params.v, params.out];
    let is_aligned = tensors.iter().all(|tensor| tensor.is_aligned(HALF_BYTES));
    let module = if is_aligned { &MMA } else { &MMA_UNALIGNED };

    let dim = op.heads().dim;
    let name = format!("mma_prefill_{}_{dim}", op.q().dtype());
    let shared_bytes = SLOTS * MMA_TILE * dim * HALF_BYTES;
    check_shared_memory(device, shared_bytes)?;
    let grid = Launch::new(params.blocks(MMA_TILE), MMA_THREADS).shared_bytes(shared_bytes as u32);
    // SAFETY: `MhaPrefill` checked the sizes, the module suits the strides, and the kernel keeps the offsets
    // inside the tensors.
    unsafe { launch(device, module, &name, grid, &[&params]) }
}

#[kernel(
    family = "attention",
    mode = "mha_prefill",
    solution = "cuda",
    priority = 12,
    tags = ["throughput", "determinism"],
    min_arch = 90,
    max_arch = 90,
    dtypes(fp16, bf16),
    constraints(head_dim == 64 || head_dim == 128),
    supports = ["window", "scale", "strided", "cu_seqlens_dtype"],
)]
fn wgmma_prefill(device: &Device, op: MhaPrefill<'_>) -> Result<()> {
    let params = Params::new(device, &op)?;
    if !params.out.is_aligned(HALF_BYTES) {
        return Err(Error::unsupported(
            "needs each head of out aligned to 16 bytes",
        ));
    }
    let heads = op.heads();
    let map_of = |tensor: HeadTensor, head_count: usize| {
        let spec = TensorMapSpec {
            address: tensor.data,
            element_bytes: HALF_BYTES,
            dims: [heads.dim, head_count, params.tokens as usize],
            strides: [tensor.head_stride as usize, tensor.token_stride as usize],
            box_dims: [SWIZZLE_BYTES / HALF_BYTES, 1, WGMMA_TILE],
        };
        spec.encode(device)
    };
    let q_map = map_of(params.q, heads.q)?;
    let k_map = map_of(params.k, heads.kv)?;
    let v_map = map_of(params.v, heads.kv)?;

    // The queries and each slot have a tile and barriers.
    let tile_bytes = WGMMA_TILE * heads.dim * HALF_BYTES;
    let shared_bytes = SWIZZLE_ALIGNMENT + (1 + SLOTS) * (tile_bytes + STAGE_BARRIER_BYTES);
    let grid =
        Launch::new(params.blocks(WGMMA_TILE), WGMMA_THREADS).shared_bytes(shared_bytes as u32);
    let name = format!("wgmma_prefill_{}_{}", op.q().dtype(), heads.dim);
    // SAFETY: `MhaPrefill` checked the sizes, the maps describe its tensors, `out` is aligned, and the
    // kernel keeps the offsets inside it.
    unsafe {
        launch(
            device,
            &WGMMA,
            &name,
            grid,
            &[&params, &q_map, &k_map, &v_map],
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{launch::check_struct, ops::launch::source};

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_structs_match_the_cuda_source() -> Result<()> {
        check_struct::<Params>(&source("attention/gpu/prefill_mma.cu"))
    }
}
