//! `embedding.rope` on a GPU.

use super::Rope;
use crate::{
    Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    ops::{
        define::MAX_SIZE,
        define::addresses,
        launch::{launch, pack_width},
    },
};

static MODULE: Module = embed_ptx!("rope", sm_80, sm_90);

const THREADS: usize = 128;

/// `Params` of gpu.cu.
#[repr(C)]
#[derive(Clone, Copy)]
struct Params {
    tensors: [[u64; 4]; 2],
    sizes: [u32; 8],
}

#[kernel(
    family = "embedding",
    mode = "rope",
    solution = "cuda",
    tags = ["portability", "determinism"],
    min_arch = 80,
    dtypes(fp16, bf16),
    supports = ["interleaved", "cache_write"],
)]
fn cuda_rope(device: &Device, op: Rope<'_>) -> Result<()> {
    let rotated @ [q, k, _, table] =
        addresses(device, [op.q(), op.k(), op.positions(), op.cos_sin()])?;
    let (stored @ [v, _, k_cache, v_cache], capacity) = match op.cache_write() {
        Some(write) => (
            addresses(
                device,
                [&write.v, &write.slots, &write.k_cache, &write.v_cache],
            )?,
            write.capacity(),
        ),
        None => ([0; 4], 0),
    };
    let (tokens, q_heads, kv_heads, head_size) = (
        op.q().dims()[0],
        op.q().dims()[1],
        op.k().dims()[1],
        op.k().dims()[2],
    );
    let (table_rows, rotary_dim) = (op.cos_sin().dims()[0], op.cos_sin().dims()[1]);
    let width = pack_width(
        (head_size | rotary_dim) / 2,
        &[q, k, table, v, k_cache, v_cache],
    );
    let threads = (q_heads + kv_heads * if v == 0 { 1 } else { 2 }) * head_size / (2 * width);
    if threads > MAX_SIZE {
        return Err(Error::unsupported("a token's heads are too large"));
    }
    // A negative slot, read as unsigned, must stay beyond the capacity.
    let (blocks, capacity) = (threads.div_ceil(THREADS), capacity.min(1 << 31));
    let sizes = [
        q_heads,
        kv_heads,
        head_size,
        rotary_dim,
        table_rows,
        capacity,
        op.is_interleaved().into(),
        blocks,
    ];
    let params = Params {
        tensors: [rotated, stored],
        sizes: sizes.map(|size| size as u32),
    };
    let (name, grid) = (
        format!("rope_{}_{width}", op.q().dtype()),
        Launch::new(tokens * blocks, THREADS as u32),
    );
    // SAFETY: `Rope` checked the sizes, the width suits the addresses, and the kernel checks each index.
    unsafe { launch(device, &MODULE, &name, grid, &[&params]) }
}
