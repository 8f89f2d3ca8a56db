//! The operands of timed calls. Each has values of its own, which its seeds can make again.

use tokenspeed_kernel::{OperandSpec, Tolerance, scope};

use super::{FreshValues, Outputs, Reference, Workbench, stray_writes};
use crate::{Result, Verdict, gpu};

/// What the values of one timed call are made from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct CallSeeds {
    pub of_weights: u64,
    pub of_others: u64,
}

impl Workbench {
    /// Gives the inputs the values of `seeds`, poisons the outputs, and waits until that is done.
    /// Prepared weights stay, so the caller must keep the weights' seed for a kernel that has some.
    pub(crate) fn renew(&mut self, seeds: CallSeeds) -> Result<()> {
        let _scope = scope("bench.inputs");
        let problem = self.operands.problem().clone();
        let mut fresh_values = match self.fresh_values.take() {
            Some(made) => made,
            None => FreshValues::new(&self.specs, &problem, &self.device, self.seed)?,
        };
        self.is_suspect = true;
        self.checks_made += 1;
        for (operand, spec) in self.specs.iter().enumerate() {
            let poison = self.poison_of(spec.dtype);
            let tensor = self.operands.get_to_restore(spec.role)?;
            if spec.fill.is_poison() {
                tensor.fill_bytes(poison)?;
                continue;
            }
            let seed = match self.op.is_weight(spec.role) {
                true => seeds.of_weights,
                false => seeds.of_others,
            };
            fresh_values.fill(&self.device, &problem, (operand, spec), tensor, seed)?;
        }
        self.fresh_values = Some(fresh_values);
        gpu::wait_for_all(&self.device)
    }

    /// Judges the outputs that a call had after [`renew`](Self::renew) with these seeds.
    pub(crate) fn judge_kept(
        &mut self,
        seeds: CallSeeds,
        outputs: &Outputs,
        tolerance: Tolerance,
    ) -> Result<Verdict> {
        self.renew(seeds)?;
        let mut reference = Reference::of(&self.op, &self.device, &self.specs, &self.operands)?;
        let _scope = scope("bench.verify");
        let verdict = reference.judge(outputs, tolerance)?;
        Ok(Verdict {
            seed: self.seed,
            ..verdict
        })
    }

    /// What calls have written into guard bands and gaps. That is then mended.
    pub(crate) fn take_stray_writes(&mut self) -> Result<Vec<String>> {
        let _scope = scope("bench.verify");
        let mut faults = Vec::new();
        for spec in &self.specs {
            faults.extend(stray_writes(spec.role, self.operands.get(spec.role)?)?);
        }
        if !faults.is_empty() {
            self.is_suspect = true;
            self.reset()?;
        }
        Ok(faults)
    }

    /// Whether a second call would start from the results of the first.
    pub(crate) fn has_operand_in_place(&self) -> bool {
        let is_in_place = |spec: &OperandSpec| spec.is_output && !spec.fill.is_poison();
        self.specs.iter().any(is_in_place)
    }
}
