//! Hard inputs: what an op's contract allows, and plain draws never give.

use super::{
    OpTable, OperandSpec, Operands, Scalar, ScalarValue,
    args::missing,
    schema::{ScalarKind, Schema},
};
use crate::{DType, Error, Problem, Result, Value};

/// A named kind of hard inputs. `verify` runs each regime of an op on each problem.
///
/// ```
/// use tokenspeed_kernel::{Draft, Regime, Result};
///
/// const REGIMES: &[Regime] = &[Regime::new("large_scores", enlarge_scores)];
///
/// fn enlarge_scores(draft: &mut Draft<'_>) -> Result<()> {
///     for score in draft.values("scores")? {
///         *score *= 1000.0;
///     }
///     Ok(())
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Regime {
    name: &'static str,
    make: fn(&mut Draft<'_>) -> Result<()>,
}

impl Regime {
    /// `make` changes the usual inputs into hard ones. It returns [`Error::Unsupported`] for a
    /// problem that the regime has nothing to add to.
    pub const fn new(name: &'static str, make: fn(&mut Draft<'_>) -> Result<()>) -> Self {
        Self { name, make }
    }

    /// Its name in failures and in `--regimes`.
    pub fn name(&self) -> &'static str {
        self.name
    }
}

/// The bench's seeded random numbers.
pub trait Draws {
    /// The usual values of the problem's operand number `operand`.
    fn values(&mut self, operand: usize, spec: &OperandSpec) -> Result<Vec<f64>>;

    /// A draw from 0 up to 1.
    fn uniform(&mut self) -> f64;
}

/// What a regime has made of a problem's inputs.
#[derive(Debug)]
pub struct HardInputs {
    /// The operands, whose dims may differ from the usual ones.
    pub specs: Vec<OperandSpec>,
    /// Per spec, its values if the regime has changed them.
    pub values: Vec<Option<Vec<f64>>>,
    sizes: Vec<(&'static str, usize)>,
    scalars: Vec<(&'static str, Scalar)>,
}

impl HardInputs {
    /// `None` if the regime has nothing to add to this problem.
    pub fn of(
        op: &OpTable,
        problem: &Problem,
        regime: &Regime,
        draws: &mut dyn Draws,
    ) -> Result<Option<Self>> {
        let specs = op.operands(problem)?;
        let inputs = Self {
            values: vec![None; specs.len()],
            specs,
            sizes: Vec::new(),
            scalars: Vec::new(),
        };
        let mut draft = Draft {
            op,
            problem,
            draws,
            inputs,
        };
        match (regime.make)(&mut draft) {
            Ok(()) => Ok(Some(draft.inputs)),
            Err(Error::Unsupported(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Makes calls and the reference see the regime's sizes and scalars.
    pub fn configure(&self, operands: &mut Operands) {
        operands.sizes.clone_from(&self.sizes);
        operands.scalars.clone_from(&self.scalars);
    }
}

/// The inputs of one problem while a [`Regime`] changes them. The problem stays as it is.
pub struct Draft<'a> {
    op: &'a OpTable,
    problem: &'a Problem,
    draws: &'a mut dyn Draws,
    inputs: HardInputs,
}

impl Draft<'_> {
    /// The dtype and shape.
    pub fn problem(&self) -> &Problem {
        self.problem
    }

    /// The operand of `role`, if the problem has it.
    pub fn operand(&self, role: &str) -> Option<&OperandSpec> {
        self.inputs.specs.iter().find(|spec| spec.role == role)
    }

    /// The dtype of the operand of `role`.
    pub fn dtype_of(&self, role: &str) -> Result<DType> {
        Ok(self.inputs.specs[self.position(role)?].dtype)
    }

    /// A size of the shape, or one that a derived op generates.
    pub fn size(&self, name: &str) -> Result<usize> {
        self.op.size(self.problem, &self.inputs.sizes, name)
    }

    /// The elements of an input or in-place operand in row-major order, at first the usual draws.
    /// They are rounded to its dtype afterwards.
    pub fn values(&mut self, role: &str) -> Result<&mut [f64]> {
        let operand = self.position(role)?;
        let spec = &self.inputs.specs[operand];
        if spec.fill.is_poison() {
            return Err(Error::invalid(format!("{role} is only an output")));
        }
        let values = match self.inputs.values[operand].take() {
            Some(changed) => changed,
            None => self.draws.values(operand, spec)?,
        };
        Ok(self.inputs.values[operand].insert(values))
    }

    /// Changes a size that a derived op generates, such as the width of a page table. Call it
    /// before [`values`](Self::values).
    pub fn set_size(&mut self, name: &'static str, size: usize) -> Result<()> {
        let schema = self.schema()?;
        let mut sizes = schema.sizes.iter();
        if !sizes.any(|known| known.name == name && known.generated.is_some()) {
            return Err(Error::invalid(format!("the op generates no size {name:?}")));
        }
        if self.inputs.values.iter().any(Option::is_some) {
            return Err(Error::invalid(format!(
                "the size {name} must be set before any values"
            )));
        }
        self.inputs.sizes.retain(|(known, _)| *known != name);
        self.inputs.sizes.push((name, size));
        self.inputs.specs = schema.resized_specs(self.problem, &self.inputs.sizes)?;
        self.inputs.values = vec![None; self.inputs.specs.len()];
        Ok(())
    }

    /// Changes a derived op's scalar. [`Error::Unsupported`] for an option that the problem has off.
    pub fn set_scalar(&mut self, name: &'static str, value: impl ScalarValue) -> Result<()> {
        let schema = self.schema()?;
        let shape = &self.problem.shape;
        match &schema.scalars[schema.scalar_index(name)?].kind {
            ScalarKind::Plain => {}
            ScalarKind::Option { key, .. } if shape.get(key.name) == Some(Value::Flag(true)) => {}
            ScalarKind::Option { key, .. } if shape.get(key.name).is_none() => {
                return Err(Error::unsupported(format!("{name} is off")));
            }
            _ => return Err(Error::invalid(format!("{name} is part of the shape"))),
        }
        let scalars = &mut self.inputs.scalars;
        scalars.retain(|(known, _)| *known != name);
        scalars.extend(value.to_scalar().map(|value| (name, value)));
        Ok(())
    }

    /// A seeded draw from `low` up to `high`.
    pub fn uniform(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * self.draws.uniform()
    }

    /// A seeded draw of one of the first `count` integers.
    pub fn below(&mut self, count: usize) -> usize {
        self.uniform(0.0, count as f64) as usize
    }

    fn position(&self, role: &str) -> Result<usize> {
        let mut specs = self.inputs.specs.iter();
        let position = specs.position(|spec| spec.role == role);
        position.ok_or_else(|| missing(role))
    }

    fn schema(&self) -> Result<&'static Schema> {
        let refusal = || Error::invalid("only a derived op's sizes and scalars can be changed");
        self.op.schema.ok_or_else(refusal)
    }
}
