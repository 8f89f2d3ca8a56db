//! Launching the functions of a module.

use std::{
    ffi::{CString, c_void},
    ptr,
};

use cudarc::driver::{CudaContext, CudaStream, sys};
use smallvec::SmallVec;

use super::{RelaxedCapture, check};
use crate::{Error, Result};

/// The most blocks of a grid along x, y and z.
const MAX_GRID: [usize; 3] = [i32::MAX as usize, 65535, 65535];
/// The first architecture with programmatic dependent launch.
const DEPENDENT_LAUNCH_ARCH: u32 = 90;

/// The geometry of one launch.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    grid: [usize; 3],
    threads: u32,
    shared_bytes: u32,
    cluster: u32,
    overlaps: bool,
    is_cooperative: bool,
}

impl Launch {
    /// `blocks` blocks of `threads` threads.
    pub fn new(blocks: usize, threads: u32) -> Self {
        Self::grid([blocks, 1, 1], threads)
    }

    /// A three-dimensional grid of blocks of `threads` threads.
    pub fn grid(grid: [usize; 3], threads: u32) -> Self {
        Self {
            grid,
            threads,
            shared_bytes: 0,
            cluster: 1,
            overlaps: false,
            is_cooperative: false,
        }
    }

    /// Dynamic shared memory per block, up to the device's limit.
    #[must_use]
    pub fn shared_bytes(self, shared_bytes: u32) -> Self {
        Self {
            shared_bytes,
            ..self
        }
    }

    /// Blocks per cluster, along x (sm_90 and later).
    #[must_use]
    pub fn cluster(self, cluster: u32) -> Self {
        Self { cluster, ..self }
    }

    /// If `overlaps`, the kernel may start before the previous one has ended (programmatic dependent
    /// launch). Each thread must then run `griddepcontrol.wait` before it touches memory.
    ///
    /// Code that was compiled for a target before sm_90 cannot have that instruction, and never overlaps.
    #[must_use]
    pub fn overlapping(self, overlaps: bool) -> Self {
        Self { overlaps, ..self }
    }

    /// All blocks run at once, so they may wait for each other. If they do not fit, launching returns
    /// [`Error::Unsupported`].
    #[must_use]
    pub fn cooperative(self) -> Self {
        Self {
            is_cooperative: true,
            ..self
        }
    }

    fn attributes(&self) -> SmallVec<[sys::CUlaunchAttribute; 3]> {
        use sys::CUlaunchAttributeID::*;
        let mut attributes = SmallVec::new();
        let mut add = |id, set: &dyn Fn(&mut sys::CUlaunchAttributeValue)| {
            // SAFETY: an attribute is plain data, valid when zeroed.
            let mut attribute = sys::CUlaunchAttribute {
                id,
                ..unsafe { std::mem::zeroed() }
            };
            set(&mut attribute.value);
            attributes.push(attribute);
        };
        if self.cluster != 1 {
            add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &|value| {
                value.clusterDim.x = self.cluster;
                value.clusterDim.y = 1;
                value.clusterDim.z = 1;
            });
        }
        if self.overlaps {
            add(
                CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                &|value| value.programmaticStreamSerializationAllowed = 1,
            );
        }
        if self.is_cooperative {
            add(CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &|value| {
                value.cooperative = 1
            });
        }
        attributes
    }

    fn with_config<T>(
        &self,
        stream: sys::CUstream,
        use_it: impl FnOnce(&mut sys::CUlaunchConfig) -> Result<T>,
    ) -> Result<T> {
        let [x, y, z] = self.grid;
        if self
            .grid
            .iter()
            .zip(MAX_GRID)
            .any(|(&blocks, most)| blocks > most)
        {
            return Err(Error::unsupported(format!(
                "a grid of {x}×{y}×{z} blocks is too large"
            )));
        }
        let mut attributes = self.attributes();
        use_it(&mut sys::CUlaunchConfig {
            gridDimX: x as u32,
            gridDimY: y as u32,
            gridDimZ: z as u32,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            hStream: stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        })
    }
}

/// A value that is passed to a kernel by copying its bytes. Device pointers are `u64`.
pub trait KernelArg {}

impl<T: Copy> KernelArg for T {}

/// A kernel of a loaded [`Module`](super::Module).
#[derive(Clone, Copy, Debug)]
pub struct Function {
    handle: usize,
    /// The compute capability that its code was compiled for.
    arch: u32,
}

impl Function {
    /// Finds the kernel, and allows it all the dynamic shared memory that the device has.
    pub(super) fn look_up(
        context: &CudaContext,
        module: sys::CUmodule,
        name: &str,
        arch: u32,
    ) -> Result<Self> {
        use sys::CUfunction_attribute::*;
        context.bind_to_thread()?;
        let _relaxed = RelaxedCapture::enter();
        let missing = || Error::invalid(format!("the module has no extern \"C\" kernel {name:?}"));
        let c_name = CString::new(name).map_err(|_| missing())?;

        let mut function = ptr::null_mut();
        // SAFETY: the module is loaded in this context, and the pointers are to live values.
        match unsafe { sys::cuModuleGetFunction(&mut function, module, c_name.as_ptr()) } {
            sys::CUresult::CUDA_ERROR_NOT_FOUND => return Err(missing()),
            status => check("cuModuleGetFunction", status)?,
        }

        let shared_bytes = context.attribute(
            sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
        )?;
        let mut static_bytes = 0;
        // SAFETY: the function is loaded, and the pointer is to a live value.
        check("cuFuncGetAttribute", unsafe {
            sys::cuFuncGetAttribute(
                &mut static_bytes,
                CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                function,
            )
        })?;
        // SAFETY: the function is loaded.
        check("cuFuncSetAttribute", unsafe {
            sys::cuFuncSetAttribute(
                function,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                shared_bytes - static_bytes,
            )
        })?;
        Ok(Self {
            handle: function as usize,
            arch,
        })
    }

    /// Whether its code was compiled for sm_90 or later, without which [`Launch::overlapping`] does nothing.
    pub fn can_overlap(&self) -> bool {
        self.arch >= DEPENDENT_LAUNCH_ARCH
    }

    /// Queues the kernel on `stream`.
    ///
    /// # Safety
    /// `args` must match the kernel's parameters, `stream` must be of the function's context, and
    /// the kernel must touch only memory that stays valid until it has run.
    pub unsafe fn launch(
        &self,
        stream: &CudaStream,
        launch: Launch,
        args: &[&dyn KernelArg],
    ) -> Result<()> {
        stream.context().bind_to_thread()?;
        let launch = launch.overlapping(launch.overlaps && self.can_overlap());
        let mut args: SmallVec<[*mut c_void; 16]> = args
            .iter()
            .map(|&arg| ptr::from_ref(arg).cast_mut().cast())
            .collect();
        launch.with_config(stream.cu_stream(), |config| {
            // SAFETY: the caller vouches for the arguments, which the driver only reads.
            match unsafe {
                sys::cuLaunchKernelEx(config, self.handle as _, args.as_mut_ptr(), ptr::null_mut())
            } {
                sys::CUresult::CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE => Err(Error::unsupported(
                    "the device cannot run all blocks of a cooperative launch at once",
                )),
                status => check("cuLaunchKernelEx", status),
            }
        })
    }

    /// How many clusters of this geometry the device runs at once. A cluster must have several blocks.
    pub fn resident_clusters(&self, stream: &CudaStream, launch: Launch) -> Result<usize> {
        stream.context().bind_to_thread()?;
        launch.with_config(ptr::null_mut(), |config| {
            let mut count = 0;
            // SAFETY: the function is loaded and the pointers are to live values.
            check("cuOccupancyMaxActiveClusters", unsafe {
                sys::cuOccupancyMaxActiveClusters(&mut count, self.handle as _, config)
            })?;
            Ok(count as usize)
        })
    }
}
