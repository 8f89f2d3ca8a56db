//! The operands of one problem, and everything needed to check a call on them.

use rayon::prelude::*;
use tokenspeed_kernel::{
    DType, Device, Expected, OpTable, OperandSpec, Operands, Problem, Tensor, scope,
};

use super::{
    values::generate,
    verdict::{self, Verdict},
};
use crate::{Error, Result, gpu};

/// Without NaN, any poison is a right value somewhere. So checks take turns with these two.
const INTEGER_POISONS: [u8; 2] = [Tensor::POISON, 0x5a];
/// References are `f64`, which tells no larger integer from its neighbour.
const LARGEST_EXACT_INTEGER: f64 = ((1u64 << f64::MANTISSA_DIGITS) - 1) as f64;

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
    device: Device,
    op: OpTable,
    specs: Vec<OperandSpec>,
    operands: Operands,
    /// Per spec, its bytes before a call; empty for poison.
    initial: Vec<Vec<u8>>,
    expected: Option<Vec<Expected>>,
    /// Tensors are read back into this, since fresh pages would cost more than the copy.
    copy: Vec<u8>,
    seed: u64,
    checks_made: usize,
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
        let mut workbench = Self {
            device: device.clone(),
            op: *op,
            specs,
            operands: Operands::new(problem, tensors),
            initial: Vec::new(),
            expected: None,
            copy: Vec::new(),
            seed,
            checks_made: 0,
            is_suspect: true,
        };
        workbench.refill(seed)?;
        Ok(workbench)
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
        self.seed = seed;
        self.expected = None;
        self.is_suspect = true;
        self.initial.clear();
        self.operands.forget_prepared();
        for (operand, spec) in (0..).zip(&self.specs) {
            self.initial
                .push(generate(spec, self.operands.problem(), seed, operand)?);
        }
        self.reset()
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

    fn poison_of(&self, dtype: DType) -> u8 {
        match dtype.has_nan() {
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

    fn compute_reference(&mut self) -> Result<()> {
        if self.expected.is_some() {
            return Ok(());
        }
        self.reset()?;
        let _scope = scope("bench.reference");
        let name = self.op.name();
        let complain = |what: String| Error::failure(format!("the reference of {name} {what}"));
        let given = self.op.reference(&self.device, &self.operands);
        let mut given = given.map_err(|error| complain(format!("failed: {error}")))?;

        let mut expected = Vec::new();
        for spec in self.specs.iter().filter(|spec| spec.is_output) {
            expected.push(take_expected(&mut given, spec).map_err(complain)?);
        }
        if expected.is_empty() {
            return Err(complain("has no output to check".into()));
        }
        self.expected = Some(expected);
        Ok(())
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
        self.compute_reference()?;
        self.checks_made += 1;
        self.reset()
    }

    /// The part of [`check`](Self::check) that comes after the call.
    pub fn judge(&mut self) -> Result<Verdict> {
        let Some(expected) = &self.expected else {
            return Err(Error::failure(
                "there is no reference to judge by: call `prepare_check` first",
            ));
        };
        gpu::wait_for_all(&self.device)?;
        let _scope = scope("bench.verify");
        let mut verdict = Verdict {
            seed: self.seed,
            ..Verdict::default()
        };
        for (spec, initial) in self.specs.iter().zip(&self.initial) {
            let tensor = self.operands.get(spec.role)?;
            verdict.faults.extend(stray_writes(spec.role, tensor)?);
            self.copy.resize(self.copy.len().max(tensor.byte_len()), 0);
            let bytes = &mut self.copy[..tensor.byte_len()];
            tensor.read_bytes(0, bytes)?;
            match expected.iter().find(|expected| expected.role == spec.role) {
                Some(expected) => verdict = verdict.merge(verdict::compare(spec, bytes, expected)),
                None => verdict.faults.extend(changed_input(spec, bytes, initial)),
            }
        }
        self.is_suspect = !verdict.faults.is_empty();
        Ok(verdict)
    }
}

/// The reference's values for one output, or why nothing could be judged by them.
fn take_expected(given: &mut Vec<Expected>, spec: &OperandSpec) -> Result<Expected, String> {
    let role = spec.role;
    let len: usize = spec.dims.iter().product();
    let fits = |expected: &Expected| {
        expected.role == role
            && expected.values.len() == len
            && expected.arithmetic_errors.len() == len
    };
    let index = given.iter().position(fits);
    let index = index.ok_or_else(|| format!("must give {len} values and errors for {role}"))?;
    let expected = given.swap_remove(index);

    let bounded_values = expected.values.par_iter().zip(&expected.arithmetic_errors);
    if bounded_values.any(|(value, error)| value.is_finite() && !error.is_finite()) {
        return Err(format!("allows any value in {role}"));
    }
    let is_inexact = |value: &f64| value.abs() > LARGEST_EXACT_INTEGER;
    if spec.dtype == DType::I64 && expected.values.iter().any(is_inexact) {
        return Err(format!(
            "has integers from 2^53 up in {role}, which cannot be checked exactly"
        ));
    }
    Ok(expected)
}

fn stray_writes(role: &str, tensor: &Tensor) -> Result<Vec<String>> {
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
    let coordinates = verdict::coordinates(byte * 8 / spec.dtype.bits(), &spec.dims);
    Some(format!("changed its input {}{coordinates:?}", spec.role))
}
