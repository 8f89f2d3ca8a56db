//! The process's life: forks, its exit, and the thread that does periodic work.

use std::{
    panic::catch_unwind,
    path::Path,
    sync::{
        Once,
        atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering},
    },
    time::Duration,
};

use super::{capture, lane, profiling, switches, warn};
use crate::{Error, Result};

const TICK: Duration = Duration::from_millis(100);

/// How many forks lie between this process and the one that first recorded.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// A global that starts afresh in a forked child, where its locks may be held by threads that are
/// gone and its files are the parent's.
pub struct PerProcess<T: 'static> {
    value: AtomicPtr<(u32, T)>,
    make: fn() -> T,
}

impl<T: Send + Sync> PerProcess<T> {
    pub const fn new(make: fn() -> T) -> Self {
        Self { value: AtomicPtr::new(std::ptr::null_mut()), make }
    }

    pub fn get(&self) -> &'static T {
        loop {
            let (seen, forks) = (self.value.load(Ordering::Acquire), FORKS.load(Ordering::Relaxed));
            // SAFETY: a published value is never freed.
            if let Some((_, value)) = unsafe { seen.as_ref() }.filter(|(made_at, _)| *made_at == forks) {
                return value;
            }
            let fresh = Box::into_raw(Box::new((forks, (self.make)())));
            if self.value.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: it was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

pub fn is_forked() -> bool {
    FORKS.load(Ordering::Relaxed) > 0
}

extern "C" fn in_forked_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    lane::forget_own();
    switches::reset();
}

/// Runs before `main`: recording starts lazily, so a fork may come before the first call.
#[used]
#[unsafe(link_section = ".init_array")]
static WATCH_FORKS: extern "C" fn() = {
    extern "C" fn watch_forks() {
        // SAFETY: the handler only stores to atomics and a plain thread-local.
        unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) };
    }
    watch_forks
};

extern "C" fn finish_files() {
    let _ = catch_unwind(profiling::finish_at_exit);
    let _ = catch_unwind(capture::finish_at_exit);
}

/// Sees to it that what is recorded from now on reaches the disk.
///
/// Exit handlers run last to first, so call this after starting the CUDA driver: ours then runs
/// while the driver is still there.
pub fn keep_files_safe() {
    static STARTED: PerProcess<AtomicBool> = PerProcess::new(AtomicBool::default);
    // SAFETY: the handler lives as long as the process, and may run any number of times.
    unsafe { libc::atexit(finish_files) };
    if cfg!(panic = "abort") {
        static HOOKED: Once = Once::new();
        HOOKED.call_once(|| {
            let previous = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                previous(panic);
                finish_files();
            }));
        });
    }
    if STARTED.get().swap(true, Ordering::Relaxed) {
        return;
    }
    let housekeeping = || {
        loop {
            std::thread::sleep(TICK);
            let _ = catch_unwind(profiling::tick);
            let _ = catch_unwind(capture::tick);
        }
    };
    if let Err(error) = std::thread::Builder::new().name("tokenspeed".into()).spawn(housekeeping) {
        warn(format_args!("cannot start a thread, so nothing is written before the end: {error}"));
    }
}

/// The last resort at exit: writes `what` to the temporary folder, and says where.
pub fn rescue(what: &str, failed: &Path, cause: &Error, write: impl FnOnce(&Path) -> Result<()>) {
    let folder = tempfile::Builder::new()
        .prefix("tokenspeed-")
        .tempdir()
        .map_err(|error| Error::io(std::env::temp_dir(), error));
    let saved = folder.and_then(|folder| {
        let path = folder.path().join(failed.file_name().unwrap_or("output".as_ref()));
        write(&path)?;
        let _ = folder.keep();
        Ok(path)
    });
    match saved {
        Ok(path) => warn(format_args!("{cause}; {what} is in {} instead", path.display())),
        Err(second) => warn(format_args!("{what} could not be written: {cause}; {second}")),
    }
}
