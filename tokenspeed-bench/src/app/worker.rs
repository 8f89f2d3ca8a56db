//! The worker process, and the main process's watch over it.
//!
//! A GPU fault spoils its context and a hung thread cannot be stopped, so kernels run in a process
//! that can be replaced. The two talk over a socket that is the worker's standard input.

use std::{
    ffi::OsString,
    io::{self, BufReader, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Child, Command},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{Status, Task, task::Parcel};

/// Holds the main process's id, so that a worker's own children do not take themselves for workers.
const PARENT_VARIABLE: &str = "TOKENSPEED_BENCH_PARENT";
const POLL: Duration = Duration::from_millis(20);

#[derive(Serialize, Deserialize)]
pub enum Event {
    /// The kernel of this case is about to run.
    Entered(usize),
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

/// The worker's end.
pub struct Uplink {
    socket: BufReader<UnixStream>,
    last_sent: Instant,
}

impl Uplink {
    /// `None` unless this process is a worker.
    pub fn inherited() -> Option<Self> {
        std::env::var(PARENT_VARIABLE)
            .ok()
            .filter(|parent| *parent == std::os::unix::process::parent_id().to_string())?;
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().ok()?);
        Some(Self {
            socket: BufReader::new(socket),
            last_sent: Instant::now(),
        })
    }

    pub fn receive(&mut self) -> Option<Parcel> {
        rmp_serde::from_read(&mut self.socket).ok()
    }

    pub fn send(&mut self, event: &Event) {
        // If the main process is gone, the next `receive` ends this one.
        let _ = send(self.socket.get_ref(), event);
        self.last_sent = Instant::now();
    }

    /// Rarely, since waking the main process disturbs what is being timed.
    pub fn beat(&mut self) {
        if self.last_sent.elapsed() > 5 * POLL {
            self.send(&Event::Beat);
        }
    }
}

struct Worker {
    child: Child,
    socket: UnixStream,
    events: Receiver<Event>,
}

impl Worker {
    fn start(args: &[OsString]) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        // This path is the running program even after a rebuild has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0(args.first().cloned().unwrap_or_default())
            .args(args.iter().skip(1));
        // What a kernel prints must not end up inside a table or JSON.
        command
            .env(PARENT_VARIABLE, std::process::id().to_string())
            .stdin(OwnedFd::from(theirs))
            .stdout(io::stderr());
        // SAFETY: both calls are safe between fork and exec.
        unsafe {
            command.pre_exec(|| {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                libc::signal(libc::SIGINT, libc::SIG_IGN);
                Ok(())
            })
        };
        let (mut reader, (sender, events)) = (BufReader::new(socket.try_clone()?), mpsc::channel());
        std::thread::Builder::new().spawn(move || {
            while rmp_serde::from_read(&mut reader).is_ok_and(|event| sender.send(event).is_ok()) {}
        })?;
        Ok(Self {
            child: command.spawn()?,
            socket,
            events,
        })
    }

    /// Gives it `patience` to end by itself. Returns how it ended.
    fn end(mut self, patience: Duration) -> String {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        let asked = Instant::now();
        while asked.elapsed() < patience && matches!(self.child.try_wait(), Ok(None)) {
            std::thread::sleep(Duration::from_millis(1));
        }
        let _ = self.child.kill();
        self.child
            .wait()
            .map_or_else(|error| error.to_string(), |status| status.to_string())
    }
}

/// The main process's end.
pub struct Supervisor {
    args: Vec<OsString>,
    timeout: Duration,
    interrupted: Arc<AtomicBool>,
    worker: Option<Worker>,
}

/// How one try at a task ended.
enum Ending {
    Done(Task),
    Blame(usize, Status),
    Broken(String),
}

impl Supervisor {
    pub fn new(args: &[OsString], timeout: Duration, interrupted: Arc<AtomicBool>) -> Self {
        Self {
            args: args.into(),
            timeout,
            interrupted,
            worker: None,
        }
    }

    /// After a crash the task starts over in a new worker, without the case that caused it.
    pub fn run(&mut self, task: &mut Task) {
        while !task.active_cases().is_empty() {
            match self.try_once(task).unwrap_or_else(|error| {
                Ending::Broken(format!("cannot run a worker process: {error}"))
            }) {
                Ending::Done(done) => return *task = done,
                Ending::Blame(case, status) if task.active_cases().contains(&case) => {
                    task.cases[case].status = status
                }
                Ending::Blame(..) => task.fail_active_cases("the worker process crashed"),
                Ending::Broken(reason) => task.fail_active_cases(&reason),
            }
        }
    }

    fn try_once(&mut self, task: &Task) -> io::Result<Ending> {
        let worker = self
            .worker
            .take()
            .map_or_else(|| Worker::start(&self.args), Ok)?;
        // A worker that has died shows as the end of its events.
        let _ = send(&worker.socket, &Parcel::pack(task));
        let (mut running, mut last_heard) = (None, Instant::now());
        let ending = loop {
            match worker.events.recv_timeout(POLL) {
                _ if self.interrupted.load(Ordering::Relaxed) => {
                    break Ending::Broken("interrupted".into());
                }
                Ok(Event::Entered(case)) => running = Some(case),
                Ok(Event::Beat) => {}
                Ok(Event::Left) => running = None,
                Ok(Event::Faulted(case, status)) => break Ending::Blame(case, status),
                Ok(Event::Done { parcel, is_spoilt }) => {
                    let ending = parcel
                        .unpack()
                        .map_or_else(|error| Ending::Broken(error.to_string()), Ending::Done);
                    if is_spoilt {
                        break ending;
                    }
                    self.worker = Some(worker);
                    return Ok(ending);
                }
                Err(RecvTimeoutError::Timeout) => {
                    match running
                        .filter(|_| last_heard.elapsed() > self.timeout.saturating_add(5 * POLL))
                    {
                        Some(case) => {
                            break Ending::Blame(
                                case,
                                Status::Failed(format!(
                                    "timed out after {:?} (see --timeout)",
                                    self.timeout
                                )),
                            );
                        }
                        None => continue,
                    }
                }
                Err(RecvTimeoutError::Disconnected) => {
                    let how = worker.end(Duration::from_secs(5));
                    return Ok(match running {
                        Some(case) => Ending::Blame(
                            case,
                            Status::Failed(format!("crashed its process ({how})")),
                        ),
                        None => Ending::Broken(format!(
                            "the worker process ended outside any kernel ({how})"
                        )),
                    });
                }
            }
            last_heard = Instant::now();
        };
        worker.end(Duration::ZERO);
        Ok(ending)
    }
}

impl Drop for Supervisor {
    /// An orderly exit lets tools that are attached to the worker write their reports.
    fn drop(&mut self) {
        self.worker
            .take()
            .map(|worker| worker.end(Duration::from_secs(30)));
    }
}
