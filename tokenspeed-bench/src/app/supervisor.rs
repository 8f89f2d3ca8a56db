//! The main process's watch over a worker: which case is to blame when it crashes or hangs.

use std::{
    ffi::OsString,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc::RecvTimeoutError,
    },
    time::Duration,
};

use super::{
    Status, Task,
    task::Parcel,
    worker::{BEAT_INTERVAL, Event, Worker},
};

const POLL: Duration = Duration::from_millis(20);
/// A crashing process may be writing its core.
const PATIENCE_AFTER_CRASH: Duration = Duration::from_secs(5);
/// An orderly exit lets tools that are attached to the worker write their reports.
const PATIENCE_AT_EXIT: Duration = Duration::from_secs(30);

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
            match self.try_once(task) {
                Ok(Ending::Done(done)) => return *task = done,
                Ok(Ending::Blame(case, status)) if task.active_cases().contains(&case) => {
                    task.cases[case].status = status;
                }
                Ok(Ending::Blame(..)) => task.fail_active_cases("the worker process crashed"),
                Ok(Ending::Broken(reason)) => task.fail_active_cases(&reason),
                Err(error) => {
                    task.fail_active_cases(&format!("cannot run a worker process: {error}"));
                }
            }
        }
    }

    /// The next task gets a new worker.
    pub fn retire_worker(&mut self) {
        if let Some(worker) = self.worker.take() {
            worker.end(PATIENCE_AT_EXIT);
        }
    }

    fn try_once(&mut self, task: &Task) -> io::Result<Ending> {
        let worker = match self.worker.take() {
            Some(worker) => worker,
            None => Worker::start(&self.args)?,
        };
        worker.assign(&Parcel::pack(task));

        let mut running = None;
        // Counted in polls, so that time for which Ctrl-Z has stopped this process is left out.
        let mut silence = Duration::ZERO;
        let ending = loop {
            let event = worker.events.recv_timeout(POLL);
            silence = match event {
                Ok(_) => Duration::ZERO,
                Err(_) => silence + POLL,
            };
            match event {
                _ if self.interrupted.load(Ordering::Relaxed) => {
                    break Ending::Broken("interrupted".into());
                }
                Ok(Event::Entered(case, circumstance)) => running = Some((case, circumstance)),
                Ok(Event::Beat) => {}
                Ok(Event::Left) => running = None,
                Ok(Event::Faulted(case, status)) => break Ending::Blame(case, status),
                Ok(Event::Done { parcel, is_spoilt }) => {
                    let ending = match parcel.unpack() {
                        Ok(task) => Ending::Done(task),
                        Err(error) => Ending::Broken(error.to_string()),
                    };
                    if is_spoilt {
                        break ending;
                    }
                    self.worker = Some(worker);
                    return Ok(ending);
                }
                Err(RecvTimeoutError::Timeout) => {
                    let is_overdue = silence > self.timeout.saturating_add(BEAT_INTERVAL);
                    if is_overdue && let Some(running) = running {
                        let reason = format!("timed out after {:?} (see --timeout)", self.timeout);
                        worker.ask_for_traceback();
                        break blame(running, &reason);
                    }
                    worker.disconnect_if_dead();
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return Ok(crash(running, &worker.end(PATIENCE_AFTER_CRASH)));
                }
            }
        };
        worker.end(Duration::ZERO);
        Ok(ending)
    }
}

/// The case whose kernel is running, and the circumstance of the call.
type Running = (usize, Option<String>);

fn blame((case, circumstance): Running, reason: &str) -> Ending {
    Ending::Blame(case, Status::failed(reason, circumstance.as_deref()))
}

fn crash(running: Option<Running>, how: &str) -> Ending {
    match running {
        Some(running) => blame(running, &format!("crashed its process ({how})")),
        None => Ending::Broken(format!(
            "the worker process ended outside any kernel ({how})"
        )),
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.retire_worker();
    }
}
