//! A GPU's highest rates of reading and of arithmetic.

use tokenspeed_kernel::{
    DType, Device, Tensor,
    cuda::{Launch, cudarc::driver::sys},
};

use super::RUNS;
use crate::{
    Result,
    gpu::{self, Ballast},
};

const ADA: u32 = 89;
const HOPPER: u32 = 90;

/// A kernel that issues one arithmetic instruction at its full rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Probe {
    Fma,
    Mma16,
    Wgmma16,
    Wgmma8,
}

/// How a probe's rate relates to the device's fastest arithmetic in a dtype.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    /// It is that rate.
    Peak,
    /// The device has no instruction for the dtype, so kernels convert to the probe's.
    Converted,
    /// The dtype's own instruction has no probe.
    OtherInstruction,
}

impl Probe {
    pub fn for_dtype(dtype: DType, arch: u32) -> (Self, Fit) {
        match (dtype, arch) {
            (DType::F32, _) => (Self::Fma, Fit::Peak),
            (DType::F16 | DType::BF16, HOPPER) => (Self::Wgmma16, Fit::Peak),
            (DType::F16 | DType::BF16, ..HOPPER) => (Self::Mma16, Fit::Peak),
            (DType::F8E4M3, HOPPER) => (Self::Wgmma8, Fit::Peak),
            (DType::F8E4M3, _) if arch < ADA => (Self::Mma16, Fit::Converted),
            _ if dtype.bits() <= 16 => (Self::Mma16, Fit::OtherInstruction),
            _ => (Self::Fma, Fit::OtherInstruction),
        }
    }

    /// Operations per second.
    pub fn measure(self, device: &Device) -> Result<f64> {
        const ROUNDS: i32 = 1024;
        // The operations are those of one block of 256 threads in one round.
        let (module, name, blocks_per_processor, flops) = match self {
            Self::Fma => (&gpu::PROBES, "fma", 8, 256 * 128 * 2),
            Self::Mma16 => (&gpu::PROBES, "mma", 4, 8 * 8 * 16 * 8 * 16 * 2),
            Self::Wgmma16 => (&gpu::HOPPER_PROBES, "wgmma16", 1, 2 * 4 * 64 * 256 * 16 * 2),
            Self::Wgmma8 => (&gpu::HOPPER_PROBES, "wgmma8", 1, 2 * 4 * 64 * 256 * 32 * 2),
        };
        let stream = device.stream()?;
        let function = module.function(stream, &format!("tokenspeed_bench_{name}"))?;
        let blocks = blocks_per_processor * device.info().processors;
        let zeros = Tensor::zeros(device, DType::F32, &[32])?;

        let seconds = best_seconds(device, || {
            let zeros = zeros.cuda_address(device)?;
            // SAFETY: each probe reads at most 32 floats.
            Ok(unsafe { function.launch(stream, Launch::new(blocks, 256), &[&zeros, &ROUNDS]) }?)
        })?;
        Ok(f64::from(flops) * f64::from(ROUNDS) * blocks as f64 / seconds)
    }
}

/// Bytes per second.
pub fn bandwidth(device: &Device) -> Result<f64> {
    let bytes = (device.info().memory_bytes / 16).min(2 << 30) as usize;
    let ballast = Ballast::new(device, bytes).or_else(|_| Ballast::new(device, 256 << 20))?;
    Ok(ballast.bytes() as f64 / best_seconds(device, || ballast.read(device))?)
}

fn best_seconds(device: &Device, queue: impl Fn() -> Result<()>) -> Result<f64> {
    let stream = device.stream()?;
    let mark = || stream.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT));
    let mut best = f64::INFINITY;
    for _ in 0..RUNS {
        // The first keeps the device busy while the host queues the rest.
        queue()?;
        let start = mark()?;
        queue()?;
        best = best.min(f64::from(start.elapsed_ms(&mark()?)?) / 1e3);
    }
    Ok(best)
}
