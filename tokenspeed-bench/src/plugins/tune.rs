//! `tune`: keeping the fastest right kernel and configuration of each problem.

use std::path::PathBuf;

use tokenspeed_kernel::{
    DeviceInfo,
    selection::{self, Tuned, TuningTable},
};

use super::{TUNE, plan, replay, shard};
use crate::{
    App, CaseResult, Error, Outcome, Result, Stage, Task, World,
    ecs::{IntoSystems, Query, Res, ResMut, in_command},
    flag_values::positive,
    noise::may_be_luck,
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

/// The entry of a task, and its speed over selection's own choice.
fn winner(task: &Task, device: &DeviceInfo) -> Option<(Tuned, f64)> {
    let results = CaseResult::of_task(task, device);
    let timed = task.cases.iter().filter_map(|case| {
        let result = results
            .iter()
            .find(|result| result.kernel == case.label())?;
        let median = result
            .median_us()
            .filter(|_| result.outcome == Outcome::Passed)?;
        Some((case, median, result.noise()?))
    });
    let (best, best_us, best_noise) = timed.clone().min_by(|a, b| a.1.total_cmp(&b.1))?;
    let ranking = selection::explain(task.op, device, &task.problem)
        .map(|ranking| ranking.candidates)
        .unwrap_or_default();
    let own = ranking.iter().find_map(|candidate| {
        timed
            .clone()
            .find(|(case, ..)| case.label() == candidate.kernel.name())
    });
    let (case, gain) = match own {
        Some((own, own_us, noise)) if may_be_luck(own_us / best_us, [noise, best_noise]) => {
            (own, 1.0)
        }
        own => (best, own.map_or(1.0, |(_, own_us, _)| own_us / best_us)),
    };
    Some((
        Tuned::new(device, task.op, &task.problem, case.kernel, case.config),
        gain,
    ))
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
    let winners: Vec<_> = tasks
        .iter()
        .filter_map(|task| winner(task, &device))
        .collect();
    if winners.is_empty() {
        return Err(Error::failure("no kernel passed, so no table is written"));
    }
    let (count, gains) = (
        winners.len(),
        winners.iter().filter(|(_, gain)| *gain > 1.0).count(),
    );
    let mean_gain = (winners.iter().map(|(_, gain)| gain.ln()).sum::<f64>() / count as f64).exp();
    table.extend(winners.into_iter().map(|(entry, _)| entry));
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

#[cfg(test)]
mod tests {
    use super::may_be_luck;

    #[test]
    fn a_winner_must_beat_the_least_gain_and_the_noise() {
        assert!(may_be_luck(1.015, [0.0, 0.0]) && !may_be_luck(1.03, [0.005, 0.005]));
        assert!(
            may_be_luck(1.08, [0.01, 0.1])
                && may_be_luck(1.08, [0.1, 0.01])
                && !may_be_luck(1.2, [0.1, 0.1])
        );
    }
}
