//! The host side of `<tokenspeed/rows.cuh>`.

use super::WARP_SIZE;
use crate::{cuda::Launch, device::Device};

/// The widest access of one thread, and the alignment that it needs.
pub const VECTOR_BYTES: usize = 16;
/// The 16-bit elements of one such access.
pub const PACK_WIDTH: usize = VECTOR_BYTES / size_of::<u16>();

/// The packs that a thread holds of a `RowTile`.
pub const PACKS_PER_THREAD: usize = 4;

const MAX_THREADS: usize = 1024;
/// With fewer rows than this per multiprocessor, a kernel's time is all latency.
const FEW_ROWS_PER_PROCESSOR: usize = 4;

/// The 16-bit elements that a thread can move at once: [`PACK_WIDTH`], or else 1.
///
/// `sizes` are the lengths and pitches of the rows at these addresses, in elements.
///
/// ```
/// use tokenspeed_kernel::launch::pack_width;
///
/// assert_eq!(pack_width(&[4096, 6144], &[0x1000]), 8);
/// assert_eq!(pack_width(&[4096, 4099], &[0x1000]), 1);
/// ```
pub fn pack_width(sizes: &[usize], addresses: &[u64]) -> usize {
    let whole_packs = sizes.iter().all(|size| size.is_multiple_of(PACK_WIDTH));
    let aligned = addresses
        .iter()
        .all(|address| address.is_multiple_of(VECTOR_BYTES as u64));
    if whole_packs && aligned {
        PACK_WIDTH
    } else {
        1
    }
}

/// A block for each of `rows` rows of `packs` packs. Few rows get a thread per pack.
pub fn block_per_row(device: &Device, rows: usize, packs: usize) -> Launch {
    let is_latency_bound = rows < FEW_ROWS_PER_PROCESSOR * device.info().processors;
    let packs_per_thread = if is_latency_bound {
        1
    } else {
        PACKS_PER_THREAD
    };
    let threads = packs.div_ceil(packs_per_thread).clamp(1, MAX_THREADS);
    Launch::new(rows, threads.next_multiple_of(WARP_SIZE) as u32)
}
