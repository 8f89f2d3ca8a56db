//! Ops that are declared while the program runs.

use std::{fmt::Debug, panic::RefUnwindSafe};

use super::{Expected, Key, OperandSpec, Operands, Purpose};
use crate::{DType, Problem, Result, Shape};

/// What [`OpTable::at_run_time`](crate::OpTable::at_run_time) makes a table of. Like an op that
/// implements [`Op`](crate::Op) by hand, it has no erased form, so only the bench calls its kernels.
#[derive(Debug)]
pub struct RunTimeOp {
    /// Such as `gemm`.
    pub family: &'static str,
    /// Such as `mm`.
    pub mode: &'static str,
    /// The keys of a problem's shape.
    pub keys: &'static [Key],
    /// The dtypes that a problem may have.
    pub dtypes: &'static [DType],
    /// The names of its operands.
    pub roles: &'static [&'static str],
    /// The roles that a kernel's `prepare` is given.
    pub weights: &'static [&'static str],
    /// What depends on a problem.
    pub functions: &'static dyn OpFunctions,
}

/// The functions of [`Op`](crate::Op), for an op that is no type.
pub trait OpFunctions: Debug + Send + Sync + RefUnwindSafe {
    /// [`Op::operands`](crate::Op::operands).
    fn operands(&self, problem: &Problem) -> Result<Vec<OperandSpec>>;

    /// [`Op::reference`](crate::Op::reference).
    fn reference(&self, operands: &Operands) -> Result<Vec<Expected>>;

    /// [`Op::flops`](crate::Op::flops).
    fn flops(&self, problem: &Problem) -> Result<f64>;

    /// [`Op::shapes`](crate::Op::shapes).
    fn shapes(&self, purpose: Purpose) -> Vec<Shape>;
}
