//! `tune`: keeping the fastest right kernel and configuration of each problem.

mod probes;
mod winners;

use std::path::PathBuf;

use tokenspeed_kernel::{
    DeviceInfo,
    selection::{self, TuningTable},
};

pub(super) use self::probes::Probe;
use super::{TUNE, plan, replay, shard};
use crate::{
    App, Error, Result, Stage, Task, World,
    ecs::{IntoSystems, Query, Res, ResMut, in_command},
    flag_values::positive,
    terminal,
};

#[derive(clap::Args)]
#[group(id = "tuning")]
struct Flags {
    /// Shape captures or profiles [default: --shapes, or else each op's own]
    #[arg(value_name = "CAPTURE", conflicts_with_all = ["shapes", "dtype", "dtype_role"])]
    captures: Vec<PathBuf>,
    #[command(flatten)]
    problems: plan::ProblemFlags,
    /// Tune only the N heaviest shapes of the captures
    #[arg(long, value_name = "N", value_parser = positive, requires = "captures")]
    top: Option<usize>,
    /// Time only these shapes, and write entries that apply to no other M
    #[arg(long)]
    exact: bool,
    /// The table. Entries that it has for other problems or devices are kept
    #[arg(short, long, value_name = "FILE", default_value = "tuning.json")]
    output: PathBuf,
}

/// The table so far, and its file.
struct Destination(TuningTable, PathBuf);

/// Adds the command `tune`.
pub fn tune(app: &mut App) {
    app.add_run_command(
        TUNE,
        "Verify and time every configuration, and write a table of the winners for selection",
    );
    // A kernel that calls other ops is measured as it runs with no table.
    let drop_table = || selection::set_tuning(None);
    app.add_flags_to::<Flags>(TUNE)
        .add_example("tokenspeed-bench tune shapes.json -o tuning.json   a table of the fastest kernels for them")
        .add_systems(Stage::Startup, drop_table.run_if(in_command(TUNE)))
        .add_systems(Stage::Plan, plan_sweep.run_if(in_command(TUNE)))
        .add_systems(Stage::Finish, write.run_if(in_command(TUNE)));
}

fn plan_sweep(world: &mut World) -> Result<()> {
    let Flags {
        captures,
        problems,
        top,
        exact,
        output,
    } = world.flags()?;
    if captures.is_empty() {
        plan::add_tasks(
            world,
            plan::Flags {
                kernel_name: None,
                problems,
            },
            |_| true,
        )?;
    } else {
        let only = problems
            .op
            .map(|op| tokenspeed_kernel::registry()?.op(&op))
            .transpose()?;
        replay::add_tasks(world, captures, only, top, |_| true)?;
    }
    if !exact {
        let tasks = std::mem::take(&mut world.tasks);
        world.tasks = probes::with_probes(tasks, world.get()?)?;
    }

    let path = super::files::own_path(world, &output);
    super::files::claim_output(world, path.clone())?;
    let earlier = path
        .metadata()
        .is_ok_and(|file| file.is_file() && file.len() > 0)
        .then(|| TuningTable::read(&path));
    let table = earlier
        .transpose()
        .map_err(|error| Error::usage(format!("{error}; remove it, or give another --output")))?;
    world.insert(Destination(table.unwrap_or_default(), path));
    Ok(())
}

fn write(
    world: &mut World,
    device: Res<DeviceInfo>,
    tasks: Query<&Task>,
    mut destination: ResMut<Destination>,
) -> Result<()> {
    let Destination(table, path) = &mut *destination;
    if shard::is_idle(world) {
        return Ok(table.write(path)?);
    }
    let tasks: Vec<_> = tasks.iter().collect();
    let has_ranges = !world.flags::<Flags>()?.exact;
    let winners = winners::winners(&tasks, &device, has_ranges);
    if winners.is_empty() {
        return Err(Error::failure("no kernel passed, so no table is written"));
    }
    let count = winners.len();
    let gains = winners.iter().filter(|winner| winner.gain > 1.0).count();
    let log_gains: f64 = winners.iter().map(|winner| winner.gain.ln()).sum();
    let mean_gain = (log_gains / count as f64).exp();
    table.extend(winners.into_iter().map(|winner| winner.entry));
    table.write(&*path)?;
    terminal::remark(
        "tuned",
        format_args!(
            "{gains} of {count} problems have a faster choice, for {mean_gain:.2}x as a geometric mean\nUse it with TOKENSPEED_KERNEL_TUNING={}",
            path.display()
        ),
    );
    Ok(())
}
