//! What a forked child must not take over from its parent.

use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

/// Runs a block in each forked child. It may only store to atomics and plain thread-locals.
macro_rules! in_each_child {
    ($block:block) => {
        /// Runs before `main`: the library starts lazily, so a fork may come before its first call.
        #[used]
        #[unsafe(link_section = ".init_array")]
        static WATCH_FORKS: extern "C" fn() = {
            extern "C" fn in_child() $block
            extern "C" fn watch_forks() {
                // SAFETY: the handler takes no lock and allocates nothing.
                unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
            }
            watch_forks
        };
    };
}
pub(crate) use in_each_child;

in_each_child!({
    FORKS.fetch_add(1, Ordering::Relaxed);
});

/// How many forks lie between this process and the one that started the program.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// A global that starts afresh in a forked child, where its locks may be held by threads that are
/// gone and its files are the parent's.
pub struct PerProcess<T: 'static> {
    value: AtomicPtr<(u32, T)>,
    make: fn() -> T,
}

impl<T: Send + Sync> PerProcess<T> {
    pub const fn new(make: fn() -> T) -> Self {
        Self {
            value: AtomicPtr::new(std::ptr::null_mut()),
            make,
        }
    }

    pub fn get(&self) -> &'static T {
        loop {
            let (seen, forks) = (
                self.value.load(Ordering::Acquire),
                FORKS.load(Ordering::Relaxed),
            );
            if let Some((_, value)) =
                // SAFETY: a published value is never freed.
                unsafe { seen.as_ref() }.filter(|(made_at, _)| *made_at == forks)
            {
                return value;
            }
            let fresh = Box::into_raw(Box::new((forks, (self.make)())));
            if self
                .value
                .compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire)
                .is_err()
            {
                // SAFETY: it was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

pub fn is_forked() -> bool {
    FORKS.load(Ordering::Relaxed) > 0
}

/// Call it before parallel work. A forked child lacks the threads of rayon's global pool, and would wait
/// for them for ever, so there this thread joins a new pool.
#[inline]
pub fn keep_rayon_working() {
    // The pool's threads outlive the call.
    crate::loader::stay_loaded();
    if is_forked() && rayon::current_thread_index().is_none() {
        std::mem::forget(rayon::ThreadPoolBuilder::new().use_current_thread().build());
    }
}
