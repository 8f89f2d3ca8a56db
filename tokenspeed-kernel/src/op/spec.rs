//! What the bench needs to know to make one operand.

use crate::{
    DType, Error, Problem, Result,
    tensor::{byte_len, strides},
};

/// Padding keeps the alignment of rows up to this, which is a cache line of a GPU.
const KEPT_ALIGNMENT_BITS: usize = 128 * 8;

/// What an operand holds before a call.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Fill {
    /// Draws from the standard normal distribution. Integers are rounded down.
    Normal,
    /// Draws that are uniform from the first value up to the second. Integers are rounded down.
    Uniform(f64, f64),
    /// Poison, which the kernel must overwrite.
    Poison,
    /// What this function makes of normal draws, such as a page table.
    Custom(fn(&Problem, &mut [f64]) -> Result<()>),
    /// Random bits, so that every value of the dtype occurs.
    Bits,
    /// As `Custom`, for an operand of which plain normal draws are valid values too. Timed calls get
    /// those, as they are much faster to make.
    Planted(fn(&Problem, &mut [f64]) -> Result<()>),
}

impl Fill {
    /// Whether this is [`Fill::Poison`].
    pub fn is_poison(&self) -> bool {
        matches!(self, Self::Poison)
    }

    /// What an input gets unless its op says otherwise: random bits for integers and fp4, powers
    /// of two around 1 for e8m0, and normal draws for the other floats.
    pub fn default_for(dtype: DType) -> Self {
        match dtype {
            DType::F8E8M0 => Self::Uniform(0.125, 4.0),
            _ if dtype.has_nan() => Self::Normal,
            _ => Self::Bits,
        }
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
    /// Its strides; `None` if it is contiguous.
    pub strides: Option<Vec<usize>>,
}

impl OperandSpec {
    /// A tensor that the kernel reads, filled by [`Fill::default_for`].
    pub fn input(role: &'static str, dtype: DType, dims: &[usize]) -> Self {
        Self {
            role,
            dtype,
            dims: dims.into(),
            fill: Fill::default_for(dtype),
            is_output: false,
            strides: None,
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

    /// The size of its elements, or an error that names it if that overflows.
    pub fn byte_len(&self) -> Result<usize> {
        let name_it = |error| Error::invalid(format!("{}: {error}", self.role));
        byte_len(self.dtype, &self.dims).map_err(name_it)
    }

    /// The same with the gaps between its elements.
    pub fn span_bytes(&self) -> Result<usize> {
        let bytes = self.byte_len()?;
        let Some(strides) = &self.strides else {
            return Ok(bytes);
        };
        let overflow = || Error::invalid(format!("{}: its strides overflow", self.role));
        let span = strides::span(&self.dims, strides).ok_or_else(overflow)?;
        Ok(self.dtype.bytes_of(span))
    }

    /// The same tensor with a gap after each entry of every dimension but the last.
    pub(super) fn padded(self, padding: Padding) -> Self {
        let width = self.dims.last().copied().unwrap_or(1);
        let gap = padding.elements(self.dtype, width);
        let mut strides = vec![1usize; self.dims.len()];
        for dim in (1..self.dims.len()).rev() {
            strides[dim - 1] = strides[dim]
                .saturating_mul(self.dims[dim])
                .saturating_add(gap);
        }
        Self {
            strides: Some(strides),
            ..self
        }
    }

    /// The same tensor, contiguous or padded, with its last two dimensions swapped.
    pub(super) fn transposed(mut self) -> Self {
        let contiguous = || strides::contiguous(&self.dims).to_vec();
        let mut strides = self.strides.take().unwrap_or_else(contiguous);
        for list in [&mut self.dims, &mut strides] {
            if let [.., rows, columns] = &mut list[..] {
                std::mem::swap(rows, columns);
            }
        }
        self.strides = Some(strides);
        self
    }
}

/// The bytes that are moved if each operand is read or written once, and both if it is in place.
pub(super) fn moved_bytes(specs: &[OperandSpec]) -> Result<f64> {
    let mut bytes = 0.0;
    for spec in specs {
        let is_in_place = spec.is_output && !spec.fill.is_poison();
        let passes = if is_in_place { 2.0 } else { 1.0 };
        bytes += passes * spec.byte_len()? as f64;
    }
    Ok(bytes)
}

/// How wide the gaps of one generated operand are.
#[derive(Clone, Copy)]
pub(super) struct Padding {
    /// The operand's place in its op. Each gets another gap, so that no pitch serves for two.
    pub(super) operand: usize,
    /// Whether rows lose their alignment.
    pub(super) is_odd: bool,
}

impl Padding {
    fn elements(self, dtype: DType, width: usize) -> usize {
        let per_byte = if dtype.is_packed() { 2 } else { 1 };
        if self.is_odd {
            return (2 * self.operand + 1) * per_byte;
        }
        let alignment =
            (1usize << width.max(1).trailing_zeros()).min(KEPT_ALIGNMENT_BITS / dtype.bits());
        (self.operand + 1) * alignment
    }
}
