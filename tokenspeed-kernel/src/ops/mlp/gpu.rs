//! The megakernel.

use std::str::FromStr;

use super::{Decode, tasks::traced_call};
use crate::{
    Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    launch::{VECTOR_BYTES, WARP_SIZE, addresses, cuda_struct, launch},
    megakernel::TraceBuffer,
    ops::{
        define::MAX_SIZE,
        launch::{HALF_BYTES, numbers_after},
    },
};

static MODULE: Module = embed_ptx!("mega_mlp", sm_90);

// These are the constants of the same names in gpu.cu.
const CONSUMER_WARPS: usize = 8;
const THREADS: usize = (CONSUMER_WARPS + 1) * WARP_SIZE;
const MAX_STAGES: usize = 16;
const TASK_ROWS: usize = 8;
const BLOCK_K: usize = 1024;
const ROW_PADDING: usize = VECTOR_BYTES;
const STAGE_BYTES: usize = TASK_ROWS * (HALF_BYTES * BLOCK_K + ROW_PADDING);

/// No less than `SharedState` of gpu.cu takes.
const STATIC_BYTES: usize = 9 << 10;
const MIN_STAGES: usize = 2;

cuda_struct! {
    /// `Params` of gpu.cu.
    struct Params {
        x: u64,
        norm_weights: u64,
        gate_up: u64,
        down: u64,
        out: u64,
        activated: u64,
        counters: u64,
        trace: TraceBuffer,
        tokens: u32,
        hidden: u32,
        intermediate: u32,
        tasks: u32,
        stages: u32,
        eps: f32,
    }
}

struct Config {
    max_stages: usize,
    blocks_per_processor: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_stages: 12,
            blocks_per_processor: 1,
        }
    }
}

impl FromStr for Config {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let [max_stages, blocks_per_processor] = numbers_after(["s", "b"], name)?;
        Ok(Self {
            max_stages: max_stages.min(MAX_STAGES),
            blocks_per_processor,
        })
    }
}

/// A configuration is the most stages, and the blocks per multiprocessor. Only one of those is resident at a time.
#[kernel(
    family = "mlp",
    mode = "decode",
    solution = "cuda",
    priority = 12,
    tags = ["latency", "determinism"],
    min_arch = 90,
    // On sm_120, its bulk copy compiles to a slow call.
    max_arch = 119,
    constraints(hidden % 32 == 0, intermediate % 32 == 0),
    configs = ["s6b1", "s8b1", "s10b1", "s12b1", "s12b3"],
)]
fn mega_mlp(device: &Device, op: Decode<'_>) -> Result<()> {
    let config: Config = device.config_as()?.unwrap_or_default();
    let info = device.info();
    let [tokens, hidden, intermediate, layers] = op.sizes();
    let tensors = addresses(
        device,
        [op.x(), op.norm_weights(), op.gate_up(), op.down(), op.out()],
    )?;
    if !tensors
        .iter()
        .all(|address| address.is_multiple_of(VECTOR_BYTES as u64))
    {
        return Err(Error::unsupported("needs tensors aligned to 16 bytes"));
    }

    let tasks = layers * (intermediate + hidden) / TASK_ROWS;
    let input_bytes = tokens * (HALF_BYTES * hidden.max(intermediate) + ROW_PADDING);
    let ring_room = info.shared_bytes.saturating_sub(STATIC_BYTES + input_bytes);
    let stages = config.max_stages.min(ring_room / STAGE_BYTES);
    if stages < MIN_STAGES || tasks > MAX_SIZE {
        return Err(Error::unsupported(
            "the tokens' activations do not fit in shared memory",
        ));
    }

    let workers = config.blocks_per_processor * info.processors;
    let scratch = device.cuda_scratch(tokens * intermediate * HALF_BYTES)?;
    let call = traced_call(device, "mega_mlp", workers, tasks, layers);
    let [x, norm_weights, gate_up, down, out] = tensors;
    let params = Params {
        x,
        norm_weights,
        gate_up,
        down,
        out,
        activated: scratch.address(),
        counters: scratch.counters(),
        trace: call.buffer(),
        tokens: tokens as u32,
        hidden: hidden as u32,
        intermediate: intermediate as u32,
        tasks: tasks as u32,
        stages: stages as u32,
        eps: op.eps(),
    };
    let shared_bytes = stages * STAGE_BYTES + input_bytes;
    let grid = Launch::new(workers, THREADS as u32).shared_bytes(shared_bytes as u32);
    // SAFETY: `Decode` checked the sizes, the registry their multiples, and the addresses are aligned.
    unsafe { launch(device, &MODULE, "mega_mlp", grid, &[&params]) }?;
    call.complete();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{launch::check_struct, ops::launch::source};

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_structs_match_the_cuda_source() -> Result<()> {
        check_struct::<Params>(&source("mlp/gpu.cu"))
    }
}
