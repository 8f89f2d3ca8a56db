//! The regions that are open on a thread, and the asyncio task that each belongs to.
//!
//! asyncio does not say when it switches tasks. So whenever a scope opens or closes, the scopes of the
//! task that ran before are set aside, and those of the scope's own task are reopened.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use pyo3::{intern, prelude::*, sync::PyOnceLock};
use tokenspeed_kernel::{__private::Coroutine, ScopeHandle, current_scope};

use crate::{
    profile::is_profiling,
    region::{Guard, Region},
};

/// The address of an `asyncio.Task`.
type TaskId = usize;

struct Open {
    region: Py<Region>,
    guard: Guard,
    /// Only of a profiled scope in a task.
    task: Option<TaskId>,
    /// What [`innermost_scope`] held before such a scope.
    outer: Option<Py<Place>>,
}

struct Task {
    coroutine: Coroutine,
    open_scopes: usize,
}

struct Thread {
    open: Vec<Open>,
    /// Those with an open scope.
    tasks: BTreeMap<TaskId, Task>,
    /// The task whose scopes are not set aside, and the profile in which that is so.
    running: Option<(TaskId, u64)>,
}

thread_local! {
    // No Python code runs while it is borrowed, as that could enter a region.
    static THREAD: RefCell<Thread> = const {
        RefCell::new(Thread {
            open: Vec::new(),
            tasks: BTreeMap::new(),
            running: None,
        })
    };
}

static SESSION: AtomicU64 = AtomicU64::new(0);

/// A new profile knows of no running task, so each thread's has to be resumed again.
pub fn note_session(session: u64) {
    SESSION.store(session, Relaxed);
}

impl Thread {
    fn switch_to(&mut self, task: Option<TaskId>) {
        let next = task.map(|id| (id, SESSION.load(Relaxed)));
        if self.running == next {
            return;
        }
        if let Some(before) = self.running.and_then(|(id, _)| self.tasks.get_mut(&id)) {
            before.coroutine.suspend();
        }
        if let Some(next) = task.and_then(|id| self.tasks.get_mut(&id)) {
            next.coroutine.resume();
        }
        self.running = next;
    }

    /// Returns the Python objects that it held, for the caller to drop.
    fn close(&mut self, position: usize) -> (Py<Region>, Option<Py<Place>>) {
        let open = self.open.remove(position);
        if !open.region.get().is_range() {
            self.switch_to(open.task);
        }
        drop(open.guard);

        if let Some(id) = open.task
            && let Some(task) = self.tasks.get_mut(&id)
        {
            task.open_scopes -= 1;
            if task.open_scopes == 0 {
                self.switch_to(None);
                self.tasks.remove(&id);
            }
        }
        (open.region, open.outer)
    }
}

/// A generator can leave a block on another thread than it entered on. Only this one can close its guard.
fn close_what_was_left_elsewhere() {
    let close_innermost = |thread: &mut Thread| {
        let is_left = !thread.open.last()?.region.get().is_entered();
        is_left.then(|| thread.close(thread.open.len() - 1))
    };
    while THREAD.with_borrow_mut(close_innermost).is_some() {}
}

pub fn enter(region: &Bound<'_, Region>) -> PyResult<()> {
    let py = region.py();
    close_what_was_left_elsewhere();

    let is_scope = !region.get().is_range();
    let task = match is_scope && is_profiling() {
        true => current_task(py)?,
        false => None,
    };
    let outer: Option<Py<Place>> = match task {
        Some(_) => {
            let held = innermost_scope(py)?.call_method1(intern!(py, "get"), (py.None(),))?;
            held.cast_into::<Place>().ok().map(Bound::unbind)
        }
        None => None,
    };

    THREAD.with_borrow_mut(|thread| {
        if let Some(id) = task {
            let task = thread.tasks.entry(id).or_insert_with(|| Task {
                coroutine: Coroutine::new(outer.as_ref().map(|place| place.get().0)),
                open_scopes: 0,
            });
            task.open_scopes += 1;
        }
        if is_scope {
            thread.switch_to(task);
        }
    });
    let open = Open {
        region: region.clone().unbind(),
        guard: region.get().open(py),
        task,
        outer,
    };
    let place = task.map(|_| Place(current_scope()));
    // This can run the garbage collector, which must not find an entry whose block is not counted yet.
    let published = match place {
        Some(place) => Py::new(py, place).and_then(|place| set_innermost_scope(py, Some(place))),
        None => Ok(()),
    };
    THREAD.with_borrow_mut(|thread| thread.open.push(open));
    published
}

pub fn leave(region: &Bound<'_, Region>) -> PyResult<()> {
    let py = region.py();
    close_what_was_left_elsewhere();

    let has_tasks = THREAD.with_borrow(|thread| !thread.tasks.is_empty());
    let task = match has_tasks && !region.get().is_range() {
        true => current_task(py)?,
        false => None,
    };
    let closed = THREAD.with_borrow_mut(|thread| {
        // Many tasks can be in a decorator's region, and a generator can leave one from another task.
        let is_of_region = |open: &Open| region.is(&open.region);
        let is_own = |open: &Open| is_of_region(open) && open.task == task;
        let own = thread.open.iter().rposition(is_own);
        let position = own.or_else(|| thread.open.iter().rposition(is_of_region))?;
        Some((own.is_some(), thread.close(position)))
    });
    match closed {
        Some((true, (_, outer))) if task.is_some() => set_innermost_scope(py, outer),
        _ => Ok(()),
    }
}

/// A scope of the running profile.
#[pyclass(frozen, module = "tokenspeed_rs._native")]
struct Place(ScopeHandle);

/// A context variable with the task's innermost scope. A new task inherits it, and so nests there.
fn innermost_scope(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static VARIABLE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let variable = VARIABLE.get_or_try_init(py, || {
        let class = py.import("contextvars")?.getattr("ContextVar")?;
        class.call1(("tokenspeed_scope",)).map(Bound::unbind)
    })?;
    Ok(variable.bind(py))
}

fn set_innermost_scope(py: Python<'_>, place: Option<Py<Place>>) -> PyResult<()> {
    innermost_scope(py)?.call_method1(intern!(py, "set"), (place,))?;
    Ok(())
}

fn current_task(py: Python<'_>) -> PyResult<Option<TaskId>> {
    static RUNNING_LOOP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static CURRENT_TASK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

    // The functions without an underscore raise where no loop runs, which is slow.
    let running_loop = RUNNING_LOOP.import(py, "asyncio", "_get_running_loop")?;
    let event_loop = running_loop.call0()?;
    if event_loop.is_none() {
        return Ok(None);
    }
    let current_task = CURRENT_TASK.import(py, "asyncio", "current_task")?;
    let task = current_task.call1((event_loop,))?;
    Ok((!task.is_none()).then(|| task.as_ptr() as TaskId))
}
