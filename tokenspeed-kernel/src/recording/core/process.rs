//! Seeing to it that what is recorded reaches the disk, however the process ends.

use std::{
    panic::catch_unwind,
    path::Path,
    sync::{
        Mutex, Once,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use super::{per_thread, settings::switch_setting, signals, warning::warn};
use crate::{Error, Result, fork::PerProcess, loader, output, sync::lock};

const TICK: Duration = Duration::from_millis(100);

/// After a signal, the process ends without its files once nothing has been written for this long.
const STALL: Duration = Duration::from_secs(5);

/// What a profile or a capture wants done without being asked.
pub struct Recorder {
    /// Its periodic work.
    pub tick: fn(),
    /// Writes all that it has.
    pub finish: fn(),
}

#[derive(Default)]
struct Caretaker {
    recorders: Vec<&'static Recorder>,
    duties: usize,
    has_ticker: bool,
    has_signal_thread: bool,
}

static CARETAKER: PerProcess<Mutex<Caretaker>> = PerProcess::new(Mutex::default);

/// A recorder holds one while it has records that are in no finished file. Signals are caught only then.
pub struct Duty(());

impl Drop for Duty {
    fn drop(&mut self) {
        let mut caretaker = lock(CARETAKER.get());
        caretaker.duties -= 1;
        if caretaker.duties == 0 {
            signals::uninstall();
        }
    }
}

/// Has `recorder` tick from now on, and finish when the process ends.
///
/// Exit handlers run last to first, so call this after starting the CUDA driver: ours then runs
/// while the driver is still there.
pub fn look_after(recorder: &'static Recorder) -> Duty {
    finish_files_at_exit();
    finish_before_an_abort();

    let mut caretaker = lock(CARETAKER.get());
    let is_known = |known: &&Recorder| std::ptr::eq(*known, recorder);
    if !caretaker.recorders.iter().any(is_known) {
        caretaker.recorders.push(recorder);
    }
    if !caretaker.has_ticker {
        caretaker.has_ticker = spawn("tokenspeed", keep_ticking);
    }
    if switch_setting("TOKENSPEED_KERNEL_HANDLE_SIGNALS").unwrap_or(true) {
        if !caretaker.has_signal_thread {
            caretaker.has_signal_thread = spawn("tokenspeed-sig", finish_at_signals);
        }
        if caretaker.has_signal_thread {
            signals::install();
        }
    }
    caretaker.duties += 1;
    Duty(())
}

/// Has the files written before the exit handlers that are there by now run.
pub fn finish_files_at_exit() {
    loader::stay_loaded();
    // SAFETY: the handler stays loaded, and may run any number of times.
    unsafe { libc::atexit(at_exit) };
}

/// Starts a thread that takes none of the host's signals. Returns whether it could.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> bool {
    let builder = thread::Builder::new().name(name.into());
    let started = signals::blocked(|| builder.spawn(work));
    if let Err(error) = &started {
        warn(format_args!(
            "cannot start a thread, so files are written only at exit: {error}"
        ));
    }
    started.is_ok()
}

fn recorders() -> Vec<&'static Recorder> {
    lock(CARETAKER.get()).recorders.clone()
}

fn keep_ticking() {
    loop {
        thread::sleep(TICK);
        for recorder in recorders() {
            let _ = catch_unwind(recorder.tick);
        }
    }
}

/// Ends every recording and writes its files, as at exit.
pub fn finish_files() {
    for recorder in recorders() {
        let _ = catch_unwind(recorder.finish);
    }
}

extern "C" fn at_exit() {
    static AFTER_INTERRUPTION: Once = Once::new();
    if per_thread::was_interrupted() {
        AFTER_INTERRUPTION.call_once(|| {
            warn(
                "a signal handler called exit while a call was being recorded, \
                 so that thread's last 2 s are lost; let the handler set a flag instead",
            );
            finish_files_unless_stalled();
        });
    } else {
        finish_files();
    }
    // The program ran on while the files were written, but the signal would have ended it.
    if let Some(signal) = signals::received() {
        signals::pass_on(signal);
    }
}

fn finish_before_an_abort() {
    static HOOKED: Once = Once::new();
    if cfg!(panic = "abort") {
        HOOKED.call_once(|| {
            let previous = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                previous(panic);
                finish_files();
            }));
        });
    }
}

fn finish_at_signals() {
    loop {
        let signal = signals::wait();
        finish_files_unless_stalled();
        signals::pass_on(signal);
        if std::process::id() == 1 {
            warn("process 1 ignores the signal and runs on, but its recording has ended");
        }
        signals::forget_received();
    }
}

/// A hung disk or device must not keep the process alive. Nor may one recorder hold up another.
fn finish_files_unless_stalled() {
    let (is_writing, writers) = mpsc::channel::<()>();
    for recorder in recorders() {
        let is_writing = is_writing.clone();
        spawn("tokenspeed", move || {
            (recorder.finish)();
            drop(is_writing);
        });
    }
    drop(is_writing);

    let mut written = output::bytes_written();
    while writers.recv_timeout(STALL) == Err(RecvTimeoutError::Timeout) {
        let written_before = std::mem::replace(&mut written, output::bytes_written());
        if written == written_before {
            return warn("writing the files has stalled, so the process ends without them");
        }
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
