//! One scale per tensor in one launch, which keeps what it can of the input on the chip.

use super::Fp8WithScale;
use crate::{
    Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    ops::{
        define::addresses,
        launch::{config_numbers, pack_width},
    },
};

static MODULE: Module = embed_ptx!("quantize_resident", sm_90);

/// `THREADS` of resident.cu.
const THREADS: usize = 512;
/// Its `STAGES`, of 16 bytes per thread.
const RING_BYTES: usize = 28 * 16 * THREADS;
/// What `across_block` takes.
const STATIC_BYTES: usize = 128;

/// `Params` of resident.cu.
#[repr(C)]
#[derive(Clone, Copy)]
struct Params {
    tensors: [u64; 3],
    partials: u64,
    counter: u64,
    packs: u32,
}

/// [`Error::Unsupported`] means that nothing was launched.
pub(super) fn quantize(device: &Device, op: &Fp8WithScale<'_>) -> Result<()> {
    let (tensors, info) = (
        addresses(device, [op.x(), op.out(), op.scales()])?,
        device.info(),
    );
    let (is_aligned, packs) = (
        pack_width(op.x().len(), &tensors[..2]) == 8,
        op.x().len() / 8,
    );
    if info.arch < 90
        || info.shared_bytes < RING_BYTES + STATIC_BYTES
        || !is_aligned
        || packs > i32::MAX as usize
    {
        return Err(Error::unsupported(
            "needs the shared memory of sm_90, and tensors of whole 16 bytes",
        ));
    }
    // A thread reads one block's partial.
    let [most_blocks] = config_numbers(device).unwrap_or([THREADS]);
    let blocks = packs
        .div_ceil(THREADS)
        .min(info.processors)
        .min(most_blocks);
    let (stream, scratch) = (
        device.stream()?,
        device.cuda_scratch(blocks * size_of::<f32>())?,
    );
    let params = Params {
        tensors,
        partials: scratch.address(),
        counter: scratch.counters(),
        packs: packs as u32,
    };
    let function = MODULE.function(stream, &format!("quantize_resident_{}", op.x().dtype()))?;
    let grid = Launch::new(blocks, THREADS as u32)
        .shared_bytes(RING_BYTES as u32)
        .cooperative();
    // SAFETY: `Fp8WithScale` checked the sizes, the addresses are aligned, and each block has a partial.
    unsafe { function.launch(stream, grid, &[&params]) }
}
