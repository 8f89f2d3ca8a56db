//! `replay`: benchmarking the shapes that a workload really ran.

pub(super) mod losses;
mod lost_time;
mod problems;
mod python;
mod traffic;
mod verdict;

use std::path::PathBuf;

use tokenspeed_kernel::{DeviceId, DeviceInfo, OpTable, Problem};
use traffic::Traffic;

use super::{REPLAY, plan, results};
use crate::{
    App, Error, Result, Stage, Task, World,
    ecs::{IntoSystems, in_command},
    flag_values::positive,
};

#[derive(clap::Args)]
#[group(id = "captures")]
struct Flags {
    /// Shape captures (from Rust or Python, finished or .partial), or profiles: our trees and traces, the folder of `record`, or torch.profiler's with shapes
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Run only the N heaviest shapes
    #[arg(long, value_name = "N", value_parser = positive)]
    top: Option<usize>,
}

/// Adds the command `replay`.
pub fn replay(app: &mut App) {
    app.add_run_command(
        REPLAY,
        "Benchmark the shapes of a capture or a profile, and weigh the kernels by its calls",
    );
    app.add_plugins(results)
        .add_flags_to::<Flags>(REPLAY)
        .add_example(
            "tokenspeed-bench replay shapes.json --top 20       the shapes that a workload ran",
        )
        .add_systems(Stage::Plan, plan_replay.run_if(in_command(REPLAY)))
        .add_systems(Stage::Finish, verdict::print.run_if(in_command(REPLAY)));
}

/// Whether the command is `replay`, and its files are profiles.
pub(super) fn is_of_profile(world: &World) -> bool {
    let traffic = world.get::<Traffic>();
    world.command() == REPLAY && traffic.is_ok_and(|traffic| traffic.profile.is_some())
}

/// A guess at one call's seconds, which only orders the shapes: a launch, then the roofline of a
/// typical device of that kind.
fn weight(op: &OpTable, problem: &Problem, device: &DeviceInfo) -> f64 {
    let (launch, flops, bytes) = if device.id.is_cuda() {
        (2e-6, 1.5e15 / problem.dtype.size() as f64, 3e12)
    } else {
        (2e-7, 3e11, 4e10)
    };
    launch
        + op.cost(problem)
            .map_or(0.0, |cost| (cost.flops / flops).max(cost.bytes / bytes))
}

fn plan_replay(world: &mut World) -> Result<()> {
    let Flags { files, top } = world.flags()?;
    add_tasks(
        world,
        files,
        None,
        top,
        world.flags::<plan::ConfigFlags>()?.sweep(),
    )
}

/// A task for each of the `top` heaviest problems in the captures or profiles, of `only` that op if one is given.
pub(super) fn add_tasks(
    world: &mut World,
    files: Vec<PathBuf>,
    only: Option<&OpTable>,
    top: Option<usize>,
    sweep: plan::Sweep,
) -> Result<()> {
    let files = crate::files::with_recordings_opened(files);
    let mut traffic = Traffic::read(&files)?;
    if traffic.calls == 0 {
        let kind = if traffic.profile.is_some() {
            "profile"
        } else {
            "capture"
        };
        return Err(Error::failure(format!(
            "nothing matches: the {kind} holds no calls"
        )));
    }
    let device = world.get::<DeviceInfo>()?.clone();
    let host = DeviceInfo::query(DeviceId::Cpu)?;
    let mut problems = Vec::new();
    for (op, problem, usage) in traffic.problems.drain(..) {
        let total = usage.total();
        let guess = || total.calls as f64 * weight(op, &problem, &device);
        if total.calls > 0 {
            problems.push((total.time_ns.unwrap_or_else(guess), op, problem, usage));
        }
    }
    problems.sort_by(|a, b| b.0.total_cmp(&a.0));

    problems.retain(|(_, op, ..)| only.is_none_or(|only| only.name() == op.name()));
    for (_, op, problem, usage) in problems {
        let fits = plan::check_memory(op, &problem, &device, &host);
        let mut task = Task::new(op, problem, &plan::rivals(op, &device)?, &device, sweep);
        let obstacle = match fits {
            Err(cause) => Some(format!("{} is {cause}", task.problem.shape)),
            Ok(()) if task.active_cases().is_empty() => {
                traffic.notes.add_missing_op(&op.name());
                Some(verdict::no_kernel(&task))
            }
            Ok(()) => None,
        };
        let key = (op.name(), task.problem.dtype, task.problem.shape.clone());
        if let Some(reason) = obstacle {
            traffic.left_out.insert(key, reason.clone());
            traffic.add_unrunnable(op.name(), reason, usage.total());
        } else if top.is_some_and(|top| world.tasks.len() >= top) {
            traffic.left_out.insert(key, "left out by --top".into());
        } else {
            task.components.insert(&usage)?;
            world.tasks.push(task);
        }
    }
    traffic.notes.print();
    world.insert(traffic);
    world.insert(super::files::InputFiles(files));
    Ok(())
}
