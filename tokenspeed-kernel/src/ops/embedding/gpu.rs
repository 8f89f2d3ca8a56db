//! `embedding.rope` on a GPU.

use super::Rope;
use crate::{
    DType, Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    launch::{HeadTensor, Indices, Matrix, PACK_WIDTH, PagedCache, cuda_struct, launch},
    ops::{define::MAX_SIZE, launch::HALF_BYTES},
};

static MODULE: Module = embed_ptx!("rope", sm_80, sm_90);

const THREADS: usize = 128;

cuda_struct! {
    /// `Params` of gpu.cu.
    #[derive(Default)]
    struct Params {
        q: HeadTensor,
        k: HeadTensor,
        v: HeadTensor,
        k_cache: PagedCache,
        v_cache: PagedCache,
        cos_sin: Matrix,
        positions: Indices,
        slots: Indices,
        q_heads: u32,
        kv_heads: u32,
        head_size: u32,
        rotary_dim: u32,
        table_rows: u32,
        capacity: u32,
        page_size: u32,
        is_interleaved: u32,
        blocks_per_token: u32,
    }
}

impl Params {
    /// All but `blocks_per_token`.
    fn new(device: &Device, op: &Rope<'_>) -> Result<Self> {
        let mut params = Self {
            q: HeadTensor::new(device, op.q())?,
            k: HeadTensor::new(device, op.k())?,
            cos_sin: Matrix::new(device, op.cos_sin())?,
            positions: Indices::new(device, op.positions())?,
            q_heads: op.q().dims()[1] as u32,
            kv_heads: op.k().dims()[1] as u32,
            head_size: op.k().dims()[2] as u32,
            rotary_dim: op.cos_sin().dims()[1] as u32,
            table_rows: op.cos_sin().dims()[0] as u32,
            is_interleaved: op.is_interleaved().into(),
            ..Self::default()
        };
        let Some(write) = op.cache_write() else {
            return Ok(params);
        };

        params.v = HeadTensor::new(device, &write.v)?;
        params.slots = Indices::new(device, &write.slots)?;
        params.k_cache = PagedCache::new(device, &write.k_cache)?;
        params.v_cache = PagedCache::new(device, &write.v_cache)?;
        // A negative int32, which the kernel reads as unsigned, must stay beyond the capacity.
        let max_capacity = if write.slots.dtype() == DType::I32 {
            1 << 31
        } else {
            u32::MAX as usize
        };
        params.capacity = write.capacity().min(max_capacity) as u32;

        let pages = write.k_cache.dims()[0];
        let page_size = write.k_cache.dims()[1];
        let caches = [params.k_cache, params.v_cache];
        if !caches
            .iter()
            .all(|cache| cache.has_even_slots(pages, page_size))
        {
            params.page_size = page_size as u32;
        }
        Ok(params)
    }

    /// The elements that a thread moves at once. It takes a pack from each half of the rotated part.
    fn pack_width(&self) -> usize {
        let has_whole_packs = [self.head_size, self.rotary_dim]
            .iter()
            .all(|&size| (size as usize).is_multiple_of(2 * PACK_WIDTH));
        let is_aligned = [self.q, self.k, self.v]
            .iter()
            .all(|heads| heads.is_aligned(HALF_BYTES))
            && self.k_cache.is_aligned(HALF_BYTES)
            && self.v_cache.is_aligned(HALF_BYTES)
            && self.cos_sin.is_aligned(size_of::<f32>());
        if has_whole_packs && is_aligned {
            PACK_WIDTH
        } else {
            1
        }
    }
}

#[kernel(
    family = "embedding",
    mode = "rope",
    solution = "cuda",
    tags = ["portability", "determinism"],
    min_arch = 80,
    dtypes(fp16, bf16),
    supports = ["interleaved", "cache_write", "strided", "positions_dtype", "slots_dtype"],
)]
fn cuda_rope(device: &Device, op: Rope<'_>) -> Result<()> {
    let mut params = Params::new(device, &op)?;
    let width = params.pack_width();

    let kv_tensors = if op.cache_write().is_some() { 2 } else { 1 };
    let heads = params.q_heads as usize + kv_tensors * params.kv_heads as usize;
    let threads_per_token = heads * params.head_size as usize / (2 * width);
    if threads_per_token > MAX_SIZE {
        return Err(Error::unsupported("a token's heads are too large"));
    }
    let blocks_per_token = threads_per_token.div_ceil(THREADS);
    params.blocks_per_token = blocks_per_token as u32;

    let name = format!("rope_{}_{width}", op.q().dtype());
    let tokens = op.q().dims()[0];
    let grid = Launch::new(tokens * blocks_per_token, THREADS as u32);
    // SAFETY: `Rope` checked the sizes, the width suits the addresses and strides, and the kernel checks each index.
    unsafe { launch(device, &MODULE, &name, grid, &[&params]) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{launch::check_struct, ops::launch::source};

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_structs_match_the_cuda_source() -> Result<()> {
        check_struct::<Params>(&source("embedding/gpu.cu"))
    }
}
