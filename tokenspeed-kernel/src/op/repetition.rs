//! Large problems that are many copies of a small one, whose reference then serves for all.

use super::{OpTable, OperandSpec};
use crate::{Error, Problem, Result};

/// An operand of indices, and the sizes whose product each further copy adds to them.
type Indices = (&'static str, &'static [&'static str]);

/// A way to lay copies of a problem side by side, each with the same results. `verify --large`
/// takes enough copies for offsets to pass 2³¹, and checks a sample of them.
///
/// ```
/// use tokenspeed_kernel::Repetition;
/// // The rows of a product are independent, and so are its columns.
/// const OF_A_PRODUCT: &[Repetition] = &[Repetition::of(&["M"]), Repetition::of(&["N"])];
/// // Each copy of the sequences has pages of its own.
/// const OF_SEQUENCES: Repetition = Repetition::of(&["batch"]).with_indices(&[("page_table", &["pages"])]);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Repetition {
    sizes: &'static [&'static str],
    indices: &'static [Indices],
    kept_sizes: &'static [&'static str],
    excluded_option: Option<&'static str>,
}

impl Repetition {
    /// These keys of the shape are multiplied by the number of copies.
    pub const fn of(sizes: &'static [&'static str]) -> Self {
        Self {
            sizes,
            indices: &[],
            kept_sizes: &[],
            excluded_option: None,
        }
    }

    /// Inputs that point into a repeated operand, each with the sizes whose product is the length
    /// of one copy there. An index that is negative, or the largest uint32, stays as it is.
    #[must_use]
    pub const fn with_indices(self, indices: &'static [Indices]) -> Self {
        Self { indices, ..self }
    }

    /// Generated sizes that do not grow, such as that of a table which all copies share.
    #[must_use]
    pub const fn keeping(self, kept_sizes: &'static [&'static str]) -> Self {
        Self { kept_sizes, ..self }
    }

    /// A flag under which the copies would not have the same results.
    #[must_use]
    pub const fn unless(self, option: &'static str) -> Self {
        Self {
            excluded_option: Some(option),
            ..self
        }
    }

    /// The problem that is `copies` of `problem`.
    pub fn multiply(&self, problem: &Problem, copies: usize) -> Result<Problem> {
        if let Some(option) = self.excluded_option.filter(|it| problem.shape.flag(it)) {
            let sizes = self.sizes.join(" and ");
            return Err(Error::unsupported(format!(
                "{sizes} cannot be repeated with {option}"
            )));
        }
        let mut multiplied = problem.clone();
        for &name in self.sizes {
            let size = problem.shape.size(name)?.saturating_mul(copies);
            multiplied.shape.set(name, size);
        }
        Ok(multiplied)
    }
}

/// A problem that is `copies` of another.
#[derive(Debug)]
pub struct Repeated {
    /// The large problem.
    pub problem: Problem,
    /// Its operands, in the order of the small one's.
    pub operands: Vec<RepeatedOperand>,
    /// How many copies it holds.
    pub copies: usize,
}

/// One operand of a [`Repeated`].
#[derive(Debug)]
pub struct RepeatedOperand {
    /// With the large dims.
    pub spec: OperandSpec,
    /// The dimension along which the copies lie; `None` if they share the operand.
    pub axis: Option<usize>,
    /// The entries of that dimension that one copy takes.
    pub period: usize,
    /// What each further copy adds to an index; 0 for other values.
    pub index_step: usize,
}

impl Repeated {
    /// [`Error::Unsupported`] if the operands of `small` do not grow by whole copies.
    pub fn of(op: &OpTable, small: &Problem, way: &Repetition, copies: usize) -> Result<Self> {
        let problem = way.multiply(small, copies)?;
        let mut kept = Vec::new();
        for &name in way.kept_sizes {
            kept.push((name, op.size(small, &[], name)?));
        }
        let large_specs = match op.schema {
            Some(schema) => schema.resized_specs(&problem, &kept)?,
            None => op.operands(&problem)?,
        };

        let mut operands = Vec::new();
        for (unit, spec) in op.operands(small)?.iter().zip(large_specs) {
            let mut index_step = 0;
            if let Some((_, sizes)) = way.indices.iter().find(|(role, _)| *role == spec.role) {
                let sizes = sizes.iter().map(|name| op.size(small, &[], name));
                index_step = sizes.product::<Result<usize>>()?;
            }
            operands.push(RepeatedOperand::of(unit, spec, copies, index_step)?);
        }
        Ok(Self {
            problem,
            operands,
            copies,
        })
    }
}

impl RepeatedOperand {
    fn of(unit: &OperandSpec, spec: OperandSpec, copies: usize, index_step: usize) -> Result<Self> {
        let role = spec.role;
        if spec.strides.is_some() {
            return Err(Error::unsupported(format!("{role} is strided")));
        }
        let not_whole = || Error::unsupported(format!("{role} does not grow by whole copies"));
        let mut grown =
            (0..unit.dims.len()).filter(|&dim| spec.dims.get(dim) != Some(&unit.dims[dim]));
        let (axis, None) = (grown.next(), grown.next()) else {
            return Err(not_whole());
        };

        let mut period = 0;
        if let Some(axis) = axis {
            let large = spec.dims.get(axis).copied();
            // Offsets have one entry more than there are sequences.
            let most_spare = usize::from(index_step > 0);
            let fits = |spare: &usize| large == Some((unit.dims[axis] - spare) * copies + spare);
            period = unit.dims[axis] - (0..=most_spare).find(fits).ok_or_else(not_whole)?;

            let elements = period * unit.dims[axis + 1..].iter().product::<usize>();
            if !(elements * spec.dtype.bits()).is_multiple_of(8) {
                return Err(not_whole());
            }
        }
        Ok(Self {
            spec,
            axis,
            period,
            index_step,
        })
    }
}
