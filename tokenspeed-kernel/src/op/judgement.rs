//! An op's own judgement of one call's outputs.

use super::Expected;
use crate::{DType, Error, Result};

/// The outputs of one call beside the reference, for [`Expected::judged_by`]. An index counts an
/// output's elements in row-major order. Changes hold for this call alone.
pub struct Judgement<'a> {
    expected: &'a mut [Expected],
    /// In the order of `expected`.
    actual: &'a [(DType, &'a [u8])],
    replaced: Vec<Replaced>,
    faults: Vec<String>,
}

/// What the reference had for one element.
struct Replaced {
    output: usize,
    index: usize,
    value: f64,
    error: f32,
}

impl Judgement<'_> {
    /// What the kernel wrote. An element that it left out is NaN, or in an integer dtype any value.
    pub fn actual(&self, role: &str, index: usize) -> Result<f64> {
        let (dtype, bytes) = self.actual[self.output_of(role, index)?];
        Ok(dtype.decode_at(bytes, index))
    }

    /// Takes what the kernel wrote there for right.
    pub fn accept(&mut self, role: &str, index: usize) -> Result<()> {
        self.expect(role, index, self.actual(role, index)?, 0.0)
    }

    /// Compares an element with another value than the reference's, as follows from a choice that
    /// the kernel made. `error` is as in [`Expected::arithmetic_errors`].
    pub fn expect(&mut self, role: &str, index: usize, value: f64, error: f32) -> Result<()> {
        if !error.is_finite() {
            return Err(Error::invalid(format!("it allows any value in {role}")));
        }
        let output = self.output_of(role, index)?;
        let expected = &mut self.expected[output];
        self.replaced.push(Replaced {
            output,
            index,
            value: std::mem::replace(&mut expected.values[index], value),
            error: std::mem::replace(&mut expected.arithmetic_errors[index], error),
        });
        Ok(())
    }

    /// Fails the call with a finding, such as an index that occurs twice.
    pub fn reject(&mut self, finding: impl Into<String>) {
        self.faults.push(finding.into());
    }

    fn output_of(&self, role: &str, index: usize) -> Result<usize> {
        let has_it = |expected: &Expected| expected.role == role && index < expected.values.len();
        let output = self.expected.iter().position(has_it);
        output.ok_or_else(|| Error::invalid(format!("no output {role:?} has an element {index}")))
    }
}

impl Drop for Judgement<'_> {
    fn drop(&mut self) {
        for old in self.replaced.drain(..).rev() {
            let expected = &mut self.expected[old.output];
            expected.values[old.index] = old.value;
            expected.arithmetic_errors[old.index] = old.error;
        }
    }
}

/// Runs the outputs' judges, and then `compare` on what they expect. Also returns their findings.
pub fn with_judges<T>(
    expected: &mut [Expected],
    actual: &[(DType, &[u8])],
    compare: impl FnOnce(&[Expected]) -> T,
) -> Result<(T, Vec<String>)> {
    let judges = expected.iter().filter_map(|output| output.judge.clone());
    let judges: Vec<_> = judges.collect();
    let mut judgement = Judgement {
        expected,
        actual,
        replaced: Vec::new(),
        faults: Vec::new(),
    };
    for judge in judges {
        judge.0(&mut judgement)?;
    }
    let faults = std::mem::take(&mut judgement.faults);
    Ok((compare(judgement.expected), faults))
}
