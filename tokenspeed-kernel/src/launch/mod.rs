//! What the host side of a CUDA kernel needs. The built-in kernels use the same helpers.
//!
//! ```no_run
//! use tokenspeed_kernel::{
//!     Device, Result, ViewMut,
//!     cuda::{Launch, Module},
//!     launch::{cuda_struct, launch},
//! };
//!
//! static MODULE: Module = Module::from_file("kernels/scale.cu");
//!
//! cuda_struct! {
//!     /// `Params` of scale.cu.
//!     struct Params {
//!         x: u64,
//!         len: u32,
//!         factor: f32,
//!     }
//! }
//!
//! fn scale(device: &Device, x: ViewMut<'_>, factor: f32) -> Result<()> {
//!     let params = Params { x: x.cuda_address(device)?, len: x.len() as u32, factor };
//!     let grid = Launch::new(x.len().div_ceil(256), 256);
//!     // SAFETY: the kernel follows the previous one, and touches `len` elements of `x`.
//!     unsafe { launch(device, &MODULE, "scale", grid, &[&params]) }
//! }
//!
//! // In a test, which needs NVRTC but no GPU:
//! tokenspeed_kernel::launch::check_struct::<Params>(&MODULE)?;
//! # Ok::<(), tokenspeed_kernel::Error>(())
//! ```

mod params;
mod rows;
mod tensor_map;
mod tensors;

pub use params::{CudaField, CudaStruct, check_struct};
pub use rows::{PACK_WIDTH, PACKS_PER_THREAD, VECTOR_BYTES, block_per_row, pack_width};
#[cfg(feature = "builtin")]
pub(crate) use tensor_map::OuterDimension;
pub use tensor_map::{TensorMap, TensorMapSpec};
pub use tensors::{HeadTensor, Indices, Matrix, PagedCache, outer_strides};

#[doc(inline)]
pub use crate::__cuda_struct as cuda_struct;
use crate::{
    Result,
    cuda::{KernelArg, Launch, Module},
    device::Device,
    tensor::Layout,
};

/// The threads of a warp.
pub const WARP_SIZE: usize = 32;

/// Queues the kernel `name` on the device's stream. It overlaps the previous kernel if the
/// [device asks for that](Device::with_overlap).
///
/// # Safety
/// As [`Function::launch`](crate::cuda::Function::launch). The kernel must also call
/// `follow_previous_kernel` or `wait_for_previous_kernel`, of `<tokenspeed/dependent_launch.cuh>`,
/// before it touches global memory.
pub unsafe fn launch(
    device: &Device,
    module: &Module,
    name: &str,
    launch: Launch,
    args: &[&dyn KernelArg],
) -> Result<()> {
    let stream = device.stream()?;
    let function = module.function(stream, name)?;
    // SAFETY: the caller vouches for the arguments.
    unsafe { function.launch(stream, launch.overlapping(device.overlaps()), args) }
}

/// Each tensor's [`cuda_address`](Layout::cuda_address).
pub fn addresses<const COUNT: usize>(
    device: &Device,
    tensors: [&Layout; COUNT],
) -> Result<[u64; COUNT]> {
    let mut addresses = [0; COUNT];
    for (address, tensor) in addresses.iter_mut().zip(tensors) {
        *address = tensor.cuda_address(device)?;
    }
    Ok(addresses)
}
