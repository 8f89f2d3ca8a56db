//! The process's life: forks, its exit, and the thread that does periodic work.

use std::{
    panic::catch_unwind,
    path::Path,
    sync::{
        Once,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use super::{capture, lane, profiling, switches, warn};
use crate::{
    Error, Result,
    fork::{self, PerProcess},
};

const TICK: Duration = Duration::from_millis(100);

fork::in_each_child!({
    lane::forget_own();
    switches::reset();
});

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
    if let Err(error) = std::thread::Builder::new()
        .name("tokenspeed".into())
        .spawn(housekeeping)
    {
        warn(format_args!(
            "cannot start a thread, so nothing is written before the end: {error}"
        ));
    }
}

/// The last resort at exit: writes `what` to the temporary folder, and says where.
pub fn rescue(what: &str, failed: &Path, cause: &Error, write: impl FnOnce(&Path) -> Result<()>) {
    let folder = tempfile::Builder::new()
        .prefix("tokenspeed-")
        .tempdir()
        .map_err(|error| Error::io(std::env::temp_dir(), error));
    let saved = folder.and_then(|folder| {
        let path = folder
            .path()
            .join(failed.file_name().unwrap_or("output".as_ref()));
        write(&path)?;
        let _ = folder.keep();
        Ok(path)
    });
    match saved {
        Ok(path) => warn(format_args!(
            "{cause}; {what} is in {} instead",
            path.display()
        )),
        Err(second) => warn(format_args!(
            "{what} could not be written: {cause}; {second}"
        )),
    }
}
