//! Tensors that own their memory, and views of any memory.

mod view;

use std::{marker::PhantomData, ops::Deref};

use rayon::prelude::*;
pub use view::{Layout, View, ViewMut};

use crate::{DType, Device, Element, Error, Result, device::buffer::Buffer};

/// A contiguous row-major tensor on one device.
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
    buffer: Buffer,
    guard_bytes: usize,
}

/// The size of a tensor, or an error if it overflows.
pub(crate) fn byte_len(dtype: DType, dims: &[usize]) -> Result<usize> {
    let bytes = dims
        .iter()
        .try_fold(dtype.size(), |bytes, &dim| bytes.checked_mul(dim));
    bytes
        .filter(|&bytes| bytes <= isize::MAX as usize)
        .ok_or_else(|| Error::invalid(format!("the size of {dims:?} {dtype} elements overflows")))
}

impl Tensor {
    /// The byte of guard bands. Repeated, it is NaN in every float dtype.
    pub const POISON: u8 = 0xff;

    /// A tensor of zeros.
    pub fn zeros(device: &Device, dtype: DType, dims: &[usize]) -> Result<Self> {
        Self::guarded(device, dtype, dims, 0)
    }

    /// A copy of `values` on `device`.
    pub fn from_slice<T: Element>(device: &Device, values: &[T], dims: &[usize]) -> Result<Self> {
        View::from_slice(values, dims)?;
        let mut tensor = Self::zeros(device, T::DTYPE, dims)?;
        tensor.write_bytes(bytemuck::cast_slice(values))?;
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
        let bytes = byte_len(dtype, dims)?;
        // A multiple of 1 KiB keeps the alignment of the allocation.
        let guard_bytes = guard_bytes.min(1 << 30).next_multiple_of(1024);
        let mut buffer = Buffer::new(device.stream().ok(), bytes + 2 * guard_bytes)?;
        if device.id().is_cuda() {
            buffer.fill(guard_bytes, bytes, 0)?;
        }
        let layout = Layout {
            address: buffer.address() + guard_bytes as u64,
            dtype,
            dims: dims.into(),
            device: device.id(),
        };
        let mut tensor = Self {
            layout,
            buffer,
            guard_bytes,
        };
        tensor.restore_guards()?;
        Ok(tensor)
    }

    /// Borrows the tensor for reading.
    pub fn view(&self) -> View<'_> {
        View(self.layout.clone(), PhantomData)
    }

    /// Borrows the tensor for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut(self.layout.clone(), PhantomData)
    }

    /// The size of the elements in bytes.
    pub fn byte_len(&self) -> usize {
        self.len() * self.dtype().size()
    }

    /// Copies the elements to the host, after the work queued on the tensor's stream.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if self.dtype() != T::DTYPE {
            return Err(Error::invalid(format!(
                "asked for {} elements of a {} tensor",
                T::DTYPE,
                self.dtype()
            )));
        }
        let mut values = vec![T::zeroed(); self.len()];
        self.buffer
            .read(self.guard_bytes, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// Copies the elements to the host as `f32`, which holds every float dtype exactly.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        self.decode(|value| value as f32)
    }

    /// Copies the elements to the host as `f64`, which holds every dtype exactly.
    pub fn to_f64(&self) -> Result<Vec<f64>> {
        self.decode(|value| value)
    }

    fn decode<T: Send>(&self, narrow: impl Fn(f64) -> T + Sync) -> Result<Vec<T>> {
        crate::fork::keep_rayon_working();
        let dtype = self.dtype();
        Ok(self
            .to_bytes()?
            .par_chunks_exact(dtype.size())
            .map(|bytes| narrow(dtype.decode(bytes)))
            .collect())
    }

    /// Copies the elements' bytes to the host.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.byte_len()];
        self.read_bytes(0, &mut bytes).map(|()| bytes)
    }

    /// Fills `bytes` with the tensor's from `offset` on, after the work queued on its stream.
    pub fn read_bytes(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        if offset.saturating_add(bytes.len()) > self.byte_len() {
            let (len, own) = (bytes.len(), self.byte_len());
            return Err(Error::invalid(format!(
                "{len} bytes at offset {offset} exceed a tensor of {own}"
            )));
        }
        self.buffer.read(self.guard_bytes + offset, bytes)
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
        self.buffer.write(self.guard_bytes, bytes)
    }

    /// Sets every byte of every element.
    pub fn fill_bytes(&mut self, byte: u8) -> Result<()> {
        self.buffer.fill(self.guard_bytes, self.byte_len(), byte)
    }

    /// The offset from the tensor's start of the first guard byte that was overwritten.
    pub fn damaged_guard(&self) -> Result<Option<isize>> {
        let mut band = vec![0; self.guard_bytes];
        for start in [0, self.guard_bytes + self.byte_len()] {
            self.buffer.read(start, &mut band)?;
            if let Some(index) = band.iter().position(|&byte| byte != Self::POISON) {
                return Ok(Some((start + index) as isize - self.guard_bytes as isize));
            }
        }
        Ok(None)
    }

    /// Fills both guard bands anew.
    pub fn restore_guards(&mut self) -> Result<()> {
        if self.guard_bytes == 0 {
            return Ok(());
        }
        self.buffer.fill(0, self.guard_bytes, Self::POISON)?;
        self.buffer.fill(
            self.guard_bytes + self.byte_len(),
            self.guard_bytes,
            Self::POISON,
        )
    }
}

impl Deref for Tensor {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        &self.layout
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_of_the_wrong_type_or_place_is_unsupported() {
        let tensor = Tensor::zeros(&Device::cpu(), DType::BF16, &[2]).unwrap();
        assert!(
            matches!(tensor.view().as_slice::<f32>(), Err(Error::Unsupported(why)) if why == "needs fp32, but the tensor is bf16")
        );
        assert!(matches!(
            tensor.cuda_address(&Device::cpu()),
            Err(Error::Unsupported(_))
        ));
    }

    #[test]
    fn parts_of_a_view_are_those_elements_or_an_error() {
        let mut tensor = Tensor::from_slice(&Device::cpu(), &[0, 1, 2, 3, 4, 5], &[6]).unwrap();
        let view = tensor.view().reshape(&[3, 2]).unwrap();
        assert_eq!(view.rows(1..2).unwrap().as_slice::<i32>().unwrap(), [2, 3]);
        assert_eq!(
            view.rows(2..4).unwrap_err().to_string(),
            "a tensor of [3, 2] has no rows 2..4"
        );
        assert!(view.reshape(&[4]).is_err() && tensor.read_bytes(21, &mut [0; 4]).is_err());
        let (before, after) = tensor.view_mut().split_at(4).unwrap();
        assert_eq!(
            (before.dims(), &*after.into_slice::<i32>().unwrap()),
            (&[4][..], &[4, 5][..])
        );
        assert!(tensor.view_mut().split_at(7).is_err());
    }

    #[test]
    fn impossible_sizes_are_errors() {
        let cpu = Device::cpu();
        assert!(matches!(
            Tensor::zeros(&cpu, DType::F32, &[usize::MAX, 2]),
            Err(Error::Invalid(_))
        ));
        assert!(matches!(
            Tensor::zeros(&cpu, DType::F32, &[1 << 60]),
            Err(Error::OutOfMemory { .. })
        ));
        assert!(matches!(
            View::from_slice(&[0f32; 5], &[2, 3]),
            Err(Error::Invalid(_))
        ));
    }

    #[test]
    fn a_stray_write_is_found_at_its_offset() {
        let mut tensor = Tensor::guarded(&Device::cpu(), DType::F32, &[3], 64).unwrap();
        assert_eq!(tensor.damaged_guard().unwrap(), None);
        tensor.buffer.write(1024 + 12, &[0]).unwrap();
        assert_eq!(tensor.damaged_guard().unwrap(), Some(12));
        tensor.buffer.write(1023, &[0]).unwrap();
        assert_eq!(tensor.damaged_guard().unwrap(), Some(-1));
        tensor.restore_guards().unwrap();
        assert_eq!(tensor.damaged_guard().unwrap(), None);
    }
}
