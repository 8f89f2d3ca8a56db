//! Measuring the device's ceilings, and putting each task under them.

mod gpu_ceilings;
mod host_ceilings;

use std::collections::HashMap;

use gpu_ceilings::{Fit, Probe};
use tokenspeed_kernel::{DType, Device, DeviceInfo, scope};

use crate::{
    App, Result, Roofline, Stage, Task, Timing, World,
    ecs::{Commands, Entity, IntoSystems, Query, ResMut, Single, With},
};

/// A ceiling is the best of this many runs.
const RUNS: usize = 8;
/// A GPU's clock may be this much higher than it was for the probe.
const GPU_CLOCK_MARGIN: f64 = 1.25;
/// A shared host's ceilings vary by up to this factor.
const HOST_MARGIN: f64 = 3.0;

/// Per second, each measured when a task first needs it.
#[derive(Default)]
struct Ceilings {
    bytes: Option<f64>,
    host_flops: Option<f64>,
    gpu_flops: HashMap<Probe, f64>,
}

/// Gives each timed task a [`Roofline`].
pub fn roofline(app: &mut App) {
    let start = |mut commands: Commands| commands.insert_resource(Ceilings::default());
    app.add_systems(Stage::Startup, start)
        .add_systems(Stage::Measure, add_roofline.run_if(some_were_timed));
}

/// After a fault or Ctrl-C the probes could not run either.
fn some_were_timed(world: &mut World, timed: Query<Entity, With<Timing>>) -> bool {
    timed.iter().any(|case| world.can_attempt_on(case))
}

fn add_roofline(
    mut ceilings: ResMut<Ceilings>,
    device: Device,
    task: Single<(Entity, &Task)>,
    mut commands: Commands,
) -> Result<()> {
    let (entity, task) = *task;
    let _scope = scope("bench.roofline");
    let roofline = match device.id().is_cuda() {
        true => ceilings.on_gpu(&device, task)?,
        false => ceilings.on_host(&device, task)?,
    };
    commands.entity(entity).insert(roofline);
    Ok(())
}

impl Ceilings {
    fn on_gpu(&mut self, device: &Device, task: &Task) -> Result<Roofline> {
        let info = device.info();
        let bytes = match self.bytes {
            Some(known) => known,
            None => *self.bytes.insert(gpu_ceilings::bandwidth(device)?),
        };
        let (probe, fit) = Probe::for_dtype(task.problem.dtype, info.arch);
        let flops = match self.gpu_flops.get(&probe) {
            Some(&known) => known,
            None => probe.measure(device)?,
        };
        self.gpu_flops.insert(probe, flops);

        // The bus transfers on both edges of its clock.
        let bus_bytes = (info.memory_clock_khz * 1000 * 2 * info.bus_bits / 8) as f64;
        let highest_flops = (fit == Fit::Peak).then_some(GPU_CLOCK_MARGIN * flops);
        let least_us = least_possible_us(task, info, bus_bytes.max(bytes), highest_flops)?;
        let roofline = Roofline::new(flops, bytes, least_us);
        Ok(match fit {
            Fit::Peak | Fit::Converted => roofline,
            Fit::OtherInstruction => roofline.with_unknown_peak(),
        })
    }

    fn on_host(&mut self, device: &Device, task: &Task) -> Result<Roofline> {
        let bytes = *self
            .bytes
            .get_or_insert_with(|| host_ceilings::bandwidth(device));
        let flops = *self.host_flops.get_or_insert_with(host_ceilings::flops);

        // It may have matrix units for the narrow dtypes.
        let highest_flops = (task.problem.dtype == DType::F32).then_some(HOST_MARGIN * flops);
        let least_us = least_possible_us(task, device.info(), HOST_MARGIN * bytes, highest_flops)?;
        Ok(Roofline::new(flops, bytes, least_us))
    }
}

/// The time of a cold call at rates per second that the hardware cannot pass.
fn least_possible_us(
    task: &Task,
    device: &DeviceInfo,
    highest_bytes: f64,
    highest_flops: Option<f64>,
) -> Result<f64> {
    let operands = task.op.operands(&task.problem)?;
    let outputs = operands.iter().filter(|spec| spec.is_output);
    let written: usize = outputs.filter_map(|spec| spec.byte_len().ok()).sum();
    // Outputs may still be in the cache when a call ends.
    let left_in_cache = (written as u64).min(device.cache_bytes) as f64;

    let cost = task.op.cost(&task.problem)?;
    let memory = (cost.bytes - left_in_cache) / highest_bytes;
    let arithmetic = highest_flops.map_or(0.0, |rate| cost.flops / rate);
    Ok(memory.max(arithmetic) * 1e6)
}
