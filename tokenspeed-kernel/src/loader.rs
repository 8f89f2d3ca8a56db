//! Keeping this library in memory when a host that loaded it with `dlopen` closes it.

use std::{
    ffi::c_void,
    sync::atomic::{AtomicBool, Ordering},
};

/// Makes `dlclose` leave this code mapped. Call it before starting a thread, or handing out a callback.
#[inline]
pub(crate) fn stay_loaded() {
    static IS_PINNED: AtomicBool = AtomicBool::new(false);
    if IS_PINNED.load(Ordering::Relaxed) {
        return;
    }
    // SAFETY: `Dl_info` is plain data, and `dladdr` fills its name with a C string.
    // With `RTLD_NOLOAD`, `dlopen` runs no code.
    unsafe {
        let mut own: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(stay_loaded as *const c_void, &mut own) != 0 {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            libc::dlopen(own.dli_fname, flags);
        }
    }
    IS_PINNED.store(true, Ordering::Relaxed);
}
