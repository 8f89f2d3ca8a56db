//! `--cycle-trace`: one traced launch of each kernel that can record its workers.

use std::path::PathBuf;

use tokenspeed_kernel::{
    Device,
    megakernel::{Trace, mega_kernel_profile},
};

use super::{
    files::{claim_output, own_path, with_shard},
    shard,
};
use crate::{
    App, Case, Error, Result, Stage, Workbench, World,
    ecs::{Active, Entity, IntoSystems, Query, Res, ResMut},
    gpu, terminal,
};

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
    let is_wanted = |flags: Res<Flags>| flags.cycle_trace.is_some();
    app.add_flags::<Flags>()
        .add_example("tokenspeed-bench --op mlp.decode --cycle-trace t.json && tokenspeed-bench summary t.json")
        .add_systems(Stage::Plan, claim_path)
        .add_systems(Stage::Measure, trace_cases.run_if(is_wanted))
        .add_systems(Stage::Finish, write);
}

fn claim_path(world: &mut World, flags: Res<Flags>) -> Result<()> {
    let path = flags.cycle_trace.as_ref();
    path.map_or(Ok(()), |path| claim_output(world, own_path(world, path)))
}

fn trace_cases(
    world: &mut World,
    device: Device,
    mut workbench: ResMut<Workbench>,
    cases: Query<(Entity, &Case), Active>,
) {
    for (entity, case) in &cases {
        let call = case.caller(&device);
        world.attempt_on(entity, |world| {
            let finished = mega_kernel_profile().run(|_| call(workbench.operands()))?;
            gpu::wait_for_all(&device)?;
            let trace = finished.trace();
            trace.map_or(Ok(()), |trace| world.insert_component(entity, trace))
        });
    }
}

fn write(world: &mut World, flags: Res<Flags>, traces: Query<&Trace>) -> Result<()> {
    let Some(path) = &flags.cycle_trace else {
        return Ok(());
    };
    let mut all = Trace::default();
    for trace in &traces {
        all.append(trace.clone());
    }
    if all.invocations().is_empty() && !shard::is_idle(world) {
        return Err(Error::failure(
            "--cycle-trace: no kernel that ran records its workers; try --op mlp.decode",
        ));
    }
    all.warnings()
        .iter()
        .for_each(|warning| terminal::remark("warning", warning));
    all.export_chrome_trace(with_shard(world, path))?;
    terminal::remark("cycle trace", own_path(world, path).display());
    Ok(())
}
