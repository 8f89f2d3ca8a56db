//! The decode kernel, and how it splits the keys.

use super::HeadParams;
use crate::{
    CudaScratch, Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    ops::{
        attention::Decode,
        define::addresses,
        launch::{aligned_addresses, config_numbers, launch},
    },
};

static MODULE: Module = embed_ptx!("decode", sm_80, sm_90);

/// The keys of a chunk, and the query heads of a unit.
const TILE: usize = 16;
const STAGES: usize = 3;

/// `Params` of decode.cu.
#[repr(C)]
#[derive(Clone, Copy)]
struct Params {
    tensors: [u64; 4],
    indices: [u64; 2],
    partials: u64,
    counters: u64,
    heads: HeadParams,
    sizes: [u32; 4],
}

/// A configuration is the warps of a block, and the blocks per multiprocessor that splitting aims at.
#[kernel(
    family = "attention",
    mode = "decode",
    solution = "cuda",
    tags = ["latency", "portability", "determinism"],
    min_arch = 80,
    dtypes(fp16, bf16),
    constraints(head_dim == 64 || head_dim == 128),
    supports = ["window", "scale"],
    configs = ["w2b4", "w4b1", "w4b2", "w8b1"],
)]
fn mma_decode(device: &Device, op: Decode<'_>) -> Result<()> {
    let (heads, info) = (op.heads(), device.info());
    let tensors = aligned_addresses(device, [op.q(), op.k_cache(), op.v_cache(), op.out()])?;
    let (pages, page_size, table_width) = (
        op.k_cache().dims()[0],
        op.page_size(),
        op.page_table().dims()[1],
    );
    let units = op.seq_lens().len() * heads.kv * heads.group().div_ceil(TILE);
    let ring_bytes = STAGES * 2 * TILE * 2 * heads.dim;
    // Wide blocks need fewer splits, whose joining is not hidden. Narrow ones even out many sequences.
    let is_wide = units <= info.processors / 4 && 8 * ring_bytes <= info.shared_bytes;
    let [warps, blocks_per_processor] =
        config_numbers(device).unwrap_or(if is_wide { [8, 1] } else { [4, 2] });
    let shared_bytes = warps * ring_bytes;
    if shared_bytes > info.shared_bytes {
        return Err(Error::unsupported(
            "needs more shared memory than the device has",
        ));
    }

    // By the table and not by `seq_len`: a graph keeps its grid while the sequences grow.
    let (most_keys, resident) = (
        heads.visible(table_width * page_size).len(),
        blocks_per_processor * info.processors,
    );
    let splits =
        (resident.min(CudaScratch::COUNTERS) / units).clamp(1, most_keys.div_ceil(warps * TILE));
    let scratch = device.cuda_scratch(resident * TILE * (heads.dim + 4) * size_of::<f32>())?;
    let params = Params {
        tensors,
        indices: addresses(device, [op.page_table(), op.seq_lens()])?,
        partials: scratch.address(),
        counters: scratch.counters(),
        heads: heads.into(),
        sizes: [pages, page_size, table_width, splits].map(|size| size as u32),
    };
    let grid = Launch::new(units * splits, 32 * warps as u32).shared_bytes(shared_bytes as u32);
    // SAFETY: `Decode` checked the sizes, the kernel checks each index, and split units have at most `resident` blocks.
    unsafe {
        launch(
            device,
            &MODULE,
            &format!("decode_{}_{}", op.q().dtype(), heads.dim),
            grid,
            &[&params],
        )
    }
}
