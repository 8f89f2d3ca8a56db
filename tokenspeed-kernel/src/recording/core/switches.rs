//! The one atomic that says what is being recorded.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::fork;

/// The environment has not been read yet, so the first call takes the slow path and reads it.
pub const UNREAD: u32 = 1;
pub const PROFILE: u32 = 2;
pub const CAPTURE: u32 = 4;
pub const NVTX: u32 = 8;
/// The bits from here up count the threads that are capturing a graph.
const ONE_GRAPH: u32 = 16;

static SWITCHES: AtomicU32 = AtomicU32::new(UNREAD);

// A forked child reads the variables afresh.
fork::in_each_child!({
    SWITCHES.store(UNREAD, Relaxed);
});

/// Whether a call has anything to do besides running.
#[inline(always)]
pub fn is_recording() -> bool {
    SWITCHES.load(Relaxed) != 0
}

#[inline]
pub fn get() -> u32 {
    SWITCHES.load(Relaxed)
}

/// Whether a capture or a graph is among the switches `on`.
#[inline]
pub fn wants_calls(on: u32) -> bool {
    on & CAPTURE != 0 || on >= ONE_GRAPH
}

pub fn set(switch: u32, on: bool) {
    if on {
        SWITCHES.fetch_or(switch, Relaxed);
    } else {
        SWITCHES.fetch_and(!switch, Relaxed);
    }
}

pub fn count_graph(change: i32) {
    SWITCHES.fetch_add(ONE_GRAPH.wrapping_mul(change as u32), Relaxed);
}
