//! Whether another running process records to the same file, such as a parent whose variables we inherited.

use std::{
    fs::File,
    hash::BuildHasher,
    os::fd::{AsRawFd, IntoRawFd},
    path::Path,
};

/// Claims the absolute `path` until this process ends. Returns whether another has claimed it too.
///
/// A claim is a shared lock on one byte of the root folder, so it leaves no file behind, even after a kill.
pub fn is_contested(path: &Path) -> bool {
    let Ok(root) = File::open("/") else {
        return false;
    };
    let control = |command, kind| {
        // SAFETY: the description is plain data, and outlives the call.
        unsafe {
            let mut lock: libc::flock = std::mem::zeroed();
            (lock.l_type, lock.l_start, lock.l_len) = (
                kind,
                (rustc_hash::FxBuildHasher.hash_one(path) >> 2) as _,
                1,
            );
            (libc::fcntl(root.as_raw_fd(), command, &mut lock) == 0).then_some(lock.l_type)
        }
    };
    // Ours comes first, so that of two processes which start together at least one sees the other.
    control(libc::F_OFD_SETLK, libc::F_RDLCK as _);
    let is_contested = control(libc::F_OFD_GETLK, libc::F_WRLCK as _) == Some(libc::F_RDLCK as _);
    if !is_contested {
        let _held_until_exit = root.into_raw_fd();
    }
    is_contested
}
