//! The order of the stages.

use std::{ffi::OsString, time::Duration};

use super::{
    InProcess, ReservedStdout, Stage, Status, System, World,
    components::checking_reads,
    interrupt::{self, INTERRUPTED},
    supervisor::Supervisor,
    task::Parcel,
    worker::{Event, Uplink},
    world::catch,
};
use crate::{
    Error, Result,
    flag_values::seconds,
    stdio::{self, StdoutDiversion},
    terminal,
};

#[derive(clap::Args)]
#[group(id = "runner")]
#[command(next_help_heading = "Isolation")]
pub struct Flags {
    /// Fail a case if one call takes longer than this
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    timeout: Duration,
    /// Use no worker process, for debuggers and ncu. A crash or a hang then ends the run
    #[arg(long)]
    in_process: bool,
}

type Systems = [(Stage, System)];

fn run_system(system: &mut System, world: &mut World) -> Result<()> {
    checking_reads(|| catch(|| system(world)))
}

fn run_stage(systems: &mut Systems, stage: Stage, world: &mut World) -> Result<()> {
    systems
        .iter_mut()
        .filter(|(own, _)| *own == stage)
        .try_for_each(|(_, system)| run_system(system, world))
}

fn run_task(systems: &mut Systems, world: &mut World) -> Result<()> {
    let stages = [Stage::Prepare, Stage::Verify, Stage::Measure];
    let outcome = stages
        .into_iter()
        .try_for_each(|stage| run_stage(systems, stage, world));
    world.end_task();
    // Without a worker to replace, the rest of the task was cut short.
    let cut_short = world
        .fault
        .as_ref()
        .map(|_| "not finished: an earlier fault has spoilt the GPU context".to_owned());
    if let Some(reason) = cut_short.or(outcome.err().map(|error| error.to_string())) {
        world.task_mut()?.fail_active_cases(&reason);
    }
    Ok(())
}

/// `args` start a worker; without them everything runs here. Returns the exit status.
pub fn run(systems: &mut Systems, mut world: World, args: Option<&[OsString]>) -> Result<u8> {
    world.uplink = args.and_then(|_| Uplink::inherited());
    if world.is_worker() {
        return serve(systems, world).map(|()| 0);
    }
    run_stage(systems, Stage::Startup, &mut world)?;
    run_stage(systems, Stage::Plan, &mut world)?;
    if args.is_some() {
        interrupt::watch(&world.interrupted)
            .map_err(|error| Error::failure(format!("cannot handle signals: {error}")))?;
    }

    let flags = world.flags::<Flags>()?;
    let supervisor = args
        .filter(|_| !flags.in_process && world.get::<InProcess>().is_err())
        .map(|args| Supervisor::new(args, flags.timeout, world.interrupted.clone()));
    let folder = std::env::current_dir();
    let mut errors = Vec::from_iter(run_tasks(systems, &mut world, supervisor).err());
    world.current = None;
    terminal::progress("");

    // Outputs have relative paths, and a kernel in this process may have changed the folder.
    if let Ok(folder) = folder {
        let _ = std::env::set_current_dir(folder);
    }
    for (_, system) in systems
        .iter_mut()
        .filter(|(stage, _)| *stage == Stage::Finish)
    {
        errors.extend(run_system(system, &mut world).err());
    }
    for error in &errors {
        terminal::remark("error", error);
    }
    Ok(match world.is_interrupted() {
        true => INTERRUPTED,
        false => errors.iter().map(Error::exit_status).max().unwrap_or(0),
    })
}

/// Runs and reports each task. An error in a report does not stop the rest; the first is returned.
fn run_tasks(
    systems: &mut Systems,
    world: &mut World,
    mut supervisor: Option<Supervisor>,
) -> Result<()> {
    let total = world.tasks.len();
    let mut reported = Ok(());
    for index in 0..total {
        world.current = Some(index);
        let task = world.task()?;
        terminal::progress(&format!(
            "[{}/{total}] {} {} {}",
            index + 1,
            task.op.name(),
            task.problem.dtype,
            task.problem.shape
        ));
        if !task.active_cases().is_empty() {
            run_despite_closed_streams(systems, world, &mut supervisor)?;
        }
        if world.is_interrupted() {
            world.tasks.truncate(index);
            terminal::remark(
                "interrupted",
                format_args!("keeping the results of {index} of {total} problems"),
            );
            break;
        }
        reported = reported.and(run_stage(systems, Stage::Report, world));
    }
    reported
}

/// A print to a closed stream panics, which is not the kernel's fault. So if a stream has closed,
/// the cases that failed get another try.
fn run_despite_closed_streams(
    systems: &mut Systems,
    world: &mut World,
    supervisor: &mut Option<Supervisor>,
) -> Result<()> {
    let mute_closed_streams = |supervisor: &mut Option<Supervisor>| {
        let has_muted = stdio::mute_closed_streams();
        if has_muted && let Some(supervisor) = supervisor {
            // It has the closed stream too.
            supervisor.retire_worker();
        }
        has_muted
    };
    let has_failed = |status: &Status| matches!(status, Status::Failed(_));

    mute_closed_streams(supervisor);
    let planned = world.task()?.clone();
    run_here_or_in_worker(systems, world, supervisor)?;
    let any_failed = world
        .task()?
        .cases
        .iter()
        .any(|case| has_failed(&case.status));
    if !any_failed || !mute_closed_streams(supervisor) {
        return Ok(());
    }

    let first_try = std::mem::replace(world.task_mut()?, planned);
    run_here_or_in_worker(systems, world, supervisor)?;
    for (case, first) in world.task_mut()?.cases.iter_mut().zip(first_try.cases) {
        if !has_failed(&first.status) {
            *case = first;
        }
    }
    Ok(())
}

fn run_here_or_in_worker(
    systems: &mut Systems,
    world: &mut World,
    supervisor: &mut Option<Supervisor>,
) -> Result<()> {
    if let Some(supervisor) = supervisor {
        supervisor.run(world.task_mut()?);
        return Ok(());
    }
    let is_reserved = world.get::<ReservedStdout>().is_ok();
    let diversion = is_reserved.then(StdoutDiversion::start).transpose();
    let _diversion =
        diversion.map_err(|error| Error::failure(format!("cannot divert stdout: {error}")))?;
    run_task(systems, world)
}

fn serve(systems: &mut Systems, mut world: World) -> Result<()> {
    run_stage(systems, Stage::Startup, &mut world)?;
    while let Some(parcel) = world.uplink.as_mut().and_then(Uplink::receive) {
        (world.tasks, world.current) = (vec![parcel.unpack()?], Some(0));
        run_task(systems, &mut world)?;
        let (parcel, is_spoilt) = (Box::new(Parcel::pack(world.task()?)), world.fault.is_some());
        world.tell(&Event::Done { parcel, is_spoilt });
    }
    Ok(())
}
