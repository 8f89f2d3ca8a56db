//! Borrowed tensors, over anyone's memory.

use std::{
    marker::PhantomData,
    ops::{Deref, Range},
    slice,
    sync::Arc,
};

use cudarc::driver::{DevicePtr, DevicePtrMut, DeviceSlice};

use super::{Layout, Rows, RowsMut, layout::Origin, strides};
use crate::{
    DType, Device, DeviceId, Element, Error, Result,
    device::usage::{Access, Usage},
};

/// A tensor that a kernel reads.
///
/// No method copies elements. A view of part of a tensor is strided: its rows have gaps between them.
///
/// ```
/// use tokenspeed_kernel::View;
/// let matrix = View::from_slice(&[1, 2, 3, 4, 5, 6], &[2, 3])?;
/// let right = matrix.narrow(1, 1, 2)?;
/// assert_eq!((right.dims(), right.strides()), (&[2, 2][..], &[3, 1][..]));
/// assert_eq!(right.as_rows::<i32>()?[1], [5, 6]);
/// assert_eq!(matrix.transpose(0, 1)?.strides(), [1, 3]);
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct View<'a>(Layout, PhantomData<&'a [u8]>);

impl<'a> View<'a> {
    /// The memory of `layout` must be borrowed for `'a`.
    #[inline]
    pub(super) fn of(layout: Layout) -> Self {
        Self(layout, PhantomData)
    }

    /// Views host memory.
    #[inline]
    pub fn from_slice<T: Element>(values: &'a [T], dims: &[usize]) -> Result<Self> {
        let address = values.as_ptr() as u64;
        slice_layout::<T>(DeviceId::Cpu, address, values.len(), dims).map(Self::of)
    }

    /// Views a cudarc slice of the device's stream.
    pub fn from_cuda<T: Element>(
        device: &Device,
        slice: &'a impl DevicePtr<T>,
        dims: &[usize],
    ) -> Result<Self> {
        check_same_stream(device, slice)?;
        let (address, _ordered) = slice.device_ptr(device.stream()?);
        cudarc_layout::<T>(device, address, slice.len(), dims).map(Self::of)
    }

    /// Views memory of `device` by its address. Its uses on other streams are yours to order.
    ///
    /// # Safety
    /// The memory must hold `dims` elements of `dtype`, and stay valid and unchanged during `'a`
    /// and until the kernels that were given the view have run.
    pub unsafe fn from_raw(
        device: &Device,
        address: u64,
        dtype: DType,
        dims: &[usize],
    ) -> Result<Self> {
        // SAFETY: the caller vouches for the elements.
        unsafe { Self::from_raw_strided(device, address, dtype, dims, &strides::contiguous(dims)) }
    }

    /// As [`from_raw`](Self::from_raw), with strides in elements, as PyTorch and DLPack give them.
    ///
    /// # Safety
    /// As `from_raw`, for the elements that the strides reach.
    pub unsafe fn from_raw_strided(
        device: &Device,
        address: u64,
        dtype: DType,
        dims: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        raw_layout(device, address, dtype, dims, strides).map(Self::of)
    }

    /// The elements. [`Error::Unsupported`] unless they are on the host, contiguous and of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T]> {
        let first = self.host_pointer()?;
        self.check_contiguous()?;
        // SAFETY: the view borrows these elements for `'a`, and their type was checked.
        Ok(unsafe { slice::from_raw_parts(first, self.len()) })
    }

    /// The rows along the last dimension, at any pitch. [`Error::Unsupported`] unless they are on
    /// the host, of type `T`, and each is contiguous.
    pub fn as_rows<T: Element>(&self) -> Result<Rows<'a, T>> {
        // SAFETY: the view borrows these elements for `'a`.
        unsafe { Rows::new(&self.0) }
    }

    /// The same elements under other dimensions. An error if the strides do not allow that.
    pub fn reshape(&self, dims: &[usize]) -> Result<Self> {
        self.0.clone().reshaped(dims).map(Self::of)
    }

    /// A range of the outermost dimension.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        self.0.clone().rows(rows).map(Self::of)
    }

    /// The `len` entries of dimension `dim` from `start` on.
    pub fn narrow(&self, dim: usize, start: usize, len: usize) -> Result<Self> {
        self.0.clone().narrowed(dim, start, len).map(Self::of)
    }

    /// The view with two dimensions swapped.
    pub fn transpose(&self, first: usize, second: usize) -> Result<Self> {
        self.0.clone().transposed(first, second).map(Self::of)
    }

    /// Elements of this contiguous view, under any dimensions and strides that stay inside it.
    pub fn as_strided(&self, dims: &[usize], strides: &[usize]) -> Result<Self> {
        self.0.clone().restrided(dims, strides).map(Self::of)
    }

    /// The same bytes as elements of `dtype`, which scales the last dimension. Packed elements
    /// come from bytes, and are read as bytes, in this way.
    ///
    /// ```
    /// use tokenspeed_kernel::{DType, View};
    /// let weights = View::from_slice(&[0u8; 64], &[4, 16])?.reinterpret(DType::I4)?;
    /// assert_eq!(weights.dims(), [4, 32]);
    /// # Ok::<(), tokenspeed_kernel::Error>(())
    /// ```
    pub fn reinterpret(&self, dtype: DType) -> Result<Self> {
        self.0.clone().reinterpreted(dtype).map(Self::of)
    }

    /// The same view for a shorter time.
    #[inline]
    pub fn reborrow(&self) -> View<'_> {
        self.clone()
    }
}

/// A tensor that a kernel writes. It may be strided like a [`View`], but no two of its elements
/// share memory.
///
/// ```
/// use tokenspeed_kernel::ViewMut;
/// let mut fused = [0.0f32; 2 * 6];
/// let (q, k) = ViewMut::from_slice(&mut fused, &[2, 3, 2])?.split(1, 2)?;
/// assert_eq!((q.dims(), k.dims()), (&[2, 2, 2][..], &[2, 1, 2][..]));
/// k.into_rows::<f32>()?[1].fill(7.0);
/// assert_eq!(fused[9..], [0.0, 7.0, 7.0]);
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
#[derive(Debug)]
pub struct ViewMut<'a>(Layout, PhantomData<&'a mut [u8]>);

impl<'a> ViewMut<'a> {
    /// The memory of `layout` must be borrowed exclusively for `'a`.
    #[inline]
    pub(super) fn of(layout: Layout) -> Self {
        Self(layout.with_access(Access::Write), PhantomData)
    }

    /// Views host memory.
    #[inline]
    pub fn from_slice<T: Element>(values: &'a mut [T], dims: &[usize]) -> Result<Self> {
        let address = values.as_mut_ptr() as u64;
        slice_layout::<T>(DeviceId::Cpu, address, values.len(), dims).map(Self::of)
    }

    /// Views a cudarc slice of the device's stream.
    pub fn from_cuda<T: Element>(
        device: &Device,
        slice: &'a mut impl DevicePtrMut<T>,
        dims: &[usize],
    ) -> Result<Self> {
        check_same_stream(device, slice)?;
        let len = slice.len();
        let (address, _ordered) = slice.device_ptr_mut(device.stream()?);
        cudarc_layout::<T>(device, address, len, dims).map(Self::of)
    }

    /// Views memory of `device` by its address.
    ///
    /// # Safety
    /// As [`View::from_raw`], and nothing else may read the memory in that time.
    pub unsafe fn from_raw(
        device: &Device,
        address: u64,
        dtype: DType,
        dims: &[usize],
    ) -> Result<Self> {
        // SAFETY: the caller vouches for the elements.
        unsafe { Self::from_raw_strided(device, address, dtype, dims, &strides::contiguous(dims)) }
    }

    /// As [`from_raw`](Self::from_raw), with strides in elements, as PyTorch and DLPack give them.
    ///
    /// # Safety
    /// As `from_raw`, for the elements that the strides reach.
    pub unsafe fn from_raw_strided(
        device: &Device,
        address: u64,
        dtype: DType,
        dims: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let layout = raw_layout(device, address, dtype, dims, strides)?;
        layout.check_disjoint()?;
        Ok(Self::of(layout))
    }

    /// The elements. [`Error::Unsupported`] unless they are on the host, contiguous and of type `T`.
    pub fn into_slice<T: Element>(self) -> Result<&'a mut [T]> {
        let first = self.host_pointer()?;
        self.check_contiguous()?;
        // SAFETY: the view borrows these elements exclusively for `'a`, and their type was checked.
        Ok(unsafe { slice::from_raw_parts_mut(first, self.len()) })
    }

    /// As [`View::as_rows`], to write.
    pub fn into_rows<T: Element>(self) -> Result<RowsMut<'a, T>> {
        // SAFETY: the view borrows these elements exclusively for `'a`, and they are disjoint.
        unsafe { RowsMut::new(&self.0) }
    }

    /// The same elements under other dimensions. An error if the strides do not allow that.
    pub fn reshape(self, dims: &[usize]) -> Result<Self> {
        self.0.reshaped(dims).map(Self::of)
    }

    /// A range of the outermost dimension.
    pub fn rows(self, rows: Range<usize>) -> Result<Self> {
        self.0.rows(rows).map(Self::of)
    }

    /// The `len` entries of dimension `dim` from `start` on.
    pub fn narrow(self, dim: usize, start: usize, len: usize) -> Result<Self> {
        self.0.narrowed(dim, start, len).map(Self::of)
    }

    /// The view with two dimensions swapped.
    pub fn transpose(self, first: usize, second: usize) -> Result<Self> {
        self.0.transposed(first, second).map(Self::of)
    }

    /// As [`View::as_strided`]. An error if two elements would share memory.
    pub fn into_strided(self, dims: &[usize], strides: &[usize]) -> Result<Self> {
        let layout = self.0.restrided(dims, strides)?;
        layout.check_disjoint()?;
        Ok(Self::of(layout))
    }

    /// As [`View::reinterpret`].
    pub fn reinterpret(self, dtype: DType) -> Result<Self> {
        self.0.reinterpreted(dtype).map(Self::of)
    }

    /// The outermost dimension before `row`, and from it on.
    pub fn split_at(self, row: usize) -> Result<(Self, Self)> {
        self.split(0, row)
    }

    /// Dimension `dim` before `at`, and from it on.
    pub fn split(self, dim: usize, at: usize) -> Result<(Self, Self)> {
        let (before, after) = self.0.split(dim, at)?;
        Ok((Self::of(before), Self::of(after)))
    }

    /// The same view for a shorter time, leaving this one usable afterwards.
    #[inline]
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut(self.0.clone(), PhantomData)
    }

    /// The same elements to read, leaving this view usable afterwards.
    #[inline]
    pub fn as_view(&self) -> View<'_> {
        View::of(self.0.clone().with_access(Access::Read))
    }

    /// Gives up the right to write.
    #[inline]
    pub fn into_view(self) -> View<'a> {
        View::of(self.0.with_access(Access::Read))
    }
}

impl Deref for View<'_> {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        &self.0
    }
}

impl Deref for ViewMut<'_> {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        &self.0
    }
}

#[inline]
fn slice_layout<T: Element>(
    device: DeviceId,
    address: u64,
    len: usize,
    dims: &[usize],
) -> Result<Layout> {
    let layout = Layout::contiguous(device, address, T::DTYPE, dims)?;
    let needed = layout.len();
    if needed != len {
        return Err(Error::invalid(format!(
            "dims {dims:?} need {needed} elements, but the memory holds {len}"
        )));
    }
    Ok(layout)
}

fn cudarc_layout<T: Element>(
    device: &Device,
    address: u64,
    len: usize,
    dims: &[usize],
) -> Result<Layout> {
    let origin = Origin {
        usage: Usage::new(device.ordered_stream()?),
        access: Access::Read,
        is_lent: true,
    };
    Ok(slice_layout::<T>(device.id(), address, len, dims)?.placed(address, Some(origin)))
}

fn raw_layout(
    device: &Device,
    address: u64,
    dtype: DType,
    dims: &[usize],
    strides: &[usize],
) -> Result<Layout> {
    let alignment = dtype.size() as u64;
    // PyTorch gives an empty tensor a null address, which no slice may have.
    let address = if address == 0 && dims.contains(&0) {
        alignment
    } else {
        address
    };
    if address == 0 || !address.is_multiple_of(alignment) {
        return Err(Error::invalid(format!(
            "{address:#x} is not an address of {dtype} elements"
        )));
    }
    Layout::strided(device.id(), address, dtype, dims, strides)
}

/// cudarc frees and reuses a slice in the order of its own stream, so a view must know that stream.
fn check_same_stream<T>(device: &Device, slice: &impl DeviceSlice<T>) -> Result<()> {
    let ours = device.stream()?;
    if Arc::ptr_eq(ours, slice.stream()) || ours == slice.stream() {
        return Ok(());
    }
    Err(Error::invalid(
        "the slice belongs to another stream: make the device with `Device::from_stream`, or use `from_raw`",
    ))
}
