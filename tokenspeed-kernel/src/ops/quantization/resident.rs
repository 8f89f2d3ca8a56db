//! One scale per tensor in one launch, which keeps what it can of the input on the chip.

use super::Fp8WithScale;
use crate::{
    Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    launch::{PACK_WIDTH, VECTOR_BYTES, WARP_SIZE, addresses, cuda_struct, pack_width},
    ops::launch::check_shared_memory,
};

static MODULE: Module = embed_ptx!("quantize_resident", sm_90);

/// `THREADS` of resident.cu. Each reads one block's partial, so it bounds the blocks too.
const THREADS: usize = 512;
/// Its `STAGES`.
const STAGES: usize = 28;
const RING_BYTES: usize = STAGES * THREADS * VECTOR_BYTES;
/// What `block_reduce` takes.
const STATIC_BYTES: usize = WARP_SIZE * size_of::<f32>();

cuda_struct! {
    /// `Params` of resident.cu.
    struct Params {
        x: u64,
        out: u64,
        scale: u64,
        partials: u64,
        counter: u64,
        packs: u32,
    }
}

/// [`Error::Unsupported`], as for strided tensors or before sm_90, means that nothing was launched.
pub(super) fn quantize(device: &Device, op: &Fp8WithScale<'_>, max_blocks: usize) -> Result<()> {
    check_shared_memory(device, RING_BYTES + STATIC_BYTES)?;
    let [x, out, scale] = addresses(device, [op.x(), op.out(), op.scales()])?;
    let packs = op.x().len() / PACK_WIDTH;
    if pack_width(&[op.x().len()], &[x, out]) != PACK_WIDTH || packs > i32::MAX as usize {
        return Err(Error::unsupported(
            "needs fewer than 2^31 whole, aligned packs of 16 bytes",
        ));
    }
    let stream = device.stream()?;
    let function = MODULE.function(stream, &format!("quantize_resident_{}", op.x().dtype()))?;

    let max_blocks = max_blocks.min(device.info().processors).min(THREADS);
    let blocks = packs.div_ceil(THREADS).min(max_blocks);
    let scratch = device.cuda_scratch(blocks * size_of::<f32>())?;
    let params = Params {
        x,
        out,
        scale,
        partials: scratch.address(),
        counter: scratch.counters(),
        packs: packs as u32,
    };
    let grid = Launch::new(blocks, THREADS as u32)
        .shared_bytes(RING_BYTES as u32)
        .cooperative();
    // SAFETY: `Fp8WithScale` checked the sizes, the addresses are aligned, and each block has a partial.
    unsafe { function.launch(stream, grid, &[&params]) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{launch::check_struct, ops::launch::source};

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_structs_match_the_cuda_source() -> Result<()> {
        check_struct::<Params>(&source("quantization/resident.cu"))
    }
}
