//! The bench's own use of the GPU.

mod gate;
mod nvml;
mod table_fill;

pub use gate::Gate;
pub use nvml::Nvml;
pub use table_fill::{TABLE_ENTRIES, TABLE_FILL_RANK, fill_from_table};
use tokenspeed_kernel::{
    DType, Device, Tensor,
    cuda::{Launch, Module, embed_ptx},
};

use crate::Result;

pub static PROBES: Module = embed_ptx!("probes", sm_80);
pub static HOPPER_PROBES: Module = embed_ptx!("probes_hopper", sm_90a);

/// Waits for every stream of the device, since a kernel may use others than the one it was given.
pub fn wait_for_all(device: &Device) -> Result<()> {
    Ok(device
        .stream()
        .map_or(Ok(()), |stream| stream.context().synchronize())?)
}

/// Zeros on the device, to read.
pub struct Ballast(Tensor);

impl Ballast {
    /// The name of the kernel that reads it.
    pub const KERNEL: &str = "tokenspeed_bench_read";
    const BYTES_PER_BLOCK: usize = 256 * 64;

    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        Ok(Self(Tensor::zeros(
            device,
            DType::I32,
            &[bytes.next_multiple_of(Self::BYTES_PER_BLOCK) / 4],
        )?))
    }

    pub fn bytes(&self) -> usize {
        self.0.byte_len()
    }

    /// Queues a read of all of it.
    pub fn read(&self, device: &Device) -> Result<()> {
        let (stream, launch) = (
            device.stream()?,
            Launch::new(self.bytes() / Self::BYTES_PER_BLOCK, 256),
        );
        // SAFETY: the grid covers exactly the tensor.
        Ok(unsafe {
            PROBES.function(stream, Self::KERNEL)?.launch(
                stream,
                launch,
                &[&self.0.cuda_address(device)?],
            )
        }?)
    }
}
