//! What the megakernel and its CPU twin share.
//!
//! A block is two phases: the tasks of gate and up, then those of down. Workers claim tasks in order
//! from one queue, and a counter of finished tasks tells when a phase may start. The earliest unfinished
//! task is always with a running worker and waits for none, so any number of workers gets through.

use crate::{
    Device,
    megakernel::{Call, Lanes, prepare_call},
};

/// `TaskType` of gpu.cu. The first of each pair brings the phase's input to the worker.
const TASK_TYPES: &[&str] = &["rmsnorm", "gate_up", "gather", "down"];

/// A lane has room for four times its share of the tasks, and for a wait and an input per phase.
pub fn traced_call(
    device: &Device,
    kernel: &'static str,
    workers: usize,
    tasks: usize,
    blocks: usize,
) -> Call {
    let capacity =
        tasks.min(4 * tasks.div_ceil(workers.min(device.info().processors))) + 4 * blocks;
    prepare_call(
        device,
        &Lanes::new(
            kernel,
            TASK_TYPES,
            workers as u32,
            capacity.min(1 << 20) as u32,
        ),
        "forward",
    )
}
