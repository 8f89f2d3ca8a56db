//! Checking each case before it is timed, and again afterwards.

use tokenspeed_kernel::Device;

use super::{REPLAY, VERIFY};
use crate::{
    App, Case, Result, Stage, Verdict, Workbench, World,
    ecs::{Active, Entity, IntoSystems, Query, Res, ResMut},
};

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
        .add_flags_to::<Flags>(REPLAY);
    let is_wanted = |flags: Option<Res<Flags>>| flags.is_none_or(|flags| !flags.no_verify);
    app.add_systems(Stage::Verify, check_twice.run_if(is_wanted));
}

/// After timing, checks the cases that passed on fresh values at the same addresses.
pub fn recheck(app: &mut App) {
    let some_passed = |verdicts: Query<&Verdict, Active>| verdicts.iter().any(Verdict::passed);
    app.add_systems(Stage::Measure, check_on_fresh_values.run_if(some_passed));
}

fn check_twice(
    world: &mut World,
    device: Device,
    mut workbench: ResMut<Workbench>,
    cases: Query<(Entity, &Case), Active>,
) -> Result<()> {
    let mut checker = Checker::new(world, device, &mut workbench);
    for (entity, case) in &cases {
        if checker.check(entity, case, "the first call")? {
            // This finds a kernel that skips work which it believes it has done.
            checker.check(entity, case, "a second call on the same values")?;
        }
    }
    Ok(())
}

fn check_on_fresh_values(
    world: &mut World,
    device: Device,
    mut workbench: ResMut<Workbench>,
    cases: Query<(Entity, &Case, &Verdict), Active>,
) -> Result<()> {
    let mut checker = Checker::new(world, device, &mut workbench);
    checker.workbench.refill(!checker.seed)?;
    for (entity, case, verdict) in &cases {
        if verdict.passed() {
            let check = "a later call on fresh values at the same addresses";
            checker.check(entity, case, check)?;
        }
    }
    Ok(())
}

struct Checker<'a> {
    world: &'a mut World,
    device: Device,
    workbench: &'a mut Workbench,
    /// The seed that repeats the run, whatever values the workbench has since been given.
    seed: u64,
}

impl<'a> Checker<'a> {
    fn new(world: &'a mut World, device: Device, workbench: &'a mut Workbench) -> Self {
        Self {
            seed: workbench.seed(),
            world,
            device,
            workbench,
        }
    }

    /// Calls the case once and updates its verdict. Returns whether the call was right.
    fn check(&mut self, entity: Entity, case: &Case, check: &str) -> Result<bool> {
        if !self.world.can_attempt_on(entity) {
            return Ok(false);
        }
        self.workbench.prepare_check()?;
        let call = case.caller(&self.device);
        // Only the call is the attempt, so that a slow reference is not taken for a hang.
        let attempt = |_: &mut World| Ok(call(self.workbench.operands())?);
        if self.world.attempt_on(entity, attempt).is_none() {
            return Ok(false);
        }
        let verdict = Verdict {
            seed: self.seed,
            check: check.into(),
            ..self.workbench.judge()?
        };

        // Of checks that passed, the closest to failing is kept.
        let earlier = self.world.component::<Verdict>(entity)?;
        let is_worse = earlier.is_none_or(|earlier| {
            earlier.passed()
                && (!verdict.passed() || earlier.tolerance_used < verdict.tolerance_used)
        });
        if is_worse {
            self.world.insert_component(entity, &verdict)?;
        }
        Ok(verdict.passed())
    }
}
