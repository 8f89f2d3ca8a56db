//! Measuring the device's ceilings, and putting each task under them.

use std::{collections::HashMap, hint::black_box, time::Instant};

use tokenspeed_kernel::{
    DType, Device, Tensor,
    cuda::{Launch, cudarc::driver::sys},
    scope,
};

use crate::{
    App, Result, Roofline, Stage, Timing, World,
    gpu::{self, Ballast},
    timer::HostBallast,
};

/// A ceiling is the best of this many runs.
const RUNS: usize = 8;

/// Per second, each measured when a task first needs it.
#[derive(Default)]
struct Ceilings {
    bytes: Option<f64>,
    /// By the size of the elements.
    flops: HashMap<usize, f64>,
}

/// Gives each timed task a [`Roofline`].
pub fn roofline(app: &mut App) {
    app.add_system(Stage::Startup, |world: &mut World| {
        world.insert(Ceilings::default());
        Ok(())
    });
    app.add_system(Stage::Measure, |world: &mut World| {
        let task = world.task()?;
        if !(0..task.cases.len()).any(|case| {
            world.can_attempt(case) && task.cases[case].components.get::<Timing>().is_some()
        }) {
            return Ok(());
        }
        let roofline =
            world.with(|world, ceilings| place(&world.device()?, world.task()?, ceilings))?;
        world.task_mut()?.components.insert(&roofline)
    });
}

fn place(device: &Device, task: &crate::Task, ceilings: &mut Ceilings) -> Result<Roofline> {
    let (_scope, info, is_gpu) = (
        scope("bench.roofline"),
        device.info(),
        device.id().is_cuda(),
    );
    let size = if is_gpu { task.problem.dtype.size() } else { 4 };
    let bytes = ceilings.bytes.map_or_else(
        || {
            if is_gpu {
                gpu_bandwidth(device)
            } else {
                Ok(host_bandwidth(device))
            }
        },
        Ok,
    )?;
    let flops = ceilings.flops.get(&size).map_or_else(
        || {
            if is_gpu {
                gpu_flops(device, size)
            } else {
                Ok(host_flops())
            }
        },
        |&known| Ok(known),
    )?;
    ceilings.bytes = Some(bytes);
    ceilings.flops.insert(size, flops);

    // Outputs may still be in the cache when a call ends.
    let written: usize = task
        .op
        .operands(&task.problem)?
        .iter()
        .filter(|spec| spec.is_output)
        .filter_map(|spec| spec.byte_len().ok())
        .sum();
    let cost = task.op.cost(&task.problem)?;
    let moved = cost.bytes - (written as u64).min(info.cache_bytes) as f64;
    let impossible_below = if is_gpu {
        let bus = (info.memory_clock_khz * info.bus_bits * 1000 * 2 / 8) as f64;
        // Later architectures have tensor instructions that the probes do not use.
        let is_true_peak = size == 4 || info.arch == 90 || (info.arch < 90 && size == 2);
        (moved / bus.max(bytes)).max(if is_true_peak {
            cost.flops / (1.25 * flops)
        } else {
            0.0
        })
    } else {
        // A shared host's ceilings vary, and it may have matrix units for the narrow dtypes.
        (moved / (3.0 * bytes)).max(if task.problem.dtype == DType::F32 {
            cost.flops / (3.0 * flops)
        } else {
            0.0
        })
    };
    Ok(Roofline {
        peak_tflops: flops / 1e12,
        peak_gb_s: bytes / 1e9,
        impossible_below_us: impossible_below * 1e6,
    })
}

fn best_on_host(work: impl Fn()) -> f64 {
    let run = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    (0..RUNS).map(run).fold(f64::INFINITY, f64::min)
}

fn best_on_gpu(device: &Device, queue: impl Fn() -> Result<()>) -> Result<f64> {
    let stream = device.stream()?;
    let mark = || stream.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT));
    (0..RUNS).try_fold(f64::INFINITY, |best, _| {
        // The first keeps the device busy while the host queues the rest.
        queue()?;
        let start = mark()?;
        queue()?;
        Ok(best.min(f64::from(start.elapsed_ms(&mark()?)?) / 1e3))
    })
}

fn host_bandwidth(device: &Device) -> f64 {
    let ballast = HostBallast::get(device.info());
    ballast.bytes() as f64 / best_on_host(|| ballast.read())
}

fn gpu_bandwidth(device: &Device) -> Result<f64> {
    let ballast = Ballast::new(
        device,
        (device.info().memory_bytes / 16).min(2 << 30) as usize,
    )
    .or_else(|_| Ballast::new(device, 256 << 20))?;
    Ok(ballast.bytes() as f64 / best_on_gpu(device, || ballast.read(device))?)
}

fn gpu_flops(device: &Device, element_size: usize) -> Result<f64> {
    const ROUNDS: i32 = 1024;
    // Operations per block of 256 threads and round.
    let (module, name, blocks_per_processor, flops) = match (element_size, device.info().arch) {
        (4, _) => (&gpu::PROBES, "fma", 8, 256 * 128 * 2),
        (2, 90) => (&gpu::HOPPER_PROBES, "wgmma16", 1, 2 * 4 * 64 * 256 * 16 * 2),
        (_, 90) => (&gpu::HOPPER_PROBES, "wgmma8", 1, 2 * 4 * 64 * 256 * 32 * 2),
        _ => (&gpu::PROBES, "mma", 4, 8 * 8 * 16 * 8 * 16 * 2),
    };
    let (stream, zeros) = (device.stream()?, Tensor::zeros(device, DType::F32, &[32])?);
    let (function, blocks) = (
        module.function(stream, &format!("{}{name}", gpu::PROBE_PREFIX))?,
        blocks_per_processor * device.info().processors,
    );
    let queue = || {
        // SAFETY: each probe reads at most 32 floats.
        Ok(unsafe {
            function.launch(
                stream,
                Launch::new(blocks, 256),
                &[&zeros.cuda_address(device)?, &ROUNDS],
            )
        }?)
    };
    Ok(f64::from(flops) * f64::from(ROUNDS) * blocks as f64 / best_on_gpu(device, queue)?)
}

/// fp32 multiply-adds on every thread of the pool.
fn host_flops() -> f64 {
    let flops = std::cell::Cell::new(0);
    let time = best_on_host(|| flops.set(rayon::broadcast(|_| multiply_adds()).into_iter().sum()));
    flops.get() as f64 / time
}

/// Twelve vectors of independent sums hide the instruction's latency, and fit in the registers.
macro_rules! repeat_on_vectors {
    ($one:expr, |$sum:ident, $factor:ident| $step:expr) => {{
        const ROUNDS: usize = 1 << 19;
        let (mut sums, $factor) = black_box(([$one; 12], $one));
        for _ in 0..ROUNDS {
            for slot in &mut sums {
                let $sum = *slot;
                *slot = $step;
            }
        }
        2 * ROUNDS * size_of_val(&black_box(sums)) / size_of::<f32>()
    }};
}

/// Runs for about a millisecond, and returns its number of operations.
fn multiply_adds() -> usize {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::*;
        #[target_feature(enable = "avx512f")]
        fn avx512() -> usize {
            repeat_on_vectors!(_mm512_set1_ps(0.5), |sum, factor| _mm512_fmadd_ps(
                sum, factor, factor
            ))
        }
        #[target_feature(enable = "avx2,fma")]
        fn avx2() -> usize {
            repeat_on_vectors!(_mm256_set1_ps(0.5), |sum, factor| _mm256_fmadd_ps(
                sum, factor, factor
            ))
        }
        // SAFETY: each is called only if the CPU has its features.
        unsafe {
            if is_x86_feature_detected!("avx512f") {
                return avx512();
            } else if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
                return avx2();
            }
        }
    }
    let step = |sum: f32, factor: f32| {
        if cfg!(target_arch = "aarch64") {
            sum.mul_add(factor, factor)
        } else {
            sum * factor + factor
        }
    };
    repeat_on_vectors!([0.5f32; 4], |sum, factor| [0, 1, 2, 3]
        .map(|lane| step(sum[lane], factor[lane])))
}
