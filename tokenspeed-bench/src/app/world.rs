//! What systems share: flags, resources and tasks.

use std::{
    any::{Any, TypeId, type_name},
    collections::HashSet,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use clap::{ArgMatches, FromArgMatches};
use tokenspeed_kernel::{Device, DeviceInfo};

use super::{
    Status, Task,
    ecs::Queue,
    resources::{Resources, missing},
    worker::{Event, Uplink},
};
use crate::{Error, Result, gpu};

/// A resource that keeps the whole run in one process. Insert it at [`Startup`](crate::Stage::Startup).
#[derive(Clone, Copy, Debug)]
pub struct InProcess;

/// A resource that says that a program reads stdout, so that kernels must not print to it.
pub(crate) struct ReservedStdout;

/// The state of a run.
pub struct World {
    /// The run's tasks, in order. A worker has only the current one.
    pub tasks: Vec<Task>,
    command: String,
    matches: ArgMatches,
    flag_types: Vec<TypeId>,
    pub(super) resources: Resources,
    /// Dropped before the next task, which frees its memory.
    task_resources: Vec<TypeId>,
    /// The cases of the current task that have come through an attempt.
    have_run: HashSet<usize>,
    pub(super) queue: Queue,
    pub(super) current: Option<usize>,
    pub(super) uplink: Option<Uplink>,
    pub(super) interrupted: Arc<AtomicBool>,
    /// Why the device can run nothing more in this process.
    pub(super) fault: Option<String>,
}

impl World {
    pub(super) fn new(command: &str, matches: ArgMatches, flag_types: Vec<TypeId>) -> Self {
        Self {
            tasks: Vec::new(),
            command: command.into(),
            matches,
            flag_types,
            resources: Resources::default(),
            task_resources: Vec::new(),
            have_run: HashSet::new(),
            queue: Queue::default(),
            current: None,
            uplink: None,
            interrupted: Arc::default(),
            fault: None,
        }
    }

    /// The subcommand that is running, or [`App::DEFAULT_COMMAND`](crate::App::DEFAULT_COMMAND).
    pub fn command(&self) -> &str {
        &self.command
    }

    /// The values of some flags. An error if they were not added to this command.
    pub fn flags<F: FromArgMatches + 'static>(&self) -> Result<F> {
        if !self.flag_types.contains(&TypeId::of::<F>()) {
            return Err(Error::failure(format!(
                "the command {} has no flags {}",
                self.command,
                type_name::<F>()
            )));
        }
        F::from_arg_matches(&self.matches).map_err(Error::usage)
    }

    /// Whether this process is a worker.
    pub fn is_worker(&self) -> bool {
        self.uplink.is_some()
    }

    /// Stores the one resource of type `T`.
    pub fn insert<T: Any>(&mut self, resource: T) {
        self.resources.insert(resource);
    }

    /// Stores a resource until the current task ends.
    pub fn insert_for_task<T: Any>(&mut self, resource: T) {
        self.task_resources.push(TypeId::of::<T>());
        self.insert(resource);
    }

    /// The resource of type `T`.
    pub fn get<T: Any>(&self) -> Result<&T> {
        self.resources.get()
    }

    /// The resource of type `T`, to change.
    pub fn get_mut<T: Any>(&mut self) -> Result<&mut T> {
        self.resources.get_mut()
    }

    /// Takes a resource out while `work` runs, so that it can have both.
    pub fn with<T: Any, R>(
        &mut self,
        work: impl FnOnce(&mut Self, &mut T) -> Result<R>,
    ) -> Result<R> {
        let mut resource = self.resources.take()?.ok_or_else(missing::<T>)?;
        let outcome = catch(|| work(self, &mut resource));
        self.insert(resource);
        outcome
    }

    /// The device that the [`DeviceInfo`] resource names, opened on first use.
    pub fn device(&mut self) -> Result<Device> {
        if !self.resources.contains::<Device>() {
            let device = Device::open(self.get::<DeviceInfo>()?.id)?;
            self.insert(device);
        }
        self.get().cloned()
    }

    /// The task that a per-task stage is working on.
    pub fn task(&self) -> Result<&Task> {
        self.current
            .and_then(|index| self.tasks.get(index))
            .ok_or_else(no_task)
    }

    /// The same, to change.
    pub fn task_mut(&mut self) -> Result<&mut Task> {
        self.current
            .and_then(|index| self.tasks.get_mut(index))
            .ok_or_else(no_task)
    }

    /// Runs `work`, which calls the kernel of the current task's case number `case`.
    ///
    /// An error, a panic, a crash or a hang in it is that case's alone. Then, and for a case that is
    /// no longer active, the result is `None`.
    pub fn attempt<T>(
        &mut self,
        case: usize,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Option<T> {
        self.attempt_case(case, None, work)
    }

    /// A failure's reason starts with `circumstance`.
    pub(super) fn attempt_case<T>(
        &mut self,
        case: usize,
        circumstance: Option<&str>,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Option<T> {
        if !self.can_attempt(case) {
            return None;
        }
        self.tell(&Event::Entered(case, circumstance.map(Into::into)));
        let outcome = catch(|| work(self));
        // A fault shows only when the device is waited for, and then on every later call.
        self.fault = self
            .get()
            .ok()
            .and_then(|device| gpu::wait_for_all(device).err())
            .map(|error| error.to_string());
        let failed = |reason: String| Status::failed(&reason, circumstance);
        let status = match (&self.fault, outcome) {
            (None, Ok(value)) => {
                self.have_run.insert(case);
                Ok(value)
            }
            (Some(fault), _) => Err(failed(format!("faulted the GPU: {fault}"))),
            (None, Err(Error::Kernel(tokenspeed_kernel::Error::Unsupported(reason)))) => {
                Err(match self.have_run.contains(&case) {
                    true => failed(format!(
                        "refused a problem that it had run before: {reason}"
                    )),
                    false => Status::Skipped(reason),
                })
            }
            (None, Err(error)) => Err(failed(error.to_string())),
        };
        match &status {
            Err(status) if self.fault.is_some() => self.tell(&Event::Faulted(case, status.clone())),
            _ => self.tell(&Event::Left),
        }
        let case = &mut self.task_mut().ok()?.cases[case];
        status.map_err(|status| case.status = status).ok()
    }

    /// Whether the case is still active, and the run has met neither a fault nor Ctrl-C.
    pub fn can_attempt(&self, case: usize) -> bool {
        let is_active = self.task().is_ok_and(|task| {
            task.cases
                .get(case)
                .is_some_and(|case| case.status == Status::Active)
        });
        is_active && !self.is_halted()
    }

    /// Whether the run has met a fault or Ctrl-C.
    pub(crate) fn is_halted(&self) -> bool {
        self.fault.is_some() || self.is_interrupted()
    }

    /// Inside a long [`attempt`](Self::attempt), says that the kernel has returned, which restarts
    /// the time limit.
    pub fn heartbeat(&mut self) {
        self.uplink.iter_mut().for_each(Uplink::beat);
    }

    /// Whether the user has pressed Ctrl-C.
    pub fn is_interrupted(&self) -> bool {
        self.interrupted.load(Ordering::Relaxed)
    }

    pub(super) fn tell(&mut self, event: &Event) {
        self.uplink.iter_mut().for_each(|uplink| uplink.send(event));
    }

    pub(super) fn end_task(&mut self) {
        self.have_run.clear();
        for resource in self.task_resources.drain(..) {
            self.resources.remove(resource);
        }
    }
}

/// Turns a panic into an error.
pub(super) fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        Err(Error::failure(format!(
            "panicked: {}",
            message.unwrap_or("with no message")
        )))
    })
}

fn no_task() -> Error {
    Error::failure("only the stages from Prepare to Report have a current task")
}
