//! Where kernels run: the CPU, or one stream of one GPU.

pub(crate) mod buffer;
mod config;
mod info;
pub(crate) mod pins;
mod scratch;
pub(crate) mod stream;
pub(crate) mod usage;

use std::{
    any::Any,
    sync::{Arc, Mutex, OnceLock},
};

use cudarc::driver::{CudaContext, CudaStream, sys};
pub use info::{DeviceId, DeviceInfo};
pub use scratch::{CudaScratch, HostScratch};
use stream::Stream;

use crate::{Error, Result, sync::lock};

/// The CPU, or one CUDA stream. Clones share the stream and its scratch memory.
///
/// ```
/// let device = tokenspeed_kernel::Device::auto()?;
/// println!("{} is {}", device.id(), device.info().name);
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
#[derive(Clone)]
pub struct Device {
    shared: Arc<Shared>,
    config: config::Config,
    overlaps: bool,
}

struct Shared {
    info: DeviceInfo,
    attachments: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
    cuda_scratch: Mutex<scratch::CudaPool>,
    host_scratch: Mutex<Vec<buffer::Buffer>>,
    stream: Option<Arc<Stream>>,
    /// Whether another library owns the stream, and may destroy it once the device is gone.
    is_stream_borrowed: bool,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(stream) = &self.stream {
            stream.close(self.is_stream_borrowed);
        }
    }
}

impl Device {
    /// The host.
    pub fn cpu() -> Self {
        static CPU: OnceLock<Device> = OnceLock::new();
        let host = || Self::from_parts(DeviceInfo::host(), None, false);
        CPU.get_or_init(host).clone()
    }

    /// A new stream on the primary context of GPU `ordinal`.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        let info = DeviceInfo::query(DeviceId::Cuda(ordinal))?;
        let stream = CudaContext::new(ordinal)?.new_stream()?;
        Ok(Self::from_parts(info, Some(stream), false))
    }

    /// The first GPU if there is one, else the CPU.
    pub fn auto() -> Result<Self> {
        Self::open(DeviceId::auto())
    }

    /// The CPU, or a new stream on that GPU.
    pub fn open(id: DeviceId) -> Result<Self> {
        match id {
            DeviceId::Cpu => Ok(Self::cpu()),
            DeviceId::Cuda(ordinal) => Self::cuda(ordinal),
        }
    }

    /// Runs kernels on the application's own cudarc stream.
    pub fn from_stream(stream: Arc<CudaStream>) -> Result<Self> {
        let info = DeviceInfo::query(DeviceId::Cuda(stream.context().ordinal()))?;
        Ok(Self::from_parts(info, Some(stream), false))
    }

    /// Runs kernels on a stream that another library made, such as PyTorch's.
    ///
    /// # Safety
    /// `stream` must belong to the primary context of GPU `ordinal`, and outlive the device.
    pub unsafe fn from_raw_stream(ordinal: usize, stream: sys::CUstream) -> Result<Self> {
        let info = DeviceInfo::query(DeviceId::Cuda(ordinal))?;
        // SAFETY: the caller keeps the stream alive.
        let stream = unsafe { CudaContext::new(ordinal)?.wrap_borrowed_stream(stream) };
        Ok(Self::from_parts(info, Some(stream), true))
    }

    fn from_parts(
        info: DeviceInfo,
        stream: Option<Arc<CudaStream>>,
        is_stream_borrowed: bool,
    ) -> Self {
        let shared = Shared {
            info,
            attachments: Mutex::default(),
            cuda_scratch: Mutex::default(),
            host_scratch: Mutex::default(),
            stream: stream.map(|stream| Arc::new(Stream::new(stream))),
            is_stream_borrowed,
        };
        Self {
            shared: Arc::new(shared),
            config: config::Config::default(),
            overlaps: false,
        }
    }

    /// Which device this is.
    pub fn id(&self) -> DeviceId {
        self.shared.info.id
    }

    /// Its name, architecture and sizes.
    pub fn info(&self) -> &DeviceInfo {
        &self.shared.info
    }

    /// The stream that kernels queue their work on. [`Error::Unsupported`] for the CPU.
    pub fn stream(&self) -> Result<&Arc<CudaStream>> {
        Ok(&self.ordered_stream()?.cuda)
    }

    #[inline]
    pub(crate) fn ordered_stream(&self) -> Result<&Arc<Stream>> {
        let stream = self.shared.stream.as_ref();
        stream.ok_or_else(|| Error::unsupported("needs a CUDA device"))
    }

    /// Waits for the work queued on the stream.
    pub fn synchronize(&self) -> Result<()> {
        if let Some(stream) = &self.shared.stream {
            stream.cuda.synchronize()?;
        }
        Ok(())
    }

    /// The same device, on which a kernel may start while the one before it ends (sm_90 and later).
    ///
    /// That hides the gaps between short kernels. Results are the same, but in a profile each
    /// kernel's time then includes its wait for the one before.
    #[must_use]
    pub fn with_overlap(&self, overlaps: bool) -> Self {
        Self {
            overlaps: overlaps && self.info().arch >= 90,
            ..self.clone()
        }
    }

    /// Whether kernels may launch with [`Launch::overlapping`](crate::cuda::Launch::overlapping).
    pub fn overlaps(&self) -> bool {
        self.overlaps
    }

    /// The device's one value of type `T`, such as a library handle, made on first use.
    pub fn attachment<T: Any + Send + Sync>(
        &self,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let find = |values: &[Arc<dyn Any + Send + Sync>]| {
            values
                .iter()
                .find(|value| value.is::<T>())?
                .clone()
                .downcast()
                .ok()
        };
        if let Some(value) = find(&lock(&self.shared.attachments)) {
            return Ok(value);
        }
        // Made outside the lock, so that `make` may ask for another attachment.
        let made = Arc::new(make()?);
        let mut values = lock(&self.shared.attachments);
        Ok(find(&values).unwrap_or_else(|| {
            values.push(made.clone());
            made
        }))
    }
}

impl std::fmt::Debug for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Device({}, {})", self.id(), self.info().name)
    }
}
