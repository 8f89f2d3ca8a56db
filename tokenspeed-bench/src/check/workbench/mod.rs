//! The operands of one problem, and everything needed to check a call on them.

mod ordered;
mod timed;

use rayon::prelude::*;
pub(crate) use timed::CallSeeds;
use tokenspeed_kernel::{
    __private::HardInputs, DType, Device, OpTable, OperandSpec, Operands, Problem, Regime, Tensor,
    Tolerance, scope,
};

use super::{
    Verdict,
    comparison::coordinates,
    fresh::FreshValues,
    reference::{Outputs, Reference},
    values::{SeededDraws, encode_all, generate, swap_a_few},
};
use crate::{Error, Result, gpu};

/// Without NaN, any poison is a right value somewhere. So checks take turns with these two.
const INTEGER_POISONS: [u8; 2] = [Tensor::POISON, 0x5a];
/// In every float dtype, elements of these bytes are a small positive number.
const STALE_BYTE: u8 = 0x3c;

/// Seeded operands, to check and time kernels on.
///
/// ```
/// use tokenspeed_bench::Workbench;
/// use tokenspeed_kernel::{DType, Device, registry, shape};
///
/// let (device, kernel) = (Device::cpu(), registry()?.kernel("cpu_packed_mm")?);
/// let op = registry()?.op("gemm.mm")?;
/// let problem = op.problem(DType::BF16, &shape!(M = 17, N = 129, K = 257))?;
/// let mut workbench = Workbench::new(&device, op, problem, 42)?;
/// assert!(workbench.check(|operands| kernel.run_on(&device, operands))?.passed());
/// # Ok::<(), tokenspeed_bench::Error>(())
/// ```
pub struct Workbench {
    pub(super) device: Device,
    pub(super) op: OpTable,
    specs: Vec<OperandSpec>,
    pub(super) operands: Operands,
    pub(super) guard_bytes: usize,
    regime: Option<Regime>,
    /// Per spec, its bytes before a call; empty for poison.
    pub(super) initial: Vec<Vec<u8>>,
    reference: Option<Reference>,
    tolerance: Tolerance,
    fresh_values: Option<FreshValues>,
    /// Tensors are read back into these, since fresh pages would cost more than the copy.
    outputs: Outputs,
    input: Vec<u8>,
    seed: u64,
    checks_made: usize,
    /// Whether outputs start with ordinary values instead of poison.
    pub(crate) has_stale_outputs: bool,
    /// Whether a kernel may have changed an input or a guard band.
    is_suspect: bool,
}

impl Workbench {
    /// The guard band on each side of every tensor.
    pub const GUARD_BYTES: usize = 64 << 10;

    /// Operands between guard bands, filled from `seed`.
    pub fn new(device: &Device, op: &OpTable, problem: Problem, seed: u64) -> Result<Self> {
        Self::with_guard_bytes(device, op, problem, seed, Self::GUARD_BYTES)
    }

    /// With no guard bytes each tensor is an allocation of its exact size, which `compute-sanitizer` needs.
    pub fn with_guard_bytes(
        device: &Device,
        op: &OpTable,
        problem: Problem,
        seed: u64,
        guard_bytes: usize,
    ) -> Result<Self> {
        let specs = op.operands(&problem)?;
        Self::with_specs(device, op, problem, specs, seed, guard_bytes)
    }

    /// The same with the op's operands as you have changed them, such as to strides of your own.
    pub fn with_specs(
        device: &Device,
        op: &OpTable,
        problem: Problem,
        specs: Vec<OperandSpec>,
        seed: u64,
        guard_bytes: usize,
    ) -> Result<Self> {
        let mut workbench = Self::unfilled(device, op, problem, specs, guard_bytes)?;
        workbench.refill(seed)?;
        Ok(workbench)
    }

    /// New operands of the same problem and seed, with hard inputs. `None` if the regime has
    /// nothing to add to this problem.
    pub fn in_regime(&self, regime: &Regime) -> Result<Option<Self>> {
        let Some(inputs) = self.hard_inputs(regime, self.seed)? else {
            return Ok(None);
        };
        let problem = self.operands.problem().clone();
        let specs = inputs.specs.clone();
        let mut workbench =
            Self::unfilled(&self.device, &self.op, problem, specs, self.guard_bytes)?;
        workbench.regime = Some(*regime);
        workbench.tolerance = self.tolerance;
        workbench.fill(self.seed, Some(inputs))?;
        Ok(Some(workbench))
    }

    /// New operands with the same seed.
    pub(super) fn for_problem(&self, problem: Problem) -> Result<Self> {
        Self::with_guard_bytes(&self.device, &self.op, problem, self.seed, self.guard_bytes)
    }

    fn hard_inputs(&self, regime: &Regime, seed: u64) -> Result<Option<HardInputs>> {
        let problem = self.operands.problem();
        let mut draws = SeededDraws::new(problem, seed);
        HardInputs::of(&self.op, problem, regime, &mut draws).map_err(|error| {
            let (regime, op) = (regime.name(), self.op.name());
            Error::failure(format!("the regime {regime} of {op} failed: {error}"))
        })
    }

    fn unfilled(
        device: &Device,
        op: &OpTable,
        problem: Problem,
        specs: Vec<OperandSpec>,
        guard_bytes: usize,
    ) -> Result<Self> {
        let mut tensors = Vec::new();
        for spec in &specs {
            let tensor = match &spec.strides {
                Some(strides) => {
                    Tensor::strided(device, spec.dtype, &spec.dims, strides, guard_bytes)?
                }
                None => Tensor::guarded(device, spec.dtype, &spec.dims, guard_bytes)?,
            };
            tensors.push((spec.role, tensor));
        }
        Ok(Self {
            device: device.clone(),
            op: *op,
            specs,
            operands: Operands::new(problem, tensors),
            guard_bytes,
            regime: None,
            initial: Vec::new(),
            reference: None,
            tolerance: Tolerance::Strict,
            fresh_values: None,
            outputs: Outputs::new(),
            input: Vec::new(),
            seed: 0,
            checks_made: 0,
            has_stale_outputs: false,
            is_suspect: true,
        })
    }

    /// Sets what later checks are judged by. It starts as [`Tolerance::Strict`].
    pub fn set_tolerance(&mut self, tolerance: Tolerance) {
        self.tolerance = tolerance;
    }

    /// The seed of the current values.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The operands, to call a kernel on.
    pub fn operands(&mut self) -> &mut Operands {
        self.is_suspect = true;
        &mut self.operands
    }

    /// Puts other values at the same addresses. Kernels then prepare their weights again.
    pub fn refill(&mut self, seed: u64) -> Result<()> {
        let Some(regime) = self.regime else {
            return self.fill(seed, None);
        };
        let inputs = self.hard_inputs(&regime, seed)?;
        let dims =
            |specs: &[OperandSpec]| Vec::from_iter(specs.iter().map(|spec| spec.dims.clone()));
        if inputs
            .as_ref()
            .is_none_or(|it| dims(&it.specs) != dims(&self.specs))
        {
            let name = regime.name();
            return Err(Error::failure(format!(
                "the regime {name} needs other operands for seed {seed}"
            )));
        }
        self.fill(seed, inputs)
    }

    fn fill(&mut self, seed: u64, hard_inputs: Option<HardInputs>) -> Result<()> {
        self.seed = seed;
        self.reference = None;
        self.is_suspect = true;
        self.initial.clear();
        self.operands.forget_prepared();
        if let Some(inputs) = &hard_inputs {
            inputs.configure(&mut self.operands);
        }
        for (operand, spec) in self.specs.iter().enumerate() {
            let changed = hard_inputs
                .as_ref()
                .and_then(|it| it.values[operand].as_ref());
            self.initial.push(match changed {
                Some(values) => encode_all(spec.dtype, values),
                None => generate(spec, self.operands.problem(), seed, operand)?,
            });
        }
        self.reset()
    }

    /// Changes a few elements of each operand of plain draws, and leaves all others as they are.
    pub(crate) fn change_a_few_values(&mut self) -> Result<()> {
        for (operand, (spec, bytes)) in self.specs.iter().zip(&mut self.initial).enumerate() {
            swap_a_few(spec, bytes, self.seed, operand);
        }
        self.reference = None;
        self.is_suspect = true;
        self.operands.forget_prepared();
        self.reset()
    }

    /// Copies the outputs to the host, into buffers that may be reused.
    pub(crate) fn read_outputs(&self, outputs: &mut Outputs) -> Result<()> {
        let _scope = scope("bench.verify");
        let specs = self.specs.iter().filter(|spec| spec.is_output);
        outputs.resize(specs.clone().count(), Vec::new());
        for (spec, bytes) in specs.zip(outputs) {
            let tensor = self.operands.get(spec.role)?;
            bytes.resize(tensor.byte_len(), 0);
            tensor.read_bytes(0, bytes)?;
        }
        Ok(())
    }

    /// Restores inputs, gaps and guard bands, poisons the outputs, and waits until that is done.
    pub fn reset(&mut self) -> Result<()> {
        let _scope = scope("bench.inputs");
        for (spec, initial) in self.specs.iter().zip(&self.initial) {
            if !spec.is_output && !self.is_suspect {
                continue;
            }
            let poison = self.poison_of(spec.dtype);
            let tensor = self.operands.get_to_restore(spec.role)?;
            tensor.restore_guards()?;
            if spec.fill.is_poison() {
                tensor.fill_bytes(poison)?;
            } else {
                tensor.write_bytes(initial)?;
            }
        }
        self.is_suspect = false;
        gpu::wait_for_all(&self.device)
    }

    pub(super) fn poison_of(&self, dtype: DType) -> u8 {
        match dtype.has_nan() {
            _ if self.has_stale_outputs => STALE_BYTE,
            true => Tensor::POISON,
            false => INTEGER_POISONS[self.checks_made % INTEGER_POISONS.len()],
        }
    }

    /// Whether the outputs are as [`reset`](Self::reset) left them.
    pub fn outputs_are_untouched(&self) -> Result<bool> {
        let operands = self.specs.iter().zip(&self.initial);
        for (spec, initial) in operands.filter(|(spec, _)| spec.is_output) {
            let bytes = self.operands.get(spec.role)?.to_bytes()?;
            let is_untouched = match spec.fill.is_poison() {
                true => bytes.iter().all(|&byte| byte == self.poison_of(spec.dtype)),
                false => bytes == *initial,
            };
            if !is_untouched {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// That of the seeded values. Computing it resets the operands.
    pub(super) fn reference(&mut self) -> Result<&mut Reference> {
        let reference = match self.reference.take() {
            Some(known) => known,
            None => {
                self.reset()?;
                Reference::of(&self.op, &self.device, &self.specs, &self.operands)?
            }
        };
        Ok(self.reference.insert(reference))
    }

    /// Makes one call on poisoned outputs. Checks every element, the guard bands, the gaps between
    /// rows, and that the inputs are unchanged.
    pub fn check(
        &mut self,
        call: impl FnOnce(&mut Operands) -> tokenspeed_kernel::Result<()>,
    ) -> Result<Verdict> {
        self.prepare_check()?;
        call(self.operands())?;
        self.judge()
    }

    /// The part of [`check`](Self::check) that comes before the call.
    pub fn prepare_check(&mut self) -> Result<()> {
        self.reference()?;
        self.checks_made += 1;
        self.reset()
    }

    /// The part of [`check`](Self::check) that comes after the call.
    pub fn judge(&mut self) -> Result<Verdict> {
        gpu::wait_for_all(&self.device)?;
        let mut outputs = std::mem::take(&mut self.outputs);
        self.read_outputs(&mut outputs)?;
        let Some(reference) = &mut self.reference else {
            return Err(Error::failure(
                "there is no reference to judge by: call `prepare_check` first",
            ));
        };
        let _scope = scope("bench.verify");
        let mut verdict = reference.judge(&outputs, self.tolerance)?;
        verdict.seed = self.seed;
        self.outputs = outputs;

        for (spec, initial) in self.specs.iter().zip(&self.initial) {
            let tensor = self.operands.get(spec.role)?;
            verdict.faults.extend(stray_writes(spec.role, tensor)?);
            if !spec.is_output {
                self.input
                    .resize(self.input.len().max(tensor.byte_len()), 0);
                let bytes = &mut self.input[..tensor.byte_len()];
                tensor.read_bytes(0, bytes)?;
                verdict.faults.extend(changed_input(spec, bytes, initial));
            }
        }
        self.is_suspect = !verdict.faults.is_empty();
        Ok(verdict)
    }
}

pub(super) fn stray_writes(role: &str, tensor: &Tensor) -> Result<Vec<String>> {
    let outside = tensor
        .damaged_guard()?
        .map(|offset| match usize::try_from(offset) {
            Ok(offset) => format!(
                "wrote past the end of {role}, {} bytes beyond it",
                offset - tensor.span_bytes()
            ),
            Err(_) => format!("wrote {} bytes before the start of {role}", -offset),
        });
    let between = tensor.damaged_gap()?;
    let between = between
        .map(|offset| format!("wrote between the rows of {role}, {offset} bytes from its start"));
    Ok(outside.into_iter().chain(between).collect())
}

fn changed_input(spec: &OperandSpec, now: &[u8], before: &[u8]) -> Option<String> {
    const CHUNK_BYTES: usize = 1 << 20;
    let chunks = now
        .par_chunks(CHUNK_BYTES)
        .zip(before.par_chunks(CHUNK_BYTES));
    if chunks.all(|(now, before)| now == before) {
        return None;
    }
    let byte = now
        .iter()
        .zip(before)
        .position(|(now, before)| now != before)?;
    let coordinates = coordinates(byte * 8 / spec.dtype.bits(), &spec.dims);
    Some(format!("changed its input {}{coordinates:?}", spec.role))
}
