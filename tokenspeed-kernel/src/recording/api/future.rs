//! Scopes that follow a future. Each is open only during the future's polls, on whichever thread.

use std::{
    borrow::Cow,
    pin::Pin,
    task::{Context, Poll},
};

use pin_project_lite::pin_project;

use super::{
    bootstrap::current_switches,
    nvtx::{NvtxGuard, NvtxRange},
    scope::{capture_call, with_label},
};
use crate::{
    call::{Call, Site},
    recording::{
        capture::nesting,
        core::{
            owned_call::OwnedCall,
            signature_cache,
            switches::{PROFILE, is_recording, wants_calls},
        },
        profiling::{
            thread::{Label, Place, Task, Ticket},
            threads,
        },
    },
};

/// Puts any future in a scope, on any executor.
///
/// ```
/// use tokenspeed_kernel::{FutureScope, kernel};
///
/// #[kernel(family = "sampling", mode = "greedy")]
/// async fn sample(rows: usize) {}
///
/// async fn handle(route: &str) {
///     async { sample(8).await }.in_scope(route).await
/// }
/// ```
pub trait FutureScope: Future + Sized {
    /// Calls in this future nest under the scope `name`, and those of other futures do not.
    ///
    /// The scope counts as one call, and its time on the host is that of its polls. It nests in the
    /// scoped future that awaits it, or if it is spawned, in the scope that is open now.
    fn in_scope<'a>(self, name: impl Into<Cow<'a, str>>) -> InScope<'a, Self> {
        self.in_scope_with_metrics(name, &[])
    }

    /// As [`in_scope`](Self::in_scope), with numbers that a tree sums and a trace lists.
    fn in_scope_with_metrics<'a>(
        self,
        name: impl Into<Cow<'a, str>>,
        metrics: &[(&'static str, f64)],
    ) -> InScope<'a, Self> {
        let subject = Subject::Scope(name.into(), metrics.into());
        InScope::new(self, subject, Task::made_in(current_place()))
    }

    /// Keeps a future that is to be spawned in the scope that is open now.
    fn in_current_scope(self) -> InScope<'static, Self> {
        InScope::new(self, Subject::Outer, Task::inside(current_place()))
    }

    /// Opens an NVTX range during each poll.
    fn in_range(self, range: NvtxRange<'_>) -> InScope<'_, Self> {
        InScope::new(self, Subject::Range(range), Task::default())
    }
}

impl<F: Future> FutureScope for F {}

pin_project! {
    /// A future in a scope. [`FutureScope`] makes them.
    #[must_use = "futures do nothing unless they are awaited"]
    pub struct InScope<'a, F> {
        // It is an option so that it can be dropped inside the scope.
        #[pin]
        future: Option<F>,
        subject: Subject<'a>,
        task: Task,
    }

    impl<F> PinnedDrop for InScope<'_, F> {
        fn drop(this: Pin<&mut Self>) {
            let mut this = this.project();
            // What a cancelled future does on its way out is still its own.
            if this.future.is_some() && this.task.is_waiting() {
                let _turn = Turn::begin(this.subject, this.task);
                this.future.set(None);
            }
        }
    }
}

impl<'a, F> InScope<'a, F> {
    fn new(future: F, subject: Subject<'a>, task: Task) -> Self {
        Self {
            future: Some(future),
            subject,
            task,
        }
    }
}

impl<F: Future> Future for InScope<'_, F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let mut this = self.project();
        let Some(future) = this.future.as_mut().as_pin_mut() else {
            return Poll::Pending;
        };
        let mut turn = is_recording().then(|| Turn::begin(this.subject, this.task));
        let outcome = future.poll(context);
        if outcome.is_ready() {
            this.future.set(None);
        } else if let Some(turn) = &mut turn {
            turn.is_pending = true;
        }
        outcome
    }
}

/// What is open during a future's polls.
enum Subject<'a> {
    /// An annotated function that began while nothing was recorded.
    Nothing,
    /// Only the scope around it.
    Outer,
    Scope(Cow<'a, str>, Box<[(&'static str, f64)]>),
    Kernel(OwnedCall),
    Range(NvtxRange<'a>),
}

/// One poll. Dropping it ends the poll, on a panic too.
struct Turn<'a> {
    task: &'a mut Task,
    ticket: Option<Ticket>,
    is_pending: bool,
    /// Whether a capture has it as the caller of the calls inside.
    is_caller: bool,
    _range: Option<NvtxGuard>,
}

impl<'a> Turn<'a> {
    fn begin(subject: &Subject<'_>, task: &'a mut Task) -> Self {
        let is_profiling = current_switches() & PROFILE != 0;
        let mut open = |label: Option<Label<'_>>| {
            is_profiling.then(|| threads::with_own(|profile| profile.begin_poll(task, label)))?
        };
        let (ticket, range) = match subject {
            Subject::Nothing => (None, None),
            Subject::Outer => (open(None), None),
            Subject::Scope(name, metrics) => {
                let ticket = with_label(name, metrics, |label| open(Some(label)));
                (ticket, Some(NvtxRange::new(name)))
            }
            Subject::Kernel(OwnedCall { signature, numbers }) => {
                let ticket = open(Some(Label::of_call(signature, numbers)));
                (ticket, Some(NvtxRange::new(&signature.scope_name)))
            }
            Subject::Range(range) => (None, Some(*range)),
        };
        Self {
            task,
            ticket,
            is_pending: false,
            is_caller: matches!(subject, Subject::Kernel(call) if nesting::enter(call.signature)),
            _range: range.map(NvtxRange::enter),
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if self.is_caller {
            nesting::leave();
        }
        if let Some(ticket) = self.ticket {
            threads::with_own(|profile| profile.end_poll(ticket, self.task, self.is_pending));
        }
    }
}

fn current_place() -> Option<Place> {
    let is_profiling = is_recording() && current_switches() & PROFILE != 0;
    is_profiling.then(|| threads::with_own(|profile| profile.place()))?
}

/// The scope that is open now, to carry on in a thread or a blocking task.
///
/// ```
/// use tokenspeed_kernel::{current_scope, scope};
///
/// let _request = scope("request");
/// let request = current_scope();
/// let worker = std::thread::spawn(move || request.run(|| drop(scope("tokenize"))));
/// # worker.join().unwrap();
/// ```
pub fn current_scope() -> ScopeHandle {
    ScopeHandle(current_place())
}

/// Names a scope of the running profile. It can be sent anywhere, and stays valid after the scope closes.
#[derive(Clone, Copy, Debug)]
pub struct ScopeHandle(Option<Place>);

impl ScopeHandle {
    /// Runs `work`, whose calls and launches nest under the scope.
    pub fn run<R>(self, work: impl FnOnce() -> R) -> R {
        let mut task = Task::inside(self.0);
        let _turn = Turn::begin(&Subject::Outer, &mut task);
        work()
    }
}

/// A task that another language's scheduler runs on this thread. The scopes that it has open wait with it.
#[derive(Debug)]
pub struct Coroutine {
    task: Task,
    /// While it runs under a profile.
    ticket: Option<Ticket>,
}

impl Coroutine {
    /// Its scopes nest in `outer`, or else in the scope that is open when it first runs.
    pub fn new(outer: Option<ScopeHandle>) -> Self {
        Self {
            task: Task::inside(outer.and_then(|outer| outer.0)),
            ticket: None,
        }
    }

    /// Reopens its scopes. No other coroutine of the thread may be running.
    pub fn resume(&mut self) {
        if current_switches() & PROFILE != 0 {
            self.ticket = threads::with_own(|profile| profile.begin_poll(&mut self.task, None));
        }
    }

    /// Sets its open scopes aside.
    pub fn suspend(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            threads::with_own(|profile| profile.end_poll(ticket, &mut self.task, true));
        }
    }
}

/// One call of an annotated `async fn`.
pub struct AsyncCall(Option<OwnedCall>);

impl AsyncCall {
    /// A call that nothing records.
    pub const INERT: Self = Self(None);

    /// Shape capture has the call at once. A profile has it during the polls of its body.
    #[inline(never)]
    pub fn begin(site: &'static Site, describe: impl FnOnce(&mut Call)) -> Self {
        let on = current_switches();
        if on == 0 {
            return Self::INERT;
        }
        let mut call = Call::default();
        describe(&mut call);
        signature_cache::split_call(site, &call, |signature, numbers| {
            if wants_calls(on) {
                capture_call(signature, numbers);
            }
            Self(Some(OwnedCall::new(signature, numbers)))
        })
    }

    /// Puts the function's body in the call's scope.
    pub fn around<F: Future>(self, body: F) -> InScope<'static, F> {
        let subject = self.0.map_or(Subject::Nothing, Subject::Kernel);
        InScope::new(body, subject, Task::default())
    }
}
