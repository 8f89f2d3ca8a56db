//! Remembering where work was queued until the device's record of it arrives.

use rustc_hash::FxHashMap;

use crate::recording::profiling::recording::Launch;

/// One call may yield many records, so a launch is kept for this many others after its first.
const GENERATION: usize = 1 << 15;
/// A call that failed yields none. Those are forgotten after this long, when they have piled up.
const PATIENCE_NS: u64 = 60_000_000_000;

#[derive(Default)]
pub struct Launches {
    waiting: FxHashMap<u64, Launch>,
    next_sweep: usize,
    /// The current generation, then the one before.
    answered: [FxHashMap<u64, Launch>; 2],
}

impl Launches {
    pub fn insert(&mut self, correlation: u64, launch: Launch) {
        self.waiting.entry(correlation).or_insert(launch);
        if self.waiting.len() > self.next_sweep.max(GENERATION) {
            self.waiting.retain(|_, old| launch.time_ns.saturating_sub(old.time_ns) < PATIENCE_NS);
            self.next_sweep = 2 * self.waiting.len();
        }
    }

    /// The call queued nothing.
    pub fn forget(&mut self, correlation: u64) {
        self.waiting.remove(&correlation);
    }

    pub fn answer(&mut self, correlation: u64) -> Option<Launch> {
        let Some(launch) = self.waiting.remove(&correlation) else {
            return self.answered.iter().find_map(|generation| generation.get(&correlation)).copied();
        };
        if self.answered[0].len() >= GENERATION {
            self.answered.swap(0, 1);
            self.answered[0].clear();
        }
        self.answered[0].insert(correlation, launch);
        Some(launch)
    }
}

/// How far a library's clock is behind the profile's.
#[derive(Default)]
pub struct ClockOffset(Option<i64>);

impl ClockOffset {
    /// It moves only when the clocks have drifted, so that jitter cannot make neighbours overlap.
    pub fn update(&mut self, ours: impl Fn() -> u64, theirs: impl Fn() -> u64) -> i64 {
        let tries = (0..4).map(|_| (ours(), theirs(), ours()));
        let (before, reading, after) =
            tries.min_by_key(|(before, _, after)| after.wrapping_sub(*before)).unwrap_or_default();
        let measured = before.midpoint(after).wrapping_sub(reading) as i64;
        self.0.take_if(|known| known.abs_diff(measured) > 1000);
        *self.0.get_or_insert(measured)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_record_finds_its_launch_and_memory_stays_bounded() {
        let (mut launches, at) = (Launches::default(), |node| Launch { node, thread: 0, time_ns: 0 });
        launches.insert(0, at(7));
        for correlation in 1..10 * GENERATION as u64 {
            launches.insert(correlation, at(1));
            assert!(launches.answer(correlation).and(launches.answer(correlation)).is_some());
        }
        assert_eq!(launches.answer(0).unwrap().node, 7);
        assert!(
            launches.waiting.is_empty() && launches.answered.iter().all(|generation| generation.len() <= GENERATION)
        );
    }
}
