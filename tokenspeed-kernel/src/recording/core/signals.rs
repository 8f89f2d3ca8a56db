//! Hearing of a signal that is about to end the process, without taking it from the host.
//!
//! Our handler only stands in for the default action. It is installed only over that, and it does
//! nothing when a later handler of the host's calls it, as those of tokio and signal-hook do.

use std::{
    mem, ptr,
    sync::atomic::{AtomicI32, AtomicU32, AtomicU64, AtomicUsize, Ordering},
    time::Duration,
};

use libc::{SIG_DFL, c_int, sighandler_t};

use crate::fork;

const ENDING_SIGNALS: [c_int; 3] = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP];

/// The interrupted thread waits in the handler, so that the program does not see the signal as a failed
/// system call. It may hold a lock that writing the files needs, so it waits no longer than this.
const PAUSE: Duration = Duration::from_millis(500);

/// `timeout`, systemd and a closing terminal each send two signals for one event.
const SAME_EVENT: Duration = Duration::from_secs(1);

/// For each of [`ENDING_SIGNALS`], what ours replaced: the default, or another copy of this library's.
static REPLACED: [AtomicUsize; 3] = [const { AtomicUsize::new(NOT_INSTALLED) }; 3];
const NOT_INSTALLED: sighandler_t = libc::SIG_ERR;
/// The process whose thread is in [`wait`]. A child inherits the handler, but not that thread.
static WAITING_PROCESS: AtomicU32 = AtomicU32::new(0);
/// The first signal that came, or 0. It is also the futex that [`wait`] sleeps on.
static RECEIVED: AtomicI32 = AtomicI32::new(0);
static RECEIVED_AT_MS: AtomicU64 = AtomicU64::new(0);

fork::in_each_child!({
    RECEIVED.store(0, Ordering::Relaxed);
    RECEIVED_AT_MS.store(0, Ordering::Relaxed);
});

/// Takes over each ending signal that still has its default action. A thread must call [`wait`].
pub fn install() {
    WAITING_PROCESS.store(std::process::id(), Ordering::Relaxed);
    for (signal, replaced) in ENDING_SIGNALS.into_iter().zip(&REPLACED) {
        let current = action_of(signal);
        // If ours is installed, another copy's handler lies on top of it and passes the signal on.
        let is_installed = replaced.load(Ordering::Relaxed) != NOT_INSTALLED;
        let is_another_copys = has_our_mark(&current) && current.sa_sigaction != our_handler();
        if current.sa_sigaction == SIG_DFL || (is_another_copys && !is_installed) {
            replaced.store(current.sa_sigaction, Ordering::Relaxed);
            set_handler(signal, our_handler());
        }
    }
}

/// Gives back each signal whose handler is still ours.
pub fn uninstall() {
    for (signal, replaced) in ENDING_SIGNALS.into_iter().zip(&REPLACED) {
        if action_of(signal).sa_sigaction == our_handler() {
            match replaced.swap(NOT_INSTALLED, Ordering::Relaxed) {
                NOT_INSTALLED => set_handler(signal, SIG_DFL),
                before => set_handler(signal, before),
            }
        }
    }
}

/// The signal that is to end the process, if one has come.
pub fn received() -> Option<c_int> {
    Some(RECEIVED.load(Ordering::Acquire)).filter(|&signal| signal != 0)
}

/// Sleeps until an ending signal has come.
pub fn wait() -> c_int {
    loop {
        if let Some(signal) = received() {
            return signal;
        }
        futex(libc::FUTEX_WAIT, 0);
    }
}

/// Lets `signal` do what it would have done without us. That ends any process but a container's first,
/// which ignores a signal that it does not handle.
pub fn pass_on(signal: c_int) {
    uninstall();
    let before = change_mask(libc::SIG_UNBLOCK, &set_of(&[signal]));
    // SAFETY: no preconditions.
    unsafe { libc::raise(signal) };
    change_mask(libc::SIG_SETMASK, &before);
}

/// The process has outlived the signal, so the next one is again the first.
pub fn forget_received() {
    RECEIVED_AT_MS.store(0, Ordering::Relaxed);
    RECEIVED.store(0, Ordering::Release);
}

/// Runs `work` with signals blocked. The threads that it starts inherit that, so they never take a
/// signal that the host blocks to read it with `signalfd` or `sigwait`.
pub fn blocked<R>(work: impl FnOnce() -> R) -> R {
    struct Restore(libc::sigset_t);
    impl Drop for Restore {
        fn drop(&mut self) {
            change_mask(libc::SIG_SETMASK, &self.0);
        }
    }

    let mut all = set_of(&[]);
    // SAFETY: the set is live.
    unsafe { libc::sigfillset(&mut all) };
    // A blocked fault would kill the process without its crash handler.
    for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
        // SAFETY: the set is live.
        unsafe { libc::sigdelset(&mut all, fault) };
    }
    let _restore = Restore(change_mask(libc::SIG_BLOCK, &all));
    work()
}

/// All that it calls is async-signal-safe.
extern "C" fn on_signal(signal: c_int) {
    // SAFETY: the C library keeps the thread's `errno` there.
    let errno = unsafe { libc::__errno_location() };
    // SAFETY: as above.
    let interrupted_errno = unsafe { *errno };

    let is_called_by_the_host = action_of(signal).sa_sigaction != our_handler();
    if !is_called_by_the_host {
        stand_in_for_default(signal);
    }

    // SAFETY: as above.
    unsafe { *errno = interrupted_errno };
}

fn stand_in_for_default(signal: c_int) {
    let now_ms = monotonic_ms();
    let first = RECEIVED_AT_MS.compare_exchange(0, now_ms, Ordering::Relaxed, Ordering::Relaxed);
    let is_insistent = first
        .is_err_and(|first_ms| Duration::from_millis(now_ms.saturating_sub(first_ms)) > SAME_EVENT);
    let has_writer = WAITING_PROCESS.load(Ordering::Relaxed) == std::process::id();
    if is_insistent || !has_writer {
        return pass_on(signal);
    }
    if first.is_ok() {
        RECEIVED.store(signal, Ordering::Release);
        futex(libc::FUTEX_WAKE, 1);
    }
    std::thread::sleep(PAUSE);
}

fn our_handler() -> sighandler_t {
    on_signal as extern "C" fn(c_int) as sighandler_t
}

/// Copies of this library know one another's handlers by this mask, which no program has reason to set.
fn our_mark() -> [c_int; 2] {
    [libc::SIGSTKFLT, libc::SIGPWR]
}

fn has_our_mark(action: &libc::sigaction) -> bool {
    // SAFETY: the set is live.
    let is_masked = |signal| unsafe { libc::sigismember(&action.sa_mask, signal) == 1 };
    // A host's handler may well mask every signal.
    our_mark().into_iter().all(is_masked) && !is_masked(libc::SIGIO)
}

fn action_of(signal: c_int) -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action
    }
}

/// `handler` is the default, or that of a copy of this library.
fn set_handler(signal: c_int, handler: sighandler_t) {
    // SAFETY: zeros are a valid `sigaction`.
    let mut action: libc::sigaction = unsafe { mem::zeroed() };
    if handler != SIG_DFL {
        action.sa_sigaction = handler;
        action.sa_mask = set_of(&our_mark());
        action.sa_flags = libc::SA_RESTART | libc::SA_ONSTACK;
    }
    // SAFETY: every copy of this library stays loaded once it has installed its handler.
    unsafe { libc::sigaction(signal, &action, ptr::null_mut()) };
}

/// The set of those signals.
pub fn set_of(signals: &[c_int]) -> libc::sigset_t {
    // SAFETY: the set is plain data, and outlives the calls.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        for &signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}

/// Changes this thread's mask, and returns the one before.
pub fn change_mask(how: c_int, set: &libc::sigset_t) -> libc::sigset_t {
    let mut before = set_of(&[]);
    // SAFETY: both sets are live.
    unsafe { libc::pthread_sigmask(how, set, &mut before) };
    before
}

fn futex(operation: c_int, value: c_int) {
    let operation = operation | libc::FUTEX_PRIVATE_FLAG;
    let no_timeout = ptr::null::<libc::timespec>();
    // SAFETY: the word is a static.
    unsafe {
        libc::syscall(
            libc::SYS_futex,
            RECEIVED.as_ptr(),
            operation,
            value,
            no_timeout,
        )
    };
}

/// Never 0.
fn monotonic_ms() -> u64 {
    // SAFETY: zeros are a valid time, and it outlives the call.
    let now = unsafe {
        let mut now: libc::timespec = mem::zeroed();
        libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now);
        now
    };
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32).as_millis() as u64 + 1
}
