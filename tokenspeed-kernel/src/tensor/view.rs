//! Borrowed tensors: row-major and contiguous, over anyone's memory.

use std::{
    marker::PhantomData,
    ops::{Deref, Range},
    sync::Arc,
};

use cudarc::driver::{DevicePtr, DevicePtrMut, DeviceSlice};
use smallvec::SmallVec;

use super::byte_len;
use crate::{DType, Device, DeviceId, Element, Error, Result};

/// Where a tensor's elements are and what they are. [`View`] and [`ViewMut`] dereference to it.
#[derive(Debug)]
pub struct Layout {
    pub(super) address: u64,
    pub(super) dtype: DType,
    pub(super) dims: SmallVec<[usize; 4]>,
    pub(super) device: DeviceId,
}

impl Clone for Layout {
    /// `SmallVec::clone` goes element by element.
    #[inline]
    fn clone(&self) -> Self {
        Self {
            dims: SmallVec::from_slice(&self.dims),
            ..*self
        }
    }
}

impl Layout {
    fn over<T: Element>(
        address: u64,
        len: usize,
        dims: &[usize],
        device: DeviceId,
    ) -> Result<Self> {
        let needed = byte_len(T::DTYPE, dims)? / size_of::<T>();
        if needed != len {
            return Err(Error::invalid(format!(
                "dims {dims:?} need {needed} elements, but the memory holds {len}"
            )));
        }
        Ok(Self {
            address,
            dtype: T::DTYPE,
            dims: SmallVec::from_slice(dims),
            device,
        })
    }

    fn raw(device: &Device, address: u64, dtype: DType, dims: &[usize]) -> Result<Self> {
        byte_len(dtype, dims)?;
        if address == 0 || !address.is_multiple_of(dtype.size() as u64) {
            return Err(Error::invalid(format!(
                "{address:#x} is not an address of {dtype} elements"
            )));
        }
        Ok(Self {
            address,
            dtype,
            dims: SmallVec::from_slice(dims),
            device: device.id(),
        })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension, outermost first.
    pub fn dims(&self) -> &[usize] {
        &self.dims
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.dims.iter().product()
    }

    /// Whether a dimension is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The device that holds the elements.
    pub fn device(&self) -> DeviceId {
        self.device
    }

    /// The address to pass to a kernel launched on `device`.
    /// [`Error::Unsupported`] for host memory, and an error for another GPU's.
    pub fn cuda_address(&self, device: &Device) -> Result<u64> {
        match self.device {
            DeviceId::Cpu => Err(Error::unsupported(
                "needs CUDA tensors, but they are on the cpu",
            )),
            own if own != device.id() => Err(Error::invalid(format!(
                "a tensor on {own} was passed to {}",
                device.id()
            ))),
            _ => Ok(self.address),
        }
    }

    fn reshaped(&self, dims: &[usize]) -> Result<Self> {
        if byte_len(self.dtype, dims)? != self.len() * self.dtype.size() {
            return Err(Error::invalid(format!(
                "a tensor of {:?} cannot have the dims {dims:?}",
                self.dims
            )));
        }
        Ok(Self {
            dims: SmallVec::from_slice(dims),
            ..*self
        })
    }

    fn rows(&self, rows: Range<usize>) -> Result<Self> {
        let Some((_, inner)) = self
            .dims
            .split_first()
            .filter(|(len, _)| rows.start <= rows.end && rows.end <= **len)
        else {
            return Err(Error::invalid(format!(
                "a tensor of {:?} has no rows {rows:?}",
                self.dims
            )));
        };
        let mut part = self.clone();
        part.address += (rows.start * byte_len(self.dtype, inner)?) as u64;
        part.dims[0] = rows.len();
        Ok(part)
    }

    fn host_elements<T: Element>(&self) -> Result<*mut [T]> {
        if self.device != DeviceId::Cpu {
            return Err(Error::unsupported(format!(
                "needs host tensors, but they are on {}",
                self.device
            )));
        }
        if self.dtype != T::DTYPE {
            return Err(Error::unsupported(format!(
                "needs {}, but the tensor is {}",
                T::DTYPE,
                self.dtype
            )));
        }
        Ok(std::ptr::slice_from_raw_parts_mut(
            self.address as *mut T,
            self.len(),
        ))
    }
}

/// cudarc frees and reuses a slice in the order of its own stream, so no other may touch it unseen.
fn check_same_stream<T>(device: &Device, slice: &impl DeviceSlice<T>) -> Result<()> {
    let (ours, theirs) = (device.stream()?, slice.stream());
    if Arc::ptr_eq(ours, theirs) || ours == theirs {
        return Ok(());
    }
    Err(Error::invalid(
        "the slice belongs to another stream: make the device with `Device::from_stream`, or use `from_raw`",
    ))
}

/// A tensor that a kernel reads.
#[derive(Clone, Debug)]
pub struct View<'a>(pub(super) Layout, pub(super) PhantomData<&'a [u8]>);

impl<'a> View<'a> {
    /// Views host memory.
    pub fn from_slice<T: Element>(values: &'a [T], dims: &[usize]) -> Result<Self> {
        Ok(Self(
            Layout::over::<T>(values.as_ptr() as u64, values.len(), dims, DeviceId::Cpu)?,
            PhantomData,
        ))
    }

    /// Views a cudarc slice of the device's stream.
    pub fn from_cuda<T: Element>(
        device: &Device,
        slice: &'a impl DevicePtr<T>,
        dims: &[usize],
    ) -> Result<Self> {
        check_same_stream(device, slice)?;
        let (address, _ordered) = slice.device_ptr(device.stream()?);
        Ok(Self(
            Layout::over::<T>(address, slice.len(), dims, device.id())?,
            PhantomData,
        ))
    }

    /// Views memory of `device` by its address.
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
        Ok(Self(
            Layout::raw(device, address, dtype, dims)?,
            PhantomData,
        ))
    }

    /// The elements. [`Error::Unsupported`] unless they are on the host and of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T]> {
        // SAFETY: the view borrows this host memory for `'a`, and its type was checked.
        Ok(unsafe { &*self.0.host_elements()? })
    }

    /// The same elements under other dimensions.
    pub fn reshape(&self, dims: &[usize]) -> Result<Self> {
        Ok(Self(self.0.reshaped(dims)?, PhantomData))
    }

    /// A range of the outermost dimension.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        Ok(Self(self.0.rows(rows)?, PhantomData))
    }

    /// The same view for a shorter time.
    pub fn reborrow(&self) -> View<'_> {
        self.clone()
    }
}

/// A tensor that a kernel writes.
#[derive(Debug)]
pub struct ViewMut<'a>(pub(super) Layout, pub(super) PhantomData<&'a mut [u8]>);

impl<'a> ViewMut<'a> {
    /// Views host memory.
    pub fn from_slice<T: Element>(values: &'a mut [T], dims: &[usize]) -> Result<Self> {
        Ok(Self(
            Layout::over::<T>(
                values.as_mut_ptr() as u64,
                values.len(),
                dims,
                DeviceId::Cpu,
            )?,
            PhantomData,
        ))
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
        Ok(Self(
            Layout::over::<T>(address, len, dims, device.id())?,
            PhantomData,
        ))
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
        Ok(Self(
            Layout::raw(device, address, dtype, dims)?,
            PhantomData,
        ))
    }

    /// The elements. [`Error::Unsupported`] unless they are on the host and of type `T`.
    pub fn into_slice<T: Element>(self) -> Result<&'a mut [T]> {
        // SAFETY: the view borrows this host memory exclusively for `'a`, and its type was checked.
        Ok(unsafe { &mut *self.0.host_elements()? })
    }

    /// The same elements under other dimensions.
    pub fn reshape(self, dims: &[usize]) -> Result<Self> {
        Ok(Self(self.0.reshaped(dims)?, PhantomData))
    }

    /// A range of the outermost dimension.
    pub fn rows(self, rows: Range<usize>) -> Result<Self> {
        Ok(Self(self.0.rows(rows)?, PhantomData))
    }

    /// The outermost dimension before `row`, and from it on.
    pub fn split_at(self, row: usize) -> Result<(Self, Self)> {
        let before = self.0.rows(0..row)?;
        Ok((
            Self(before, PhantomData),
            Self(self.0.rows(row..self.dims()[0])?, PhantomData),
        ))
    }

    /// The same view for a shorter time, leaving this one usable afterwards.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut(self.0.clone(), PhantomData)
    }

    /// Gives up the right to write.
    pub fn into_view(self) -> View<'a> {
        View(self.0, PhantomData)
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
