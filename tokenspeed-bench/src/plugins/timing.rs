//! Timing the rivals of a task, interleaved, so that drift hits them alike.

use std::time::{Duration, Instant};

use tokenspeed_kernel::{Device, DeviceInfo};

use super::{REPLAY, TUNE};
use crate::{
    App, Cache, Case, Clocks, Environment, Error, Plugin, Result, Stage, Task, Timer, Timing,
    Verdict, Workbench, World,
    ecs::{
        Active, Entity, IntoSystems, Local, Query, Res, ResMut, Single, With, in_main_process,
        resource_exists,
    },
    flag_values::{percent, positive, seconds},
    gpu::{self, Nvml},
    terminal,
    timer::{Method, Stopwatch},
};

const WARMUP_CALLS: usize = 10;
const SAMPLES: usize = 100;
/// However slow a kernel is, it gets this many.
const MIN_SAMPLES: usize = 3;
/// A case's turn is at most this many samples, and at most about a tenth of its budget.
const SAMPLES_PER_TURN: usize = 10;
/// Fewer say too little about their own spread.
const MIN_SAMPLES_FOR_NOISE: usize = 20;
const MAX_SAMPLES_FOR_NOISE: usize = 100_000;

#[derive(clap::Args)]
#[group(id = "timing")]
#[command(next_help_heading = "Timing")]
struct Flags {
    /// Calls before timing [default: 10, within the time budget]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    warmup_iters: Option<usize>,
    /// Timed calls [default: 100, within the time budget]
    #[arg(long, value_name = "N", value_parser = positive, allow_negative_numbers = true)]
    bench_iters: Option<usize>,
    /// The time that the default counts may take per case [default: 1, or 10 with --max-noise]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    time_budget: Option<Duration>,
    /// Keep sampling until the median is this sure, in percent, or the time budget is spent
    #[arg(long, value_name = "PCT", value_parser = percent)]
    max_noise: Option<f64>,
    /// What measures a call
    #[arg(long, value_enum, default_value = "auto")]
    timer: Timer,
    /// The same as --timer wall
    #[arg(long, conflicts_with = "timer")]
    no_cuda_events: bool,
    /// What the cache holds when a call starts
    #[arg(long, value_enum, default_value = "cold")]
    cache: Cache,
}

impl Flags {
    fn timer(&self) -> Timer {
        if self.no_cuda_events {
            Timer::Wall
        } else {
            self.timer
        }
    }

    fn budget(&self) -> Duration {
        self.time_budget
            .unwrap_or(Duration::from_secs(if self.max_noise.is_some() {
                10
            } else {
                1
            }))
    }

    fn is_too_noisy(&self, timing: &Timing) -> bool {
        self.max_noise.is_some_and(|limit| {
            timing.samples_us.len() < MIN_SAMPLES_FOR_NOISE || timing.noise() > limit
        })
    }

    /// How many more samples a case takes in its next turn at most.
    fn samples_due(&self, rival: &Rival) -> usize {
        let (taken, has_time) = (rival.timing.samples_us.len(), rival.spent < self.budget());
        match self
            .bench_iters
            .unwrap_or(if has_time { SAMPLES } else { MIN_SAMPLES })
            .saturating_sub(taken)
        {
            0 if has_time && taken < MAX_SAMPLES_FOR_NOISE && self.is_too_noisy(&rival.timing) => {
                SAMPLES_PER_TURN.max(taken / 10)
            }
            missing => missing.min(SAMPLES_PER_TURN),
        }
    }
}

/// Made once per process.
struct Instruments {
    stopwatch: Stopwatch,
    nvml: Option<Nvml>,
}

struct Rival<'a> {
    entity: Entity,
    case: &'a Case,
    method: Method,
    timing: Timing,
    spent: Duration,
}

/// Gives each case a [`Timing`], and each task its [`Environment`].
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
    task: Single<Entity, With<Task>>,
    cases: Query<(Entity, &Case, Option<&Verdict>), Active>,
) -> Result<()> {
    let nvml = instruments.nvml.as_ref();
    let driver = nvml.and_then(|nvml| nvml.driver.clone());
    world.insert_component(*task, &Environment::of(device.info(), driver))?;

    let mut race = Race {
        flags: &flags,
        device: &device,
        instruments: &mut instruments,
        workbench: &mut workbench,
    };
    // An export needs the times of wrong kernels too. They go last, since they may spoil the inputs.
    for is_right in [true, false] {
        let heat: Vec<_> = cases
            .iter()
            .filter(|(.., verdict)| verdict.is_none_or(Verdict::passed) == is_right)
            .map(|(entity, case, _)| (entity, case))
            .collect();
        race.run(world, &heat)?;
    }
    Ok(())
}

struct Race<'a> {
    flags: &'a Flags,
    device: &'a Device,
    instruments: &'a mut Instruments,
    workbench: &'a mut Workbench,
}

impl Race<'_> {
    fn run(&mut self, world: &mut World, cases: &[(Entity, &Case)]) -> Result<()> {
        if !cases
            .iter()
            .any(|&(entity, _)| world.can_attempt_on(entity))
        {
            return Ok(());
        }
        self.workbench.reset()?;
        let mut rivals: Vec<_> = cases
            .iter()
            .filter_map(|&(entity, case)| {
                world.attempt_on(entity, |world| self.warm_up(world, entity, case))
            })
            .collect();
        while !rivals.is_empty() {
            let mut unfinished = Vec::new();
            for mut rival in rivals {
                match self.flags.samples_due(&rival) {
                    0 => self.finish(world, rival)?,
                    due => unfinished.extend(
                        world
                            .attempt_on(rival.entity, |world| {
                                self.take_turn(world, &mut rival, due)
                            })
                            .map(|()| rival),
                    ),
                }
            }
            // Nobody always runs in the same neighbour's wake.
            unfinished.reverse();
            rivals = unfinished;
        }
        Ok(())
    }

    /// There is always one call, which loads modules and allocates scratch memory.
    fn warm_up<'c>(
        &mut self,
        world: &mut World,
        entity: Entity,
        case: &'c Case,
    ) -> Result<Rival<'c>> {
        let call = case.caller(self.device);
        let start = Instant::now();
        for _ in 0..self.flags.warmup_iters.unwrap_or(WARMUP_CALLS).max(1) {
            call(self.workbench.operands())?;
            gpu::wait_for_all(self.device)?;
            world.heartbeat();
            if self.flags.warmup_iters.is_none() && start.elapsed() > self.flags.budget() / 4 {
                break;
            }
        }
        let method = self.instruments.stopwatch.method(self.workbench, &call)?;
        let timing = Timing {
            timer: method.timer,
            cache: self.flags.cache,
            clocks: None,
            notes: Vec::new(),
            samples_us: Vec::new(),
        };
        Ok(Rival {
            entity,
            case,
            method,
            timing,
            spent: Duration::ZERO,
        })
    }

    fn take_turn(&mut self, world: &mut World, rival: &mut Rival, due: usize) -> Result<()> {
        let call = rival.case.caller(self.device);
        let start = Instant::now();
        for _ in 0..due {
            let operands = self.workbench.operands();
            let stopwatch = &mut self.instruments.stopwatch;
            let sample_us = stopwatch.sample(&mut rival.method, operands, &call)?;
            rival.timing.samples_us.push(sample_us);
            world.heartbeat();
            if start.elapsed() > self.flags.budget() / 10 {
                break;
            }
        }
        rival.spent += start.elapsed();
        let now = self.instruments.nvml.as_ref().and_then(Nvml::clocks);
        let earlier = rival.timing.clocks.take();
        rival.timing.clocks = earlier.into_iter().chain(now).reduce(Clocks::merge);
        Ok(())
    }

    fn finish(&self, world: &mut World, rival: Rival) -> Result<()> {
        let mut timing = rival.timing;
        timing.notes = rival.method.notes;
        if self.flags.is_too_noisy(&timing) {
            let (noise, count) = (100.0 * timing.noise(), timing.samples_us.len());
            timing.notes.push(format!(
                "--max-noise was not reached in the time budget: {noise:.2}% after {count} samples"
            ));
        }
        world.insert_component(rival.entity, &timing)
    }
}
