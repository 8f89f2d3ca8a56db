//! The operands and scalars of a generated problem.

use std::ops::Deref;

use smallvec::SmallVec;

use super::{
    ODD_PITCH, OperandDType, OperandDecl, Presence, STRIDED, ScalarDecl, ScalarKind, Schema, Usage,
    Values, check_range,
};
use crate::{
    DType, Device, Error, Problem, Result, Shape, Value,
    op::{
        Args, Bindings, Fill, OperandSpec, Operands, Scalar, ScalarValue,
        spec::{Padding, moved_bytes},
    },
};

/// What holds the [`Values`] of a generated problem.
#[derive(Debug)]
pub struct Generated {
    dtype: DType,
    sizes: SmallVec<[Option<usize>; 12]>,
    scalars: SmallVec<[Option<Scalar>; 4]>,
}

impl Generated {
    pub fn values(&self) -> Values<'_> {
        Values {
            dtype: self.dtype,
            sizes: &self.sizes,
            scalars: &self.scalars,
        }
    }
}

impl Schema {
    /// The sizes and scalars of a generated problem, or why it is no valid problem.
    pub fn generate(&self, problem: &Problem) -> Result<Generated> {
        self.generate_resized(problem, &[])
    }

    /// The same with other values for some generated sizes.
    pub(crate) fn generate_resized(
        &self,
        problem: &Problem,
        changed: &[(&str, usize)],
    ) -> Result<Generated> {
        let mut call = Generated {
            dtype: problem.dtype,
            sizes: SmallVec::from_elem(None, self.sizes.len()),
            scalars: SmallVec::new(),
        };
        for (size, value) in self.sizes.iter().zip(&mut call.sizes) {
            if size.generated.is_none() {
                *value = Some(check_range(size.name, problem.shape.size(size.name)?)?);
            }
        }
        for scalar in self.scalars {
            let value = scalar.value_in(&problem.shape, &call.values())?;
            call.scalars.push(value);
        }
        for (index, size) in self.sizes.iter().enumerate() {
            if let Some(generated) = size.generated {
                let value = match changed.iter().find(|(name, _)| *name == size.name) {
                    Some(&(_, value)) => value,
                    None => generated(&call.values())?,
                };
                call.sizes[index] = Some(check_range(size.name, value)?);
            }
        }
        (self.check)(&call.values())?;
        Ok(call)
    }

    /// Whether `name` is an integer option, and `value` what it has when it is not given.
    pub(crate) fn is_default(&self, name: &str, value: Value) -> bool {
        let Value::Size(size) = value else {
            return false;
        };
        self.scalars.iter().any(|scalar| match scalar.kind {
            ScalarKind::Option { key, off } => key.name == name && off() == size.to_scalar(),
            _ => false,
        })
    }

    /// [`Op::operands`](crate::Op::operands).
    pub fn operand_specs(&self, problem: &Problem) -> Result<Vec<OperandSpec>> {
        self.resized_specs(problem, &[])
    }

    /// The same with other values for some generated sizes.
    pub(crate) fn resized_specs(
        &self,
        problem: &Problem,
        changed: &[(&str, usize)],
    ) -> Result<Vec<OperandSpec>> {
        let shape = &problem.shape;
        if shape.flag(ODD_PITCH.name) && !shape.flag(STRIDED.name) {
            return Err(Error::invalid("odd_pitch needs strided=true"));
        }
        let call = self.generate_resized(problem, changed)?;
        let values = call.values();
        let mut specs = Vec::new();
        for (index, operand) in self.operands.iter().enumerate() {
            let is_present = match operand.presence {
                Presence::Always => true,
                Presence::Optional(key) => shape.flag(key),
                Presence::When(_, condition) => condition(&values)?,
            };
            if is_present {
                specs.push(operand.spec(index, shape, &values)?);
            }
        }
        Ok(specs)
    }

    /// The bytes that a problem moves if each operand is read or written once.
    pub fn moved_bytes(&self, problem: &Problem) -> Result<f64> {
        moved_bytes(&self.operand_specs(problem)?)
    }

    /// The call that `bindings` stand for. Scalars that they lack get their generated values.
    pub fn args_of<'a>(&self, bindings: Bindings<'a>) -> Result<Args<'a>> {
        let problem = bindings.problem();
        let mut args = bindings.unbound;
        // Arguments that were checked against the op are complete.
        if args.problem().is_ok() {
            return Ok(args);
        }
        for (declared, generated) in self.scalars.iter().zip(self.generate(problem)?.scalars) {
            let value = args.erased_scalar(declared.name).or(generated);
            args.set_scalar(declared.name, value);
        }
        args.demote(|role| {
            self.operand(role)
                .is_some_and(|operand| operand.usage == Usage::Input)
        });
        Ok(args)
    }

    /// What the op's reference is given.
    pub fn inputs<'a>(
        &'static self,
        device: &'a Device,
        operands: &'a Operands,
    ) -> Result<Inputs<'a>> {
        let mut call = self.generate_resized(operands.problem(), &operands.sizes)?;
        for &(name, value) in &operands.scalars {
            call.scalars[self.scalar_index(name)?] = Some(value);
        }
        Ok(Inputs {
            schema: self,
            call,
            device,
            operands,
        })
    }

    pub(crate) fn size_in(&self, call: &Generated, name: &str) -> Result<usize> {
        let index = self.sizes.iter().position(|size| size.name == name);
        let index = index.ok_or_else(|| Error::invalid(format!("the op has no size {name:?}")))?;
        Ok(call.values().size(index))
    }

    pub(crate) fn scalar_index(&self, name: &str) -> Result<usize> {
        let index = self.scalars.iter().position(|scalar| scalar.name == name);
        index.ok_or_else(|| Error::invalid(format!("the op has no scalar {name:?}")))
    }
}

impl ScalarDecl {
    /// `earlier` has the sizes of the shape, and the scalars before this one.
    fn value_in(&self, shape: &Shape, earlier: &Values<'_>) -> Result<Option<Scalar>> {
        let generated = |fallback| self.generated.map_or(Ok(fallback), |value| value(earlier));
        match &self.kind {
            ScalarKind::Plain => generated(None),
            ScalarKind::Size(index) => Ok(earlier.size(*index).to_scalar()),
            ScalarKind::Option { key, off } => match shape.get(key.name) {
                Some(Value::Flag(true)) => generated(true.to_scalar()),
                Some(Value::Size(size)) => Ok(size.to_scalar()),
                Some(Value::Text(name)) => Ok(name.to_scalar()),
                _ => Ok(off()),
            },
        }
    }
}

impl OperandDecl {
    fn spec(&self, index: usize, shape: &Shape, values: &Values<'_>) -> Result<OperandSpec> {
        let dtype = match self.dtype {
            OperandDType::OfProblem => values.dtype,
            OperandDType::Computed(dtype) => dtype(values)?,
            OperandDType::OneOf(key, dtypes) => {
                let is_named = |dtype: &&DType| shape.get(key) == Some(dtype.name().into());
                *dtypes.iter().find(is_named).unwrap_or(&dtypes[0])
            }
        };
        let is_transposed = self.transposed_key.is_some_and(|key| shape.flag(key));
        let mut stored_dims = self.expected_dims(values)?;
        if is_transposed {
            stored_dims.reverse();
        }

        let mut spec = OperandSpec::input(self.role, dtype, &stored_dims);
        spec.is_output = self.usage != Usage::Input;
        match self.fill {
            _ if self.usage == Usage::Output => spec.fill = Fill::Poison,
            Some(fill) => spec.fill = fill(values)?,
            None => {}
        }
        if self.may_be_strided && shape.flag(STRIDED.name) {
            spec = spec.padded(Padding {
                operand: index,
                is_odd: shape.flag(ODD_PITCH.name),
            });
        }
        Ok(if is_transposed {
            spec.transposed()
        } else {
            spec
        })
    }
}

/// What the reference of a derived op computes from. It dereferences to the [`Operands`], which
/// are contiguous whatever the kernel is given.
pub struct Inputs<'a> {
    schema: &'static Schema,
    call: Generated,
    device: &'a Device,
    operands: &'a Operands,
}

impl Inputs<'_> {
    /// The device that holds the tensors.
    pub fn device(&self) -> &Device {
        self.device
    }

    /// The value of a size that the op declares.
    pub fn size(&self, name: &str) -> Result<usize> {
        self.schema.size_in(&self.call, name)
    }

    /// The value that kernels are given for a scalar or an option.
    pub fn scalar<T: ScalarValue>(&self, name: &str) -> Result<T> {
        self.call
            .values()
            .scalar(name, self.schema.scalar_index(name)?)
    }
}

impl Deref for Inputs<'_> {
    type Target = Operands;

    fn deref(&self) -> &Operands {
        self.operands
    }
}
