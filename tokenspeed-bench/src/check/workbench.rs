//! The operands of one problem, and everything needed to check a call on them.

use rayon::prelude::*;
use tokenspeed_kernel::{Device, Expected, OpTable, OperandSpec, Operands, Problem, Tensor, scope};

use super::{
    values::generate,
    verdict::{self, Verdict},
};
use crate::{Error, Result, gpu};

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
        let tensors = specs.iter().map(|spec| {
            Ok((
                spec.role,
                Tensor::guarded(device, spec.dtype, &spec.dims, guard_bytes)?,
            ))
        });
        let operands = Operands::new(problem, tensors.collect::<Result<_>>()?);
        let mut workbench = Self {
            device: device.clone(),
            op: *op,
            specs,
            operands,
            initial: Vec::new(),
            expected: None,
            copy: Vec::new(),
            seed,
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

    /// Puts other values at the same addresses.
    pub fn refill(&mut self, seed: u64) -> Result<()> {
        self.initial.clear();
        (self.seed, self.expected, self.is_suspect) = (seed, None, true);
        for (operand, spec) in (0..).zip(&self.specs) {
            self.initial
                .push(generate(spec, self.operands.problem(), seed, operand)?);
        }
        self.reset()
    }

    /// Restores inputs and guard bands, poisons the outputs, and waits until that is done.
    pub fn reset(&mut self) -> Result<()> {
        let _scope = scope("bench.inputs");
        for (spec, initial) in self
            .specs
            .iter()
            .zip(&self.initial)
            .filter(|(spec, _)| spec.is_output || self.is_suspect)
        {
            let tensor = self.operands.get_mut(spec.role)?;
            tensor.restore_guards()?;
            if spec.fill.is_poison() {
                tensor.fill_bytes(Tensor::POISON)
            } else {
                tensor.write_bytes(initial)
            }?;
        }
        self.is_suspect = false;
        gpu::wait_for_all(&self.device)
    }

    /// Whether the outputs are as [`reset`](Self::reset) left them.
    pub fn outputs_are_untouched(&self) -> Result<bool> {
        for (spec, initial) in self
            .specs
            .iter()
            .zip(&self.initial)
            .filter(|(spec, _)| spec.is_output)
        {
            let bytes = self.operands.get(spec.role)?.to_bytes()?;
            if bytes != *initial
                && (!spec.fill.is_poison() || bytes.iter().any(|&byte| byte != Tensor::POISON))
            {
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
        let mut given = self
            .op
            .reference(&self.device, &self.operands)
            .map_err(|error| complain(format!("failed: {error}")))?;
        let for_output = |spec: &OperandSpec| {
            let len: usize = spec.dims.iter().product();
            let fits = |expected: &Expected| {
                expected.role == spec.role
                    && [expected.values.len(), expected.arithmetic_errors.len()] == [len; 2]
            };
            let expected = given
                .iter()
                .position(fits)
                .map(|index| given.swap_remove(index));
            let expected = expected.ok_or_else(|| {
                complain(format!(
                    "must give {len} values and errors for {}",
                    spec.role
                ))
            })?;
            match expected
                .values
                .par_iter()
                .zip(&expected.arithmetic_errors)
                .any(|(value, error)| value.is_finite() && !error.is_finite())
            {
                true => Err(complain(format!("allows any value in {}", spec.role))),
                false => Ok(expected),
            }
        };
        let expected = self
            .specs
            .iter()
            .filter(|spec| spec.is_output)
            .map(for_output)
            .collect::<Result<Vec<_>>>()?;
        self.expected = Some(
            Some(expected)
                .filter(|expected| !expected.is_empty())
                .ok_or_else(|| complain("has no output to check".into()))?,
        );
        Ok(())
    }

    /// Makes one call on poisoned outputs. Checks every element, the guard bands, and that the
    /// inputs are unchanged.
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
        self.reset()
    }

    /// The part of [`check`](Self::check) that comes after the call.
    pub fn judge(&mut self) -> Result<Verdict> {
        if self.expected.is_none() {
            return Err(Error::failure(
                "there is no reference to judge by: call `prepare_check` first",
            ));
        }
        gpu::wait_for_all(&self.device)?;
        let (_scope, mut verdict) = (
            scope("bench.verify"),
            Verdict {
                seed: self.seed,
                ..Verdict::default()
            },
        );
        for (spec, initial) in self.specs.iter().zip(&self.initial) {
            let (tensor, role) = (self.operands.get(spec.role)?, spec.role);
            verdict.faults.extend(tensor.damaged_guard()?.map(|offset| {
                match usize::try_from(offset) {
                    Ok(offset) => format!(
                        "wrote past the end of {role}, {} bytes beyond it",
                        offset - tensor.byte_len()
                    ),
                    Err(_) => format!("wrote {} bytes before the start of {role}", -offset),
                }
            }));
            self.copy.resize(self.copy.len().max(tensor.byte_len()), 0);
            let bytes = &mut self.copy[..tensor.byte_len()];
            tensor.read_bytes(0, bytes)?;
            if let Some(expected) = self
                .expected
                .iter()
                .flatten()
                .find(|expected| expected.role == role)
            {
                verdict = verdict.merge(verdict::compare(spec, bytes, expected));
            } else if bytes
                .par_chunks(1 << 20)
                .zip(initial.par_chunks(1 << 20))
                .any(|(now, before)| now != before)
            {
                let first = bytes
                    .iter()
                    .zip(initial)
                    .position(|(now, before)| now != before)
                    .unwrap_or(0)
                    / spec.dtype.size();
                verdict.faults.push(format!(
                    "changed its input {role}{:?}",
                    verdict::coordinates(first, &spec.dims)
                ));
            }
        }
        self.is_suspect = !verdict.faults.is_empty();
        Ok(verdict)
    }
}
