//! Timing the rivals of a task, interleaved, so that drift hits them alike.

mod audit;
mod flags;
mod race;

use audit::Audit;
use flags::Flags;
use race::{Entrant, Race};
use tokenspeed_kernel::{Device, DeviceInfo};

use super::{REPLAY, TUNE};
use crate::{
    App, Case, Environment, Error, Plugin, Result, Stage, Task, Timer, Verdict, Workbench, World,
    ecs::{
        Active, Entity, IntoSystems, Local, Query, Res, ResMut, Single, in_main_process,
        resource_exists,
    },
    gpu::Nvml,
    terminal,
    timer::Stopwatch,
};

/// Made once per process.
struct Instruments {
    stopwatch: Stopwatch,
    nvml: Option<Nvml>,
    /// The warm-up and timed calls so far. Each has values of its own.
    calls: u64,
}

/// Gives each case a [`Timing`](crate::Timing), and each task its [`Environment`]. Timed calls
/// count towards the [`Verdict`] of a case that has one.
pub fn timing(app: &mut App) {
    for command in [App::DEFAULT_COMMAND, REPLAY, TUNE] {
        app.add_plugins(timing_for(command));
    }
    let is_timed = resource_exists::<Flags>;
    app.add_systems(
        Stage::Startup,
        check_timer.run_if(is_timed).run_if(in_main_process),
    );
    app.add_systems(
        Stage::Measure,
        (open_instruments, measure)
            .run_if(is_timed)
            .run_if(can_attempt_some),
    );
    app.add_systems(Stage::Report, warn_of_debug_build.run_if(is_timed));
}

/// Has [`timing`] time the cases of your [run command](App::add_run_command), which gets its flags.
pub fn timing_for(command: &'static str) -> impl Plugin {
    move |app: &mut App| {
        app.add_flags_to::<Flags>(command);
    }
}

fn check_timer(flags: Res<Flags>, device: Res<DeviceInfo>) -> Result<()> {
    match (flags.timer(), device.id.is_cuda()) {
        (Timer::Cupti, true) => tokenspeed_kernel::cuda::cupti::check_installed()
            .map_err(|error| Error::usage(format!("--timer cupti: {error}"))),
        (Timer::Auto | Timer::Wall, _) | (_, true) => Ok(()),
        (timer, false) => Err(Error::usage(format!(
            "--timer {timer} needs a CUDA device; the CPU is timed by wall"
        ))),
    }
}

fn warn_of_debug_build(mut has_warned: Local<bool>) {
    if cfg!(debug_assertions) && !*has_warned {
        terminal::remark(
            "note",
            "this is a debug build, in which host code is many times slower; time with --release",
        );
    }
    *has_warned = true;
}

fn can_attempt_some(world: &mut World, cases: Query<Entity>) -> bool {
    cases.iter().any(|case| world.can_attempt_on(case))
}

fn open_instruments(world: &mut World, flags: Res<Flags>, device: Device) -> Result<()> {
    if !resource_exists::<Instruments>(world) {
        world.insert(Instruments {
            stopwatch: Stopwatch::new(&device, flags.timer(), flags.cache)?,
            nvml: Nvml::open(&device),
            calls: 0,
        });
    }
    Ok(())
}

fn measure(
    world: &mut World,
    flags: Res<Flags>,
    device: Device,
    mut instruments: ResMut<Instruments>,
    mut workbench: ResMut<Workbench>,
    task: Single<(Entity, &Task)>,
    cases: Query<(Entity, &Case, Option<&Verdict>), Active>,
) -> Result<()> {
    let (entity, task) = *task;
    let nvml = instruments.nvml.as_ref();
    let driver = nvml.and_then(|nvml| nvml.driver.clone());
    world.insert_component(entity, &Environment::of(device.info(), driver))?;

    let mut race = Race {
        flags: &flags,
        device: &device,
        instruments: &mut instruments,
        workbench: &mut workbench,
    };
    // An export needs the times of wrong kernels too. They go last, since they may spoil the inputs.
    for is_right in [true, false] {
        let entrants: Vec<_> = cases
            .iter()
            .filter(|(.., verdict)| verdict.is_none_or(Verdict::passed) == is_right)
            .map(|(entity, case, verdict)| Entrant {
                entity,
                case,
                tolerance: verdict
                    .filter(|_| is_right)
                    .map(|verdict| verdict.tolerance),
            })
            .collect();
        for heat in entrants.chunks(Audit::most_at_once(task)?) {
            race.run(world, heat)?;
        }
    }
    Ok(())
}
