//! An op's declaration as data. `#[derive(Op)]` writes it, and all else follows from it.
//!
//! `call` checks and describes a real call. `problem` makes the operands of a generated one. Both
//! first give every size and scalar a value, in [`Values`].
#![allow(
    missing_docs,
    reason = "only the derive names these, through `__private`"
)]

mod call;
mod problem;

pub use problem::Inputs;

use super::{Args, Fill, Key, Scalar, ScalarValue, scalar};
use crate::{DType, Device, Error, Result};

/// Kernels index each dimension with 32-bit integers, and round it up to a tile.
pub const MAX_SIZE: usize = (1 << 31) - (1 << 16);

/// The option of a call in which some operand has gaps.
pub const STRIDED: Key = Key::flag("strided");
/// Generated gaps then break the alignment of rows.
pub const ODD_PITCH: Key = Key::flag("odd_pitch").of_inputs();

/// An expression of the declaration.
pub type Formula<T> = fn(&Values<'_>) -> Result<T>;

#[derive(Debug)]
pub struct Schema {
    pub dtypes: &'static [DType],
    pub sizes: &'static [SizeDecl],
    /// The first gives the problem's dtype.
    pub operands: &'static [OperandDecl],
    pub scalars: &'static [ScalarDecl],
    pub check: Formula<()>,
    /// Checks erased arguments, by way of the op's own type.
    pub check_args: for<'a> fn(Args<'a>) -> Result<Args<'a>>,
    /// Checks them, and calls the op's function.
    pub run: fn(&Device, Args<'_>) -> Result<()>,
}

#[derive(Debug)]
pub struct SizeDecl {
    pub name: &'static str,
    /// A call in which it is zero does nothing.
    pub may_be_zero: bool,
    /// For a size that shapes leave out: its value in a generated problem.
    pub generated: Option<Formula<usize>>,
}

#[derive(Debug)]
pub struct OperandDecl {
    pub role: &'static str,
    pub usage: Usage,
    pub presence: Presence,
    pub dtype: OperandDType,
    pub dims: OperandDims,
    /// Whether further leading dimensions are folded into the first.
    pub folds: bool,
    pub may_be_strided: bool,
    /// The option under which its last two dimensions are swapped in memory.
    pub transposed_key: Option<&'static str>,
    pub is_weight: bool,
    pub fill: Option<Formula<Fill>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Usage {
    Input,
    Output,
    InPlace,
}

#[derive(Debug)]
pub enum Presence {
    Always,
    /// The option that says whether it is there.
    Optional(&'static str),
    /// The condition's text, and its value.
    When(&'static str, Formula<bool>),
}

#[derive(Debug)]
pub enum OperandDType {
    OfProblem,
    Computed(Formula<DType>),
    /// The option that says which it is. The first is the default.
    OneOf(&'static str, &'static [DType]),
}

#[derive(Debug)]
pub enum OperandDims {
    /// The text of the list, for messages, and its entries.
    Listed(&'static str, &'static [Dim]),
    /// For an operand whose rank varies.
    Computed(Formula<crate::tensor::strides::Dims>),
}

#[derive(Debug)]
pub enum Dim {
    /// The size of this index, plus a constant. A call's first such dimension gives it its value.
    Size {
        index: usize,
        plus: usize,
    },
    Computed(Formula<usize>),
}

#[derive(Debug)]
pub struct ScalarDecl {
    pub name: &'static str,
    pub kind: ScalarKind,
    /// Whether its type has this value.
    pub accepts: fn(Option<Scalar>) -> bool,
    /// Its value in a generated problem; for an option, when that is on.
    pub generated: Option<Formula<Option<Scalar>>>,
}

#[derive(Debug)]
pub enum ScalarKind {
    /// Shapes leave it out.
    Plain,
    /// The caller states the size of this index.
    Size(usize),
    /// Shapes have the key unless the value is what `off` gives.
    Option {
        key: Key,
        off: fn() -> Option<Scalar>,
    },
}

/// The dtype, sizes and scalars of one call, in the order of their declarations.
#[derive(Debug)]
pub struct Values<'a> {
    pub dtype: DType,
    /// `None` for a size that only an absent operand has.
    sizes: &'a [Option<usize>],
    scalars: &'a [Option<Scalar>],
}

impl Values<'_> {
    #[inline]
    pub fn size(&self, index: usize) -> usize {
        self.sizes[index].unwrap_or(0)
    }

    #[inline]
    pub fn scalar<T: ScalarValue>(&self, name: &str, index: usize) -> Result<T> {
        scalar::typed(name, self.scalars.get(index).copied().flatten())
    }
}

impl Schema {
    /// The dtype of an operand that follows from the problem's and from a call's scalars, if it does.
    pub fn computed_dtype(&self, role: &str, dtype: DType, args: &Args<'_>) -> Option<DType> {
        let OperandDType::Computed(formula) = self.operand(role)?.dtype else {
            return None;
        };
        let value = |scalar: &ScalarDecl| match scalar.kind {
            ScalarKind::Option { off, .. } => args.erased_scalar(scalar.name).or_else(off),
            _ => args.erased_scalar(scalar.name),
        };
        let values = Values {
            dtype,
            sizes: &vec![None; self.sizes.len()],
            scalars: &Vec::from_iter(self.scalars.iter().map(value)),
        };
        formula(&values).ok()
    }

    pub(super) fn operand(&self, role: &str) -> Option<&'static OperandDecl> {
        self.operands.iter().find(|operand| operand.role == role)
    }
}

impl OperandDecl {
    fn expected_dims(&self, values: &Values<'_>) -> Result<crate::tensor::strides::Dims> {
        let listed = match self.dims {
            OperandDims::Listed(_, listed) => listed,
            OperandDims::Computed(dims) => return dims(values),
        };
        listed.iter().map(|dim| dim.size(values)).collect()
    }
}

impl Dim {
    #[inline]
    fn size(&self, values: &Values<'_>) -> Result<usize> {
        match *self {
            Self::Size { index, plus } => Ok(values.size(index) + plus),
            Self::Computed(size) => size(values),
        }
    }
}

fn check_range(name: &str, size: usize) -> Result<usize> {
    match size {
        1..=MAX_SIZE => Ok(size),
        0 => Err(Error::invalid(format!(
            "{name} must be a positive integer, not 0"
        ))),
        _ => Err(Error::invalid(format!(
            "{name}={size} is above the limit of {MAX_SIZE}"
        ))),
    }
}
