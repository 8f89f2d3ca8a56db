//! Checking each case before it is timed, and again afterwards.

use super::VERIFY;
use crate::{App, Result, Stage, Verdict, Workbench, World};

#[derive(clap::Args)]
#[group(id = "verification", multiple = false)]
#[command(next_help_heading = "Verification")]
struct Flags {
    /// Check every element of every kernel's output [default]
    #[arg(long)]
    verify: bool,
    /// Only time the kernels
    #[arg(long)]
    no_verify: bool,
}

/// Gives each case a [`Verdict`], and adds the command `verify`.
pub fn verify(app: &mut App) {
    app.add_run_command(
        VERIFY,
        "Check kernels against their reference, in every dtype, without timing them",
    );
    app.add_flags_to::<Flags>(App::DEFAULT_COMMAND)
        .add_flags_to::<Flags>(super::REPLAY);
    app.add_system(Stage::Verify, |world: &mut World| {
        if world.flags::<Flags>().is_ok_and(|flags| flags.no_verify) {
            return Ok(());
        }
        // The second call finds a kernel that skips work which it believes it has done.
        let cases = world.task()?.active_cases();
        check(
            world,
            &cases,
            &["the first call", "a second call on the same values"],
        )
    });
}

/// After timing, checks the cases that passed on fresh values at the same addresses.
pub fn recheck(app: &mut App) {
    app.add_system(Stage::Measure, |world: &mut World| {
        let task = world.task()?;
        let mut cases = task.active_cases();
        cases.retain(|&case| {
            task.cases[case]
                .components
                .get::<Verdict>()
                .is_some_and(|verdict| verdict.passed())
        });
        if !cases.is_empty() {
            let workbench = world.get_mut::<Workbench>()?;
            workbench.refill(!workbench.seed())?;
        }
        check(
            world,
            &cases,
            &["a later call on fresh values at the same addresses"],
        )
    });
}

fn check(world: &mut World, cases: &[usize], checks: &[&str]) -> Result<()> {
    let (device, seed) = (world.device()?, world.flags::<super::inputs::Flags>()?.seed);
    for &index in cases {
        let call = world.task()?.cases[index].caller(&device);
        for &check in checks {
            let Some(verdict) = check_once(world, index, &call)? else {
                break;
            };
            let components = &mut world.task_mut()?.cases[index].components;
            // Of checks that passed, the closest to failing is kept.
            if !verdict.passed()
                || components
                    .get::<Verdict>()
                    .is_none_or(|earlier| earlier.tolerance_used < verdict.tolerance_used)
            {
                components.insert(&Verdict {
                    seed,
                    check: check.into(),
                    ..verdict.clone()
                })?;
            }
            if !verdict.passed() {
                break;
            }
        }
    }
    Ok(())
}

/// Only the call itself is the case's attempt, so that a slow reference is not taken for a hang.
fn check_once(
    world: &mut World,
    case: usize,
    call: &dyn Fn(&mut tokenspeed_kernel::Operands) -> tokenspeed_kernel::Result<()>,
) -> Result<Option<Verdict>> {
    if !world.can_attempt(case) {
        return Ok(None);
    }
    world.with(|world, workbench: &mut Workbench| {
        workbench.prepare_check()?;
        world
            .attempt(case, |_| Ok(call(workbench.operands())?))
            .map(|()| workbench.judge())
            .transpose()
    })
}
