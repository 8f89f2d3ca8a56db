//! Modules of device code, loaded on first use, and launching their functions.

use std::{
    ffi::{CString, c_void},
    ptr,
    sync::{Arc, Mutex},
};

use cudarc::driver::{CudaContext, CudaStream, sys};
use smallvec::SmallVec;

use super::{RelaxedCapture, check, source};
use crate::{Error, Result, sync::lock};

/// PTX or CUDA source that is compiled for a context when one of its functions is first needed there.
///
/// In PTX for an earlier target, an instruction behind the comment `// sm_90:` takes effect on sm_90 and later.
///
/// ```no_run
/// use tokenspeed_kernel::{DType, Device, Tensor, cuda::{Launch, Module}};
/// static MODULE: Module = Module::from_source("fill.cu", r#"extern "C" __global__ void fill(int* x) { x[threadIdx.x] = 7; }"#);
///
/// let device = Device::cuda(0)?;
/// let (stream, x) = (device.stream()?, Tensor::zeros(&device, DType::I32, &[32])?);
/// // SAFETY: the kernel takes one pointer, and writes the 32 elements that `x` has.
/// unsafe { MODULE.function(stream, "fill")?.launch(stream, Launch::new(1, 32), &[&x.cuda_address(&device)?]) }?;
/// assert_eq!(x.to_vec::<i32>()?, [7; 32]);
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
pub struct Module {
    code: Code,
    loaded: Mutex<Vec<Loaded>>,
}

enum Code {
    Ptx(&'static str),
    /// A file's path, and its text unless that is to be read.
    Source(&'static str, Option<&'static str>),
}

struct Loaded {
    /// Held so that the handles below stay valid.
    context: Arc<CudaContext>,
    module: usize,
    functions: Vec<(String, Function)>,
}

impl Module {
    /// A module of this PTX text, usually a `static` with `include_str!`.
    pub const fn new(ptx: &'static str) -> Self {
        Self {
            code: Code::Ptx(ptx),
            loaded: Mutex::new(Vec::new()),
        }
    }

    /// A module of this `.cu` file, which is read at run time, so that an edit needs no new build.
    ///
    /// NVRTC compiles it for the card, and the result is kept in `TOKENSPEED_KERNEL_CACHE_DIR`, or else
    /// in `~/.cache/tokenspeed`.
    /// It may include headers beside it, the toolkit's, and `<tokenspeed/cycle_trace.cuh>`.
    pub const fn from_file(path: &'static str) -> Self {
        Self {
            code: Code::Source(path, None),
            loaded: Mutex::new(Vec::new()),
        }
    }

    /// As [`from_file`](Self::from_file), for source that is part of the program. Errors cite it as `path`.
    pub const fn from_source(path: &'static str, text: &'static str) -> Self {
        Self {
            code: Code::Source(path, Some(text)),
            loaded: Mutex::new(Vec::new()),
        }
    }

    /// The PTX that is loaded on sm_90 and later.
    #[doc(hidden)]
    pub fn for_sm_90(ptx: &str) -> String {
        if !ptx.contains("// sm_90:") {
            return ptx.into();
        }
        let raise = |ptx: String, earlier| {
            ptx.replacen(&format!(".target sm_{earlier}"), ".target sm_90", 1)
        };
        [80, 86, 89]
            .into_iter()
            .fold(ptx.replace("// sm_90:", ""), raise)
    }

    /// The `extern "C"` kernel `name`, in the context of `stream`.
    pub fn function(&self, stream: &CudaStream, name: &str) -> Result<Function> {
        let context = stream.context();
        let mut loaded = lock(&self.loaded);
        let index = match loaded
            .iter()
            .position(|entry| entry.context.cu_ctx() == context.cu_ctx())
        {
            Some(index) => index,
            None => {
                loaded.push(Loaded {
                    context: context.clone(),
                    module: self.load(context)?,
                    functions: Vec::new(),
                });
                loaded.len() - 1
            }
        };
        let entry = &mut loaded[index];
        if let Some((_, function)) = entry.functions.iter().find(|(known, _)| known == name) {
            return Ok(*function);
        }
        let function = Function::look_up(context, entry.module as sys::CUmodule, name)?;
        entry.functions.push((name.to_owned(), function));
        Ok(function)
    }

    fn load(&self, context: &CudaContext) -> Result<usize> {
        context.bind_to_thread()?;
        let _relaxed = RelaxedCapture::enter();
        let (major, minor) = context.compute_capability()?;
        let image = match self.code {
            Code::Ptx(ptx) => {
                let text = if major >= 9 {
                    Self::for_sm_90(ptx)
                } else {
                    ptx.into()
                };
                CString::new(text)
                    .map_err(|_| Error::invalid("PTX holds a NUL byte"))?
                    .into_bytes_with_nul()
            }
            Code::Source(path, text) => {
                let text =
                    text.map_or_else(|| source::read(path.as_ref()), |text| Ok(text.into()))?;
                source::compile_cached(path.as_ref(), &text, (10 * major + minor) as u32)?
            }
        };
        let mut module = ptr::null_mut();
        // SAFETY: the image is machine code or NUL-terminated text, and outlives the call.
        check("cuModuleLoadData", unsafe {
            sys::cuModuleLoadData(&mut module, image.as_ptr().cast())
        })?;
        Ok(module as usize)
    }
}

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

    /// If `overlaps`, the kernel may start before the previous one has ended (sm_90 and later). Each
    /// thread must then run `griddepcontrol.wait` before it touches memory.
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
                (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z) = (self.cluster, 1, 1)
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
        if x > i32::MAX as usize || y > 65535 || z > 65535 {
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

/// A kernel of a loaded [`Module`].
#[derive(Clone, Copy, Debug)]
pub struct Function(usize);

impl Function {
    fn look_up(context: &CudaContext, module: sys::CUmodule, name: &str) -> Result<Self> {
        use sys::CUfunction_attribute::*;
        context.bind_to_thread()?;
        let _relaxed = RelaxedCapture::enter();
        let missing = || Error::invalid(format!("the module has no extern \"C\" kernel {name:?}"));
        let c_name = CString::new(name).map_err(|_| missing())?;
        let limit = context.attribute(
            sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
        )?;
        let (mut function, mut static_bytes) = (ptr::null_mut(), 0);
        // SAFETY: the module is loaded in this context, and the pointers are to live values.
        unsafe {
            match sys::cuModuleGetFunction(&mut function, module, c_name.as_ptr()) {
                sys::CUresult::CUDA_ERROR_NOT_FOUND => return Err(missing()),
                status => check("cuModuleGetFunction", status)?,
            }
            check(
                "cuFuncGetAttribute",
                sys::cuFuncGetAttribute(
                    &mut static_bytes,
                    CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                    function,
                ),
            )?;
            let dynamic = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            check(
                "cuFuncSetAttribute",
                sys::cuFuncSetAttribute(function, dynamic, limit - static_bytes),
            )?;
        }
        Ok(Self(function as usize))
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
        let mut args: SmallVec<[*mut c_void; 16]> = args
            .iter()
            .map(|&arg| ptr::from_ref(arg).cast_mut().cast())
            .collect();
        launch.with_config(stream.cu_stream(), |config| {
            // SAFETY: the caller vouches for the arguments, which the driver only reads.
            match unsafe {
                sys::cuLaunchKernelEx(config, self.0 as _, args.as_mut_ptr(), ptr::null_mut())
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
                sys::cuOccupancyMaxActiveClusters(&mut count, self.0 as _, config)
            })?;
            Ok(count as usize)
        })
    }
}
