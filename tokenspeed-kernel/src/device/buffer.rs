//! One allocation, on the host or on a GPU.

use std::{alloc, ptr, sync::Arc};

use cudarc::driver::{CudaStream, sys};

use super::{
    pins,
    stream::Stream,
    usage::{Access, Usage},
};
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
    /// `None` on the host.
    usage: Option<Arc<Usage>>,
}

impl Buffer {
    pub(crate) fn new(stream: Option<&Arc<Stream>>, len: usize) -> Result<Self> {
        let address = match stream {
            Some(stream) => allocate_on_gpu(&stream.cuda, len)?,
            None => allocate_on_host(len)?,
        };
        Ok(Self {
            address,
            len,
            usage: stream.map(Usage::new),
        })
    }

    /// Zeroed on a stream of its own: `stream` may be capturing a graph, and would then not run the fill.
    pub(crate) fn zeroed_at_once(stream: &Arc<Stream>, len: usize) -> Result<Self> {
        let buffer = Self::new(Some(stream), len)?;
        let _relaxed = RelaxedCapture::enter();
        let non_blocking = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let mut own = ptr::null_mut();
        // SAFETY: `new` made the context current, and the fill is of the whole allocation.
        unsafe {
            check(
                "cuStreamCreate",
                sys::cuStreamCreate(&mut own, non_blocking),
            )?;
            let queued = check(
                "cuMemsetD8Async",
                sys::cuMemsetD8Async(buffer.address, 0, len, own),
            );
            let finished = check("cuStreamSynchronize", sys::cuStreamSynchronize(own));
            sys::cuStreamDestroy_v2(own);
            queued.and(finished)?;
        }
        Ok(buffer)
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn usage(&self) -> Option<&Arc<Usage>> {
        self.usage.as_ref()
    }

    /// Orders the next work on the buffer's own stream after other streams' uses. Returns that stream.
    pub(super) fn claim(&self, access: Access) -> Result<Option<&Stream>> {
        let Some(usage) = &self.usage else {
            return Ok(None);
        };
        usage.claim(usage.owner(), access)?;
        Ok(Some(usage.owner()))
    }

    /// Sets `len` bytes from `offset` on, in stream order.
    pub(crate) fn fill(&mut self, offset: usize, len: usize, byte: u8) -> Result<()> {
        let address = self.locate(offset, len)?;
        let Some(stream) = self.claim(Access::Write)? else {
            // SAFETY: the range lies inside this allocation, which is borrowed exclusively.
            unsafe { (address as *mut u8).write_bytes(byte, len) };
            return Ok(());
        };
        // SAFETY: as above.
        let status = unsafe { sys::cuMemsetD8Async(address, byte, len, stream.cuda.cu_stream()) };
        check("cuMemsetD8Async", status)?;
        stream.note_late_work()
    }

    /// Copies `bytes` in, and waits until they have arrived.
    pub(crate) fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let len = bytes.len();
        let address = self.locate(offset, len)?;
        let Some(Stream { cuda: stream, .. }) = self.claim(Access::Write)? else {
            // SAFETY: the range lies inside this allocation, which is borrowed exclusively.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), address as *mut u8, len) };
            return Ok(());
        };
        let source = bytes.as_ptr().cast();
        // SAFETY: as above, and `bytes` outlives the wait.
        let status = unsafe { sys::cuMemcpyHtoDAsync_v2(address, source, len, stream.cu_stream()) };
        check("cuMemcpyHtoDAsync", status)?;
        Ok(stream.synchronize()?)
    }

    /// Copies bytes out, after the work that any stream has queued on the buffer.
    pub(crate) fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let len = bytes.len();
        let address = self.locate(offset, len)?;
        // It waits for readers too, since a launch by hand may write through any address.
        let Some(Stream { cuda: stream, .. }) = self.claim(Access::Concurrent)? else {
            // SAFETY: the range lies inside this allocation.
            unsafe { ptr::copy_nonoverlapping(address as *const u8, bytes.as_mut_ptr(), len) };
            return Ok(());
        };
        let target = bytes.as_mut_ptr().cast();
        // SAFETY: as above, and `bytes` outlives the wait.
        let status = unsafe { sys::cuMemcpyDtoHAsync_v2(target, address, len, stream.cu_stream()) };
        check("cuMemcpyDtoHAsync", status)?;
        Ok(stream.synchronize()?)
    }

    /// Checks a range and makes the context current.
    fn locate(&self, offset: usize, len: usize) -> Result<u64> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(Error::invalid(format!(
                "{len} bytes at offset {offset} exceed a buffer of {}",
                self.len
            )));
        }
        if let Some(usage) = &self.usage {
            usage.owner().cuda.context().bind_to_thread()?;
        }
        Ok(self.address + offset as u64)
    }
}

fn allocate_on_gpu(stream: &CudaStream, len: usize) -> Result<u64> {
    stream.context().bind_to_thread()?;
    let _relaxed = RelaxedCapture::enter();
    let mut address = 0;
    // SAFETY: the context is current and the pointer is to a live integer.
    let status = unsafe { sys::cuMemAlloc_v2(&mut address, len.max(1)) };
    if status == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY {
        return Err(Error::OutOfMemory {
            bytes: len,
            device: format!("cuda:{}", stream.context().ordinal()),
        });
    }
    check("cuMemAlloc", status)?;
    Ok(address)
}

fn allocate_on_host(len: usize) -> Result<u64> {
    // SAFETY: the layout is never empty.
    let address = host_layout(len).map(|layout| unsafe { alloc::alloc_zeroed(layout) });
    match address {
        Some(address) if !address.is_null() => Ok(address as u64),
        _ => Err(Error::OutOfMemory {
            bytes: len,
            device: "cpu".into(),
        }),
    }
}

fn host_layout(len: usize) -> Option<alloc::Layout> {
    alloc::Layout::from_size_align(len.max(1), HOST_ALIGNMENT).ok()
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let pins = pins::take_within(self.address..self.address + self.len as u64);
        if !pins.is_empty() {
            let orphan = Arc::new(Self {
                usage: self.usage.take(),
                ..*self
            });
            pins.iter().for_each(|pin| pin.adopt(&orphan));
        } else if let Some(usage) = &self.usage {
            // If the wait fails, the context is broken and runs nothing more.
            let _ = usage.wait_for_other_streams();
            if usage.owner().cuda.context().bind_to_thread().is_ok() {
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
