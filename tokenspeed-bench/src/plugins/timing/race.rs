//! Timing some rivals in turns. Every call has values of its own and poisoned outputs.

use std::time::{Duration, Instant};

use tokenspeed_kernel::{Device, Tolerance};

use super::{
    Instruments,
    audit::Audit,
    flags::{Flags, WARMUP_CALLS},
};
use crate::{
    Case, Clocks, Result, Timing, Workbench, World,
    check::CallSeeds,
    ecs::Entity,
    gpu::{self, Nvml},
    plugins::verify::record_verdict,
    timer::Method,
};

#[derive(Clone, Copy)]
pub struct Entrant<'a> {
    pub entity: Entity,
    pub case: &'a Case,
    /// What its timed calls are judged by; `None` if they are not.
    pub tolerance: Option<Tolerance>,
}

struct Rival<'a> {
    entity: Entity,
    case: &'a Case,
    method: Method,
    timing: Timing,
    audit: Option<Audit>,
    spent: Duration,
}

pub struct Race<'a> {
    pub flags: &'a Flags,
    pub device: &'a Device,
    pub instruments: &'a mut Instruments,
    pub workbench: &'a mut Workbench,
}

impl Race<'_> {
    pub fn run(&mut self, world: &mut World, entrants: &[Entrant]) -> Result<()> {
        if !entrants.iter().any(|it| world.can_attempt_on(it.entity)) {
            return Ok(());
        }
        self.workbench.take_stray_writes()?;
        // The weights of a race are not those of the checks before and after it.
        self.workbench.operands().forget_prepared();
        let outcome = self.take_turns(world, entrants);
        self.workbench.operands().forget_prepared();
        outcome
    }

    fn take_turns(&mut self, world: &mut World, entrants: &[Entrant]) -> Result<()> {
        let mut rivals = Vec::new();
        for &entrant in entrants {
            let rival = world.attempt_on(entrant.entity, |world| self.warm_up(world, entrant));
            rivals.extend(self.after_calls(world, rival)?);
        }
        let mut finished = Vec::new();
        while !rivals.is_empty() {
            let mut unfinished = Vec::new();
            for mut rival in rivals {
                let due = self.flags.samples_due(&rival.timing, rival.spent);
                if due == 0 {
                    finished.push(rival);
                    continue;
                }
                let turn =
                    world.attempt_on(rival.entity, |world| self.take_turn(world, &mut rival, due));
                unfinished.extend(self.after_calls(world, turn.map(|()| rival))?);
            }
            // Nobody always runs in the same neighbour's wake.
            unfinished.reverse();
            rivals = unfinished;
        }
        // Only now, as the device would idle and cool during a reference.
        let mut finished = finished.into_iter();
        finished.try_for_each(|rival| self.finish(world, rival))
    }

    /// Looks at the guard bands before another rival runs, even if this one has dropped out.
    fn after_calls<'c>(
        &mut self,
        world: &World,
        mut rival: Option<Rival<'c>>,
    ) -> Result<Option<Rival<'c>>> {
        if world.is_halted() {
            return Ok(None);
        }
        let faults = self.workbench.take_stray_writes()?;
        if let Some(audit) = rival.as_mut().and_then(|rival| rival.audit.as_mut()) {
            audit.add_stray_writes(faults);
        }
        Ok(rival)
    }

    /// Gives the operands values that no call in this process has had.
    fn renew_operands(&mut self, case: &Case) -> Result<CallSeeds> {
        /// Odd, so that each number of calls gives another seed, far from those that users give.
        const STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;
        self.instruments.calls += 1;
        let seed_of = |call: u64| self.workbench.seed() ^ STRIDE.wrapping_mul(call + 1);
        let of_others = seed_of(self.instruments.calls);
        let of_weights = match case.kernel.has_prepare() {
            true => seed_of(0),
            false => of_others,
        };
        let seeds = CallSeeds {
            of_weights,
            of_others,
        };
        self.workbench.renew(seeds)?;
        Ok(seeds)
    }

    /// There is always one call, which loads modules, prepares weights and allocates scratch memory.
    fn warm_up<'c>(&mut self, world: &mut World, entrant: Entrant<'c>) -> Result<Rival<'c>> {
        let Entrant { entity, case, .. } = entrant;
        let call = case.caller(self.device);
        let start = Instant::now();
        for _ in 0..self.flags.warmup_iters.unwrap_or(WARMUP_CALLS).max(1) {
            self.renew_operands(case)?;
            call(self.workbench.operands())?;
            gpu::wait_for_all(self.device)?;
            world.heartbeat();
            if self.flags.warmup_iters.is_none() && start.elapsed() > self.flags.budget() / 4 {
                break;
            }
        }

        let mut method = self.instruments.stopwatch.method(self.workbench, &call)?;
        let mut audit = entrant.tolerance.map(Audit::new);
        if method.repeats_calls() && self.workbench.has_operand_in_place() {
            method.note("its timed calls are not checked: those of a warm graph start from each other's results");
            audit = None;
        } else if method.repeats_calls() {
            method.note("the calls of a warm graph share their values, so one that skips repeated work would not be found");
        }
        let timing = Timing {
            timer: method.timer,
            cache: self.flags.cache,
            clocks: None,
            notes: Vec::new(),
            samples_us: Vec::new(),
        };
        Ok(Rival {
            entity,
            case,
            method,
            timing,
            audit,
            spent: Duration::ZERO,
        })
    }

    fn take_turn(&mut self, world: &mut World, rival: &mut Rival, due: usize) -> Result<()> {
        let call = rival.case.caller(self.device);
        let start = Instant::now();
        for _ in 0..due {
            let seeds = self.renew_operands(rival.case)?;
            let operands = self.workbench.operands();
            let stopwatch = &mut self.instruments.stopwatch;
            if let Some(time_us) = stopwatch.sample(&mut rival.method, operands, &call)? {
                rival.timing.samples_us.push(time_us);
                if let Some(audit) = &mut rival.audit {
                    audit.observe(self.workbench, seeds, time_us)?;
                }
            }
            world.heartbeat();
            if start.elapsed() > self.flags.budget() / 10 {
                break;
            }
        }
        rival.spent += start.elapsed();
        let now = self.instruments.nvml.as_ref().and_then(Nvml::clocks);
        let earlier = rival.timing.clocks.take();
        rival.timing.clocks = earlier.into_iter().chain(now).reduce(Clocks::merge);
        Ok(())
    }

    fn finish(&mut self, world: &mut World, rival: Rival) -> Result<()> {
        if world.is_halted() {
            return Ok(());
        }
        if let Some(audit) = rival.audit
            && let Some(verdict) = audit.verdict(self.workbench, self.flags.budget() / 4)?
        {
            record_verdict(world, rival.entity, verdict)?;
        }
        let mut timing = rival.timing;
        timing.notes = rival.method.notes;
        if self.flags.is_too_noisy(&timing) {
            let (noise, count) = (100.0 * timing.noise(), timing.samples_us.len());
            timing.notes.push(format!(
                "--max-noise was not reached in the time budget: {noise:.2}% after {count} samples"
            ));
        }
        world.insert_component(rival.entity, &timing)
    }
}
