//! Unix time in nanoseconds that never steps back, at the cost of reading the cycle counter.

use std::time::{Duration, Instant, SystemTime};

use crate::fork::PerProcess;

#[derive(Clone, Copy)]
pub struct Clock {
    origin: Instant,
    origin_unix_ns: u64,
    /// The counter at the origin, and nanoseconds per 2³² of its ticks.
    counter: Option<(u64, u64)>,
}

impl Clock {
    /// The first call takes 10 ms to measure the counter's rate, to about two parts per million.
    pub fn get() -> Self {
        static CLOCK: PerProcess<Clock> = PerProcess::new(Clock::calibrate);
        *CLOCK.get()
    }

    fn calibrate() -> Self {
        let (origin, first) = paired_reading();
        let since_epoch = SystemTime::now()
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        let origin_unix_ns = since_epoch.saturating_sub(origin.elapsed()).as_nanos() as u64;
        // The kernel uses the counter only if it is steady, and agrees between cores.
        let source = std::fs::read_to_string(
            "/sys/devices/system/clocksource/clocksource0/current_clocksource",
        );
        let counter = (cfg!(target_arch = "x86_64")
            && source.is_ok_and(|source| source.trim() == "tsc"))
        .then(|| {
            std::thread::sleep(Duration::from_millis(10));
            let (end, last) = paired_reading();
            (
                first,
                (((end - origin).as_nanos() << 32) / u128::from(last.wrapping_sub(first).max(1)))
                    as u64,
            )
        });
        Self {
            origin,
            origin_unix_ns,
            counter,
        }
    }

    #[inline]
    pub fn now_ns(&self) -> u64 {
        self.origin_unix_ns
            + match self.counter {
                Some((first, rate)) => {
                    ((u128::from(ticks().saturating_sub(first)) * u128::from(rate)) >> 32) as u64
                }
                None => self.origin.elapsed().as_nanos() as u64,
            }
    }
}

/// Both clocks at one moment: the tightest of several tries, in case the thread is interrupted.
fn paired_reading() -> (Instant, u64) {
    let tries = (0..16).map(|_| (ticks(), Instant::now(), ticks()));
    let tightest = tries.min_by_key(|(before, _, after)| after.wrapping_sub(*before));
    tightest.map_or((Instant::now(), 0), |(before, instant, after)| {
        (instant, before.midpoint(after))
    })
}

#[inline]
fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_the_system_clock() {
        let (clock, unix_ns) = (Clock::get(), || {
            SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64
        });
        std::thread::sleep(Duration::from_millis(200));
        let (before, ours, after) = (unix_ns(), clock.now_ns(), unix_ns());
        assert!(
            (before - 5_000_000..after + 5_000_000).contains(&ours),
            "{before} {ours} {after}"
        );
    }
}
