//! Where each thread's calls go: to the running capture, or for now to those that it holds.

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::{
    nesting,
    store::{Store, ThreadCapture},
};
use crate::{
    call::Site,
    fork::PerProcess,
    recording::core::{
        owned_call::OwnedCall,
        per_thread::{ThreadRecords, per_thread},
        signature::{self, Signature},
        switches,
    },
    sync::lock,
};

/// The store while capture is on. Threads take this lock with their own locked.
static RECORDING: PerProcess<Mutex<Option<Arc<Store>>>> = PerProcess::new(Mutex::default);

per_thread! {
    const THREADS: PerThread<Thread>;
}

pub struct Thread {
    number: u32,
    capture: Option<ThreadCapture>,
    /// While there are any, calls go to `held`.
    pub(super) holders: usize,
    pub(super) held: Vec<OwnedCall>,
    /// By a signature's id and a caller's address.
    nested: FxHashMap<(u32, usize), &'static Signature>,
}

impl ThreadRecords for Thread {
    fn new(number: u32) -> Self {
        Self {
            number,
            capture: None,
            holders: 0,
            held: Vec::new(),
            nested: FxHashMap::default(),
        }
    }

    fn retire(&mut self) {
        self.capture = None;
    }
}

impl Thread {
    /// Holds or records a call.
    #[inline(always)]
    pub fn add(&mut self, signature: &'static Signature, numbers: &[u64]) {
        let signature = match nesting::outermost() {
            Some(caller) => self.called_by(signature, caller),
            None => signature,
        };
        if self.holders > 0 {
            self.held.push(OwnedCall::new(signature, numbers));
        } else {
            self.record(signature, numbers);
        }
    }

    #[inline(never)]
    fn called_by(&mut self, call: &Signature, caller: &'static Site) -> &'static Signature {
        let known = self.nested.entry((call.id, signature::address(caller)));
        known.or_insert_with(|| call.called_by(caller))
    }

    /// Records nothing while no capture is on.
    #[inline(always)]
    pub fn record(&mut self, signature: &Signature, numbers: &[u64]) {
        if self.capture.is_none() {
            self.capture = running().map(|store| ThreadCapture::new(store, self.number));
        }
        if let Some(capture) = &mut self.capture {
            capture.record(signature, numbers);
        }
    }
}

#[inline(always)]
pub fn with_own<R>(use_it: impl FnOnce(&mut Thread) -> R) -> R {
    THREADS.with_own(use_it)
}

#[cold]
pub(super) fn running() -> Option<Arc<Store>> {
    lock(RECORDING.get()).clone()
}

/// Makes `store` the one that calls go to, and has every thread hand in to the one before.
pub(super) fn record_into(store: Option<Arc<Store>>) {
    switches::set(switches::CAPTURE, store.is_some());
    let Some(before) = std::mem::replace(&mut *lock(RECORDING.get()), store) else {
        return;
    };
    THREADS.for_each(|thread| {
        thread.capture.take_if(|capture| capture.feeds(&before));
    });
}

pub(super) fn hand_in() {
    THREADS.for_each(|thread| {
        if let Some(capture) = &mut thread.capture {
            capture.hand_in();
        }
    });
}
