//! Making each task's operands.

use tokenspeed_kernel::Device;

use crate::{
    App, Result, Stage, Task, Workbench,
    ecs::{Commands, Res, Single},
};

#[derive(clap::Args)]
#[group(id = "inputs")]
#[command(next_help_heading = "Verification")]
struct Flags {
    /// The seed of the inputs
    #[arg(long, default_value_t = 42)]
    seed: u64,
    /// Allocate each tensor at its exact size, so that compute-sanitizer sees every stray access
    #[arg(long)]
    no_guard_bands: bool,
}

/// Inserts a [`Workbench`] for each task.
pub fn inputs(app: &mut App) {
    app.add_flags::<Flags>()
        .add_systems(Stage::Prepare, make_operands);
}

fn make_operands(
    flags: Res<Flags>,
    device: Device,
    task: Single<&Task>,
    mut commands: Commands,
) -> Result<()> {
    let guard_bytes = match flags.no_guard_bands {
        true => 0,
        false => Workbench::GUARD_BYTES,
    };
    let problem = task.problem.clone();
    let workbench =
        Workbench::with_guard_bytes(&device, task.op, problem, flags.seed, guard_bytes)?;
    commands.insert_task_resource(workbench);
    Ok(())
}
