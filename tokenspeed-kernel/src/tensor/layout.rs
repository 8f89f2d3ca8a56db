//! Where a tensor's elements are.

use std::sync::Arc;

use super::{
    byte_len,
    strides::{self, Dims},
};
use crate::{
    DType, Device, DeviceId, Element, Error, Result,
    device::usage::{Access, Usage},
};

/// Where a tensor's elements are and what they are. Tensors and views dereference to it.
#[derive(Debug)]
pub struct Layout {
    pub(super) address: u64,
    dtype: DType,
    dims: Dims,
    strides: Dims,
    is_contiguous: bool,
    device: DeviceId,
    /// `None` for host memory, and for memory whose streams the caller orders.
    origin: Option<Origin>,
}

/// The allocation on a GPU that a layout points into.
#[derive(Clone, Debug)]
pub(super) struct Origin {
    pub(super) usage: Arc<Usage>,
    pub(super) access: Access,
    /// Whether another library reads and frees the memory, with no call that we would see.
    pub(super) is_lent: bool,
}

impl Origin {
    pub(super) fn owned(usage: &Arc<Usage>) -> Self {
        Self {
            usage: usage.clone(),
            access: Access::Read,
            is_lent: false,
        }
    }
}

impl Drop for Origin {
    /// Lent memory is handed back to its own stream as soon as a view of it ends.
    #[inline]
    fn drop(&mut self) {
        if self.is_lent && self.usage.is_shared() {
            // If this fails, the context is broken and runs nothing more.
            let _ = self.usage.claim(self.usage.owner(), Access::Concurrent);
        }
    }
}

impl Clone for Layout {
    /// `SmallVec::clone` goes element by element.
    #[inline]
    fn clone(&self) -> Self {
        Self {
            dims: Dims::from_slice(&self.dims),
            strides: Dims::from_slice(&self.strides),
            origin: self.origin.clone(),
            ..*self
        }
    }
}

impl Layout {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension, outermost first.
    #[inline]
    pub fn dims(&self) -> &[usize] {
        &self.dims
    }

    /// The elements from one index to the next, in each dimension. A dimension of size 1 has the
    /// stride that it would have with no gap.
    #[inline]
    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    /// Whether the elements lie in row-major order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        self.is_contiguous
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.dims.iter().product()
    }

    /// Whether a dimension is zero.
    pub fn is_empty(&self) -> bool {
        self.dims.contains(&0)
    }

    /// The device that holds the elements.
    pub fn device(&self) -> DeviceId {
        self.device
    }

    /// The address to pass to a kernel launched on `device`.
    /// [`Error::Unsupported`] for host memory or a strided view, and an error for another GPU's.
    ///
    /// If other streams use the tensor too, this makes the device's stream wait where it must. So
    /// ask for the address before each launch, and ask a [`ViewMut`](crate::ViewMut) if the kernel writes.
    #[inline]
    pub fn cuda_address(&self, device: &Device) -> Result<u64> {
        self.check_contiguous()?;
        self.strided_cuda_address(device)
    }

    /// As [`cuda_address`](Self::cuda_address), for a kernel that follows the [`strides`](Self::strides).
    #[inline]
    pub fn strided_cuda_address(&self, device: &Device) -> Result<u64> {
        if self.device == DeviceId::Cpu {
            return Err(Error::unsupported(
                "needs CUDA tensors, but they are on the cpu",
            ));
        }
        if self.device != device.id() {
            return Err(Error::invalid(format!(
                "a tensor on {} was passed to {}",
                self.device,
                device.id()
            )));
        }
        if let Some(origin) = &self.origin {
            origin
                .usage
                .claim(device.ordered_stream()?, origin.access)?;
        }
        Ok(self.address)
    }

    /// The address of the first element, for host code that follows the [`strides`](Self::strides).
    /// [`Error::Unsupported`] for a GPU's memory.
    #[inline]
    pub fn strided_host_address(&self) -> Result<u64> {
        if self.device != DeviceId::Cpu {
            return Err(Error::unsupported(format!(
                "needs host tensors, but they are on {}",
                self.device
            )));
        }
        Ok(self.address)
    }

    /// The first element, if it is on the host and of type `T`.
    pub(super) fn host_pointer<T: Element>(&self) -> Result<*mut T> {
        let address = self.strided_host_address()?;
        if self.dtype != T::DTYPE {
            return Err(Error::unsupported(format!(
                "needs {}, but the tensor is {}",
                T::DTYPE,
                self.dtype
            )));
        }
        Ok(address as *mut T)
    }

    #[inline]
    pub(super) fn check_contiguous(&self) -> Result<()> {
        if self.is_contiguous {
            return Ok(());
        }
        Err(Error::unsupported(format!(
            "needs a contiguous tensor, but {:?} has the strides {:?}",
            self.dims, self.strides
        )))
    }

    /// An error if writing one element could change another.
    pub(super) fn check_disjoint(&self) -> Result<()> {
        if strides::are_disjoint(&self.dims, &self.strides) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "a tensor of {:?} with the strides {:?} overlaps itself, so it cannot be written",
            self.dims, self.strides
        )))
    }

    /// The bytes from the first element to the end of the last, gaps included.
    pub fn span_bytes(&self) -> usize {
        let span = strides::span(&self.dims, &self.strides);
        self.dtype.bytes_of(span.unwrap_or(usize::MAX))
    }
}

/// Making layouts.
impl Layout {
    #[inline]
    pub(super) fn contiguous(
        device: DeviceId,
        address: u64,
        dtype: DType,
        dims: &[usize],
    ) -> Result<Self> {
        byte_len(dtype, dims)?;
        Ok(Self {
            address,
            dtype,
            dims: Dims::from_slice(dims),
            strides: strides::contiguous(dims),
            is_contiguous: true,
            device,
            origin: None,
        })
    }

    pub(super) fn strided(
        device: DeviceId,
        address: u64,
        dtype: DType,
        dims: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        if strides.len() != dims.len() {
            return Err(Error::invalid(format!(
                "the dims {dims:?} cannot have the strides {strides:?}: each needs one"
            )));
        }
        let mut layout = Self::contiguous(device, address, dtype, &[0])?;
        layout.dims = Dims::from_slice(dims);
        layout.strides = Dims::from_slice(strides);
        layout.settled()
    }

    /// The same layout over memory that is at `address`.
    #[inline]
    pub(super) fn placed(self, address: u64, origin: Option<Origin>) -> Self {
        Self {
            address,
            origin,
            ..self
        }
    }

    /// Changes how a launch through this layout is ordered. Part of a split view stays concurrent.
    #[inline]
    pub(super) fn with_access(mut self, access: Access) -> Self {
        if let Some(origin) = &mut self.origin
            && origin.access != Access::Concurrent
        {
            origin.access = access;
        }
        self
    }

    /// Checks and normalises dims and strides that have changed.
    fn settled(mut self) -> Result<Self> {
        strides::normalize(&self.dims, &mut self.strides);
        self.is_contiguous = self.strides == strides::contiguous(&self.dims);
        // Elements may repeat, so their number can overflow where the span does not.
        byte_len(DType::U8, &self.dims)?;
        let span = strides::span(&self.dims, &self.strides).unwrap_or(usize::MAX);
        if span.saturating_mul(self.dtype.size()) > isize::MAX as usize {
            return Err(Error::invalid(format!(
                "the size of {:?} with the strides {:?} overflows",
                self.dims, self.strides
            )));
        }
        if self.dtype.is_packed() && !self.is_empty() && !self.holds_whole_bytes() {
            return Err(splits_a_byte(self.dtype));
        }
        Ok(self)
    }

    /// Whether one dimension runs through pairs of packed elements, and the others step by bytes.
    fn holds_whole_bytes(&self) -> bool {
        let steps = self.dims.iter().zip(&self.strides);
        let mut odd_steps = steps.filter(|&(&size, stride)| size > 1 && !stride.is_multiple_of(2));
        let runs_through_pairs =
            |(size, &stride): (&usize, _)| stride == 1 && size.is_multiple_of(2);
        odd_steps.next().is_some_and(runs_through_pairs) && odd_steps.next().is_none()
    }

    fn size_of_dim(&self, dim: usize) -> Result<usize> {
        let missing = || {
            Error::invalid(format!(
                "a tensor of {:?} has no dimension {dim}",
                self.dims
            ))
        };
        self.dims.get(dim).copied().ok_or_else(missing)
    }

    pub(super) fn narrowed(mut self, dim: usize, start: usize, len: usize) -> Result<Self> {
        let size = self.size_of_dim(dim)?;
        if start > size || len > size - start {
            return Err(Error::invalid(format!(
                "a tensor of {:?} has no {len} entries from {start} on in dimension {dim}",
                self.dims
            )));
        }
        self.dims[dim] = len;
        if !self.is_empty() {
            let offset = start * self.strides[dim];
            if self.dtype.is_packed() && !offset.is_multiple_of(2) {
                return Err(splits_a_byte(self.dtype));
            }
            self.address += self.dtype.bytes_of(offset) as u64;
        }
        self.settled()
    }

    pub(super) fn rows(self, rows: std::ops::Range<usize>) -> Result<Self> {
        let has_rows = |&count: &usize| rows.start <= rows.end && rows.end <= count;
        if !self.dims.first().is_some_and(has_rows) {
            return Err(Error::invalid(format!(
                "a tensor of {:?} has no rows {rows:?}",
                self.dims
            )));
        }
        self.narrowed(0, rows.start, rows.len())
    }

    pub(super) fn split(self, dim: usize, at: usize) -> Result<(Self, Self)> {
        let whole = self.with_access(Access::Concurrent);
        let size = whole.size_of_dim(dim)?;
        let before = whole.clone().narrowed(dim, 0, at)?;
        let after = whole.narrowed(dim, at, size - at)?;
        Ok((before, after))
    }

    pub(super) fn transposed(mut self, first: usize, second: usize) -> Result<Self> {
        self.size_of_dim(first.max(second))?;
        self.dims.swap(first, second);
        self.strides.swap(first, second);
        self.settled()
    }

    pub(super) fn reshaped(mut self, dims: &[usize]) -> Result<Self> {
        if byte_len(DType::U8, dims)? != self.len() {
            return Err(Error::invalid(format!(
                "a tensor of {:?} cannot have the dims {dims:?}",
                self.dims
            )));
        }
        let strides = match self.is_contiguous {
            true => Some(strides::contiguous(dims)),
            false => strides::reshape(&self.dims, &self.strides, dims),
        };
        self.strides = strides.ok_or_else(|| {
            Error::invalid(format!(
                "a tensor of {:?} with the strides {:?} cannot have the dims {dims:?} without a copy",
                self.dims, self.strides
            ))
        })?;
        self.dims = Dims::from_slice(dims);
        self.settled()
    }

    pub(super) fn restrided(self, dims: &[usize], strides: &[usize]) -> Result<Self> {
        // The gaps of a strided view may be someone else's.
        if !self.is_contiguous {
            return Err(Error::invalid(
                "only a contiguous view can be given other strides",
            ));
        }
        let layout = Self::strided(self.device, self.address, self.dtype, dims, strides)?;
        if layout.span_bytes() > self.span_bytes() {
            return Err(Error::invalid(format!(
                "the dims {dims:?} with the strides {strides:?} reach past the {} elements of the view",
                self.len()
            )));
        }
        Ok(layout.placed(self.address, self.origin))
    }

    pub(super) fn reinterpreted(mut self, dtype: DType) -> Result<Self> {
        let old_bits = self.dtype.bits();
        if old_bits == dtype.bits() {
            self.dtype = dtype;
            return Ok(self);
        }
        let refusal = format!(
            "{} {:?} with the strides {:?} does not hold whole, aligned rows of {dtype}",
            self.dtype, self.dims, self.strides
        );
        let convert = |elements: &mut usize| {
            let bits = elements.checked_mul(old_bits);
            let bits = bits.filter(|bits| bits.is_multiple_of(dtype.bits()));
            *elements = bits.ok_or_else(|| Error::invalid(&refusal))? / dtype.bits();
            Ok::<_, Error>(())
        };
        let is_aligned = self.address.is_multiple_of(dtype.size() as u64);
        let (Some(width), Some((1, outer_strides)), true) = (
            self.dims.last_mut(),
            self.strides.split_last_mut(),
            is_aligned,
        ) else {
            return Err(Error::invalid(refusal));
        };
        convert(width)?;
        outer_strides.iter_mut().try_for_each(convert)?;
        self.dtype = dtype;
        self.settled()
    }
}

pub(super) fn splits_a_byte(dtype: DType) -> Error {
    Error::invalid(format!(
        "two {dtype} elements share a byte, so rows must start and end at even elements"
    ))
}
