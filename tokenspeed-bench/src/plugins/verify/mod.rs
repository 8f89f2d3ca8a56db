//! Checking each case before it is timed, and again afterwards.

mod checker;
pub(super) mod large;
mod regimes;
mod stream_order;

pub(super) use checker::record_verdict;
use checker::{Checker, is_right};
pub use stream_order::stream_order;
use tokenspeed_kernel::{Device, Tolerance};

use super::{REPLAY, VERIFY};
use crate::{
    App, Case, Result, Stage, Verdict, Workbench, World,
    ecs::{Active, Entity, IntoSystems, Query, Res, ResMut},
};

/// The cases that have a verdict.
type Judged<'a> = Query<'a, (Entity, &'static Case, &'static Verdict), Active>;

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

#[derive(clap::Args)]
#[group(id = "tolerance-choice")]
#[command(next_help_heading = "Verification")]
struct ToleranceFlag {
    /// How far from the reference a kernel may be [default: as each kernel declares]
    #[arg(long, value_enum)]
    tolerance: Option<ToleranceName>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ToleranceName {
    /// Arithmetic in fp32, and one rounding to the output's dtype
    Strict,
    /// Also an intermediate that is rounded to the input's dtype
    Common,
}

impl ToleranceFlag {
    fn of(&self, case: &Case) -> Tolerance {
        match self.tolerance {
            Some(ToleranceName::Strict) => Tolerance::Strict,
            Some(ToleranceName::Common) => Tolerance::Common,
            None => case.kernel.tolerance(),
        }
    }
}

/// Gives each case a [`Verdict`], and adds the command `verify`.
pub fn verify(app: &mut App) {
    app.add_run_command(
        VERIFY,
        "Check kernels against their reference, in every dtype, without timing them",
    );
    let is_wanted = |flags: Option<Res<Flags>>| flags.is_none_or(|flags| !flags.no_verify);
    app.add_flags_to::<Flags>(App::DEFAULT_COMMAND)
        .add_flags_to::<Flags>(REPLAY)
        .add_flags::<ToleranceFlag>()
        .add_systems(Stage::Verify, check_twice.run_if(is_wanted))
        .add_systems(
            Stage::Verify,
            check_after_a_small_change.run_if(some_passed),
        )
        .add_plugins(regimes::plugin)
        .add_plugins(large::plugin);
}

/// After timing, checks the cases that passed on fresh values at the same addresses.
pub fn recheck(app: &mut App) {
    app.add_systems(Stage::Measure, check_on_fresh_values.run_if(some_passed));
}

fn some_passed(verdicts: Query<&Verdict, Active>) -> bool {
    verdicts.iter().any(Verdict::passed)
}

fn check_twice(
    world: &mut World,
    tolerance: Res<ToleranceFlag>,
    device: Device,
    mut workbench: ResMut<Workbench>,
    cases: Query<(Entity, &Case), Active>,
) -> Result<()> {
    let mut checker = Checker::new(world, &device, workbench.seed());
    for (entity, case) in &cases {
        workbench.set_tolerance(tolerance.of(case));
        checker.check(entity, case, &mut workbench, "the first call")?;
        if is_right(checker.world, entity)? {
            // This finds a kernel that skips work which it believes it has done.
            checker.check(
                entity,
                case,
                &mut workbench,
                "a second call on the same values",
            )?;
        }
    }
    Ok(())
}

/// This finds a kernel that knows its inputs by a sample of them, or its outputs by their poison.
fn check_after_a_small_change(
    world: &mut World,
    device: Device,
    mut workbench: ResMut<Workbench>,
    cases: Judged,
) -> Result<()> {
    let checker = Checker::new(world, &device, workbench.seed());
    workbench.change_a_few_values()?;
    workbench.has_stale_outputs = true;
    let check = "a call with a few values changed and no poison in its outputs";
    let outcome = check_again(checker, &mut workbench, &cases, check);
    workbench.has_stale_outputs = false;
    outcome
}

fn check_on_fresh_values(
    world: &mut World,
    device: Device,
    mut workbench: ResMut<Workbench>,
    cases: Judged,
) -> Result<()> {
    let seed = workbench.seed();
    let checker = Checker::new(world, &device, seed);
    workbench.refill(!seed)?;
    let check = "a later call on fresh values at the same addresses";
    check_again(checker, &mut workbench, &cases, check)
}

/// One more check of each case that is right so far.
fn check_again(
    mut checker: Checker,
    workbench: &mut Workbench,
    cases: &Judged,
    check: &str,
) -> Result<()> {
    for (entity, case, verdict) in cases {
        if is_right(checker.world, entity)? {
            workbench.set_tolerance(verdict.tolerance);
            checker.check(entity, case, workbench, check)?;
        }
    }
    Ok(())
}
