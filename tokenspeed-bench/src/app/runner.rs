//! The order of the stages.

use std::{ffi::OsString, time::Duration};

use signal_hook::consts::{SIGINT, SIGTERM};

use super::{
    InProcess, Stage, System, World,
    task::Parcel,
    worker::{Event, Supervisor, Uplink},
    world::catch,
};
use crate::{Error, Result, flag_values::seconds, terminal};

/// The conventional status after Ctrl-C.
const INTERRUPTED: u8 = 130;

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

fn run_stage(systems: &mut Systems, stage: Stage, world: &mut World) -> Result<()> {
    systems
        .iter_mut()
        .filter(|(own, _)| *own == stage)
        .try_for_each(|(_, system)| catch(|| system(world)))
}

fn run_task(systems: &mut Systems, world: &mut World) -> Result<()> {
    let stages = [Stage::Prepare, Stage::Verify, Stage::Measure];
    let outcome = stages
        .into_iter()
        .try_for_each(|stage| run_stage(systems, stage, world));
    world.drop_task_resources();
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
    for signal in [SIGINT, SIGTERM].into_iter().filter(|_| args.is_some()) {
        // The second one ends the process at once.
        let _ = signal_hook::flag::register_conditional_shutdown(
            signal,
            INTERRUPTED.into(),
            world.interrupted.clone(),
        );
        let _ = signal_hook::flag::register(signal, world.interrupted.clone());
    }
    let flags = world.flags::<Flags>()?;
    let args = args.filter(|_| !flags.in_process && world.get::<InProcess>().is_err());
    let mut supervisor =
        args.map(|args| Supervisor::new(args, flags.timeout, world.interrupted.clone()));

    let (mut errors, total) = (Vec::new(), world.tasks.len());
    for index in 0..total {
        world.current = Some(index);
        let task = world.task_mut()?;
        terminal::progress(&format!(
            "[{}/{total}] {} {} {}",
            index + 1,
            task.op.name(),
            task.problem.dtype,
            task.problem.shape
        ));
        match &mut supervisor {
            _ if task.active_cases().is_empty() => {}
            Some(supervisor) => supervisor.run(task),
            None => run_task(systems, &mut world)?,
        }
        if world.is_interrupted() {
            world.tasks.truncate(index);
            terminal::remark(
                "interrupted",
                format_args!("keeping the results of {index} of {total} problems"),
            );
            break;
        }
        errors.extend(
            run_stage(systems, Stage::Report, &mut world)
                .err()
                .filter(|_| errors.is_empty()),
        );
    }
    drop(supervisor);
    world.current = None;
    terminal::progress("");
    let finishers = systems
        .iter_mut()
        .filter(|(stage, _)| *stage == Stage::Finish);
    errors.extend(finishers.filter_map(|(_, system)| catch(|| system(&mut world)).err()));
    errors
        .iter()
        .for_each(|error| terminal::remark("error", error));
    Ok(if world.is_interrupted() {
        INTERRUPTED
    } else {
        errors.iter().map(Error::exit_status).max().unwrap_or(0)
    })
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
