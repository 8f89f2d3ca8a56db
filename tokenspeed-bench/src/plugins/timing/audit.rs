//! Which timed calls are checked. They are chosen after they ran, so a kernel cannot know them.

use std::{
    hash::{BuildHasher, RandomState},
    time::{Duration, Instant},
};

use tokenspeed_kernel::{DeviceId, DeviceInfo, Tolerance};

use crate::{
    Result, Task, Verdict, Workbench,
    check::{CallSeeds, Outputs},
};

struct KeptCall {
    seeds: CallSeeds,
    time_us: f64,
    outputs: Outputs,
}

/// The outputs of a case's fastest call, and of one that every call is as likely to be.
pub struct Audit {
    tolerance: Tolerance,
    calls: u64,
    /// Not seeded by `--seed`, or each run would check the same call.
    lottery: RandomState,
    fastest: Option<KeptCall>,
    drawn: Option<KeptCall>,
    stray_writes: Vec<String>,
}

impl Audit {
    /// How many cases of a task can have their outputs kept at once, in a quarter of the host's
    /// memory. That is all of them unless the outputs are gigabytes.
    pub fn most_at_once(task: &Task) -> Result<usize> {
        const KEPT_CALLS: usize = 2;
        let specs = task.op.operands(&task.problem)?;
        let outputs = specs.iter().filter(|spec| spec.is_output);
        let output_bytes: usize = outputs.filter_map(|spec| spec.byte_len().ok()).sum();
        let room = DeviceInfo::query(DeviceId::Cpu)?.memory_bytes as usize / 4;
        Ok((room / (KEPT_CALLS * output_bytes).max(1)).max(2))
    }

    pub fn new(tolerance: Tolerance) -> Self {
        Self {
            tolerance,
            calls: 0,
            lottery: RandomState::new(),
            fastest: None,
            drawn: None,
            stray_writes: Vec::new(),
        }
    }

    /// Call it right after each timed call.
    pub fn observe(&mut self, workbench: &Workbench, seeds: CallSeeds, time_us: f64) -> Result<()> {
        self.calls += 1;
        let is_fastest = self.fastest.as_ref().is_none_or(|it| time_us < it.time_us);
        let is_drawn = self.lottery.hash_one(self.calls).is_multiple_of(self.calls);
        for (slot, is_kept) in [(&mut self.fastest, is_fastest), (&mut self.drawn, is_drawn)] {
            if is_kept {
                let mut outputs = slot.take().map(|old| old.outputs).unwrap_or_default();
                workbench.read_outputs(&mut outputs)?;
                *slot = Some(KeptCall {
                    seeds,
                    time_us,
                    outputs,
                });
            }
        }
        Ok(())
    }

    pub fn add_stray_writes(&mut self, faults: Vec<String>) {
        if self.stray_writes.is_empty() {
            self.stray_writes = faults;
        }
    }

    /// The drawn call is left out if checking the fastest took longer than `patience`.
    pub fn verdict(self, workbench: &mut Workbench, patience: Duration) -> Result<Option<Verdict>> {
        let Some(fastest) = self.fastest else {
            return Ok(None);
        };
        let mut judge = |call: &KeptCall, check: &str| -> Result<Verdict> {
            let mut verdict = workbench.judge_kept(call.seeds, &call.outputs, self.tolerance)?;
            verdict.check = check.into();
            Ok(verdict)
        };
        let start = Instant::now();
        let mut verdict = judge(&fastest, "its fastest timed call")?;
        if let Some(drawn) = self.drawn.filter(|drawn| drawn.seeds != fastest.seeds)
            && start.elapsed() < patience
        {
            verdict = verdict.followed_by(judge(&drawn, "a timed call drawn at random")?);
        }
        if verdict.passed() && !self.stray_writes.is_empty() {
            verdict.check = "one of its timed calls".into();
            verdict.faults = self.stray_writes;
        }
        Ok(Some(verdict))
    }
}
