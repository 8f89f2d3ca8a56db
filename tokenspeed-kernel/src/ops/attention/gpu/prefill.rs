//! The prefill kernels.

use super::HeadParams;
use crate::{
    Device, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    ops::{
        attention::MhaPrefill,
        launch::{aligned_addresses, launch, tensor_map},
    },
};

static PORTABLE: Module = embed_ptx!("prefill_mma", sm_80, sm_90);
static HOPPER: Module = embed_ptx!("prefill_wgmma", sm_90a);

/// `Params` of prefill.cuh.
#[repr(C)]
#[derive(Clone, Copy)]
struct Params {
    tensors: [u64; 4],
    cu_seqlens: u64,
    heads: HeadParams,
    batch: i32,
    tokens: i32,
}

impl Params {
    fn new(device: &Device, op: &MhaPrefill<'_>) -> Result<Self> {
        Ok(Self {
            tensors: aligned_addresses(device, [op.q(), op.k(), op.v(), op.out()])?,
            cu_seqlens: op.cu_seqlens().cuda_address(device)?,
            heads: op.heads().into(),
            batch: op.cu_seqlens().len() as i32 - 1,
            tokens: op.q().dims()[0] as i32,
        })
    }

    /// The blocks that `Tile` of prefill.cuh expects.
    fn blocks(&self, rows: usize) -> usize {
        ((self.tokens as usize).div_ceil(rows) + self.batch as usize - 1) * self.heads.q as usize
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
    constraints(head_dim == 64 || head_dim == 128),
    supports = ["window", "scale"],
)]
fn mma_prefill(device: &Device, op: MhaPrefill<'_>) -> Result<()> {
    let (params, dim) = (Params::new(device, &op)?, op.heads().dim);
    // Two stages of 64 keys and values.
    let grid = Launch::new(params.blocks(64), 128).shared_bytes((4 * 64 * 2 * dim) as u32);
    // SAFETY: `MhaPrefill` checked the sizes, and the kernel keeps the offsets inside them.
    unsafe {
        launch(
            device,
            &PORTABLE,
            &format!("mma_prefill_{}_{dim}", op.q().dtype()),
            grid,
            &[&params],
        )
    }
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
    supports = ["window", "scale"],
)]
fn wgmma_prefill(device: &Device, op: MhaPrefill<'_>) -> Result<()> {
    let (params, heads) = (Params::new(device, &op)?, op.heads());
    device.stream()?.context().bind_to_thread()?;
    let map = |tensor: usize, count| {
        tensor_map(
            params.tensors[tensor],
            2,
            [heads.dim, count, op.q().dims()[0]],
            [64, 1, 128],
        )
    };
    let (q, k, v) = (map(0, heads.q)?, map(1, heads.kv)?, map(2, heads.kv)?);
    // The queries and two stages of keys and values, with room to align them and for the barriers.
    let grid = Launch::new(params.blocks(128), 384)
        .shared_bytes((5 * 128 * 2 * heads.dim + 1024 + 128) as u32);
    let name = format!("wgmma_prefill_{}_{}", op.q().dtype(), heads.dim);
    // SAFETY: as above, and the maps describe the op's tensors.
    unsafe { launch(device, &HOPPER, &name, grid, &[&params, &q, &k, &v]) }
}
