//! The cycle profiler, and the recorders of a kernel that runs on the host.

use std::{
    num::NonZeroUsize,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use pyo3::{
    exceptions::{PyRuntimeError, PyValueError},
    prelude::*,
};
use tokenspeed_kernel::{
    __private::lock,
    Device, Error,
    megakernel::{self, Action, Trace, Tracer},
};

use crate::{describe::intern, error::exception};

/// By the values of Python's `DiagnosticAction`.
const ACTIONS: [Action; 4] = [
    Action::None,
    Action::Warmup,
    Action::Record,
    Action::RecordAndSave,
];

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<CycleProfiler>()?;
    module.add_class::<Window>()?;
    module.add_class::<HostLaunch>()?;
    module.add_function(wrap_pyfunction!(scheduled_action, module)?)
}

fn action(value: usize) -> PyResult<Action> {
    let action = ACTIONS.get(value).copied();
    action.ok_or_else(|| PyValueError::new_err(format!("{value} is no action")))
}

/// The profiler's errors are of its state, not of a value.
fn state_error(error: Error) -> PyErr {
    match error {
        Error::Invalid(message) => PyRuntimeError::new_err(message),
        other => exception(other),
    }
}

/// `counts` are wait, warmup, active, repeat and skip_first.
#[pyfunction]
fn scheduled_action(counts: [u64; 5], step: u64) -> PyResult<usize> {
    let [wait, warmup, active, repeat, skip_first] = counts;
    let schedule = megakernel::schedule(wait, warmup, active, repeat, skip_first);
    let action = schedule.map_err(exception)?(step);
    let value = ACTIONS.iter().position(|known| *known == action);
    value.ok_or_else(|| PyRuntimeError::new_err(format!("Python has no action {action:?}")))
}

/// What passes through the Rust profiler's callbacks. Python calls the user's own, so that they can
/// raise, and use the profiler.
struct Mailbox {
    next_action: Action,
    window: Option<Trace>,
}

struct Running(megakernel::Profiler<'static>);

// SAFETY: only its boxed callbacks keep it from being `Send`, and ours hold just an `Arc<Mutex<Mailbox>>`.
unsafe impl Send for Running {}

#[pyclass(frozen, module = "tokenspeed_rs._native")]
struct CycleProfiler {
    running: Mutex<Option<Running>>,
    mailbox: Arc<Mutex<Mailbox>>,
}

#[pymethods]
impl CycleProfiler {
    #[new]
    fn new(
        first_action: usize,
        detailed_task_names: bool,
        max_pending_calls: NonZeroUsize,
    ) -> PyResult<Self> {
        let mailbox = Arc::new(Mutex::new(Mailbox {
            next_action: action(first_action)?,
            window: None,
        }));
        let actions = mailbox.clone();
        let windows = mailbox.clone();
        let options = megakernel::mega_kernel_profile()
            .detailed_task_names(detailed_task_names)
            .max_pending_calls(max_pending_calls)
            .schedule(move |_| lock(&actions).next_action)
            .on_trace_ready(move |trace| {
                lock(&windows).window = Some(trace.clone());
                Ok(())
            });
        let running = Running(options.start().map_err(state_error)?);
        Ok(Self {
            running: Mutex::new(Some(running)),
            mailbox,
        })
    }

    fn step(&self, py: Python<'_>, next_action: usize) -> PyResult<()> {
        lock(&self.mailbox).next_action = action(next_action)?;
        let stepped = py.detach(|| match &mut *lock(&self.running) {
            Some(Running(profiler)) => profiler.step(),
            None => Err(Error::invalid("the profiler has stopped")),
        });
        stepped.map_err(state_error)
    }

    /// Stops, and finishes the open window if it has launches.
    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        let finished = py.detach(|| match lock(&self.running).take() {
            Some(Running(profiler)) => profiler.finish().map(drop),
            None => Ok(()),
        });
        finished.map_err(state_error)
    }

    /// The window that has finished since the last call.
    fn take_window(&self) -> Option<Window> {
        lock(&self.mailbox).window.take().map(Window)
    }
}

#[pyclass(frozen, module = "tokenspeed_rs._native")]
struct Window(Trace);

#[pymethods]
impl Window {
    /// Writes it, and returns the file's contents.
    fn export(&self, py: Python<'_>, path: PathBuf) -> PyResult<Vec<u8>> {
        py.detach(|| {
            self.0.export_chrome_trace(path).map_err(exception)?;
            let mut json = Vec::new();
            self.0.write_chrome_trace(&mut json)?;
            Ok(json)
        })
    }
}

type Tracers<'a> = Vec<Tracer<'a>>;

self_cell::self_cell!(
    struct TracedCall {
        owner: self_cell::MutBorrow<megakernel::Call>,
        #[covariant]
        dependent: Tracers,
    }
);

/// One launch on the host, with a recorder for each worker.
#[pyclass(frozen, module = "tokenspeed_rs._native")]
struct HostLaunch(Mutex<Option<TracedCall>>);

impl HostLaunch {
    fn with_tracer(&self, worker: usize, record: impl FnOnce(&mut Tracer<'_>)) -> PyResult<()> {
        let mut call = lock(&self.0);
        let Some(call) = call.as_mut() else {
            return Err(PyRuntimeError::new_err("this launch has ended"));
        };
        call.with_dependent_mut(|_, tracers| {
            let tracer = tracers.get_mut(worker).map(record);
            tracer.ok_or_else(|| PyValueError::new_err(format!("there is no worker {worker}")))
        })
    }
}

/// The one `'static` copy of a list of names.
fn intern_all(names: &[String]) -> &'static [&'static str] {
    static LISTS: Mutex<Vec<&'static [&'static str]>> = Mutex::new(Vec::new());
    let names: Vec<_> = names.iter().map(|name| intern(name)).collect();
    let mut lists = lock(&LISTS);
    if let Some(known) = lists.iter().find(|known| **known == names) {
        return known;
    }
    let copy = &*names.leak();
    lists.push(copy);
    copy
}

#[pymethods]
impl HostLaunch {
    #[new]
    fn new(
        py: Python<'_>,
        kernel_name: &str,
        task_types: Vec<String>,
        workers: u32,
        capacity: u32,
        direction: &str,
    ) -> Self {
        let task_types = intern_all(&task_types);
        let lanes = megakernel::Lanes::new(intern(kernel_name), task_types, workers, capacity);
        let call = py.detach(|| megakernel::prepare_call(&Device::cpu(), &lanes, direction));
        let call = TracedCall::new(self_cell::MutBorrow::new(call), |call| {
            call.borrow_mut().tracers()
        });
        Self(Mutex::new(Some(call)))
    }

    fn begin(&self, worker: usize, task_type: u32, owner: u32, task: u32) -> PyResult<()> {
        self.with_tracer(worker, |tracer| tracer.begin(task_type, owner, task))
    }

    fn begin_wait(&self, worker: usize, task_type: u32, owner: u32, task: u32) -> PyResult<()> {
        self.with_tracer(worker, |tracer| tracer.begin_wait(task_type, owner, task))
    }

    fn end(&self, worker: usize) -> PyResult<()> {
        self.with_tracer(worker, |tracer| tracer.end())
    }

    /// Hands its records to the profiler.
    fn complete(&self) {
        if let Some(call) = lock(&self.0).take() {
            call.into_owner().into_inner().complete();
        }
    }

    fn cancel(&self) {
        lock(&self.0).take();
    }
}
