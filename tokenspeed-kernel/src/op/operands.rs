//! The tensors of one problem, by role.

use crate::{DType, Error, Problem, Result, Tensor, View, ViewMut, tensor::byte_len};

/// What an operand holds before a call.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Fill {
    /// Draws from the standard normal distribution.
    Normal,
    /// Draws that are uniform from the first value up to the second. Integers are rounded down.
    Uniform(f64, f64),
    /// Poison, which the kernel must overwrite.
    Poison,
    /// What this function makes of normal draws, such as a page table.
    Custom(fn(&Problem, &mut [f64]) -> Result<()>),
}

impl Fill {
    /// Whether this is [`Fill::Poison`].
    pub fn is_poison(&self) -> bool {
        matches!(self, Self::Poison)
    }
}

/// One tensor that a problem needs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OperandSpec {
    /// Its name within the op, such as `a`.
    pub role: &'static str,
    /// How it is stored.
    pub dtype: DType,
    /// Its dimensions.
    pub dims: Vec<usize>,
    /// Its values before a call.
    pub fill: Fill,
    /// Whether the kernel writes it.
    pub is_output: bool,
}

impl OperandSpec {
    /// A tensor that the kernel reads, of normal draws.
    pub fn input(role: &'static str, dtype: DType, dims: &[usize]) -> Self {
        Self {
            role,
            dtype,
            dims: dims.into(),
            fill: Fill::Normal,
            is_output: false,
        }
    }

    /// A tensor that the kernel must write in full.
    pub fn output(role: &'static str, dtype: DType, dims: &[usize]) -> Self {
        Self {
            fill: Fill::Poison,
            is_output: true,
            ..Self::input(role, dtype, dims)
        }
    }

    /// The same tensor with other values. An output with values is updated in place.
    #[must_use]
    pub fn filled(self, fill: Fill) -> Self {
        Self { fill, ..self }
    }

    /// Its size, or an error that names it if that overflows.
    pub fn byte_len(&self) -> Result<usize> {
        byte_len(self.dtype, &self.dims)
            .map_err(|error| Error::invalid(format!("{}: {error}", self.role)))
    }
}

/// The tensors of one problem.
#[derive(Debug)]
pub struct Operands {
    problem: Problem,
    tensors: Vec<(&'static str, Tensor)>,
}

impl Operands {
    /// Gathers tensors under their roles.
    pub fn new(problem: Problem, tensors: Vec<(&'static str, Tensor)>) -> Self {
        Self { problem, tensors }
    }

    /// The problem that they are for.
    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// The tensor of `role`.
    pub fn get(&self, role: &str) -> Result<&Tensor> {
        self.tensors
            .iter()
            .find(|(known, _)| *known == role)
            .map(|(_, tensor)| tensor)
            .ok_or_else(|| missing(role))
    }

    /// The tensor of `role`, to change.
    pub fn get_mut(&mut self, role: &str) -> Result<&mut Tensor> {
        self.tensors
            .iter_mut()
            .find(|(known, _)| *known == role)
            .map(|(_, tensor)| tensor)
            .ok_or_else(|| missing(role))
    }

    /// Views of all tensors, for [`Op::bind`](crate::Op::bind).
    pub fn bindings(&mut self) -> Bindings<'_> {
        Bindings {
            problem: &self.problem,
            unbound: self
                .tensors
                .iter_mut()
                .map(|(role, tensor)| (*role, tensor))
                .collect(),
        }
    }
}

/// Hands out each tensor of an [`Operands`] once.
#[derive(Debug)]
pub struct Bindings<'a> {
    problem: &'a Problem,
    unbound: smallvec::SmallVec<[(&'static str, &'a mut Tensor); 8]>,
}

impl<'a> Bindings<'a> {
    /// The problem that the tensors are for.
    pub fn problem(&self) -> &'a Problem {
        self.problem
    }

    /// Takes the tensor of `role` for reading.
    pub fn input(&mut self, role: &str) -> Result<View<'a>> {
        self.output(role).map(ViewMut::into_view)
    }

    /// Takes the tensor of `role` for writing.
    pub fn output(&mut self, role: &str) -> Result<ViewMut<'a>> {
        let index = self
            .unbound
            .iter()
            .position(|(known, _)| *known == role)
            .ok_or_else(|| missing(role))?;
        Ok(self.unbound.swap_remove(index).1.view_mut())
    }
}

fn missing(role: &str) -> Error {
    Error::invalid(format!("there is no operand {role:?}"))
}
