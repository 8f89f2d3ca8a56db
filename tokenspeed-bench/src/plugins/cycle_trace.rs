//! `--cycle-trace`: one traced launch of each kernel that can record its workers.

use std::path::PathBuf;

use tokenspeed_kernel::megakernel::{Trace, mega_kernel_profile};

use super::{
    files::{claim_output, own_path, with_shard},
    shard,
};
use crate::{App, Error, Result, Stage, Workbench, World, gpu, terminal};

#[derive(clap::Args)]
#[group(id = "cycle-trace")]
#[command(next_help_heading = "Files")]
struct Flags {
    /// Write the tasks and waits inside one launch of each megakernel, for summary, report, merge and Perfetto
    #[arg(long, value_name = "FILE")]
    cycle_trace: Option<PathBuf>,
}

/// Traces each case after it was timed, and writes all traces as one.
pub fn cycle_trace(app: &mut App) {
    app.add_flags::<Flags>()
        .add_system(Stage::Plan, |world: &mut World| {
            world
                .flags::<Flags>()?
                .cycle_trace
                .map_or(Ok(()), |path| claim_output(world, own_path(world, &path)))
        });
    app.add_system(Stage::Measure, trace_cases)
        .add_system(Stage::Finish, write);
}

fn trace_cases(world: &mut World) -> Result<()> {
    if world.flags::<Flags>()?.cycle_trace.is_none() {
        return Ok(());
    }
    let device = world.device()?;
    for case in world.task()?.active_cases() {
        world.attempt(case, |world| {
            let (call, workbench) = (
                world.task()?.cases[case].caller(&device),
                world.get_mut::<Workbench>()?,
            );
            let finished = mega_kernel_profile().run(|_| call(workbench.operands()))?;
            gpu::wait_for_all(&device)?;
            finished.trace().map_or(Ok(()), |trace| {
                world.task_mut()?.cases[case].components.insert(trace)
            })
        });
    }
    Ok(())
}

fn write(world: &mut World) -> Result<()> {
    let Some(path) = world.flags::<Flags>()?.cycle_trace else {
        return Ok(());
    };
    let mut all = Trace::default();
    world
        .tasks
        .iter()
        .flat_map(|task| &task.cases)
        .filter_map(|case| case.components.get())
        .for_each(|trace| all.append(trace));
    if all.invocations().is_empty() && !shard::is_idle(world) {
        return Err(Error::failure(
            "--cycle-trace: no kernel that ran records its workers; try --op mlp.decode",
        ));
    }
    all.warnings()
        .iter()
        .for_each(|warning| terminal::remark("warning", warning));
    all.export_chrome_trace(with_shard(world, &path))?;
    terminal::remark("cycle trace", own_path(world, &path).display());
    Ok(())
}
