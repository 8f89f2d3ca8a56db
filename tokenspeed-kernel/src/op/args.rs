//! One call with its op's type erased.

use super::{Op, Scalar, ScalarValue, scalar};
use crate::{Error, Layout, Problem, Result, View, ViewMut};

/// One call of any op: views by role, and scalars by name.
///
/// A kernel that is [registered at run time](crate::KernelBuilder) gets its call in this form.
/// A caller that does not know the op's type makes one for [`selection::run_args`](crate::selection::run_args).
///
/// ```
/// use tokenspeed_kernel::{Args, Device, View, ViewMut, registry, selection};
/// let mut out = [0.0f32];
/// let args = Args::new()
///     .with_input("a", View::from_slice(&[1.0f32, 2.0], &[1, 2])?)
///     .with_input("b", View::from_slice(&[3.0f32, 4.0], &[1, 2])?)
///     .with_output("out", ViewMut::from_slice(&mut out, &[1, 1])?)
///     .with_scalar("alpha", 2.0);
/// selection::run_args(registry()?.op("gemm.mm")?, &Device::cpu(), args)?;
/// assert_eq!(out, [22.0]);
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct Args<'a> {
    inputs: Vec<(&'static str, View<'a>)>,
    outputs: Vec<(&'static str, ViewMut<'a>)>,
    scalars: Vec<(&'static str, Scalar)>,
    /// Known once the call has been checked.
    problem: Option<Problem>,
}

impl<'a> Args<'a> {
    /// A call with no arguments yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The call with `view` as the input `role`, in place of an earlier one.
    #[must_use]
    pub fn with_input(mut self, role: &'static str, view: View<'a>) -> Self {
        self.forget(role);
        self.inputs.push((role, view));
        self
    }

    /// The call with `view` as the output `role`, in place of an earlier one.
    #[must_use]
    pub fn with_output(mut self, role: &'static str, view: ViewMut<'a>) -> Self {
        self.forget(role);
        self.outputs.push((role, view));
        self
    }

    /// The call with the scalar `name`, in place of an earlier value.
    #[must_use]
    pub fn with_scalar(mut self, name: &'static str, value: impl ScalarValue) -> Self {
        self.set_scalar(name, value.to_scalar());
        self
    }

    /// The input `role`.
    pub fn input(&self, role: &str) -> Result<View<'a>> {
        match find(&self.inputs, role) {
            Some(view) => Ok(view.clone()),
            None if self.layout(role).is_some() => {
                Err(Error::invalid(format!("{role} is an output, not an input")))
            }
            None => Err(missing(role)),
        }
    }

    /// Takes the output `role` out of the call.
    pub fn output(&mut self, role: &str) -> Result<ViewMut<'a>> {
        match self.outputs.iter().position(|(known, _)| *known == role) {
            Some(index) => Ok(self.outputs.remove(index).1),
            None if self.layout(role).is_some() => {
                Err(Error::invalid(format!("{role} is an input, not an output")))
            }
            None => Err(missing(role)),
        }
    }

    /// The layout of `role`, if the call has that operand.
    pub fn layout(&self, role: &str) -> Option<&Layout> {
        let mut layouts = self.layouts();
        layouts
            .find(|(known, _)| *known == role)
            .map(|(_, layout)| layout)
    }

    /// The role and layout of each input, then of each output.
    pub fn layouts(&self) -> impl Iterator<Item = (&'static str, &Layout)> {
        let inputs = self.inputs.iter().map(|(role, view)| (*role, &**view));
        let outputs = self.outputs.iter().map(|(role, view)| (*role, &**view));
        inputs.chain(outputs)
    }

    /// The scalar `name`. Ask for an `Option` if the op declares one.
    pub fn scalar<T: ScalarValue>(&self, name: &str) -> Result<T> {
        scalar::typed(name, self.erased_scalar(name))
    }

    /// The name and value of each scalar.
    pub fn scalars(&self) -> impl Iterator<Item = (&'static str, Scalar)> {
        self.scalars.iter().copied()
    }

    /// The call's dtype and shape. A kernel's arguments have them; those being put together do not.
    pub fn problem(&self) -> Result<&Problem> {
        let unchecked = || Error::invalid("these arguments have not been checked against an op");
        self.problem.as_ref().ok_or_else(unchecked)
    }

    /// The value of the size `key` in the call's shape.
    pub fn size(&self, key: &str) -> Result<usize> {
        self.problem()?.shape.size(key)
    }

    /// The same call for a shorter time, to pass on and still have afterwards.
    pub fn reborrow(&mut self) -> Args<'_> {
        let outputs = self.outputs.iter_mut();
        Args {
            inputs: self.inputs.clone(),
            outputs: outputs
                .map(|(role, view)| (*role, view.reborrow()))
                .collect(),
            scalars: self.scalars.clone(),
            problem: self.problem.clone(),
        }
    }

    /// The call as a value of a derived op, which checks it.
    pub fn into_op<O: Op<'a>>(self) -> Result<O> {
        O::from_args(self)
    }

    pub(super) fn erased_scalar(&self, name: &str) -> Option<Scalar> {
        find(&self.scalars, name).copied()
    }

    pub(super) fn set_scalar(&mut self, name: &'static str, value: Option<Scalar>) {
        self.forget(name);
        self.scalars.extend(value.map(|value| (name, value)));
    }

    pub(crate) fn with_problem(self, problem: Problem) -> Self {
        Self {
            problem: Some(problem),
            ..self
        }
    }

    /// Gives up the right to write each output that `is_input` picks.
    pub(super) fn demote(&mut self, is_input: impl Fn(&str) -> bool) {
        let demoted = self.outputs.extract_if(.., |(role, _)| is_input(role));
        self.inputs
            .extend(demoted.map(|(role, view)| (role, view.into_view())));
    }

    fn forget(&mut self, name: &str) {
        self.inputs.retain(|(known, _)| *known != name);
        self.outputs.retain(|(known, _)| *known != name);
        self.scalars.retain(|(known, _)| *known != name);
        self.problem = None;
    }
}

fn find<'a, T>(entries: &'a [(&'static str, T)], name: &str) -> Option<&'a T> {
    let entry = entries.iter().find(|(known, _)| *known == name);
    entry.map(|(_, value)| value)
}

pub(super) fn missing(role: &str) -> Error {
    Error::invalid(format!("there is no operand {role:?}"))
}
