//! Where each thread's scopes and launches go.

use std::sync::{Arc, Mutex};

use super::{
    device_work::{GraphOrigin, Launch},
    recording::Recording,
    thread::ThreadProfile,
};
use crate::{
    fork::PerProcess,
    recording::core::{
        owned_call::ShapeValue,
        per_thread::{ThreadRecords, per_thread},
        switches,
    },
    sync::lock,
};

/// The running profile's. Threads take this lock with their own locked.
static RECORDING: PerProcess<Mutex<Option<Arc<Recording>>>> = PerProcess::new(Mutex::default);

per_thread! {
    const THREADS: PerThread<Thread>;
}

struct Thread {
    number: u32,
    profile: Option<ThreadProfile>,
    /// Of the graph that the thread is launching.
    shape_values: Option<Arc<[ShapeValue]>>,
}

impl ThreadRecords for Thread {
    fn new(number: u32) -> Self {
        Self {
            number,
            profile: None,
            shape_values: None,
        }
    }

    fn retire(&mut self) {
        self.profile = None;
    }
}

impl Thread {
    #[cold]
    fn attach(&mut self) {
        let recording = lock(RECORDING.get()).clone();
        self.profile = recording.map(|recording| ThreadProfile::new(recording, self.number));
    }

    fn profile_in(&mut self, recording: &Recording) -> Option<&mut ThreadProfile> {
        self.profile.as_mut().filter(|own| own.feeds(recording))
    }
}

/// Gives `use_it` this thread's part of the running profile. `None` if profiling has just stopped.
#[inline(always)]
pub fn with_own<R>(use_it: impl FnOnce(&mut ThreadProfile) -> R) -> Option<R> {
    THREADS.with_own(
        #[inline(always)]
        |thread| {
            if thread.profile.is_none() {
                thread.attach();
            }
            thread.profile.as_mut().map(use_it)
        },
    )
}

/// Scopes go to `recording` from now on.
pub(super) fn start(recording: Arc<Recording>) {
    *lock(RECORDING.get()) = Some(recording);
    switches::set(switches::PROFILE, true);
}

/// Scopes that are still open end now, and every thread hands in.
pub(super) fn stop(recording: &Recording) {
    recording.end();
    switches::set(switches::PROFILE, false);
    *lock(RECORDING.get()) = None;
    THREADS.for_each(Thread::retire);
}

pub fn hand_in() {
    THREADS.for_each(|thread| {
        if let Some(profile) = &mut thread.profile {
            profile.hand_in();
        }
    });
}

/// For work that this thread is queueing now.
pub fn launch(recording: &Recording) -> Launch {
    THREADS.with_own(|thread| {
        let mut launch = Launch {
            thread: thread.number,
            time_ns: recording.clock.now_ns(),
            is_left_out: recording.is_early() || recording.is_over(),
            shape_values: thread.shape_values.clone(),
            ..Launch::default()
        };
        if let Some(profile) = thread.profile_in(recording) {
            launch.node = profile.node();
            launch.pooled_call = profile.pooled_call().map(Box::new);
        }
        launch
    })
}

/// For work that this thread is capturing into a graph now.
pub fn graph_origin(recording: &Recording) -> GraphOrigin {
    THREADS.with_own(|thread| {
        let profile = thread.profile_in(recording);
        profile.map(ThreadProfile::graph_origin).unwrap_or_default()
    })
}

/// Runs `launch_graph`, whose calls have `values` in their shapes.
pub fn with_shape_values<R>(values: &Arc<[ShapeValue]>, launch_graph: impl FnOnce() -> R) -> R {
    if switches::get() & switches::PROFILE == 0 || values.is_empty() {
        return launch_graph();
    }
    THREADS.with_own(|thread| thread.shape_values = Some(values.clone()));
    let outcome = launch_graph();
    THREADS.with_own(|thread| thread.shape_values = None);
    outcome
}
