//! One allocation, on the host or on a GPU.

use std::{alloc, sync::Arc};

use cudarc::driver::{CudaStream, sys};

use crate::{
    Error, Result,
    cuda::{RelaxedCapture, check},
};

const HOST_ALIGNMENT: usize = 64;

/// Owned bytes. Host memory starts zeroed; device memory starts with any content.
#[derive(Debug)]
pub(crate) struct Buffer {
    address: u64,
    len: usize,
    stream: Option<Arc<CudaStream>>,
}

impl Buffer {
    pub(crate) fn new(stream: Option<&Arc<CudaStream>>, len: usize) -> Result<Self> {
        let out_of_memory = |device: String| Error::OutOfMemory { bytes: len, device };
        let mut address = 0;
        if let Some(stream) = stream {
            stream.context().bind_to_thread()?;
            let _relaxed = RelaxedCapture::enter();
            // SAFETY: the context is current and the pointer is to a live integer.
            match unsafe { sys::cuMemAlloc_v2(&mut address, len.max(1)) } {
                sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                    return Err(out_of_memory(format!(
                        "cuda:{}",
                        stream.context().ordinal()
                    )));
                }
                status => check("cuMemAlloc", status)?,
            }
        } else {
            // SAFETY: the layout is never empty.
            address =
                host_layout(len).map_or(0, |layout| unsafe { alloc::alloc_zeroed(layout) } as u64);
            if address == 0 {
                return Err(out_of_memory("cpu".into()));
            }
        }
        Ok(Self {
            address,
            len,
            stream: stream.cloned(),
        })
    }

    /// Zeroed on a stream of its own: `stream` may be capturing a graph, and would then not run the fill.
    pub(crate) fn zeroed_at_once(stream: &Arc<CudaStream>, len: usize) -> Result<Self> {
        let buffer = Self::new(Some(stream), len)?;
        let (_relaxed, mut own) = (RelaxedCapture::enter(), std::ptr::null_mut());
        // SAFETY: `new` made the context current, and the fill is of the whole allocation.
        unsafe {
            check(
                "cuStreamCreate",
                sys::cuStreamCreate(&mut own, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32),
            )?;
            let filled = check(
                "cuMemsetD8Async",
                sys::cuMemsetD8Async(buffer.address, 0, len, own),
            )
            .and_then(|()| check("cuStreamSynchronize", sys::cuStreamSynchronize(own)));
            sys::cuStreamDestroy_v2(own);
            filled.map(|()| buffer)
        }
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Sets `len` bytes from `offset` on, in stream order.
    pub(crate) fn fill(&mut self, offset: usize, len: usize, byte: u8) -> Result<()> {
        let address = self.locate(offset, len)?;
        // SAFETY: the range lies inside this allocation, which is borrowed exclusively.
        unsafe {
            match &self.stream {
                Some(stream) => check(
                    "cuMemsetD8Async",
                    sys::cuMemsetD8Async(address, byte, len, stream.cu_stream()),
                )?,
                None => (address as *mut u8).write_bytes(byte, len),
            }
        }
        Ok(())
    }

    /// Copies `bytes` in, and waits until they have arrived.
    pub(crate) fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (address, len) = (self.locate(offset, bytes.len())?, bytes.len());
        // SAFETY: the range lies inside this allocation, and `bytes` outlives the wait.
        unsafe {
            match &self.stream {
                Some(stream) => {
                    check(
                        "cuMemcpyHtoDAsync",
                        sys::cuMemcpyHtoDAsync_v2(
                            address,
                            bytes.as_ptr().cast(),
                            len,
                            stream.cu_stream(),
                        ),
                    )?;
                    stream.synchronize()?;
                }
                None => bytes
                    .as_ptr()
                    .copy_to_nonoverlapping(address as *mut u8, len),
            }
        }
        Ok(())
    }

    /// Copies bytes out, after the work queued on the stream.
    pub(crate) fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (address, len) = (self.locate(offset, bytes.len())?, bytes.len());
        // SAFETY: the range lies inside this allocation, and `bytes` outlives the wait.
        unsafe {
            match &self.stream {
                Some(stream) => {
                    check(
                        "cuMemcpyDtoHAsync",
                        sys::cuMemcpyDtoHAsync_v2(
                            bytes.as_mut_ptr().cast(),
                            address,
                            len,
                            stream.cu_stream(),
                        ),
                    )?;
                    stream.synchronize()?;
                }
                None => bytes
                    .as_mut_ptr()
                    .copy_from_nonoverlapping(address as *const u8, len),
            }
        }
        Ok(())
    }

    /// Checks a range and makes the context current.
    fn locate(&self, offset: usize, len: usize) -> Result<u64> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(Error::invalid(format!(
                "{len} bytes at offset {offset} exceed a buffer of {}",
                self.len
            )));
        }
        if let Some(stream) = &self.stream {
            stream.context().bind_to_thread()?;
        }
        Ok(self.address + offset as u64)
    }
}

fn host_layout(len: usize) -> Option<alloc::Layout> {
    alloc::Layout::from_size_align(len.max(1), HOST_ALIGNMENT).ok()
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(stream) = &self.stream {
            if stream.context().bind_to_thread().is_ok() {
                let _relaxed = RelaxedCapture::enter();
                // SAFETY: allocated in `new`; the driver waits for queued work before it frees.
                unsafe { sys::cuMemFree_v2(self.address) };
            }
        } else if let Some(layout) = host_layout(self.len) {
            // SAFETY: allocated in `new` with this layout.
            unsafe { alloc::dealloc(self.address as *mut u8, layout) };
        }
    }
}
