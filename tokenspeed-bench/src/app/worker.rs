//! The worker process: starting it, talking to it, and ending it with all that it started.
//!
//! A GPU fault spoils its context and a hung thread cannot be stopped, so kernels run in a process
//! that can be replaced. It leads a process group, which holds the children of its kernels.

use std::{
    ffi::OsString,
    io::{self, BufReader, Write},
    os::{
        fd::{AsRawFd, FromRawFd, RawFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Child, Command, Stdio},
    sync::{
        Mutex,
        mpsc::{self, Receiver},
    },
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tokenspeed_kernel::__private::lock;

use super::{Status, task::Parcel};

/// Holds `PID:FD`: the main process's id, so that a worker's own children do not take themselves
/// for workers, and the descriptor of the control socket.
const PARENT_VARIABLE: &str = "TOKENSPEED_BENCH_PARENT";
/// The least time between heartbeats, since waking the main process disturbs what is being timed.
pub const BEAT_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
pub enum Event {
    /// The kernel of this case is about to run, in a circumstance that a failure should name.
    Entered(usize, Option<String>),
    Beat,
    Left,
    Faulted(usize, Status),
    Done {
        parcel: Box<Parcel>,
        is_spoilt: bool,
    },
}

fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    socket.write_all(&rmp_serde::to_vec(message).map_err(io::Error::other)?)
}

/// The worker's socket, for any of its threads to send on.
static OUTBOX: Mutex<Option<UnixStream>> = Mutex::new(None);

fn send_up(event: &Event) {
    if let Some(socket) = &*lock(&OUTBOX) {
        // If the main process is gone, the next `receive` ends this one.
        let _ = send(socket, event);
    }
}

/// Restarts the `--timeout` of the kernel that is running, from any thread. Call it while a kernel
/// compiles, so that this is not taken for a hang.
pub fn restart_timeout() {
    send_up(&Event::Beat);
}

/// The worker's end.
pub struct Uplink {
    socket: BufReader<UnixStream>,
    last_sent: Instant,
}

impl Uplink {
    /// `None` unless this process is a worker.
    pub fn inherited() -> Option<Self> {
        let variable = std::env::var(PARENT_VARIABLE).ok()?;
        let (parent, descriptor) = variable.split_once(':')?;
        if parent.parse() != Ok(std::os::unix::process::parent_id()) {
            return None;
        }
        let descriptor: RawFd = descriptor.parse().ok()?;
        // SAFETY: the main process left this descriptor open for us, and nothing else knows of it.
        let socket = unsafe {
            if libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) < 0 {
                return None;
            }
            UnixStream::from_raw_fd(descriptor)
        };
        end_group_with_parent();
        *OUTBOX.lock().ok()? = Some(socket.try_clone().ok()?);
        Some(Self {
            socket: BufReader::new(socket),
            last_sent: Instant::now(),
        })
    }

    pub fn receive(&mut self) -> Option<Parcel> {
        rmp_serde::from_read(&mut self.socket).ok()
    }

    pub fn send(&mut self, event: &Event) {
        send_up(event);
        self.last_sent = Instant::now();
    }

    pub fn beat(&mut self) {
        if self.last_sent.elapsed() > BEAT_INTERVAL {
            self.send(&Event::Beat);
        }
    }
}

/// A main process that is killed cannot end the worker's group, so the worker does that itself.
fn end_group_with_parent() {
    // A signal that neither terminals nor job schedulers send.
    let signal = libc::SIGRTMIN();
    let group = std::process::id() as libc::pid_t;
    // SAFETY: `killpg` is async-signal-safe, and `prctl` takes only numbers here.
    unsafe {
        let end_group = move || _ = libc::killpg(group, libc::SIGKILL);
        if signal_hook::low_level::register(signal, end_group).is_ok() {
            libc::prctl(libc::PR_SET_PDEATHSIG, signal);
        }
    }
}

/// The main process's end.
pub struct Worker {
    child: Child,
    socket: UnixStream,
    pub events: Receiver<Event>,
}

impl Worker {
    pub fn start(args: &[OsString]) -> io::Result<Self> {
        let (socket, workers_socket) = UnixStream::pair()?;
        let descriptor = workers_socket.as_raw_fd();

        // This path is the running program even after a rebuild has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0(args.first().cloned().unwrap_or_default())
            .args(args.iter().skip(1))
            .env(
                PARENT_VARIABLE,
                format!("{}:{descriptor}", std::process::id()),
            )
            .process_group(0)
            .stdin(Stdio::null())
            // What a kernel prints must not end up inside a table or JSON.
            .stdout(io::stderr());
        // SAFETY: these calls are safe between fork and exec.
        unsafe {
            command.pre_exec(move || {
                libc::fcntl(descriptor, libc::F_SETFD, 0);
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                // The main process decides what these mean, also when they are sent to a whole job.
                libc::signal(libc::SIGINT, libc::SIG_IGN);
                libc::signal(libc::SIGHUP, libc::SIG_IGN);
                // Its group is in the terminal's background, where a print could stop it.
                libc::signal(libc::SIGTTOU, libc::SIG_IGN);
                Ok(())
            })
        };

        let mut reader = BufReader::new(socket.try_clone()?);
        let (sender, events) = mpsc::channel();
        std::thread::Builder::new().spawn(move || {
            while rmp_serde::from_read(&mut reader).is_ok_and(|event| sender.send(event).is_ok()) {}
        })?;
        Ok(Self {
            child: command.spawn()?,
            socket,
            events,
        })
    }

    /// If the worker has died, that shows as the end of its events.
    pub fn assign(&self, parcel: &Parcel) {
        let _ = send(&self.socket, parcel);
    }

    /// Ends the events of a worker that has died. A forked child of it could keep the socket open.
    pub fn disconnect_if_dead(&self) {
        if self.has_ended() {
            let _ = self.socket.shutdown(std::net::Shutdown::Both);
        }
    }

    /// Has a worker that runs Python print its traceback. Any other ignores the signal.
    pub fn ask_for_traceback(&self) {
        const TIME_TO_PRINT: Duration = Duration::from_millis(100);
        // SAFETY: the child has not been reaped, so the id is still its own.
        unsafe { libc::kill(self.child.id() as libc::pid_t, libc::SIGURG) };
        std::thread::sleep(TIME_TO_PRINT);
    }

    /// This does not reap the process, so that its group's id cannot be given out again.
    fn has_ended(&self) -> bool {
        let options = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
        // SAFETY: zeros are a valid `siginfo_t`, and its pid stays zero while the child runs.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            libc::waitid(libc::P_PID, self.child.id(), &mut info, options) < 0 || info.si_pid() != 0
        }
    }

    /// Gives it `patience` to end by itself, then kills its group. Returns how it ended.
    pub fn end(mut self, patience: Duration) -> String {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        let asked = Instant::now();
        while asked.elapsed() < patience && !self.has_ended() {
            std::thread::sleep(Duration::from_millis(1));
        }

        // SAFETY: the group is the worker's own.
        unsafe { libc::killpg(self.child.id() as libc::pid_t, libc::SIGKILL) };
        // A kernel may have moved the worker to another group.
        let _ = self.child.kill();
        match self.child.wait() {
            Ok(status) => status.to_string(),
            Err(error) => error.to_string(),
        }
    }
}
