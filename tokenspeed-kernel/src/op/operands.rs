//! The tensors of one problem, by role.

use super::{Args, Scalar, ScalarValue, args::missing, prepared::PreparedWeights};
use crate::{Device, Problem, Result, Tensor, View, ViewMut};

/// The tensors of one problem.
#[derive(Debug)]
pub struct Operands {
    problem: Problem,
    tensors: Vec<(&'static str, Tensor)>,
    /// Values that take the place of those which the op generates.
    pub(super) scalars: Vec<(&'static str, Scalar)>,
    /// The same for generated sizes.
    pub(super) sizes: Vec<(&'static str, usize)>,
    /// What kernels have made of these weights, so that a timed call does not make it again.
    pub(crate) prepared: Vec<PreparedWeights>,
}

impl Operands {
    /// Gathers tensors under their roles.
    pub fn new(problem: Problem, tensors: Vec<(&'static str, Tensor)>) -> Self {
        Self {
            problem,
            tensors,
            scalars: Vec::new(),
            sizes: Vec::new(),
            prepared: Vec::new(),
        }
    }

    /// The problem that they are for.
    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// The tensor of `role`.
    pub fn get(&self, role: &str) -> Result<&Tensor> {
        let entry = self.tensors.iter().find(|(known, _)| *known == role);
        entry.map(|(_, tensor)| tensor).ok_or_else(|| missing(role))
    }

    /// The tensor of `role`, to change. Weights that were prepared from it are prepared again.
    pub fn get_mut(&mut self, role: &str) -> Result<&mut Tensor> {
        self.prepared.retain(|prepared| !prepared.has_role(role));
        self.get_to_restore(role)
    }

    /// The tensor of `role`, to write the values into that it had before. Prepared weights stay.
    pub fn get_to_restore(&mut self, role: &str) -> Result<&mut Tensor> {
        let entry = self.tensors.iter_mut().find(|(known, _)| *known == role);
        entry.map(|(_, tensor)| tensor).ok_or_else(|| missing(role))
    }

    /// Makes every kernel prepare its weights again.
    pub fn forget_prepared(&mut self) {
        self.prepared.clear();
    }

    /// Gives a derived op's scalar another value than the one that the op generates. Calls and the
    /// reference both see it.
    pub fn set_scalar(&mut self, name: &'static str, value: impl ScalarValue) {
        self.scalars.retain(|(known, _)| *known != name);
        self.scalars
            .extend(value.to_scalar().map(|value| (name, value)));
    }

    /// Views of all tensors, for [`Op::bind`](crate::Op::bind).
    pub fn bindings(&mut self) -> Bindings<'_> {
        let mut args = Args::new();
        for (role, tensor) in &mut self.tensors {
            args = args.with_output(role, tensor.view_mut());
        }
        for &(name, value) in &self.scalars {
            args.set_scalar(name, Some(value));
        }
        Bindings::new(&self.problem, args)
    }

    /// A copy in which every tensor is contiguous; `None` if they already are.
    pub(super) fn compacted(&self, device: &Device) -> Result<Option<Self>> {
        if self
            .tensors
            .iter()
            .all(|(_, tensor)| tensor.is_contiguous())
        {
            return Ok(None);
        }
        let mut copy = Self::new(self.problem.clone(), Vec::new());
        copy.scalars.clone_from(&self.scalars);
        copy.sizes.clone_from(&self.sizes);
        for (role, tensor) in &self.tensors {
            let bytes = tensor.to_bytes()?;
            let compact = Tensor::from_bytes(device, tensor.dtype(), &bytes, tensor.dims())?;
            copy.tensors.push((role, compact));
        }
        Ok(Some(copy))
    }
}

/// Hands out each tensor of an [`Operands`] once.
#[derive(Debug)]
pub struct Bindings<'a> {
    problem: &'a Problem,
    pub(super) unbound: Args<'a>,
}

impl<'a> Bindings<'a> {
    pub(crate) fn new(problem: &'a Problem, unbound: Args<'a>) -> Self {
        Self { problem, unbound }
    }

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
        self.unbound.output(role)
    }
}
