//! `replay`: benchmarking the shapes that a workload really ran.

mod traffic;
mod verdict;

use std::path::PathBuf;

use tokenspeed_kernel::{DeviceId, DeviceInfo, OpTable, Problem};
use traffic::Traffic;

use super::{REPLAY, plan, results};
use crate::{
    App, Error, Result, Stage, Task, World,
    ecs::{IntoSystems, in_command},
    files::Input,
    flag_values::positive,
    terminal,
};

#[derive(clap::Args)]
#[group(id = "captures")]
struct Flags {
    /// Shape captures: of calls or counts, from Rust or Python, finished or .partial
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
        "Benchmark the shapes of a capture, and weigh the kernels by its calls",
    );
    app.add_plugins(results)
        .add_flags_to::<Flags>(REPLAY)
        .add_example(
            "tokenspeed-bench replay shapes.json --top 20       the shapes that a workload ran",
        )
        .add_systems(Stage::Plan, plan_replay.run_if(in_command(REPLAY)))
        .add_systems(Stage::Finish, verdict::print.run_if(in_command(REPLAY)));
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

/// A task for each of the `top` heaviest problems in the captures, of `only` that op if one is given.
pub(super) fn add_tasks(
    world: &mut World,
    files: Vec<PathBuf>,
    only: Option<&OpTable>,
    top: Option<usize>,
    sweep: plan::Sweep,
) -> Result<()> {
    let mut traffic = Traffic::default();
    files
        .iter()
        .try_for_each(|path| traffic.read(&Input::open(path)?))?;
    if traffic.calls == 0 {
        return Err(Error::failure(
            "nothing matches: the capture holds no calls",
        ));
    }
    if !traffic.ignored_keys.is_empty() {
        terminal::remark(
            "note",
            format_args!(
                "replayed without the captured keys {}",
                Vec::from_iter(traffic.ignored_keys.iter().cloned()).join(", ")
            ),
        );
    }
    let (device, host) = (
        world.get::<DeviceInfo>()?.clone(),
        DeviceInfo::query(DeviceId::Cpu)?,
    );
    let weighed = traffic.problems.drain(..).map(|(op, problem, usage)| {
        (
            usage.total() as f64 * weight(op, &problem, &device),
            op,
            problem,
            usage,
        )
    });
    let mut problems: Vec<_> = weighed.filter(|(weight, ..)| *weight > 0.0).collect();
    problems.sort_by(|a, b| b.0.total_cmp(&a.0));

    problems.retain(|(_, op, ..)| only.is_none_or(|only| only.name() == op.name()));
    for (_, op, problem, usage) in problems {
        let fits = plan::check_memory(op, &problem, &device, &host);
        let mut task = Task::new(op, problem, &plan::rivals(op, &device)?, &device, sweep);
        match fits {
            Err(cause) => traffic.add_unrunnable(
                op.name(),
                format!("{} is {cause}", task.problem.shape),
                usage.total(),
            ),
            Ok(()) if task.active_cases().is_empty() => {
                traffic.add_unrunnable(op.name(), verdict::no_kernel(&task), usage.total())
            }
            Ok(()) if top.is_some_and(|top| world.tasks.len() >= top) => {}
            Ok(()) => {
                task.components.insert(&usage)?;
                world.tasks.push(task);
            }
        }
    }
    world.insert(traffic);
    world.insert(super::files::InputFiles(files));
    Ok(())
}
