//! What `tokenspeed-bench record` loads into the processes that it runs.
//!
//! The CUDA driver and `_record_hook.py` call these functions, in processes that may have no Python or
//! another one. So nothing here uses Python's API.

mod inputs;
mod install;
mod pytorch;

use std::{
    ffi::{CString, c_int},
    os::unix::ffi::OsStringExt,
    panic::catch_unwind,
};

use tokenspeed_kernel::__private::{self, record};

type Initialize = extern "C" fn() -> c_int;

/// Makes the command work in this process.
pub fn provide() {
    tokenspeed_bench::__private::provide_recorder(install::install);
}

/// The driver calls this while it starts, in the library that `CUDA_INJECTION64_PATH` names.
#[unsafe(export_name = "InitializeInjection")]
extern "C" fn initialize_injection() -> c_int {
    const SUCCESS: c_int = 1;
    let _ = catch_unwind(|| match in_python_module() {
        Some(initialize) => _ = initialize(),
        None => record::attach_to_driver(),
    });
    SUCCESS
}

/// The same function of the module that this library is a copy of, if this process can load the module.
/// It has the program's own scopes, so it must be the one that has CUPTI.
fn in_python_module() -> Option<Initialize> {
    let module = std::env::var_os(install::MODULE)?;
    if install::own_path()? == module {
        return None;
    }
    let module = CString::new(module.into_vec()).ok()?;
    // SAFETY: the module is this library's original, so the function has this type. It is never closed.
    unsafe {
        let handle = libc::dlopen(module.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
        if handle.is_null() {
            // The program must not take this failure for one of its own.
            libc::dlerror();
            return None;
        }
        let function = libc::dlsym(handle, c"InitializeInjection".as_ptr());
        std::mem::transmute::<*mut libc::c_void, Option<Initialize>>(function)
    }
}

/// Records PyTorch's operators from now on, on every thread.
///
/// # Safety
/// `layout` must be true of the PyTorch that this process has loaded.
#[unsafe(no_mangle)]
unsafe extern "C" fn tokenspeed_watch_pytorch(layout: &inputs::Layout) {
    // SAFETY: the caller vouches for the layout.
    let _ = catch_unwind(|| unsafe { pytorch::watch(*layout) });
}

#[unsafe(no_mangle)]
extern "C" fn tokenspeed_give_up_cupti() {
    let _ = catch_unwind(record::give_up_cupti);
}

#[unsafe(no_mangle)]
extern "C" fn tokenspeed_finish_files() {
    __private::finish_files();
}
