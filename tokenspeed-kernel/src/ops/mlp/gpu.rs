//! The megakernel.

use super::{Decode, tasks::traced_call};
use crate::{
    Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    megakernel::TraceBuffer,
    ops::{
        define::MAX_SIZE,
        launch::{aligned_addresses, config_numbers, launch},
    },
};

static MODULE: Module = embed_ptx!("mega_mlp", sm_90);

const STAGE_BYTES: usize = (16 << 10) + 128;
/// More than `Shared` of gpu.cu takes.
const STATIC_BYTES: usize = 9 << 10;

/// `Params` of gpu.cu.
#[repr(C)]
#[derive(Clone, Copy)]
struct Params {
    tensors: [u64; 5],
    activated: u64,
    counters: u64,
    trace: TraceBuffer,
    sizes: [u32; 5],
    eps: f32,
}

/// A configuration is the most stages, and the blocks per multiprocessor. Only one of those is resident at a time.
#[kernel(
    family = "mlp",
    mode = "decode",
    solution = "cuda",
    priority = 12,
    tags = ["latency", "determinism"],
    min_arch = 90,
    constraints(hidden % 32 == 0, intermediate % 32 == 0),
    configs = ["s6b1", "s8b1", "s10b1", "s12b1", "s12b3"],
)]
fn mega_mlp(device: &Device, op: Decode<'_>) -> Result<()> {
    let ([tokens, hidden, inner, blocks], info) = (op.sizes(), device.info());
    let tensors = aligned_addresses(
        device,
        [op.x(), op.norm_weights(), op.gate_up(), op.down(), op.out()],
    )?;
    let [most_stages, per_processor] = config_numbers(device).unwrap_or([12, 1]);
    let (input_bytes, tasks) = (
        tokens * (2 * hidden.max(inner) + 16),
        blocks * (inner + hidden) / 8,
    );
    let stages =
        most_stages.min(info.shared_bytes.saturating_sub(STATIC_BYTES + input_bytes) / STAGE_BYTES);
    if stages < 2 || tasks > MAX_SIZE {
        return Err(Error::unsupported(
            "the tokens' activations do not fit in shared memory",
        ));
    }
    let (workers, scratch) = (
        per_processor * info.processors,
        device.cuda_scratch(2 * tokens * inner)?,
    );
    let call = traced_call(device, "mega_mlp", workers, tasks, blocks);
    let params = Params {
        tensors,
        activated: scratch.address(),
        counters: scratch.counters(),
        trace: call.buffer(),
        sizes: [tokens, hidden, inner, tasks, stages].map(|size| size as u32),
        eps: op.eps(),
    };
    let grid = Launch::new(workers, 288).shared_bytes((stages * STAGE_BYTES + input_bytes) as u32);
    // SAFETY: `Decode` checked the sizes, the registry their multiples, and the addresses are aligned.
    unsafe { launch(device, &MODULE, "mega_mlp", grid, &[&params]) }.map(|()| call.complete())
}
