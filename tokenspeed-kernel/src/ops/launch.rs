//! What the launchers of the built-in CUDA kernels share.

use cudarc::driver::sys;

use super::define::addresses;
use crate::{
    Device, Error, Layout, Result,
    cuda::{KernelArg, Launch, Module, check},
};

/// `PACKS` of rows.cuh.
const PACKS_PER_THREAD: usize = 4;

/// Launches a kernel that starts with `wait_for_previous_kernel`, and so may overlap that kernel.
///
/// # Safety
/// As [`Function::launch`](crate::cuda::Function::launch).
pub unsafe fn launch(
    device: &Device,
    module: &Module,
    name: &str,
    launch: Launch,
    args: &[&dyn KernelArg],
) -> Result<()> {
    let stream = device.stream()?;
    // SAFETY: the caller vouches for the arguments.
    unsafe {
        module
            .function(stream, name)?
            .launch(stream, launch.overlapping(device.overlaps()), args)
    }
}

/// For kernels that move 16 bytes at a time.
pub fn aligned_addresses<const COUNT: usize>(
    device: &Device,
    tensors: [&Layout; COUNT],
) -> Result<[u64; COUNT]> {
    let addresses = addresses(device, tensors)?;
    match addresses.iter().all(|address| address.is_multiple_of(16)) {
        true => Ok(addresses),
        false => Err(Error::unsupported("needs tensors aligned to 16 bytes")),
    }
}

/// The 16-bit elements that a thread moves at once: 8 if rows of `len` at these addresses allow it.
pub fn pack_width(len: usize, addresses: &[u64]) -> usize {
    if len.is_multiple_of(8) && addresses.iter().all(|address| address.is_multiple_of(16)) {
        8
    } else {
        1
    }
}

/// A block per row of `packs`. Few rows get more threads each, since their time is all latency.
pub fn block_per_row(device: &Device, rows: usize, packs: usize) -> Launch {
    let per_thread = if rows < 4 * device.info().processors {
        1
    } else {
        PACKS_PER_THREAD
    };
    Launch::new(
        rows,
        packs.div_ceil(per_thread).next_multiple_of(32).min(1024) as u32,
    )
}

/// The numbers in the name of the configuration that the caller asked for.
pub fn config_numbers<const COUNT: usize>(device: &Device) -> Option<[usize; COUNT]> {
    let mut numbers = device
        .config()?
        .split(|c: char| !c.is_ascii_digit())
        .filter_map(|digits| digits.parse().ok());
    let mut found = [0; COUNT];
    found
        .iter_mut()
        .try_for_each(|slot| numbers.next().map(|number| *slot = number))?;
    Some(found)
}

/// Describes a contiguous tensor to the copy engine, which moves it in swizzled boxes. Both sizes
/// go from the innermost dimension outwards. The context must be current.
pub fn tensor_map(
    address: u64,
    element_bytes: usize,
    dims: [usize; 3],
    boxed: [usize; 3],
) -> Result<sys::CUtensorMap> {
    use sys::CUtensorMapDataType::*;
    let dtype = if element_bytes == 1 {
        CU_TENSOR_MAP_DATA_TYPE_UINT8
    } else {
        CU_TENSOR_MAP_DATA_TYPE_UINT16
    };
    // SAFETY: a map is plain data, and each array has one entry per dimension (strides one fewer).
    unsafe {
        let mut map: sys::CUtensorMap = std::mem::zeroed();
        let status = sys::cuTensorMapEncodeTiled(
            &mut map,
            dtype,
            3,
            address as *mut _,
            dims.map(|size| size as u64).as_ptr(),
            [dims[0], dims[0] * dims[1]]
                .map(|stride| (stride * element_bytes) as u64)
                .as_ptr(),
            boxed.map(|size| size as u32).as_ptr(),
            [1; 3].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        );
        check("cuTensorMapEncodeTiled", status).map(|()| map)
    }
}
