//! What the outputs of a call on some operands should be.

use rayon::prelude::*;
use tokenspeed_kernel::{
    __private::with_judges, DType, Device, Expected, OpTable, OperandSpec, Operands, Tolerance,
    scope,
};

use super::{Verdict, comparison::compare};
use crate::{Error, Result};

/// References are `f64`, which tells no larger integer from its neighbour.
const LARGEST_EXACT_INTEGER: f64 = ((1u64 << f64::MANTISSA_DIGITS) - 1) as f64;

/// The bytes of each output, in the order of the op's operands.
pub type Outputs = Vec<Vec<u8>>;

pub struct Reference {
    op: OpTable,
    /// The outputs, in the order of `expected`.
    specs: Vec<OperandSpec>,
    expected: Vec<Expected>,
}

impl Reference {
    /// `operands` must be as they are before a call.
    pub fn of(
        op: &OpTable,
        device: &Device,
        specs: &[OperandSpec],
        operands: &Operands,
    ) -> Result<Self> {
        let _scope = scope("bench.reference");
        let complain = |what| Error::failure(format!("the reference of {} {what}", op.name()));
        let given = op.reference(device, operands);
        let mut given = given.map_err(|error| complain(format!("failed: {error}")))?;

        let specs = Vec::from_iter(specs.iter().filter(|spec| spec.is_output).cloned());
        if specs.is_empty() {
            return Err(complain("has no output to check".into()));
        }
        let mut expected = Vec::new();
        for spec in &specs {
            expected.push(take_expected(&mut given, spec).map_err(complain)?);
        }
        Ok(Self {
            op: *op,
            specs,
            expected,
        })
    }

    /// Compares every element.
    pub fn judge(&mut self, outputs: &Outputs, tolerance: Tolerance) -> Result<Verdict> {
        let typed_outputs = self.specs.iter().zip(outputs);
        let actual = Vec::from_iter(typed_outputs.map(|(spec, bytes)| (spec.dtype, &bytes[..])));
        let compare_all = |expected: &[Expected]| {
            let each = self.specs.iter().zip(outputs).zip(expected);
            let verdicts = each.map(|((spec, bytes), it)| compare(spec, bytes, it, tolerance));
            verdicts.fold(Verdict::default(), Verdict::merge)
        };
        let judged = with_judges(&mut self.expected, &actual, compare_all);
        let (verdict, faults) = judged.map_err(|error| {
            Error::failure(format!("the judge of {} failed: {error}", self.op.name()))
        })?;
        Ok(Verdict {
            faults,
            tolerance,
            ..verdict
        })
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
            && [0, len].contains(&expected.intermediate_errors.len())
    };
    let index = given.iter().position(fits);
    let index = index.ok_or_else(|| format!("must give {len} values and errors for {role}"))?;
    let expected = given.swap_remove(index);

    for errors in [&expected.arithmetic_errors, &expected.intermediate_errors] {
        let bounded_values = expected.values.par_iter().zip(errors);
        if bounded_values.any(|(value, error)| value.is_finite() && !error.is_finite()) {
            return Err(format!("allows any value in {role}"));
        }
    }
    let is_inexact = |value: &f64| value.abs() > LARGEST_EXACT_INTEGER;
    if spec.dtype == DType::I64 && expected.values.iter().any(is_inexact) {
        return Err(format!(
            "has integers from 2^53 up in {role}, which cannot be checked exactly"
        ));
    }
    Ok(expected)
}
