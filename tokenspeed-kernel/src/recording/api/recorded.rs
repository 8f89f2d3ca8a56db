//! The profile of a process that runs under `tokenspeed-bench record`.
//!
//! It starts when the process starts CUDA, calls an operator or opens a scope, whichever is first.

use std::{
    env,
    sync::{
        Once, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use super::{
    bootstrap::current_switches,
    record_request::{BACKEND, stop},
    scope::Scope,
};
use crate::{
    cuda,
    recording::{
        core::{process, warning::warn},
        profiling::{backend::Injected, operators::OperatorCall, threads},
    },
};

static BEFORE_LAUNCH: OnceLock<fn()> = OnceLock::new();
static HAS_GIVEN_UP_CUPTI: AtomicBool = AtomicBool::new(false);

/// `None` unless the profile is running.
#[inline]
fn backend() -> Option<&'static Injected> {
    current_switches();
    let backend = BACKEND.get().get()?;
    (!backend.recording.is_over()).then_some(backend)
}

/// For the driver to call while it starts, so that no launch comes before the subscription.
pub fn attach_to_driver() {
    let Some(backend) = backend() else { return };
    if HAS_GIVEN_UP_CUPTI.load(Ordering::Relaxed) {
        return;
    }
    if let Err(error) = cuda::while_starting(|| backend.attach(before_launch)) {
        warn_of_unrecorded_gpu(error);
    }
}

/// Leaves CUPTI to torch.profiler, which is about to start. A profile that uses it ends now.
pub fn give_up_cupti() {
    HAS_GIVEN_UP_CUPTI.store(true, Ordering::Relaxed);
    if let Some(backend) = backend().filter(|backend| backend.is_attached()) {
        stop(backend.recording.id);
        warn(format_args!(
            "torch.profiler needs CUPTI, which takes one tool at a time, so the recording of process {} ends here",
            std::process::id()
        ));
    }
}

fn warn_of_unrecorded_gpu(cause: impl std::fmt::Display) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        warn(format_args!(
            "the GPU work of process {} is not recorded: {cause}",
            std::process::id()
        ));
    });
}

fn before_launch() {
    let Some(backend) = backend() else { return };
    if backend.move_to_gpu() {
        // The CUDA runtime has registered its own exit handler by now, and ours must run before it.
        process::finish_files_at_exit();
    }
    if let Some(hook) = BEFORE_LAUNCH.get() {
        hook();
    }
}

/// Has `hook` called on each thread that is about to queue GPU work. The first one given stays.
pub fn call_before_launches(hook: fn()) {
    BEFORE_LAUNCH.get_or_init(|| hook);
}

/// When an operator's scope is to be opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperatorTiming {
    /// Nothing is being recorded.
    Never,
    /// The host's time counts.
    AtOnce,
    /// Only if it queues GPU work. Most operators do not.
    AtLaunch,
}

/// For an operator that is starting. `uses_gpu` says whether it has an input on one.
#[inline]
pub fn operator_timing(uses_gpu: bool) -> OperatorTiming {
    let Some(backend) = backend() else {
        return OperatorTiming::Never;
    };
    if backend.is_on_gpu() {
        return OperatorTiming::AtLaunch;
    }
    if uses_gpu && !backend.is_attached() {
        // The host's time would be only that of the launches.
        backend.move_to_gpu();
        warn_of_unrecorded_gpu(missing_subscription());
    }
    match uses_gpu || backend.recording.is_early() {
        true => OperatorTiming::AtLaunch,
        false => OperatorTiming::AtOnce,
    }
}

fn missing_subscription() -> String {
    if HAS_GIVEN_UP_CUPTI.load(Ordering::Relaxed) {
        return "CUPTI is held by torch.profiler".into();
    }
    let injected = env::var_os("CUDA_INJECTION64_PATH").unwrap_or_default();
    format!(
        "the GPU is not NVIDIA's, or another tool such as Nsight holds CUPTI \
         (CUDA_INJECTION64_PATH is {injected:?})"
    )
}

/// Opens the scope of an operator's call.
pub fn operator_scope(call: OperatorCall<'_>) -> Scope {
    let ticket = threads::with_own(|profile| profile.open_operator(call));
    Scope::new(ticket.unwrap_or(0), 0)
}

/// How many scopes are open on this thread.
#[inline]
pub fn scope_depth() -> usize {
    threads::with_own(|profile| profile.depth()).unwrap_or(0)
}
