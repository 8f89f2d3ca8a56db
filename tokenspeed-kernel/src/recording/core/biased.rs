//! A lock that costs its owning thread no atomic instruction, and a visitor a system call.
//!
//! Each side raises a flag and then reads the other's, which needs a full fence on both. The visitor's
//! `membarrier` runs that fence on the owner's core too. Where the system lacks it, this is a mutex.

use std::{
    cell::UnsafeCell,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicU8, AtomicU32, Ordering::*, compiler_fence},
    },
    time::Duration,
};

use crate::{fork::PerProcess, sync::lock};

/// Where the owner is.
const OUTSIDE: u8 = 0;
const INSIDE: u8 = 1;
const AT_THE_MUTEX: u8 = 2;
/// It was inside, and will never come out.
const GONE: u8 = 3;

/// Its own cache lines keep one owner from slowing another.
#[repr(align(128))]
pub struct BiasedLock<T> {
    owner: AtomicU8,
    /// While there are any, the owner takes the mutex as they do.
    visitors: AtomicU32,
    mutex: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time reaches the value.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: it takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

fn has_membarrier() -> bool {
    static REGISTERED: PerProcess<bool> =
        PerProcess::new(|| membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED));
    *REGISTERED.get()
}

struct OwnersTurn<'a> {
    owner: &'a AtomicU8,
    _mutex: Option<MutexGuard<'a, ()>>,
}

impl Drop for OwnersTurn<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.owner.store(OUTSIDE, Release);
    }
}

impl<T> BiasedLock<T> {
    pub fn new(value: T) -> Self {
        Self::with_bias(value, has_membarrier())
    }

    fn with_bias(value: T, is_biased: bool) -> Self {
        let visitors = AtomicU32::new(u32::from(!is_biased));
        Self {
            owner: AtomicU8::new(OUTSIDE),
            visitors,
            mutex: Mutex::new(()),
            value: UnsafeCell::new(value),
        }
    }

    /// Panics if `use_it` comes here again.
    ///
    /// # Safety
    /// Only one thread may ever call this.
    #[inline(always)]
    pub unsafe fn as_owner<R>(&self, use_it: impl FnOnce(&mut T) -> R) -> R {
        assert!(
            self.owner.load(Relaxed) == OUTSIDE,
            "a call was recorded in the middle of recording another"
        );
        self.owner.store(INSIDE, Relaxed);
        compiler_fence(SeqCst);
        let _mutex = (self.visitors.load(Acquire) != 0).then(|| self.give_way());
        let _turn = OwnersTurn {
            owner: &self.owner,
            _mutex,
        };
        // SAFETY: either we hold the mutex, or any visitor will see `INSIDE` and wait.
        use_it(unsafe { &mut *self.value.get() })
    }

    #[cold]
    fn give_way(&self) -> MutexGuard<'_, ()> {
        self.owner.store(AT_THE_MUTEX, Release);
        lock(&self.mutex)
    }

    /// The owner calls this as it ends. If it is still inside, the value may be half changed, and
    /// visitors pass it over from now on. Returns whether that is so.
    pub fn abandon_if_inside(&self) -> bool {
        let is_inside = self.owner.load(Relaxed) != OUTSIDE;
        if is_inside {
            self.owner.store(GONE, Release);
        }
        is_inside
    }

    /// Visits each value in turn, for one system call in all.
    pub fn visit_all(locks: &[Arc<Self>], mut visit: impl FnMut(&mut T)) {
        locks
            .iter()
            .for_each(|each| _ = each.visitors.fetch_add(1, SeqCst));
        if !locks.is_empty()
            && has_membarrier()
            && !membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED)
        {
            // A sandbox has since forbidden it. No core keeps a store to itself for this long.
            std::thread::sleep(Duration::from_millis(10));
        }
        for each in locks {
            let turn = lock(&each.mutex);
            // The owner may be writing to disk, or wait for this very core.
            while each.owner.load(Acquire) == INSIDE {
                std::thread::sleep(Duration::from_micros(20));
            }
            if each.owner.load(Acquire) != GONE {
                // SAFETY: the owner is not inside, and needs the mutex for as long as we count as a visitor.
                visit(unsafe { &mut *each.value.get() });
            }
            drop(turn);
            each.visitors.fetch_sub(1, Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{hint::black_box, sync::atomic::AtomicBool};

    use super::*;

    /// Two of these at once lose one.
    fn add_one_slowly(count: &mut u64) {
        let before = black_box(*count);
        (0..20).for_each(|step| _ = black_box(step));
        *count = before + 1;
    }

    #[test]
    fn the_owner_and_two_visitors_lose_no_update() {
        const VISITS: u64 = 5_000;
        for is_biased in [has_membarrier(), false] {
            let (locks, is_done) = (
                [Arc::new(BiasedLock::with_bias(0, is_biased))],
                AtomicBool::new(false),
            );
            let mut far = vec![1u8; 1 << 26];
            let own = || {
                let add = |&round: &usize| {
                    // Stores that miss the cache hold back the owner's flag, which a missing fence would show.
                    (0..24).for_each(|store| far[(24 * round + store) * 1_000_003 % (1 << 26)] = 2);
                    // SAFETY: only this thread is the owner.
                    unsafe { locks[0].as_owner(add_one_slowly) }
                };
                (0..)
                    .take_while(|_| !is_done.load(Relaxed))
                    .inspect(add)
                    .count() as u64
            };
            let visit = || {
                for _ in 0..VISITS {
                    BiasedLock::visit_all(&locks, add_one_slowly);
                    // The next visit is to find the owner back on its fast path.
                    (0..2000).for_each(|step| _ = black_box(step));
                }
            };
            let by_owner = std::thread::scope(|threads| {
                let owner = threads.spawn(own);
                [threads.spawn(visit), threads.spawn(visit)]
                    .into_iter()
                    .for_each(|visitor| visitor.join().unwrap());
                is_done.store(true, Relaxed);
                owner.join().unwrap()
            });
            BiasedLock::visit_all(&locks, |count| assert_eq!(*count, by_owner + 2 * VISITS));
        }
    }

    #[test]
    fn coming_in_twice_panics_and_leaves_it_free() {
        let locks = [Arc::new(BiasedLock::new(7))];
        // SAFETY: only this thread is the owner.
        let twice = || unsafe { locks[0].as_owner(|_| locks[0].as_owner(|value| *value = 0)) };
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(twice)).is_err());
        BiasedLock::visit_all(&locks, |value| assert_eq!(*value, 7));
    }
}
