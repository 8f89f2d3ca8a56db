//! What one call of a kernel is: its dtype, shape and cost.

use serde::{Deserialize, Serialize};

use crate::{DType, Result, Shape};

/// One instance of an op: enough to make its operands.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Problem {
    /// The dtype of the op's main input.
    pub dtype: DType,
    /// Its sizes, and the options that are not at their defaults.
    pub shape: Shape,
}

impl Problem {
    /// The problem of this dtype and shape.
    #[inline]
    pub fn new(dtype: DType, shape: Shape) -> Self {
        Self { dtype, shape }
    }
}

/// The work that a problem needs at least.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cost {
    /// Floating-point operations; a multiply-add is two.
    pub flops: f64,
    /// Bytes read and written, each operand once at its real size.
    pub bytes: f64,
}

impl Cost {
    /// This many operations and bytes.
    pub fn new(flops: f64, bytes: f64) -> Self {
        Self { flops, bytes }
    }
}

/// How an op works out a problem's cost.
pub type CostFn = fn(&Problem) -> Result<Cost>;

/// What all calls of one kernel have in common.
#[derive(Debug)]
pub struct Site {
    pub(crate) family: &'static str,
    pub(crate) mode: &'static str,
    pub(crate) name: &'static str,
    pub(crate) cost: Option<CostFn>,
}

impl Site {
    /// The site of the kernel `name`, which may be empty.
    pub const fn new(
        family: &'static str,
        mode: &'static str,
        name: &'static str,
        cost: Option<CostFn>,
    ) -> Self {
        Self {
            family,
            mode,
            name,
            cost,
        }
    }

    /// `family.mode[name]`, or `family.mode`.
    pub(crate) fn scope_name(&self) -> String {
        let Self {
            family, mode, name, ..
        } = self;
        if name.is_empty() {
            format!("{family}.{mode}")
        } else {
            format!("{family}.{mode}[{name}]")
        }
    }
}

/// What differs between calls of one kernel.
#[derive(Clone, Debug, Default)]
pub struct Call {
    /// Unknown for a function that neither takes an op nor states it.
    pub dtype: Option<DType>,
    /// Its sizes and options.
    pub shape: Shape,
    /// Whether an op gave the dtype and shape.
    pub is_op: bool,
}
