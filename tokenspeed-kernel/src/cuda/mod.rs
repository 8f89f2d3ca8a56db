//! The CUDA driver and NVIDIA's libraries, all found and loaded at run time.

#[cfg(feature = "builtin")]
pub(crate) mod cublas_lt;
pub mod cupti;
mod driver;
mod embedded;
mod function;
mod headers;
mod image;
mod library;
mod module;
#[doc(hidden)]
pub mod nvrtc;
#[doc(hidden)]
pub mod source;

pub use cudarc;
pub(crate) use driver::{RelaxedCapture, init, while_starting};
pub use driver::{check, device_count, driver_version};
#[doc(hidden)]
pub use embedded::PtxBuild;
pub use function::{Function, KernelArg, Launch};
pub use headers::HEADERS;
pub use library::{Library, LibrarySpec};
pub(crate) use library::{c_text, functions};
pub use module::Module;

#[doc(inline)]
pub use crate::__embed_ptx as embed_ptx;

/// NVIDIA's libraries that are used where they are found.
pub const LIBRARIES: &[&LibrarySpec] = &[
    &cupti::LIBRARY,
    &nvrtc::LIBRARY,
    #[cfg(feature = "builtin")]
    &cublas_lt::LIBRARY,
];
