//! Checking a call whose offsets pass 2³¹. Its problem is many copies of a small one, so a sample
//! of the copies can be compared with the small one's reference.

use std::collections::BTreeSet;

use tokenspeed_kernel::{
    __private::{Repeated, RepeatedOperand},
    DType, Error as KernelError, Operands, Problem, Repetition, Tensor, Tolerance,
};

use super::{Verdict, Workbench, reference::Outputs, workbench::stray_writes};
use crate::{Error, Result, gpu};

/// A little past the last offset that an `int` holds.
const LARGE_LEN: usize = (1 << 31) + (1 << 26);
/// The rest is left for the kernel's scratch memory, and for others.
const SHARE_OF_MEMORY: f64 = 0.6;
const SAMPLED_COPIES: usize = 64;
/// Large writes reach the speed of the bus.
const BYTES_PER_WRITE: usize = 16 << 20;
/// What a problem may be multiplied by, so that its copies fit side by side.
const UNIT_FACTORS: [usize; 3] = [1, 3, 24];
/// Enough copies to show a dimension that is rounded up, and so does not grow by whole copies.
const TRIAL_COPIES: usize = 256;

/// The operands of a large problem.
pub struct LargeWorkbench {
    /// One copy.
    unit: Workbench,
    repeated: Repeated,
    operands: Operands,
}

impl LargeWorkbench {
    /// `Err(Unsupported)` or `Err(OutOfMemory)` of the kernel crate if this cannot be checked here.
    pub fn new(small: &Workbench, way: &Repetition) -> Result<Self> {
        let unit = small.for_problem(unit_problem(small, way)?)?;
        let repeated = enough_copies(&unit, way)?;
        let mut tensors = Vec::new();
        for RepeatedOperand { spec, .. } in &repeated.operands {
            let tensor = Tensor::guarded(&unit.device, spec.dtype, &spec.dims, unit.guard_bytes)?;
            tensors.push((spec.role, tensor));
        }
        Ok(Self {
            operands: Operands::new(repeated.problem.clone(), tensors),
            unit,
            repeated,
        })
    }

    pub fn operands(&mut self) -> &mut Operands {
        &mut self.operands
    }

    pub fn problem(&self) -> &Problem {
        &self.repeated.problem
    }

    /// Writes the inputs and poisons the outputs.
    pub fn prepare_check(&mut self) -> Result<()> {
        self.unit.prepare_check()?;
        for (operand, unit_bytes) in self.repeated.operands.iter().zip(&self.unit.initial) {
            let tensor = self.operands.get_mut(operand.spec.role)?;
            tensor.restore_guards()?;
            match operand.axis {
                _ if operand.spec.fill.is_poison() => {
                    tensor.fill_bytes(self.unit.poison_of(operand.spec.dtype))?;
                }
                None => tensor.write_bytes(unit_bytes)?,
                Some(axis) => write_copies(tensor, operand, axis, unit_bytes)?,
            }
        }
        gpu::wait_for_all(&self.unit.device)
    }

    /// The verdict of the first sampled copy that is wrong, or else of the last.
    pub fn judge(&mut self, tolerance: Tolerance) -> Result<Verdict> {
        gpu::wait_for_all(&self.unit.device)?;
        let copies = self.repeated.copies;
        let evenly = (0..=SAMPLED_COPIES).map(|step| (copies - 1) * step / SAMPLED_COPIES);
        let mut verdict = Verdict::default();
        for copy in BTreeSet::from_iter(evenly) {
            let outputs = self.outputs_of_copy(copy)?;
            verdict = self.unit.reference()?.judge(&outputs, tolerance)?;
            verdict.check = format!(
                "a call in the regime large: copy {} of {copies} in {}",
                copy + 1,
                self.problem().shape
            );
            if !verdict.passed() {
                break;
            }
        }
        for RepeatedOperand { spec, .. } in &self.repeated.operands {
            let tensor = self.operands.get(spec.role)?;
            verdict.faults.extend(stray_writes(spec.role, tensor)?);
        }
        Ok(verdict)
    }

    fn outputs_of_copy(&self, copy: usize) -> Result<Outputs> {
        let mut outputs = Outputs::new();
        for operand in self.repeated.operands.iter().filter(|it| it.spec.is_output) {
            let tensor = self.operands.get(operand.spec.role)?;
            let Some(axis) = operand.axis else {
                outputs.push(tensor.to_bytes()?);
                continue;
            };
            let runs = Runs::of(operand, axis);
            let mut bytes = vec![0; runs.count * runs.copy_bytes];
            for (run, part) in bytes.chunks_exact_mut(runs.copy_bytes).enumerate() {
                tensor.read_bytes(run * runs.bytes + copy * runs.copy_bytes, part)?;
            }
            outputs.push(bytes);
        }
        Ok(outputs)
    }
}

/// An operand as one run of copies for each index of the dimensions before their axis.
struct Runs {
    count: usize,
    bytes: usize,
    /// What one copy takes of a run.
    copy_bytes: usize,
}

impl Runs {
    fn of(operand: &RepeatedOperand, axis: usize) -> Self {
        let RepeatedOperand { spec, period, .. } = operand;
        let inner: usize = spec.dims[axis + 1..].iter().product();
        Self {
            count: spec.dims[..axis].iter().product(),
            bytes: spec.dtype.bytes_of(spec.dims[axis] * inner),
            copy_bytes: spec.dtype.bytes_of(period * inner),
        }
    }
}

fn write_copies(
    tensor: &mut Tensor,
    operand: &RepeatedOperand,
    axis: usize,
    unit: &[u8],
) -> Result<()> {
    let runs = Runs::of(operand, axis);
    let copies_per_write = BYTES_PER_WRITE.min(runs.bytes).div_ceil(runs.copy_bytes);
    for (run, unit_run) in unit.chunks_exact(unit.len() / runs.count).enumerate() {
        let copy = &unit_run[..runs.copy_bytes];
        let mut bytes = copy.repeat(copies_per_write);
        for start in (0..runs.bytes).step_by(bytes.len()) {
            if operand.index_step > 0 {
                advance_indices(&mut bytes, copy, operand, start / runs.copy_bytes);
            }
            let len = bytes.len().min(runs.bytes - start);
            tensor.write_bytes_at(run * runs.bytes + start, &bytes[..len])?;
        }
    }
    Ok(())
}

/// Fills `bytes` with the indices of the copies from number `first` on.
fn advance_indices(bytes: &mut [u8], copy: &[u8], operand: &RepeatedOperand, first: usize) {
    let dtype = operand.spec.dtype;
    let is_none = |index: f64| index < 0.0 || (dtype == DType::U32 && index == f64::from(u32::MAX));
    for (number, later_copy) in (first..).zip(bytes.chunks_exact_mut(copy.len())) {
        for at in 0..copy.len() / dtype.size() {
            let index = dtype.decode_at(copy, at);
            if !is_none(index) {
                dtype.encode_at(index + (number * operand.index_step) as f64, later_copy, at);
            }
        }
    }
}

/// The elements of one copy of each operand that is repeated.
fn copy_lens(problem: &Repeated) -> Vec<usize> {
    let repeated = problem.operands.iter().filter(|it| it.axis.is_some());
    let len = |it: &RepeatedOperand| it.spec.dims.iter().product::<usize>() / problem.copies;
    repeated.map(len).collect()
}

/// If a copy's length is a power of two, an offset that wraps around finds the same values.
fn shows_wrapped_offsets(problem: &Repeated) -> bool {
    let largest = copy_lens(problem).into_iter().max();
    largest.is_some_and(|len| !len.is_power_of_two())
}

/// The small problem, or a few copies of it with values of their own.
fn unit_problem(small: &Workbench, way: &Repetition) -> Result<Problem> {
    let mut refusal = KernelError::unsupported("the op repeats no operand");
    for factor in UNIT_FACTORS {
        let unit = way.multiply(small.operands.problem(), factor)?;
        match Repeated::of(&small.op, &unit, way, TRIAL_COPIES) {
            Ok(trial) if shows_wrapped_offsets(&trial) => return Ok(unit),
            Ok(_) => {}
            Err(error) => refusal = KernelError::unsupported(error.to_string()),
        }
    }
    Err(refusal.into())
}

/// Enough for the largest operand, and where memory allows for those of half its size.
fn enough_copies(unit: &Workbench, way: &Repetition) -> Result<Repeated> {
    let repeat = |copies| {
        let repeated = Repeated::of(&unit.op, unit.operands.problem(), way, copies);
        repeated.map_err(|error| KernelError::unsupported(error.to_string()))
    };
    let lens = copy_lens(&repeat(2)?);
    let largest = lens.iter().copied().max().unwrap_or(1);
    let smallest_of_large = lens.iter().copied().filter(|len| 2 * len >= largest).min();

    let device = unit.device.info();
    let mut bytes = 0;
    for len in smallest_of_large.into_iter().chain([largest]) {
        let repeated = repeat(LARGE_LEN.div_ceil(len))?;
        let operand_bytes = repeated.operands.iter().map(|it| it.spec.byte_len());
        bytes = operand_bytes.sum::<tokenspeed_kernel::Result<usize>>()?;
        if bytes as f64 <= SHARE_OF_MEMORY * device.memory_bytes as f64 {
            return Ok(repeated);
        }
    }
    let gib = bytes as f64 / f64::from(1 << 30);
    let cause = format!("its {gib:.1} GiB are too much for {}", device.id);
    Err(Error::Kernel(KernelError::unsupported(cause)))
}
