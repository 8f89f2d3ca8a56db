//! The standard streams, which the bench shares with the kernels that it runs.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::{AsFd, AsRawFd, RawFd},
    sync::{Mutex, MutexGuard, PoisonError},
};

use libc::{STDERR_FILENO, STDOUT_FILENO};

/// Runs on several threads share one diversion, since they share the descriptor.
struct Diverted {
    real_stdout: File,
    guards: usize,
}

static DIVERTED: Mutex<Option<Diverted>> = Mutex::new(None);

fn diverted() -> MutexGuard<'static, Option<Diverted>> {
    DIVERTED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// While this lives, what is printed to stdout goes to stderr, except by [`write_stdout`].
pub struct StdoutDiversion(());

impl StdoutDiversion {
    pub fn start() -> io::Result<Self> {
        let mut diverted = diverted();
        if let Some(diverted) = &mut *diverted {
            diverted.guards += 1;
            return Ok(Self(()));
        }
        flush_buffers();
        let real_stdout = io::stdout().as_fd().try_clone_to_owned()?.into();
        redirect(STDOUT_FILENO, &io::stderr())?;
        *diverted = Some(Diverted {
            real_stdout,
            guards: 1,
        });
        Ok(Self(()))
    }
}

impl Drop for StdoutDiversion {
    fn drop(&mut self) {
        let mut diverted = diverted();
        let last = diverted.take_if(|diverted| {
            diverted.guards -= 1;
            diverted.guards == 0
        });
        let Some(last) = last else { return };

        // Text that stderr refuses stays in the buffer, and would come out of the real stdout.
        if !flush_buffers() && mute(STDOUT_FILENO).is_ok() {
            flush_buffers();
        }
        let _ = redirect(STDOUT_FILENO, &last.real_stdout);
    }
}

/// Writes to the stdout that the process was given.
pub fn write_stdout(bytes: &[u8]) -> io::Result<()> {
    if let Some(diverted) = &mut *diverted() {
        return diverted.real_stdout.write_all(bytes);
    }
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes)?;
    stdout.flush()
}

/// The width of that stdout, if it is a terminal.
pub fn stdout_width() -> Option<usize> {
    let size = match &*diverted() {
        Some(diverted) => terminal_size::terminal_size_of(&diverted.real_stdout),
        None => terminal_size::terminal_size_of(io::stdout()),
    };
    size.map(|(width, _)| width.0.into())
}

/// Points stdout and stderr at `/dev/null` if they have been closed, since `println!` would panic.
/// Returns whether either was.
pub fn mute_closed_streams() -> bool {
    // SAFETY: it writes no bytes.
    let stderr_refuses = unsafe { libc::write(STDERR_FILENO, c"".as_ptr().cast(), 0) } < 0;
    let muted_stderr =
        (stderr_refuses || has_no_reader(STDERR_FILENO)) && mute(STDERR_FILENO).is_ok();
    let muted_stdout = has_no_reader(STDOUT_FILENO) && mute(STDOUT_FILENO).is_ok();
    muted_stderr || muted_stdout
}

/// Whether it is a broken pipe, or a terminal that has hung up.
fn has_no_reader(stream: RawFd) -> bool {
    let mut status = libc::pollfd {
        fd: stream,
        events: 0,
        revents: 0,
    };
    // SAFETY: the pointer is to one live entry.
    unsafe { libc::poll(&mut status, 1, 0) };
    status.revents & (libc::POLLERR | libc::POLLHUP) != 0
}

fn mute(stream: RawFd) -> io::Result<()> {
    redirect(stream, &File::options().write(true).open("/dev/null")?)
}

fn redirect(stream: RawFd, to: &impl AsRawFd) -> io::Result<()> {
    // SAFETY: `stream` is a standard stream, which nothing owns, and it stays open.
    match unsafe { libc::dup2(to.as_raw_fd(), stream) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Writes out what `printf` and `print!` have buffered. Returns whether that worked.
fn flush_buffers() -> bool {
    // SAFETY: a null pointer stands for every C stream.
    let c_status = unsafe { libc::fflush(std::ptr::null_mut()) };
    io::stdout().flush().is_ok() && c_status == 0
}
