//! Checking a call against its declaration, and describing it.
//!
//! This runs on every call. It is inlined into each op, whose declaration is a constant there, so
//! that the loops over it become a few comparisons. `SIZES` is the number of sizes that it declares.

use super::{
    Dim, MAX_SIZE, OperandDType, OperandDecl, OperandDims, Presence, STRIDED, ScalarKind, Schema,
    Values, check_range,
};
use crate::{
    DType, Error, Layout, Problem, Result, Shape, Value,
    op::{Args, KeyKind, Scalar},
    tensor::strides::Dims,
};

/// A call's operands in the order of their declarations; `None` for one that is absent.
type Layouts<'a> = &'a [Option<&'a Layout>];
/// Its scalars, likewise.
type Scalars<'a> = &'a [Option<Scalar>];

impl Schema {
    /// Says what is wrong with a call, if anything is.
    #[inline(always)]
    pub fn check<const SIZES: usize>(
        &self,
        layouts: Layouts<'_>,
        scalars: Scalars<'_>,
    ) -> Result<()> {
        let sizes = self.sizes_of::<SIZES>(layouts, scalars);
        self.check_call(layouts, &self.values_of(layouts, &sizes, scalars))
    }

    /// The dtype and shape of a call, whether or not it is valid.
    #[inline(always)]
    pub fn describe<const SIZES: usize>(
        &self,
        layouts: Layouts<'_>,
        scalars: Scalars<'_>,
    ) -> Problem {
        let sizes = self.sizes_of::<SIZES>(layouts, scalars);
        self.problem_of(layouts, &self.values_of(layouts, &sizes, scalars))
    }

    /// The dims that operand `index` has once its leading dimensions are folded, if that changes them.
    #[inline(always)]
    pub fn folded_dims(&self, index: usize, layout: &Layout) -> Option<Dims> {
        let rank = self.operands[index].rank()?;
        let dims = layout.dims();
        let leading = dims
            .len()
            .checked_sub(rank - 1)
            .filter(|&count| count != 1)?;
        let mut folded = Dims::from_slice(&[dims[..leading].iter().product()]);
        folded.extend_from_slice(&dims[leading..]);
        Some(folded)
    }

    /// Refuses batch dimensions that hold as many rows as another operand's, but differ from them.
    #[inline(always)]
    pub fn check_batch_dims(&self, layouts: Layouts<'_>) -> Result<()> {
        let mut batched = self.present(layouts).filter_map(|(operand, layout)| {
            let leading = layout.dims().len().checked_sub(operand.rank()? - 1)?;
            (operand.folds && leading > 1).then(|| (operand.role, &layout.dims()[..leading]))
        });
        let Some((first_role, first)) = batched.next() else {
            return Ok(());
        };
        match batched.find(|(_, dims)| *dims != first) {
            Some((role, dims)) => Err(Error::invalid(format!(
                "{role} has the batch dims {dims:?}, but {first_role} has {first:?}"
            ))),
            None => Ok(()),
        }
    }

    /// Refuses an operand or scalar that the op does not declare.
    pub fn check_names(&self, args: &Args<'_>) -> Result<()> {
        let roles = self.operands.iter().map(|operand| operand.role);
        check_known("operand", args.layouts().map(|(role, _)| role), roles)?;
        let names = self.scalars.iter().map(|scalar| scalar.name);
        check_known("scalar", args.scalars().map(|(name, _)| name), names)
    }

    #[inline(always)]
    fn present<'a>(
        &self,
        layouts: Layouts<'a>,
    ) -> impl Iterator<Item = (&'static OperandDecl, &'a Layout)> {
        let pairs = self.operands.iter().zip(layouts);
        pairs.filter_map(|(operand, layout)| Some((operand, (*layout)?)))
    }

    /// Each size takes its value from the first place that has it.
    #[inline(always)]
    fn sizes_of<const SIZES: usize>(
        &self,
        layouts: Layouts<'_>,
        scalars: Scalars<'_>,
    ) -> [Option<usize>; SIZES] {
        let mut sizes = [None; SIZES];
        for (declared, scalar) in self.scalars.iter().zip(scalars) {
            if let (ScalarKind::Size(index), Some(Scalar::Int(size))) = (&declared.kind, scalar) {
                sizes[*index] = Some(*size as usize);
            }
        }
        for (operand, layout) in self.present(layouts) {
            let OperandDims::Listed(_, dims) = operand.dims else {
                continue;
            };
            for (dim, &actual) in dims.iter().zip(layout.dims()) {
                if let Dim::Size { index, plus } = *dim {
                    sizes[index].get_or_insert(actual.saturating_sub(plus));
                }
            }
        }
        sizes
    }

    #[inline(always)]
    fn values_of<'a>(
        &self,
        layouts: Layouts<'_>,
        sizes: &'a [Option<usize>],
        scalars: Scalars<'a>,
    ) -> Values<'a> {
        Values {
            dtype: layouts[0].map_or(self.dtypes[0], Layout::dtype),
            sizes,
            scalars,
        }
    }

    #[inline(always)]
    fn check_call(&self, layouts: Layouts<'_>, values: &Values<'_>) -> Result<()> {
        for (operand, layout) in self.present(layouts) {
            operand.check_rank(layout)?;
        }
        let does_nothing = self.check_sizes(values)?;
        let main_role = self.operands[0].role;
        check_dtype(main_role, values.dtype, self.dtypes)?;

        let device = layouts[0].map(Layout::device);
        for (operand, layout) in self.operands.iter().zip(layouts) {
            operand.check_presence(layout.is_some(), values)?;
            let Some(layout) = layout else { continue };
            operand.check_dtype_and_dims(layout, values)?;
            if !layout.is_contiguous() {
                operand.check_strides(layout)?;
            }
            if let Some(device) = device.filter(|&device| device != layout.device()) {
                return Err(Error::invalid(format!(
                    "{} is on {}, but {main_role} is on {device}",
                    operand.role,
                    layout.device()
                )));
            }
        }
        if !does_nothing {
            self.check_options(values)?;
            (self.check)(values)?;
        }
        Ok(())
    }

    /// Whether the call is empty. Any of its sizes may then be zero, as in an empty page table.
    #[inline(always)]
    fn check_sizes(&self, values: &Values<'_>) -> Result<bool> {
        let sizes = || self.sizes.iter().zip(values.sizes);
        if sizes().all(|(_, size)| size.is_none_or(|size| (1..=MAX_SIZE).contains(&size))) {
            return Ok(false);
        }
        let is_empty = sizes().any(|(declared, &size)| declared.may_be_zero && size == Some(0));
        for (declared, size) in sizes() {
            if let Some(size) = size.filter(|&size| size != 0 || !is_empty) {
                check_range(declared.name, size)?;
            }
        }
        Ok(is_empty)
    }

    /// An integer option goes into the shape, where it must be positive.
    #[inline(always)]
    fn check_options(&self, values: &Values<'_>) -> Result<()> {
        for (declared, &scalar) in self.scalars.iter().zip(values.scalars) {
            if let (ScalarKind::Option { off, .. }, Some(Scalar::Int(value @ ..=0))) =
                (&declared.kind, scalar)
                && scalar != off()
            {
                let name = declared.name;
                return Err(Error::invalid(format!(
                    "{name} must be a positive integer, not {value}"
                )));
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn problem_of(&self, layouts: Layouts<'_>, values: &Values<'_>) -> Problem {
        let mut shape = Shape::new();
        for (index, size) in self.sizes.iter().enumerate() {
            if size.generated.is_none() {
                shape.push(size.name, values.size(index));
            }
        }
        for (declared, &scalar) in self.scalars.iter().zip(values.scalars) {
            let ScalarKind::Option { key, off } = &declared.kind else {
                continue;
            };
            match (key.kind, scalar) {
                _ if scalar == off() => {}
                (KeyKind::OptionalSize, Some(Scalar::Int(size))) => {
                    shape.push(key.name, size as u64)
                }
                (KeyKind::Choice(_), Some(Scalar::Text(name))) => shape.push(key.name, name),
                _ => shape.push(key.name, true),
            }
        }
        for (operand, layout) in self.present(layouts) {
            operand.describe(layout, &mut shape);
        }
        Problem::new(values.dtype, shape)
    }

    /// Whether a call of this problem has no rows.
    pub(crate) fn does_nothing(problem: &Problem) -> bool {
        problem
            .shape
            .iter()
            .any(|(_, value)| value == Value::Size(0))
    }
}

impl OperandDecl {
    #[inline(always)]
    fn rank(&self) -> Option<usize> {
        match self.dims {
            OperandDims::Listed(_, dims) => Some(dims.len()),
            OperandDims::Computed(_) => None,
        }
    }

    #[inline(always)]
    fn check_rank(&self, layout: &Layout) -> Result<()> {
        match self.dims {
            OperandDims::Listed(text, dims) if dims.len() != layout.dims().len() => {
                Err(Error::invalid(format!(
                    "{} must have the dims [{text}], not {:?}",
                    self.role,
                    layout.dims()
                )))
            }
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn check_presence(&self, is_present: bool, values: &Values<'_>) -> Result<()> {
        let Presence::When(condition, is_needed) = self.presence else {
            return Ok(());
        };
        match (is_present, is_needed(values)?) {
            (false, true) => Err(Error::invalid(format!(
                "{} is needed when {condition}",
                self.role
            ))),
            (true, false) => Err(Error::invalid(format!(
                "{} is taken only when {condition}",
                self.role
            ))),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn check_dtype_and_dims(&self, layout: &Layout, values: &Values<'_>) -> Result<()> {
        let dtype = match self.dtype {
            OperandDType::OfProblem => values.dtype,
            OperandDType::Computed(dtype) => dtype(values)?,
            OperandDType::OneOf(_, dtypes) => check_dtype(self.role, layout.dtype(), dtypes)?,
        };
        if layout.dtype() == dtype && self.has_expected_dims(layout, values)? {
            return Ok(());
        }
        Err(self.mismatch(layout, dtype, &self.expected_dims(values)?))
    }

    /// The rank has been checked.
    #[inline(always)]
    fn has_expected_dims(&self, layout: &Layout, values: &Values<'_>) -> Result<bool> {
        let listed = match self.dims {
            OperandDims::Listed(_, listed) => listed,
            OperandDims::Computed(dims) => return Ok(*dims(values)? == *layout.dims()),
        };
        for (index, dim) in listed.iter().enumerate() {
            if dim.size(values)? != layout.dims()[index] {
                return Ok(false);
            }
        }
        Ok(true)
    }

    #[cold]
    fn mismatch(&self, layout: &Layout, dtype: DType, dims: &[usize]) -> Error {
        Error::invalid(format!(
            "{} must be {dtype} {dims:?}, not {} {:?}",
            self.role,
            layout.dtype(),
            layout.dims()
        ))
    }

    /// For a layout that is not contiguous.
    fn check_strides(&self, layout: &Layout) -> Result<()> {
        let (has_rows, has_gaps) = match self.transposition(layout) {
            Some(Transposed { has_gaps }) => (true, has_gaps),
            None => (layout.strides().last() == Some(&1), true),
        };
        let need = match (has_rows, has_gaps && !self.may_be_strided) {
            (_, true) => "be contiguous",
            (false, _) => "be contiguous along its last dimension",
            (true, false) => return Ok(()),
        };
        Err(Error::invalid(format!(
            "{} must {need}, but {:?} has the strides {:?}",
            self.role,
            layout.dims(),
            layout.strides()
        )))
    }

    /// `Some` if the operand is stored as its transpose, and may be.
    fn transposition(&self, layout: &Layout) -> Option<Transposed> {
        self.transposed_key?;
        let (&[rows, _], &[row_stride, column_stride]) = (layout.dims(), layout.strides()) else {
            return None;
        };
        let is_transposed = column_stride != 1 && (row_stride == 1 || rows == 1);
        is_transposed.then_some(Transposed {
            has_gaps: column_stride != rows,
        })
    }

    /// Sets the options that this operand turns on.
    #[inline(always)]
    fn describe(&self, layout: &Layout, shape: &mut Shape) {
        if let Presence::Optional(key) = self.presence {
            shape.set(key, true);
        }
        if let OperandDType::OneOf(key, dtypes) = self.dtype
            && layout.dtype() != dtypes[0]
        {
            shape.set(key, layout.dtype().name());
        }
        if layout.is_contiguous() {
            return;
        }
        let transposition = self.transposition(layout);
        if let Some((key, _)) = self.transposed_key.zip(transposition) {
            shape.set(key, true);
        }
        if transposition.is_none_or(|transposed| transposed.has_gaps) {
            shape.set(STRIDED.name, true);
        }
    }
}

#[derive(Clone, Copy)]
struct Transposed {
    has_gaps: bool,
}

#[inline(always)]
fn check_dtype(role: &str, dtype: DType, allowed: &[DType]) -> Result<DType> {
    if allowed.contains(&dtype) {
        return Ok(dtype);
    }
    let allowed = DType::alternatives(allowed);
    Err(Error::invalid(format!(
        "{role} must be {allowed}, not {dtype}"
    )))
}

fn check_known<'a>(
    what: &str,
    mut given: impl Iterator<Item = &'a str>,
    known: impl Iterator<Item = &'a str> + Clone,
) -> Result<()> {
    let Some(unknown) = given.find(|&name| known.clone().all(|known| known != name)) else {
        return Ok(());
    };
    let known = Vec::from_iter(known);
    Err(Error::invalid(format!(
        "the op has no {what} {unknown:?}; it has {known:?}"
    )))
}
