//! Ending with the status that the results deserve.

use super::{REPLAY, Results, plan, results, shard};
use crate::{App, Error, Outcome, Result, Stage, World, ecs::Res};

/// Fails the run if a kernel was wrong or failed, or if none could run.
pub fn exit_status(app: &mut App) {
    app.add_plugins(results)
        .add_systems(Stage::Finish, (check_all_right, check_some_ran));
}

fn check_all_right(results: Res<Results>) -> Result<()> {
    let count = |outcome| {
        let outcomes = results.0.iter().map(|result| result.outcome);
        outcomes.filter(|own| *own == outcome).count()
    };
    let wrong = count(Outcome::Wrong);
    let failed = count(Outcome::Error);
    let ran = results.0.len() - count(Outcome::Skipped);
    if wrong + failed == 0 {
        return Ok(());
    }
    Err(Error::failure(format!(
        "of {ran} cases, {wrong} gave a wrong result and {failed} failed to run"
    )))
}

const MAX_REASONS: usize = 4;

fn check_some_ran(
    world: &mut World,
    results: Res<Results>,
    plan: Option<Res<plan::Flags>>,
) -> Result<()> {
    let may_be_empty = world.command() == REPLAY || shard::is_idle(world) || world.is_interrupted();
    let named = plan.as_ref().and_then(|plan| plan.kernel_name.as_ref());
    let wanted = results
        .0
        .iter()
        .filter(|result| named.is_none_or(|name| result.kernel == *name));
    let some_ran = wanted
        .clone()
        .any(|result| result.outcome != Outcome::Skipped);
    if may_be_empty || some_ran {
        return Ok(());
    }
    // The first reason alone may be that of a dtype which nobody asked for.
    let mut reasons = Vec::new();
    for reason in wanted.filter_map(|result| result.reason.as_deref()) {
        if !reasons.contains(&reason) && reasons.len() < MAX_REASONS {
            reasons.push(reason);
        }
    }
    let why = if reasons.is_empty() {
        String::new()
    } else {
        format!(" ({})", reasons.join("; "))
    };
    Err(Error::failure(format!(
        "nothing matches: every case was skipped{why}"
    )))
}
