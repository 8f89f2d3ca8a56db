//! Tensors that own their memory, and views of any memory.

mod layout;
mod overlap;
mod owned;
mod rows;
mod scratch;
pub(crate) mod strides;
#[cfg(test)]
mod tests;
mod view;

pub use layout::Layout;
pub use owned::Tensor;
pub use rows::{Rows, RowsMut};
pub use scratch::ScratchTensor;
pub use view::{View, ViewMut};

use crate::{DType, Error, Result};

/// The size of a contiguous tensor. An error if it overflows, or if its rows are not whole bytes.
#[inline]
pub(crate) fn byte_len(dtype: DType, dims: &[usize]) -> Result<usize> {
    // Zeros are passed over, so that an empty tensor's strides cannot overflow either.
    let mut nonzero = dims.iter().filter(|&&size| size != 0);
    let most_bytes = nonzero.try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size));
    if most_bytes.is_none_or(|bytes| bytes > isize::MAX as usize) {
        return Err(Error::invalid(format!(
            "the size of {dims:?} {dtype} elements overflows"
        )));
    }
    if dtype.is_packed() && dims.last().is_none_or(|width| !width.is_multiple_of(2)) {
        return Err(layout::splits_a_byte(dtype));
    }
    Ok(dtype.bytes_of(dims.iter().product()))
}
