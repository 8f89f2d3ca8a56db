//! A step on a GPU.

mod program;
mod tasks;

use self::{program::Program, tasks::Params};
use super::Tasks;
use crate::{
    DType, Device, Error, Result, Tensor,
    cuda::{Launch, Module, embed_ptx},
    launch::{WARP_SIZE, launch},
    megakernel::{Lanes, TraceBuffer, prepare_call},
    ops::launch::{SWIZZLE_ALIGNMENT, for_later_launches},
    scope,
};

// For heads of 64 and of 128 elements.
static FP16: [Module; 2] = [
    embed_ptx!("step_fp16_64", sm_90),
    embed_ptx!("step_fp16_128", sm_90),
];
static BF16: [Module; 2] = [
    embed_ptx!("step_bf16_64", sm_90),
    embed_ptx!("step_bf16_128", sm_90),
];

/// From sm_120 on, its bulk copy compiles to a slow call.
const ARCHS: std::ops::Range<u32> = 90..120;

// These are the constants of the same names in worker.cuh.
const THREADS: u32 = (tasks::CONSUMER_THREADS + WARP_SIZE) as u32;
const MAX_STAGES: usize = 16;
const STAGE_BYTES: usize = 16 << 10;

/// No less than the kernel's shared variables, the system and aligning the ring take of a block.
const STATIC_BYTES: usize = 14 << 10;
const MIN_STAGES: usize = 2;
/// From timings on an H200, where 2 are up to 5% slower, and 12 are up to 10% slower.
const STAGES_IN_FLIGHT: usize = 3;

/// How a [`Step`] launches its tasks. Both give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Schedule {
    /// One launch, which the [cycle profiler](crate::megakernel) can look into.
    Persistent,
    /// A launch for each task, which loads its weights before it waits for the previous one. Capture
    /// it in a [`Graph`](crate::Graph).
    Fused,
}

/// A list of [`Tasks`] on a GPU, with the memory between them.
///
/// It needs sm_90 up to sm_110, bf16 or fp16, heads of 64 or 128 elements, and contiguous tensors.
/// A token, length or page that is out of range makes that sequence's results NaN.
pub struct Step {
    device: Device,
    schedule: Schedule,
    program: Program,
    stages: usize,
    encoded_tasks: Tensor,
    activations: Tensor,
    /// `Params::steps` of tasks.cuh.
    steps: Tensor,
}

impl Step {
    /// Prepares to run `tasks`. [`Error::Unsupported`] says why a list or a device is beyond it.
    pub fn new(device: &Device, tasks: &Tasks<'_>, schedule: Schedule) -> Result<Self> {
        let info = device.info();
        if !device.id().is_cuda() || !ARCHS.contains(&info.arch) {
            return Err(Error::unsupported(format!(
                "a persistent or fused step needs a GPU from sm_90 to sm_110, not {}",
                info.name
            )));
        }
        let words = Program::new(device, tasks, 0)?.activation_words;
        let mut activations = Tensor::zeros(device, DType::U32, &[words])?;
        let program = Program::new(device, tasks, activations.view_mut().cuda_address(device)?)?;
        Ok(Self {
            device: device.clone(),
            schedule,
            stages: stages_for(schedule, info.shared_bytes, program.scratch_bytes)?,
            encoded_tasks: program.upload(device)?,
            program,
            activations,
            steps: Tensor::zeros(device, DType::U32, &[info.processors])?,
        })
    }

    /// Queues one step. `tasks` must be listed as for [`new`](Self::new), on the same tensors, whose
    /// values may have changed.
    pub fn run(&mut self, tasks: Tasks<'_>) -> Result<()> {
        let _scope = scope("decode_step");
        let device = &self.device;
        let activations = self.activations.view_mut().cuda_address(device)?;
        let listed = Program::new(device, &tasks, activations)?;
        if listed != self.program {
            return Err(Error::invalid(
                "these are not the tasks and tensors that the step was made for",
            ));
        }
        let all_tasks = self.program.kinds.len() as u32;
        let params = Params {
            tasks: self.encoded_tasks.cuda_address(device)?,
            steps: self.steps.view_mut().cuda_address(device)?,
            trace: TraceBuffer::default(),
            first_task: 0,
            end_task: all_tasks,
            all_tasks,
            sequences: tasks.sequences as u32,
            stages: self.stages as u32,
            stages_in_flight: self.stages.min(STAGES_IN_FLIGHT) as u32,
        };
        match self.schedule {
            Schedule::Persistent => self.launch_all(params),
            Schedule::Fused => self.launch_each(params),
        }
    }

    fn module(&self) -> &'static Module {
        let [of_64, of_128] = if self.program.dtype == DType::F16 {
            &FP16
        } else {
            &BF16
        };
        if self.program.head_dim == Some(128) {
            of_128
        } else {
            of_64
        }
    }

    fn grid(&self) -> Launch {
        let shared_bytes =
            SWIZZLE_ALIGNMENT + self.stages * STAGE_BYTES + self.program.scratch_bytes;
        Launch::new(self.device.info().processors, THREADS).shared_bytes(shared_bytes as u32)
    }

    fn launch_all(&self, params: Params) -> Result<()> {
        const NAME: &str = "decode_step";
        let workers = self.device.info().processors as u32;
        let lanes = Lanes::new(
            NAME,
            tasks::KIND_NAMES,
            workers,
            self.program.most_records as u32,
        );
        let call = prepare_call(&self.device, &lanes, "forward");
        let params = Params {
            trace: call.buffer(),
            ..params
        };
        let stream = self.device.stream()?;
        let function = self.module().function(stream, NAME)?;
        // SAFETY: the encoded tasks are those of tensors that the caller has borrowed, and were checked.
        unsafe { function.launch(stream, self.grid().cooperative(), &[&params]) }?;
        call.complete();
        Ok(())
    }

    fn launch_each(&self, params: Params) -> Result<()> {
        let later = for_later_launches(&self.device);
        for (index, &kind) in (0..).zip(&self.program.kinds) {
            let device = if index == 0 { &self.device } else { &later };
            let name = match kind {
                tasks::Kind::Attention => "decode_step",
                _ => "step_task",
            };
            let params = Params {
                first_task: index,
                end_task: index + 1,
                ..params
            };
            // SAFETY: as in `launch_all`. A launch waits only for earlier ones.
            unsafe { launch(device, self.module(), name, self.grid(), &[&params]) }?;
        }
        Ok(())
    }
}

/// Where a launch overlaps the next, each has half of the shared memory, if that is enough.
fn stages_for(schedule: Schedule, shared_bytes: usize, scratch_bytes: usize) -> Result<usize> {
    let within = |bytes: usize| {
        let stages = bytes.saturating_sub(STATIC_BYTES + scratch_bytes) / STAGE_BYTES;
        (stages >= MIN_STAGES).then_some(stages.min(MAX_STAGES))
    };
    let within_half = within(shared_bytes / 2).filter(|_| schedule == Schedule::Fused);
    within_half.or(within(shared_bytes)).ok_or_else(|| {
        Error::unsupported("the sequences' widest input does not fit in shared memory")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ring_takes_the_shared_memory_that_the_inputs_leave() {
        let stages = |schedule, kib: usize| stages_for(schedule, 232_448, kib << 10).ok();
        let inputs = [16, 128, 200];
        assert_eq!(
            inputs.map(|kib| stages(Schedule::Persistent, kib)),
            [Some(12), Some(5), None]
        );
        assert_eq!(
            inputs.map(|kib| stages(Schedule::Fused, kib)),
            [Some(5), Some(5), None]
        );
    }
}
