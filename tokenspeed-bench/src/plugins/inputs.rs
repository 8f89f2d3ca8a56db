//! Making each task's operands.

use crate::{App, Stage, Workbench, World};

#[derive(clap::Args)]
#[group(id = "inputs")]
#[command(next_help_heading = "Verification")]
pub(super) struct Flags {
    /// The seed of the inputs
    #[arg(long, default_value_t = 42)]
    pub seed: u64,
    /// Allocate each tensor at its exact size, so that compute-sanitizer sees every stray access
    #[arg(long)]
    no_guard_bands: bool,
}

/// Inserts a [`Workbench`] for each task.
pub fn inputs(app: &mut App) {
    app.add_flags::<Flags>()
        .add_system(Stage::Prepare, |world: &mut World| {
            let (flags, device, task) = (world.flags::<Flags>()?, world.device()?, world.task()?);
            let guard_bytes = if flags.no_guard_bands {
                0
            } else {
                Workbench::GUARD_BYTES
            };
            let workbench = Workbench::with_guard_bytes(
                &device,
                task.op,
                task.problem.clone(),
                flags.seed,
                guard_bytes,
            )?;
            world.insert_for_task(workbench);
            Ok(())
        });
}
