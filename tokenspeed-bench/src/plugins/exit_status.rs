//! Ending with the status that the results deserve.

use super::{Results, shard};
use crate::{App, Error, Outcome, Stage, World};

/// Fails the run if a kernel was wrong or failed, or if none could run.
pub fn exit_status(app: &mut App) {
    app.add_system(Stage::Finish, |world: &mut World| {
        let results = Results::of(world)?;
        let count = |outcome| {
            results
                .iter()
                .filter(|result| result.outcome == outcome)
                .count()
        };
        let (wrong, failed, ran) = (
            count(Outcome::Wrong),
            count(Outcome::Error),
            results.len() - count(Outcome::Skipped),
        );
        let may_be_empty =
            world.command() == super::REPLAY || shard::is_idle(world) || world.is_interrupted();
        let named = world
            .flags::<super::plan::Flags>()
            .ok()
            .and_then(|flags| flags.kernel_name);
        let named_ran = |name: &String| {
            results
                .iter()
                .any(|result| result.kernel == *name && result.outcome != Outcome::Skipped)
        };
        match results
            .iter()
            .filter(|result| named.as_ref().is_none_or(|name| result.kernel == *name))
            .find_map(|result| result.reason.as_ref())
        {
            _ if wrong + failed > 0 => Err(Error::failure(format!(
                "of {ran} cases, {wrong} gave a wrong result and {failed} failed to run"
            ))),
            _ if may_be_empty || (ran > 0 && named.iter().all(named_ran)) => Ok(()),
            reason => Err(Error::failure(format!(
                "nothing matches: every case was skipped{}",
                reason
                    .map(|reason| format!(" ({reason})"))
                    .unwrap_or_default()
            ))),
        }
    });
}
