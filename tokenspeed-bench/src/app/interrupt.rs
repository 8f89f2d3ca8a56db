//! The signals that end a run early, with its finished results kept.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Instant,
};

use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM},
    low_level,
};

/// The conventional exit status after Ctrl-C.
pub const INTERRUPTED: u8 = 130;

/// A terminal that closes, `timeout` and systemd each send two signals for one event.
const SAME_EVENT_MS: u64 = 250;

/// The first signal sets `interrupted`. A later one ends the process at once.
pub fn watch(interrupted: &Arc<AtomicBool>) -> io::Result<()> {
    let start = Instant::now();
    let first_signal_ms = Arc::new(AtomicU64::new(u64::MAX));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        // `nohup` asks for the run to go on.
        if signal == SIGHUP && is_ignored(signal) {
            continue;
        }
        let interrupted = interrupted.clone();
        let first_signal_ms = first_signal_ms.clone();
        let handler = move || {
            interrupted.store(true, Ordering::Relaxed);
            let now_ms = start.elapsed().as_millis() as u64;
            let first_ms = first_signal_ms.fetch_min(now_ms, Ordering::Relaxed);
            if now_ms.saturating_sub(first_ms) > SAME_EVENT_MS {
                low_level::exit(INTERRUPTED.into());
            }
        };
        // SAFETY: atomics, `clock_gettime` and `_exit` are async-signal-safe.
        unsafe { low_level::register(signal, handler) }?;
    }
    Ok(())
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
