//! What one thread has recorded and not yet handed in.

use std::{
    cell::Cell,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering},
    },
};

use super::{biased::BiasedLock, capture, held::Held, profiling, signature};
use crate::{fork::PerProcess, sync::lock};

/// Dropping `profile` or `capture` hands its records in.
#[derive(Default)]
pub struct Lane {
    /// Threads are numbered from 0, in the order of their first record.
    pub thread: u32,
    pub signatures: signature::Cache,
    /// The numbers of the call that is being recorded.
    pub numbers: Vec<u64>,
    pub profile: Option<profiling::ThreadProfile>,
    pub capture: Option<capture::ThreadCapture>,
    /// While it is holding, calls go here instead of to the capture.
    pub held: Held,
}

type Slot = BiasedLock<Lane>;

#[derive(Default)]
struct Lanes {
    slots: Mutex<Vec<Arc<Slot>>>,
    threads: AtomicU32,
}

static LANES: PerProcess<Lanes> = PerProcess::new(Lanes::default);

thread_local! {
    /// Has no destructor, so it works during the thread's exit too.
    static OWN: Cell<*const Slot> = const { Cell::new(std::ptr::null()) };
    static RETIRE_AT_EXIT: Retire = const { Retire };
}

struct Retire;

impl Drop for Retire {
    fn drop(&mut self) {
        if OWN.get().is_null() {
            return;
        }
        // Hands in before leaving the list, so that a collector waits for it or finds it done.
        with_own(|lane| (lane.profile, lane.capture) = (None, None));
        let own = OWN.replace(std::ptr::null());
        lock(&LANES.get().slots).retain(|slot| Arc::as_ptr(slot) != own);
    }
}

/// `use_it` must not record.
#[inline(always)]
pub fn with_own<R>(use_it: impl FnOnce(&mut Lane) -> R) -> R {
    let own = if OWN.get().is_null() {
        register()
    } else {
        OWN.get()
    };
    // SAFETY: the list keeps the slot alive until this thread retires it, and clears `OWN`. No other
    // thread has it as its own.
    unsafe { (*own).as_owner(use_it) }
}

#[cold]
fn register() -> *const Slot {
    let lanes = LANES.get();
    let slot = Arc::new(Slot::new(Lane {
        thread: lanes.threads.fetch_add(1, Ordering::Relaxed),
        ..Lane::default()
    }));
    OWN.set(Arc::as_ptr(&slot));
    lock(&lanes.slots).push(slot);
    // This fails late in a thread's exit. The lane then stays in the list, and is still collected.
    let _ = RETIRE_AT_EXIT.try_with(|_| ());
    OWN.get()
}

pub fn for_each(visit: impl FnMut(&mut Lane)) {
    let slots = lock(&LANES.get().slots).clone();
    Slot::visit_all(&slots, visit);
}

/// In a forked child, the lane is the parent's.
pub fn forget_own() {
    OWN.set(std::ptr::null());
}
