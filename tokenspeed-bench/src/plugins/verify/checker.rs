//! One checked call of a case, and what it does to the case's verdict.

use tokenspeed_kernel::{Device, Error as KernelError, Operands};

use super::Judged;
use crate::{Case, Result, Verdict, Workbench, World, ecs::Entity};

pub(super) struct Checker<'a> {
    pub world: &'a mut World,
    device: &'a Device,
    /// The seed that repeats the run, whatever values a workbench has since been given.
    seed: u64,
    /// The regime that the calls are in.
    regime: Option<&'static str>,
}

impl<'a> Checker<'a> {
    pub fn new(world: &'a mut World, device: &'a Device, seed: u64) -> Self {
        Self {
            world,
            device,
            seed,
            regime: None,
        }
    }

    pub fn in_regime(self, name: &'static str) -> Self {
        let regime = Some(name);
        Self { regime, ..self }
    }

    pub fn check(
        &mut self,
        entity: Entity,
        case: &Case,
        workbench: &mut Workbench,
        check: &str,
    ) -> Result<()> {
        if !self.world.can_attempt_on(entity) {
            return Ok(());
        }
        workbench.prepare_check()?;
        if self.call(entity, case, workbench.operands())? {
            let mut verdict = workbench.judge()?;
            verdict.check = check.into();
            self.record(entity, verdict)?;
        }
        Ok(())
    }

    /// Whether there are outputs to judge. Only the call is the case's attempt, so that a slow
    /// reference is not taken for a hang.
    pub fn call(&mut self, entity: Entity, case: &Case, operands: &mut Operands) -> Result<bool> {
        let call = case.caller(self.device);
        let Some(regime) = self.regime else {
            let attempt = self.world.attempt_on(entity, |_| Ok(call(operands)?));
            return Ok(attempt.is_some());
        };
        // Selection passes over a kernel that refuses, so that is no wrong result.
        let call_or_refuse = |_: &mut World| match call(operands) {
            Err(KernelError::Unsupported(reason)) => Ok(Some(reason)),
            outcome => Ok(outcome.map(|()| None)?),
        };
        let circumstance = format!("in the regime {regime}");
        match self.world.attempt_in(&circumstance, entity, call_or_refuse) {
            Some(None) => return Ok(true),
            Some(Some(refusal)) => self.skip(entity, &refusal)?,
            None => {}
        }
        Ok(false)
    }

    pub fn record(&mut self, entity: Entity, mut verdict: Verdict) -> Result<()> {
        verdict.seed = self.seed;
        verdict.regime = self.regime.map(Into::into);
        verdict.regimes_run.extend(verdict.regime.clone());
        record_verdict(self.world, entity, verdict)
    }

    /// Notes in each case's verdict that the regime was not checked.
    pub fn skip_all(&mut self, cases: &Judged, reason: &str) -> Result<()> {
        let mut entities = cases.iter().map(|(entity, ..)| entity);
        entities.try_for_each(|entity| self.skip(entity, reason))
    }

    /// Notes in the case's verdict that the regime was not checked.
    pub fn skip(&mut self, entity: Entity, reason: &str) -> Result<()> {
        let Some(mut verdict) = self.world.component::<Verdict>(entity)? else {
            return Ok(());
        };
        let regime = self.regime.unwrap_or_default();
        let note = format!("not checked in the regime {regime}: {reason}");
        verdict.skipped_checks.push(note);
        self.world.insert_component(entity, &verdict)
    }
}

/// Adds one more check to a case's verdict.
pub fn record_verdict(world: &mut World, entity: Entity, verdict: Verdict) -> Result<()> {
    let verdict = match world.component::<Verdict>(entity)? {
        Some(earlier) => earlier.followed_by(verdict),
        None => verdict,
    };
    world.insert_component(entity, &verdict)
}

/// Whether the case can run, and has passed each check so far.
pub(super) fn is_right(world: &World, entity: Entity) -> Result<bool> {
    let verdict = world.component::<Verdict>(entity)?;
    Ok(world.can_attempt_on(entity) && verdict.is_some_and(|verdict| verdict.passed()))
}
