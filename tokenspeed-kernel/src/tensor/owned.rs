//! Tensors that own their memory.

use std::ops::{Deref, Range};

use cudarc::driver::sys;
use rayon::prelude::*;

use super::{Layout, View, ViewMut, layout::Origin, strides::RowOffsets};
use crate::{DType, Device, Element, Error, Result, cuda::check, device::buffer::Buffer};

/// A multiple of this keeps the alignment of the allocation.
const GUARD_ALIGNMENT: usize = 1024;
const MAX_GUARD_BYTES: usize = 1 << 30;

/// A tensor on one device. It is contiguous unless it was made by [`strided`](Self::strided).
///
/// It may be used on any stream of its GPU: uses that conflict are ordered with events, and streams
/// that only read it wait once.
///
/// ```
/// use tokenspeed_kernel::{Device, Tensor};
/// let tensor = Tensor::from_slice(&Device::cpu(), &[1.0f32, 2.0, 3.0, 4.0], &[2, 2])?;
/// assert_eq!(tensor.view().as_slice::<f32>()?[3], 4.0);
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
#[derive(Debug)]
pub struct Tensor {
    layout: Layout,
    pub(super) buffer: Buffer,
    guard_bytes: usize,
}

impl Tensor {
    /// The byte of guard bands and gaps. Repeated, it is NaN in every dtype that has one.
    pub const POISON: u8 = 0xff;

    /// A tensor of zero bytes.
    pub fn zeros(device: &Device, dtype: DType, dims: &[usize]) -> Result<Self> {
        Self::guarded(device, dtype, dims, 0)
    }

    /// A copy of `values` on `device`.
    pub fn from_slice<T: Element>(device: &Device, values: &[T], dims: &[usize]) -> Result<Self> {
        View::from_slice(values, dims)?;
        Self::from_bytes(device, T::DTYPE, bytemuck::cast_slice(values), dims)
    }

    /// A copy on `device` of elements that are given as bytes, as packed ones are.
    pub fn from_bytes(device: &Device, dtype: DType, bytes: &[u8], dims: &[usize]) -> Result<Self> {
        let mut tensor = Self::zeros(device, dtype, dims)?;
        tensor.write_bytes(bytes)?;
        Ok(tensor)
    }

    /// A tensor of zeros between two bands of [`POISON`](Self::POISON), of at least `guard_bytes`
    /// each, so that [`damaged_guard`](Self::damaged_guard) can find stray writes.
    pub fn guarded(
        device: &Device,
        dtype: DType,
        dims: &[usize],
        guard_bytes: usize,
    ) -> Result<Self> {
        let layout = Layout::contiguous(device.id(), 0, dtype, dims)?;
        Self::allocate(device, layout, guard_bytes)
    }

    /// As [`guarded`](Self::guarded), with strides, and poison in the gaps that they leave.
    ///
    /// The methods that copy elements take and give them in row-major order with no gaps. Those
    /// that write put fresh poison in the gaps.
    pub fn strided(
        device: &Device,
        dtype: DType,
        dims: &[usize],
        strides: &[usize],
        guard_bytes: usize,
    ) -> Result<Self> {
        let layout = Layout::strided(device.id(), 0, dtype, dims, strides)?;
        layout.check_disjoint()?;
        if dtype.is_packed() && layout.strides().last() != Some(&1) {
            return Err(Error::invalid(format!(
                "a tensor of {dtype} needs contiguous rows"
            )));
        }
        Self::allocate(device, layout, guard_bytes)
    }

    fn allocate(device: &Device, layout: Layout, guard_bytes: usize) -> Result<Self> {
        let guard_bytes = guard_bytes
            .min(MAX_GUARD_BYTES)
            .next_multiple_of(GUARD_ALIGNMENT);
        let bytes = layout.span_bytes() + 2 * guard_bytes;
        let buffer = Buffer::new(device.ordered_stream().ok(), bytes)?;
        let address = buffer.address() + guard_bytes as u64;
        let mut tensor = Self {
            layout: layout.placed(address, buffer.usage().map(Origin::owned)),
            buffer,
            guard_bytes,
        };
        // Host memory starts zeroed, and stays unmapped until it is touched.
        if device.id().is_cuda() || !tensor.is_contiguous() {
            tensor.fill_bytes(0)?;
        }
        tensor.restore_guards()?;
        Ok(tensor)
    }

    /// A copy of `source` with the same strides, made in the order of the device's stream.
    #[doc(hidden)]
    pub fn copy_of(device: &Device, source: &Layout) -> Result<Self> {
        source.check_disjoint()?;
        let buffer = Buffer::new(device.ordered_stream().ok(), source.span_bytes())?;
        let origin = buffer.usage().map(Origin::owned);
        let mut copy = Self {
            layout: source.clone().placed(buffer.address(), origin),
            buffer,
            guard_bytes: 0,
        };
        copy.copy_from(device, source)?;
        Ok(copy)
    }

    /// Copies the elements and gaps of a tensor that has the same layout, with no wait for a GPU.
    #[doc(hidden)]
    pub fn copy_from(&mut self, device: &Device, source: &Layout) -> Result<()> {
        self.view_mut().copy_from(device, source)
    }

    /// Borrows the tensor for reading.
    #[inline]
    pub fn view(&self) -> View<'_> {
        View::of(self.layout.clone())
    }

    /// Borrows the tensor for writing.
    #[inline]
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::of(self.layout.clone())
    }

    /// The size of the elements in bytes.
    pub fn byte_len(&self) -> usize {
        self.dtype().bytes_of(self.len())
    }

    /// Copies the elements to the host, after the work that is queued on them.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if self.dtype() != T::DTYPE {
            return Err(Error::invalid(format!(
                "asked for {} elements of a {} tensor",
                T::DTYPE,
                self.dtype()
            )));
        }
        let mut values = vec![T::zeroed(); self.len()];
        self.read_bytes(0, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// Copies the elements to the host as `f32`, which holds every float dtype exactly.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        self.decode(|value| value as f32)
    }

    /// Copies the elements to the host as `f64`, which holds all but integers above 2⁵³ exactly.
    pub fn to_f64(&self) -> Result<Vec<f64>> {
        self.decode(|value| value)
    }

    fn decode<T: Send>(&self, narrow: impl Fn(f64) -> T + Sync) -> Result<Vec<T>> {
        crate::fork::keep_rayon_working();
        let dtype = self.dtype();
        let bytes = self.to_bytes()?;
        let element = |index| narrow(dtype.decode_at(&bytes, index));
        Ok((0..self.len()).into_par_iter().map(element).collect())
    }

    /// Copies the elements' bytes to the host.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.byte_len()];
        self.read_bytes(0, &mut bytes)?;
        Ok(bytes)
    }

    /// Fills `bytes` with the tensor's from `offset` on, after the work that is queued on them.
    pub fn read_bytes(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.check_byte_range(offset, bytes.len())?;
        if self.is_contiguous() {
            return self.buffer.read(self.guard_bytes + offset, bytes);
        }
        let span = self.read_span()?;
        let mut gathered = Vec::with_capacity(self.byte_len());
        for run in self.byte_runs() {
            gathered.extend_from_slice(&span[run]);
        }
        bytes.copy_from_slice(&gathered[offset..][..bytes.len()]);
        Ok(())
    }

    /// Replaces every element, at the same address.
    pub fn write_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        if bytes.len() != self.byte_len() {
            return Err(Error::invalid(format!(
                "{} bytes were given for a tensor of {}",
                bytes.len(),
                self.byte_len()
            )));
        }
        if self.is_contiguous() {
            return self.buffer.write(self.guard_bytes, bytes);
        }
        let mut span = self.span_of(Self::POISON)?;
        let mut rest = bytes;
        for run in self.byte_runs() {
            let (own, later) = rest.split_at(run.len());
            span[run].copy_from_slice(own);
            rest = later;
        }
        self.buffer.write(self.guard_bytes, &span)
    }

    /// Replaces the bytes of a contiguous tensor from `offset` on.
    pub fn write_bytes_at(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        if !self.is_contiguous() {
            return Err(Error::unsupported(
                "a part of a strided tensor cannot be written",
            ));
        }
        self.check_byte_range(offset, bytes.len())?;
        self.buffer.write(self.guard_bytes + offset, bytes)
    }

    fn check_byte_range(&self, offset: usize, len: usize) -> Result<()> {
        if offset.saturating_add(len) > self.byte_len() {
            return Err(Error::invalid(format!(
                "{len} bytes at offset {offset} exceed a tensor of {}",
                self.byte_len()
            )));
        }
        Ok(())
    }

    /// Sets every byte of every element.
    pub fn fill_bytes(&mut self, byte: u8) -> Result<()> {
        if self.is_contiguous() || byte == Self::POISON {
            return self.buffer.fill(self.guard_bytes, self.span_bytes(), byte);
        }
        self.write_bytes(&vec![byte; self.byte_len()])
    }

    /// The offset from the tensor's start of the first guard byte that was overwritten.
    pub fn damaged_guard(&self) -> Result<Option<isize>> {
        let mut band = vec![0; self.guard_bytes];
        for start in self.guard_starts() {
            self.buffer.read(start, &mut band)?;
            if let Some(index) = first_without_poison(&band) {
                return Ok(Some((start + index) as isize - self.guard_bytes as isize));
            }
        }
        Ok(None)
    }

    /// The offset from the tensor's start of the first byte in a gap that was overwritten.
    pub fn damaged_gap(&self) -> Result<Option<usize>> {
        if self.span_bytes() == self.byte_len() {
            return Ok(None);
        }
        let mut span = self.read_span()?;
        for run in self.byte_runs() {
            span[run].fill(Self::POISON);
        }
        Ok(first_without_poison(&span))
    }

    /// Fills both guard bands anew.
    pub fn restore_guards(&mut self) -> Result<()> {
        if self.guard_bytes == 0 {
            return Ok(());
        }
        for start in self.guard_starts() {
            self.buffer.fill(start, self.guard_bytes, Self::POISON)?;
        }
        Ok(())
    }

    fn guard_starts(&self) -> [usize; 2] {
        [0, self.guard_bytes + self.span_bytes()]
    }

    /// Host memory for the elements and the gaps between them.
    fn span_of(&self, byte: u8) -> Result<Vec<u8>> {
        let bytes = self.span_bytes();
        let mut span = Vec::new();
        span.try_reserve_exact(bytes)
            .map_err(|_| Error::OutOfMemory {
                bytes,
                device: "cpu".into(),
            })?;
        span.resize(bytes, byte);
        Ok(span)
    }

    fn read_span(&self) -> Result<Vec<u8>> {
        let mut span = self.span_of(0)?;
        self.buffer.read(self.guard_bytes, &mut span)?;
        Ok(span)
    }

    /// Where the elements lie in the span, in row-major order: a row at a time if rows are
    /// contiguous, and otherwise an element at a time.
    fn byte_runs(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let dtype = self.dtype();
        let rows = RowOffsets::new(self.dims(), self.strides());
        let width = self.dims().last().copied().unwrap_or(1);
        let step = self.strides().last().copied().unwrap_or(1);
        let run_len = if step == 1 { width } else { 1 };
        (0..rows.count).flat_map(move |row| {
            let first = rows.of(row);
            (0..width).step_by(run_len).map(move |column| {
                let start = dtype.bytes_of(first + column * step);
                start..start + dtype.bytes_of(run_len)
            })
        })
    }
}

fn first_without_poison(bytes: &[u8]) -> Option<usize> {
    bytes.iter().position(|&byte| byte != Tensor::POISON)
}

impl Deref for Tensor {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        &self.layout
    }
}

impl ViewMut<'_> {
    /// As [`Tensor::copy_from`]. It also writes the gaps, so those must be this view's own.
    pub(crate) fn copy_from(&mut self, device: &Device, source: &Layout) -> Result<()> {
        let bytes = self.span_bytes();
        if source.span_bytes() != bytes || source.strides() != self.strides() {
            return Err(Error::invalid("a copy needs the layout of its source"));
        }
        let Ok(stream) = device.stream() else {
            let from = source.strided_host_address()? as *const u8;
            let to = self.strided_host_address()? as *mut u8;
            // SAFETY: both spans have this size, and this one is borrowed exclusively.
            unsafe { to.copy_from(from, bytes) };
            return Ok(());
        };
        let from = source.strided_cuda_address(device)?;
        let to = self.strided_cuda_address(device)?;
        stream.context().bind_to_thread()?;
        // SAFETY: as above.
        let status = unsafe { sys::cuMemcpyDtoDAsync_v2(to, from, bytes, stream.cu_stream()) };
        check("cuMemcpyDtoDAsync", status)
    }
}
