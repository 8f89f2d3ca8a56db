//! A value for each thread, which any thread can visit to collect what it holds.

use std::{
    cell::Cell,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
    thread::LocalKey,
};

use super::biased::BiasedLock;
use crate::{fork::PerProcess, sync::lock};

static WAS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Whether a thread ended in the middle of recording, as when a signal handler calls `exit`.
/// Its records are lost, and it may hold locks.
pub fn was_interrupted() -> bool {
    WAS_INTERRUPTED.load(Ordering::Relaxed)
}

/// An empty list for its thread to write on every call.
///
/// A small allocation may reuse one that another thread made, and share its cache line with that
/// thread's. The allocator takes one of this size from the thread's own arena.
pub fn unshared_vec<T>() -> Vec<T> {
    const BYTES: usize = 2048;
    Vec::with_capacity(BYTES.div_ceil(size_of::<T>()))
}

/// What one thread has recorded and not yet handed in.
pub trait ThreadRecords: Send + 'static {
    /// Threads are numbered from 0, in the order of their first record.
    fn new(thread: u32) -> Self;

    /// The thread is ending, so it hands in all that it holds.
    fn retire(&mut self);
}

/// Declares a [`PerThread`] constant.
macro_rules! per_thread {
    ($(#[$meta:meta])* const $name:ident: PerThread<$type:ty>;) => {
        $(#[$meta])*
        const $name: $crate::recording::core::per_thread::PerThread<$type> = {
            use $crate::{
                fork::PerProcess,
                recording::core::per_thread::{AtThreadExit, OwnSlot, PerThread, Slots},
            };
            thread_local! {
                static OWN: OwnSlot<$type> = const { OwnSlot::new(std::ptr::null()) };
                static AT_EXIT: AtThreadExit = const { AtThreadExit(retire) };
            }
            static ALL: PerProcess<Slots<$type>> = PerProcess::new(Slots::new);
            // The slot is the parent's.
            $crate::fork::in_each_child!({
                OWN.set(std::ptr::null());
            });
            fn retire() {
                $name.retire_own();
            }
            PerThread::new(&OWN, &AT_EXIT, &ALL)
        };
    };
}
pub(crate) use per_thread;

pub struct PerThread<T: 'static> {
    own: &'static LocalKey<OwnSlot<T>>,
    at_exit: &'static LocalKey<AtThreadExit>,
    all: &'static PerProcess<Slots<T>>,
}

/// It has no destructor, so it works during the thread's exit too.
pub type OwnSlot<T> = Cell<*const BiasedLock<T>>;

pub struct AtThreadExit(pub fn());

impl Drop for AtThreadExit {
    fn drop(&mut self) {
        (self.0)();
    }
}

pub struct Slots<T> {
    live: Mutex<Vec<Arc<BiasedLock<T>>>>,
    threads_seen: AtomicU32,
}

impl<T> Slots<T> {
    pub fn new() -> Self {
        Self {
            live: Mutex::default(),
            threads_seen: AtomicU32::new(0),
        }
    }
}

impl<T: ThreadRecords> PerThread<T> {
    pub const fn new(
        own: &'static LocalKey<OwnSlot<T>>,
        at_exit: &'static LocalKey<AtThreadExit>,
        all: &'static PerProcess<Slots<T>>,
    ) -> Self {
        Self { own, at_exit, all }
    }

    /// `use_it` must not come here again.
    #[inline(always)]
    pub fn with_own<R>(&self, use_it: impl FnOnce(&mut T) -> R) -> R {
        let mut slot = self.own.get();
        if slot.is_null() {
            slot = self.register();
        }
        // SAFETY: the list keeps the slot alive until this thread retires it, and forgets it.
        // No other thread has it as its own.
        unsafe { (*slot).as_owner(use_it) }
    }

    pub fn for_each(&self, visit: impl FnMut(&mut T)) {
        let slots = lock(&self.all.get().live).clone();
        BiasedLock::visit_all(&slots, visit);
    }

    #[cold]
    fn register(&self) -> *const BiasedLock<T> {
        let all = self.all.get();
        let thread = all.threads_seen.fetch_add(1, Ordering::Relaxed);
        let slot = Arc::new(BiasedLock::new(T::new(thread)));
        let address = Arc::as_ptr(&slot);
        lock(&all.live).push(slot);
        self.own.set(address);
        // This fails late in a thread's exit. The slot then stays in the list, and is still collected.
        let _ = self.at_exit.try_with(|_| ());
        address
    }

    pub fn retire_own(&self) {
        let address = self.own.get();
        if address.is_null() {
            return;
        }
        // SAFETY: the list keeps the slot alive.
        if unsafe { (*address).abandon_if_inside() } {
            WAS_INTERRUPTED.store(true, Ordering::Relaxed);
            return self.own.set(std::ptr::null());
        }
        // It hands in before it leaves the list, so that a collector waits for it or finds it done.
        self.with_own(T::retire);
        self.own.set(std::ptr::null());
        lock(&self.all.get().live).retain(|slot| Arc::as_ptr(slot) != address);
    }
}
