//! Working memory that a device lends to kernels.

use std::sync::{Arc, Mutex};

use super::{
    Device,
    buffer::Buffer,
    stream::Stream,
    usage::{Access, Usage},
};
use crate::{Element, Error, Result, sync::lock};

/// Device memory lent to one kernel call. Its content is undefined.
///
/// Hold it until the call's last launch is queued. Nobody else gets the same memory meanwhile,
/// neither another thread nor an op that the kernel calls. The address stays valid as long as the
/// device, so a CUDA graph may keep using it.
pub struct CudaScratch<'a> {
    address: u64,
    counters: u64,
    slot: Slot,
    slot_index: usize,
    pool: &'a Mutex<CudaPool>,
}

/// A slot per loan that has been open at one time. A slot is `None` while it is lent.
pub(super) type CudaPool = Vec<Option<Slot>>;

#[derive(Default)]
pub(super) struct Slot {
    /// The last is in use. Smaller ones stay allocated for the graphs that captured them.
    buffers: Vec<Buffer>,
    counters: Option<Buffer>,
}

impl Slot {
    fn counters(&mut self, stream: &Arc<Stream>) -> Result<u64> {
        let bytes = CudaScratch::COUNTERS * size_of::<u32>();
        let counters = match &mut self.counters {
            Some(counters) => counters,
            none => none.insert(Buffer::zeroed_at_once(stream, bytes)?),
        };
        Ok(counters.address())
    }

    fn memory(&mut self, stream: &Arc<Stream>, bytes: usize) -> Result<u64> {
        if let Some(buffer) = self.buffers.last().filter(|buffer| buffer.len() >= bytes) {
            buffer.claim(Access::Write)?;
            return Ok(buffer.address());
        }
        // Doubling bounds the waste.
        let rounded = bytes.checked_next_power_of_two().unwrap_or(bytes);
        let buffer = Buffer::new(Some(stream), rounded)?;
        let address = buffer.address();
        self.buffers.push(buffer);
        Ok(address)
    }
}

impl Drop for CudaScratch<'_> {
    fn drop(&mut self) {
        lock(self.pool)[self.slot_index] = Some(std::mem::take(&mut self.slot));
    }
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

    pub(crate) fn usage(&self) -> Option<&Arc<Usage>> {
        self.slot.buffers.last()?.usage()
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

/// Always the first, so that a call finds the slot that it has grown before.
fn take_first_free(pool: &mut CudaPool) -> (usize, Slot) {
    for (index, slot) in pool.iter_mut().enumerate() {
        if let Some(slot) = slot.take() {
            return (index, slot);
        }
    }
    pool.push(None);
    (pool.len() - 1, Slot::default())
}

impl Device {
    /// Lends at least `bytes` of device memory. It allocates only when asked for more than before.
    /// Loans nest, so a kernel may hold one while it calls other ops.
    pub fn cuda_scratch(&self, bytes: usize) -> Result<CudaScratch<'_>> {
        let stream = self.ordered_stream()?;
        let pool = &self.shared.cuda_scratch;
        let (slot_index, slot) = take_first_free(&mut lock(pool));
        // From here on, an error returns the slot.
        let mut scratch = CudaScratch {
            address: 0,
            counters: 0,
            slot,
            slot_index,
            pool,
        };
        scratch.counters = scratch.slot.counters(stream)?;
        scratch.address = scratch.slot.memory(stream, bytes)?;
        Ok(scratch)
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
