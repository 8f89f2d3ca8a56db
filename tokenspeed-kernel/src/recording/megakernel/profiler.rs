//! The application's side: steps and windows.

use std::{num::NonZeroUsize, path::Path};

use super::{Action, Trace, session};
use crate::{Error, Result, recording::warn};

type OnTraceReady<'a> = Box<dyn FnMut(&Trace) -> Result<()> + 'a>;

/// How a profiler is to run.
#[must_use = "nothing is traced until `run` or `start`"]
pub struct Options<'a> {
    schedule: Box<dyn FnMut(u64) -> Action + 'a>,
    on_trace_ready: OnTraceReady<'a>,
    detailed_task_names: bool,
    max_pending_calls: usize,
}

/// The options of a profiler that records every launch into one window.
pub fn mega_kernel_profile<'a>() -> Options<'a> {
    Options {
        schedule: Box::new(|_| Action::Record),
        on_trace_ready: Box::new(|_| Ok(())),
        detailed_task_names: false,
        max_pending_calls: 16,
    }
}

impl<'a> Options<'a> {
    /// The action for each step, counted from 0. See [`schedule`](super::schedule).
    pub fn schedule(self, schedule: impl FnMut(u64) -> Action + 'a) -> Self {
        Self {
            schedule: Box::new(schedule),
            ..self
        }
    }

    /// Is called with each finished window. Its error is that of the step, and the window can still be exported.
    pub fn on_trace_ready(self, callback: impl FnMut(&Trace) -> Result<()> + 'a) -> Self {
        Self {
            on_trace_ready: Box::new(callback),
            ..self
        }
    }

    /// Puts the owner and the task's number in each event's name.
    pub fn detailed_task_names(self, detailed_task_names: bool) -> Self {
        Self {
            detailed_task_names,
            ..self
        }
    }

    /// How many launches may hold a buffer before the next one waits for them and reuses theirs. The default is 16.
    pub fn max_pending_calls(self, calls: NonZeroUsize) -> Self {
        Self {
            max_pending_calls: calls.get(),
            ..self
        }
    }

    /// Profiles `work`. An open window is finished if it succeeds, and discarded if it fails or panics.
    pub fn run<E: From<Error>>(
        self,
        work: impl FnOnce(&mut Profiler<'a>) -> Result<(), E>,
    ) -> Result<Finished, E> {
        let mut profiler = self.start()?;
        profiler.warns_of_loss = false;
        work(&mut profiler)?;
        Ok(profiler.finish()?)
    }

    /// Starts the profiler. An error if the process already has one.
    pub fn start(mut self) -> Result<Profiler<'a>> {
        let action = (self.schedule)(0);
        session::activate(action, self.max_pending_calls)?;
        Ok(Profiler {
            options: self,
            step: 0,
            action,
            windows: 0,
            last: Finished(None),
            warns_of_loss: true,
        })
    }
}

/// The active profiler. Dropping it without [`finish`](Self::finish) discards the open window.
#[must_use = "dropping the profiler stops it"]
pub struct Profiler<'a> {
    options: Options<'a>,
    step: u64,
    action: Action,
    windows: u64,
    last: Finished,
    warns_of_loss: bool,
}

impl Profiler<'_> {
    /// The current step, counted from 0.
    pub fn step_num(&self) -> u64 {
        self.step
    }

    /// What happens to its launches.
    pub fn current_action(&self) -> Action {
        self.action
    }

    /// Ends the step, which may finish a window. If a traced launch is unfinished or has failed, the step goes on.
    pub fn step(&mut self) -> Result<()> {
        let (action, next) = (self.action, (self.options.schedule)(self.step + 1));
        let ends_window =
            action == Action::RecordAndSave || (action == Action::Record && !next.records());
        let window = session::with_active(|session| {
            if ends_window || action == Action::Warmup {
                session.check().and_then(|()| session.drain())?;
            }
            let window = ends_window.then(|| session.take_window()).transpose()?;
            session.advance(self.step + 1, next);
            Ok(window)
        })?;
        (self.step, self.action) = (self.step + 1, next);
        window.map_or(Ok(()), |window| self.publish(window))
    }

    fn publish(
        &mut self,
        (invocations, launches_in_graphs): (Vec<super::Invocation>, u64),
    ) -> Result<()> {
        let detailed_task_names = self.options.detailed_task_names;
        let trace = Trace {
            window_index: self.windows,
            detailed_task_names,
            invocations,
            launches_in_graphs,
        };
        self.windows += 1;
        (self.options.on_trace_ready)(self.last.0.insert(trace))
    }

    /// Writes the last finished window. An error if there is none.
    pub fn export_chrome_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        self.last.export_chrome_trace(path)
    }

    /// Finishes the open window, if it has launches, and frees every buffer.
    pub fn finish(mut self) -> Result<Finished> {
        self.warns_of_loss = false;
        let window = session::with_active(|session| {
            let (checked, window) = (
                session.check(),
                session.has_open_window().then(|| session.take_window()),
            );
            session.advance(self.step, Action::None);
            Ok((checked, window.transpose()?))
        });
        let (checked, window) = window?;
        // What was traced reaches the callback even if a launch is missing from it.
        window
            .map_or(Ok(()), |window| self.publish(window))
            .and(checked)?;
        Ok(Finished(self.last.0.take()))
    }
}

impl Drop for Profiler<'_> {
    fn drop(&mut self) {
        let loses_window = session::deactivate().is_some_and(|session| session.has_open_window());
        if loses_window && self.warns_of_loss && !std::thread::panicking() {
            warn(
                "a megakernel profiler was dropped without `finish`, so its open window is discarded",
            );
        }
    }
}

/// What a profiler leaves.
#[derive(Debug)]
pub struct Finished(Option<Trace>);

impl Finished {
    /// The last finished window. An error if there is none.
    pub fn trace(&self) -> Result<&Trace> {
        self.0.as_ref().ok_or_else(|| {
            Error::invalid("no window has finished: launch a traced kernel, then step past the window's end or finish the profiler")
        })
    }

    /// Writes that window.
    pub fn export_chrome_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        self.trace()?.export_chrome_trace(path)
    }
}
