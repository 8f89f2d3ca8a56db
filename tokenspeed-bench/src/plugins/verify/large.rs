//! `verify --large`: checking each case where offsets pass 2³¹.

use tokenspeed_kernel::{Device, Error as KernelError};

use super::{Checker, Judged, is_right, some_passed};
use crate::{
    App, Error, Result, Stage, Task, Workbench, World,
    check::LargeWorkbench,
    ecs::{IntoSystems, Res, Single},
    plugins::VERIFY,
};

/// What failures name.
pub const REGIME: &str = "large";

#[derive(clap::Args)]
#[group(id = "large-problems")]
#[command(next_help_heading = "Verification")]
pub struct Flags {
    /// Also repeat each problem until its offsets pass 2^31, where memory allows
    #[arg(long)]
    pub large: bool,
}

pub(super) fn plugin(app: &mut App) {
    let is_wanted = |flags: Option<Res<Flags>>| flags.is_some_and(|flags| flags.large);
    app.add_flags_to::<Flags>(VERIFY).add_systems(
        Stage::Verify,
        check_large.run_if(is_wanted).run_if(some_passed),
    );
}

fn check_large(
    world: &mut World,
    device: Device,
    small: Res<Workbench>,
    task: Single<&Task>,
    cases: Judged,
) -> Result<()> {
    let mut checker = Checker::new(world, &device, small.seed()).in_regime(REGIME);
    if task.op.repetitions().is_empty() {
        return checker.skip_all(&cases, "its op declares no way to repeat a problem");
    }
    for way in task.op.repetitions() {
        let mut large = match LargeWorkbench::new(&small, way) {
            Err(Error::Kernel(
                error @ (KernelError::Unsupported(_) | KernelError::OutOfMemory { .. }),
            )) => {
                checker.skip_all(&cases, &error.to_string())?;
                continue;
            }
            made => made?,
        };
        for (entity, case, verdict) in &cases {
            if !is_right(checker.world, entity)? {
                continue;
            }
            if let Err(reason) = case.kernel.check(device.info(), large.problem()) {
                checker.skip(entity, &format!("{}: {reason}", large.problem().shape))?;
                continue;
            }
            large.prepare_check()?;
            if checker.call(entity, case, large.operands())? {
                checker.record(entity, large.judge(verdict.tolerance)?)?;
            }
        }
    }
    Ok(())
}
