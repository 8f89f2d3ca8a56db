//! Loading CUPTI.

use std::{
    ffi::{c_char, c_void},
    ptr,
    sync::OnceLock,
};

use crate::{
    Error, Result,
    cuda::{self, Library, LibrarySpec, c_text, functions},
};

pub const LIBRARY: LibrarySpec = LibrarySpec {
    name: "CUPTI",
    variable: "TOKENSPEED_KERNEL_CUPTI_PATH",
    files: &[("libcupti.so.13", 13), ("libcupti.so.12", 12)],
    wheel_folder: "cuda_cupti",
    purpose: "GPU profiles and the most exact timer",
    remedy: "install the CUDA toolkit or the nvidia-cuda-cupti wheel",
};

type Raw = *mut c_void;

functions! {
    pub(super) struct Api {
        fn cuptiGetResultString(u32, *mut *const c_char) -> u32;
        fn cuptiGetTimestamp(*mut u64) -> u32;
        fn cuptiSubscribe(*mut Raw, unsafe extern "C" fn(Raw, u32, u32, *const u8), Raw) -> u32;
        fn cuptiUnsubscribe(Raw) -> u32;
        fn cuptiEnableCallback(u32, Raw, u32, u32) -> u32;
        fn cuptiGetCallbackName(u32, u32, *mut *const c_char) -> u32;
        fn cuptiGetGraphNodeId(Raw, *mut u64) -> u32;
        fn cuptiActivityRegisterCallbacks(
            unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize),
            unsafe extern "C" fn(Raw, u32, *mut u8, usize, usize),
        ) -> u32;
        fn cuptiActivityEnable(u32) -> u32;
        fn cuptiActivityDisable(u32) -> u32;
        fn cuptiActivityFlushAll(u32) -> u32;
        fn cuptiActivityGetNextRecord(*mut u8, usize, *mut *const u8) -> u32;
        fn cuptiActivityGetNumDroppedRecords(Raw, u32, *mut usize) -> u32;
        fn cuptiPCSamplingGetNumStallReasons(Raw) -> u32;
        fn cuptiPCSamplingGetStallReasons(Raw) -> u32;
        fn cuptiPCSamplingSetConfigurationAttribute(Raw) -> u32;
        fn cuptiPCSamplingEnable(Raw) -> u32;
        fn cuptiPCSamplingDisable(Raw) -> u32;
        fn cuptiPCSamplingStart(Raw) -> u32;
        fn cuptiPCSamplingStop(Raw) -> u32;
        fn cuptiPCSamplingGetData(Raw) -> u32;
    }
}

/// A failure is not remembered, so a later try may find the library.
pub(super) fn library() -> Result<&'static Library> {
    static FOUND: OnceLock<Library> = OnceLock::new();
    if let Some(library) = FOUND.get() {
        return Ok(library);
    }
    let library = Library::find(&LIBRARY)?;
    Ok(FOUND.get_or_init(|| library))
}

pub(super) fn api() -> Result<&'static Api> {
    static API: OnceLock<Api> = OnceLock::new();
    if let Some(api) = API.get() {
        return Ok(api);
    }
    let api = Api::load(library()?)?;
    cuda::init().map_err(|error| Error::Unavailable(format!("CUPTI needs a GPU: {error}")))?;
    Ok(API.get_or_init(|| api))
}

impl Api {
    pub(super) fn check(&self, call: &'static str, code: u32) -> Result<()> {
        const MULTIPLE_SUBSCRIBERS: u32 = 39;
        match code {
            0 => Ok(()),
            MULTIPLE_SUBSCRIBERS => Err(Error::Unavailable(
                "CUPTI is held by another tool, such as Nsight or torch.profiler".into(),
            )),
            _ => {
                let mut message = ptr::null();
                // SAFETY: CUPTI leaves the pointer null or sets it to a static string.
                let message = unsafe {
                    (self.cuptiGetResultString)(code, &mut message);
                    c_text(message)
                };
                Err(Error::Vendor {
                    call,
                    code: code as i32,
                    message,
                })
            }
        }
    }
}
