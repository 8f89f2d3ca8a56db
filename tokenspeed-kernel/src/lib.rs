//! Register, profile and run kernels for LLM inference.
//!
//! ```
//! use tokenspeed_kernel::{Device, Result, kernel, ops::gemm::Mm};
//!
//! #[kernel(family = "gemm", mode = "mm")]
//! fn naive_mm(_: &Device, op: Mm<'_>) -> Result<()> {
//!     let (n, k) = (op.n(), op.k());
//!     let (a, b) = (op.a().as_slice::<f32>()?, op.b().as_slice::<f32>()?);
//!     for (at, out) in op.into_out().into_slice::<f32>()?.iter_mut().enumerate() {
//!         *out = (0..k).map(|i| a[at / n * k + i] * b[at % n * k + i]).sum();
//!     }
//!     Ok(())
//! }
//!
//! assert_eq!(tokenspeed_kernel::registry()?.kernel("naive_mm")?.family(), "gemm");
//! # Ok::<(), tokenspeed_kernel::Error>(())
//! ```

// The attributes name this crate by its path, in its own kernels too.
extern crate self as tokenspeed_kernel;

#[doc(hidden)]
#[path = "private.rs"]
pub mod __private;
mod call;
pub mod cuda;
mod device;
mod dtype;
mod error;
mod fork;
mod intern;
pub mod launch;
mod loader;
mod op;
pub mod ops;
pub mod output;
mod rank;
mod recording;
mod registry;
pub mod selection;
mod shape;
mod sync;
mod tensor;

pub use call::{Cost, Problem};
pub use device::{CudaScratch, Device, DeviceId, DeviceInfo, HostScratch};
pub use dtype::{DType, Element, F8E8M0};
pub use error::{Error, Result};
pub use float8::F8E4M3;
pub use half::{bf16, f16};
pub use op::{
    Args, Bindings, Choice, Draft, Expected, Fill, Inputs, Judgement, Key, KeyKind, Op, OpTable,
    OperandSpec, Operands, Purpose, Regime, Repetition, Scalar, ScalarValue, Tolerance,
};
pub use rank::Rank;
pub use recording::{
    Backend, CaptureMode, CapturedShape, Data, FutureScope, Graph, Hook, InScope, Mode, NvtxGuard,
    NvtxRange, OutputFormat, ProfilingConfig, ProfilingGuard, ProfilingState, Scope, ScopeHandle,
    ShapeCapture, ShapeCaptureGuard, bootstrap_profiling_from_env, current_scope, flush_profile,
    kernel_scope, megakernel, nvtx_enabled, nvtx_range, profiling, read_partial_capture, scope,
    scope_with_metrics, set_nvtx_enabled, shape_capture, start_profiling, start_shape_capture,
    stop_profiling, stop_shape_capture, write_unsaved_profiles,
};
pub use registry::{Kernel, KernelBuilder, Prepared, Registry, registry};
pub use shape::{Shape, Value};
pub use tensor::{Layout, Rows, RowsMut, ScratchTensor, Tensor, View, ViewMut};
pub use tokenspeed_macros::{Op, kernel, nvtx_range};

/// Calls a `fn() -> Result<()>` before the registry is first read, so that a crate can register
/// kernels at run time in any program that links it, the bench's worker included.
///
/// ```
/// use tokenspeed_kernel::{Error, Kernel, OpTable, Result, ops::gemm::Mm, registry};
///
/// fn register() -> Result<()> {
///     let builder = Kernel::builder(OpTable::of::<Mm>(), "declines");
///     builder.register(|_, _| Err(Error::unsupported("takes nothing")))?;
///     Ok(())
/// }
/// tokenspeed_kernel::register_at_start!(register);
///
/// assert_eq!(registry()?.kernel("declines")?.family(), "gemm");
/// # Ok::<(), Error>(())
/// ```
#[macro_export]
macro_rules! register_at_start {
    ($function:expr) => {
        $crate::__private::inventory::submit!($crate::__private::Registrar($function));
    };
}
