//! Working memory that a device lends to kernels.

use std::sync::{Mutex, MutexGuard};

use super::{Device, buffer::Buffer};
use crate::{Element, Error, Result, sync::lock};

/// Device memory lent to one kernel call. Its content is undefined.
///
/// Hold it until the call's last launch is queued: other threads that share the device wait for
/// it. The address stays valid as long as the device, so a CUDA graph may keep using it.
pub struct CudaScratch<'a> {
    address: u64,
    counters: u64,
    _exclusive: MutexGuard<'a, CudaPool>,
}

#[derive(Default)]
pub(super) struct CudaPool {
    buffers: Vec<Buffer>,
    counters: Option<Buffer>,
}

impl CudaScratch<'_> {
    /// How many [`counters`](Self::counters) there are.
    pub const COUNTERS: usize = 4096;

    /// The address of `u32` counters that are zero, and that the kernel must leave at zero. By them
    /// the last of several blocks knows that it is the last.
    pub fn counters(&self) -> u64 {
        self.counters
    }

    /// The device address, aligned to 256 bytes.
    pub fn address(&self) -> u64 {
        self.address
    }
}

/// Host memory lent to one kernel call, as a slice aligned to 64 bytes. It holds stale values.
pub struct HostScratch<'a, T> {
    buffer: Option<Buffer>,
    values: *mut [T],
    pool: &'a Mutex<Vec<Buffer>>,
}

impl<T> std::ops::Deref for HostScratch<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `buffer` owns these initialised bytes, and any bytes are a valid `Element`.
        unsafe { &*self.values }
    }
}

impl<T> std::ops::DerefMut for HostScratch<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and the buffer is out of the pool.
        unsafe { &mut *self.values }
    }
}

impl<T> Drop for HostScratch<'_, T> {
    fn drop(&mut self) {
        lock(self.pool).extend(self.buffer.take());
    }
}

impl Device {
    /// Lends at least `bytes` of device memory. It allocates only when asked for more than before.
    pub fn cuda_scratch(&self, bytes: usize) -> Result<CudaScratch<'_>> {
        let stream = self.stream()?;
        let mut pool = lock(&self.shared.cuda_scratch);
        let CudaPool { buffers, counters } = &mut *pool;
        let counters = match counters {
            Some(counters) => counters.address(),
            None => counters
                .insert(Buffer::zeroed_at_once(stream, 4 * CudaScratch::COUNTERS)?)
                .address(),
        };
        let address = match buffers.last() {
            Some(buffer) if buffer.len() >= bytes => buffer.address(),
            // Smaller buffers stay allocated for the graphs that captured them; doubling bounds the waste.
            _ => {
                let buffer = Buffer::new(
                    Some(stream),
                    bytes.checked_next_power_of_two().unwrap_or(bytes),
                )?;
                let address = buffer.address();
                buffers.push(buffer);
                address
            }
        };
        Ok(CudaScratch {
            address,
            counters,
            _exclusive: pool,
        })
    }

    /// Lends `len` elements of host memory. Several threads may borrow at once.
    pub fn host_scratch<T: Element>(&self, len: usize) -> Result<HostScratch<'_, T>> {
        let bytes = len
            .checked_mul(size_of::<T>())
            .ok_or_else(|| Error::invalid("the scratch size overflows"))?;
        let pool = &self.shared.host_scratch;
        let fitting = {
            let mut free = lock(pool);
            let best = (0..free.len())
                .filter(|&index| free[index].len() >= bytes)
                .min_by_key(|&index| free[index].len());
            if best.is_none() {
                free.pop();
            }
            best.map(|index| free.swap_remove(index))
        };
        let buffer = fitting.map_or_else(|| Buffer::new(None, bytes), Ok)?;
        let values = std::ptr::slice_from_raw_parts_mut(buffer.address() as *mut T, len);
        Ok(HostScratch {
            buffer: Some(buffer),
            values,
            pool,
        })
    }
}
