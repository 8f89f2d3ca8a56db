//! The part of cuBLASLt that the baseline kernel uses. cudarc's wrapper has no fp8.

use std::{ffi::c_void, ptr, sync::OnceLock};

use super::{Library, LibrarySpec, functions};
use crate::{DType, Error, Result};

pub const LIBRARY: LibrarySpec = LibrarySpec {
    name: "cuBLASLt",
    variable: "TOKENSPEED_KERNEL_CUBLASLT_PATH",
    files: &[("libcublasLt.so.13", 13), ("libcublasLt.so.12", 12)],
    wheel_folder: "cublas",
    purpose: "the baseline in GEMM tables",
    remedy: "install the CUDA toolkit or the nvidia-cublas wheel",
};

pub type Raw = *mut c_void;

/// Values of `cublasStatus_t`.
pub const INVALID_VALUE: i32 = 7;
const NOT_SUPPORTED: i32 = 15;

/// `cublasLtMatmulHeuristicResult_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Heuristic {
    pub algorithm: [u64; 8],
    workspace_bytes: usize,
    state: i32,
    waves: f32,
    reserved: [i32; 4],
}

functions! {
    pub struct Api {
        fn cublasLtCreate(*mut Raw) -> i32;
        fn cublasLtDestroy(Raw) -> i32;
        fn cublasLtGetStatusString(i32) -> *const std::ffi::c_char;
        fn cublasLtMatmulDescCreate(*mut Raw, i32, i32) -> i32;
        fn cublasLtMatmulDescDestroy(Raw) -> i32;
        fn cublasLtMatmulDescSetAttribute(Raw, i32, *const c_void, usize) -> i32;
        fn cublasLtMatrixLayoutCreate(*mut Raw, i32, u64, u64, i64) -> i32;
        fn cublasLtMatrixLayoutDestroy(Raw) -> i32;
        fn cublasLtMatrixLayoutSetAttribute(Raw, i32, *const c_void, usize) -> i32;
        fn cublasLtMatmulPreferenceCreate(*mut Raw) -> i32;
        fn cublasLtMatmulPreferenceDestroy(Raw) -> i32;
        fn cublasLtMatmulPreferenceSetAttribute(Raw, i32, *const c_void, usize) -> i32;
        fn cublasLtMatmulAlgoGetHeuristic(Raw, Raw, Raw, Raw, Raw, Raw, Raw, i32, *mut Heuristic, *mut i32) -> i32;
        fn cublasLtMatmul(Raw, Raw, *const f32, u64, Raw, u64, Raw, *const f32, u64, Raw, u64, Raw, *const [u64; 8], u64, usize, Raw) -> i32;
    }
}

pub fn api() -> Result<&'static Api> {
    static API: OnceLock<Result<Api, String>> = OnceLock::new();
    let api = API.get_or_init(|| {
        Library::find(&LIBRARY)
            .and_then(|library| Api::load(&library))
            .map_err(|error| error.to_string())
    });
    api.as_ref()
        .map_err(|reason| Error::Unavailable(reason.clone()))
}

impl Api {
    pub fn check(&self, call: &'static str, code: i32) -> Result<()> {
        match code {
            0 => Ok(()),
            NOT_SUPPORTED => Err(Error::unsupported(
                "cuBLASLt has no kernel for this problem",
            )),
            _ => {
                // SAFETY: the library returns a static string for any code.
                let message = unsafe { super::c_text((self.cublasLtGetStatusString)(code)) };
                Err(Error::Vendor {
                    call,
                    code,
                    message,
                })
            }
        }
    }
}

/// A handle or a descriptor, destroyed when dropped.
pub struct Object {
    pub raw: Raw,
    destroy: unsafe extern "C" fn(Raw) -> i32,
    set: Option<unsafe extern "C" fn(Raw, i32, *const c_void, usize) -> i32>,
}

// SAFETY: cuBLASLt's objects are not tied to a thread, and changing one needs `&mut`.
unsafe impl Send for Object {}

impl Object {
    fn create(
        call: &'static str,
        destroy: unsafe extern "C" fn(Raw) -> i32,
        create: impl FnOnce(*mut Raw) -> i32,
    ) -> Result<Self> {
        let mut raw = ptr::null_mut();
        api()?.check(call, create(&mut raw))?;
        Ok(Self {
            raw,
            destroy,
            set: None,
        })
    }

    pub fn handle(api: &Api) -> Result<Self> {
        // SAFETY: the pointer is to a live value.
        Self::create("cublasLtCreate", api.cublasLtDestroy, |raw| unsafe {
            (api.cublasLtCreate)(raw)
        })
    }

    /// A product in true fp32 arithmetic.
    pub fn product(api: &Api) -> Result<Self> {
        const COMPUTE_32F: i32 = 68;
        // SAFETY: the pointer is to a live value.
        let create = |raw| unsafe {
            (api.cublasLtMatmulDescCreate)(raw, COMPUTE_32F, data_type(DType::F32))
        };
        let mut object = Self::create(
            "cublasLtMatmulDescCreate",
            api.cublasLtMatmulDescDestroy,
            create,
        )?;
        object.set = Some(api.cublasLtMatmulDescSetAttribute);
        Ok(object)
    }

    /// A column-major matrix whose columns start `pitch` elements apart.
    pub fn layout(
        api: &Api,
        dtype: DType,
        rows: usize,
        columns: usize,
        pitch: usize,
    ) -> Result<Self> {
        // SAFETY: the pointer is to a live value.
        let create = |raw| unsafe {
            (api.cublasLtMatrixLayoutCreate)(
                raw,
                data_type(dtype),
                rows as u64,
                columns as u64,
                pitch as i64,
            )
        };
        let mut object = Self::create(
            "cublasLtMatrixLayoutCreate",
            api.cublasLtMatrixLayoutDestroy,
            create,
        )?;
        object.set = Some(api.cublasLtMatrixLayoutSetAttribute);
        Ok(object)
    }

    pub fn preference(api: &Api) -> Result<Self> {
        // SAFETY: the pointer is to a live value.
        let create = |raw| unsafe { (api.cublasLtMatmulPreferenceCreate)(raw) };
        let mut object = Self::create(
            "cublasLtMatmulPreferenceCreate",
            api.cublasLtMatmulPreferenceDestroy,
            create,
        )?;
        object.set = Some(api.cublasLtMatmulPreferenceSetAttribute);
        Ok(object)
    }

    pub fn set<T: Copy>(&mut self, attribute: i32, value: T) -> Result<()> {
        let set = self
            .set
            .ok_or_else(|| Error::invalid("this cuBLASLt object has no attributes"))?;
        // SAFETY: the library checks the size against the attribute, and copies the value.
        api()?.check("cublasLt…SetAttribute", unsafe {
            set(
                self.raw,
                attribute,
                (&raw const value).cast(),
                size_of::<T>(),
            )
        })
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: `create` paired the object with its destructor.
        unsafe { (self.destroy)(self.raw) };
    }
}

fn data_type(dtype: DType) -> i32 {
    match dtype {
        DType::F32 => 0,
        DType::F16 => 2,
        DType::BF16 => 14,
        DType::F8E4M3 => 28,
        // No op of ours multiplies the others, and the library refuses this code.
        _ => -1,
    }
}

/// `cublasLtMatmulDescAttributes_t`.
pub mod product {
    pub const TRANSPOSE_A: i32 = 3;
    pub const EPILOGUE: i32 = 7;
    pub const EPILOGUE_BIAS: u32 = 4;
    pub const BIAS: i32 = 8;
    pub const A_SCALES: i32 = 17;
    pub const B_SCALES: i32 = 18;
    pub const SCALE_MODES: [i32; 2] = [31, 32];
    pub const SCALE_PER_CHANNEL: i32 = 3;
    pub const SCALE_PER_128: i32 = 4;
    pub const SCALE_PER_128_BY_128: i32 = 5;
}

/// `cublasLtMatrixLayoutAttribute_t`.
pub mod layout {
    pub const BATCH: i32 = 5;
    pub const BATCH_STRIDE: i32 = 6;
}

/// `cublasLtMatmulPreferenceAttributes_t`.
pub mod preference {
    pub const WORKSPACE_BYTES: i32 = 1;
    pub const REDUCTIONS: i32 = 3;
    pub const REDUCE_IN_COMPUTE_TYPE: u32 = 2;
    pub const ALIGNMENTS: [i32; 4] = [5, 6, 7, 8];
}
