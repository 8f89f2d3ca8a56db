//! Remembering where work was queued until the device's record of it arrives.

use std::sync::Mutex;

use rustc_hash::FxHashMap;

use crate::{recording::profiling::device_work::Launch, sync::lock};

/// One call may yield many records, so a launch is kept for this many others after its first.
const GENERATION: usize = 1 << 15;
/// A call that failed yields none. Those are forgotten after this long, when they have piled up.
const PATIENCE_NS: u64 = 60_000_000_000;

/// Calls by their correlation id. `None` takes one back.
type Notes = Vec<(u64, Option<Launch>)>;

/// A launching thread only appends a note. The reader of the records files it, so that no launch waits
/// for the reader's lock or its cache lines.
#[derive(Default)]
pub struct Launches {
    notes: Mutex<Notes>,
    index: Mutex<Index>,
}

impl Launches {
    pub fn insert(&self, correlation: u64, launch: Launch) {
        self.note(correlation, Some(launch));
    }

    /// The call queued nothing.
    pub fn forget(&self, correlation: u64) {
        self.note(correlation, None);
    }

    fn note(&self, correlation: u64, launch: Option<Launch>) {
        let mut notes = lock(&self.notes);
        notes.push((correlation, launch));
        // No record may come for long, as while graphs are captured.
        if notes.len() >= GENERATION {
            drop(notes);
            self.answer([]);
        }
    }

    /// The launch of each record.
    pub fn answer(&self, correlations: impl IntoIterator<Item = u64>) -> Vec<Option<Launch>> {
        let mut index = lock(&self.index);
        let mut notes = std::mem::replace(
            &mut *lock(&self.notes),
            std::mem::take(&mut index.spare_notes),
        );
        for (correlation, launch) in notes.drain(..) {
            match launch {
                Some(launch) => index.insert(correlation, launch),
                None => _ = index.waiting.remove(&correlation),
            }
        }
        index.spare_notes = notes;
        correlations
            .into_iter()
            .map(|correlation| index.answer(correlation))
            .collect()
    }
}

#[derive(Default)]
struct Index {
    waiting: FxHashMap<u64, Launch>,
    next_sweep: usize,
    /// The current generation, then the one before.
    answered: [FxHashMap<u64, Launch>; 2],
    spare_notes: Notes,
}

impl Index {
    fn insert(&mut self, correlation: u64, launch: Launch) {
        let now_ns = launch.time_ns;
        self.waiting.entry(correlation).or_insert(launch);
        if self.waiting.len() > self.next_sweep.max(GENERATION) {
            self.waiting
                .retain(|_, old| now_ns.saturating_sub(old.time_ns) < PATIENCE_NS);
            self.next_sweep = 2 * self.waiting.len();
        }
    }

    fn answer(&mut self, correlation: u64) -> Option<Launch> {
        let Some(launch) = self.waiting.remove(&correlation) else {
            return self
                .answered
                .iter()
                .find_map(|generation| generation.get(&correlation))
                .cloned();
        };
        if self.answered[0].len() >= GENERATION {
            self.answered.swap(0, 1);
            self.answered[0].clear();
        }
        self.answered[0].insert(correlation, launch.clone());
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
        let (before, reading, after) = tries
            .min_by_key(|(before, _, after)| after.wrapping_sub(*before))
            .unwrap_or_default();
        let measured = before.midpoint(after).wrapping_sub(reading) as i64;
        self.0.take_if(|known| known.abs_diff(measured) > 1000);
        *self.0.get_or_insert(measured)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(node: u32) -> Launch {
        Launch {
            node,
            ..Launch::default()
        }
    }

    fn nodes<const N: usize>(launches: &Launches, correlations: [u64; N]) -> Vec<Option<u32>> {
        launches
            .answer(correlations)
            .into_iter()
            .map(|launch| Some(launch?.node))
            .collect()
    }

    #[test]
    fn a_late_record_finds_its_launch_and_memory_stays_bounded() {
        let launches = Launches::default();
        launches.insert(0, at(7));
        for correlation in 1..10 * GENERATION as u64 {
            launches.insert(correlation, at(1));
            assert_eq!(nodes(&launches, [correlation; 2]), [Some(1); 2]);
        }
        assert_eq!(nodes(&launches, [0]), [Some(7)]);
        let index = lock(&launches.index);
        assert!(
            index.waiting.is_empty()
                && index
                    .answered
                    .iter()
                    .all(|generation| generation.len() <= GENERATION)
        );
    }

    #[test]
    fn calls_that_yield_no_record_do_not_pile_up() {
        let launches = Launches::default();
        launches.insert(0, at(7));
        for correlation in 1..10 * GENERATION as u64 {
            launches.insert(correlation, at(1));
            launches.forget(correlation);
        }
        assert!(
            lock(&launches.notes).len() < GENERATION && lock(&launches.index).waiting.len() <= 2
        );
        assert_eq!(
            nodes(&launches, [0, 1, 10 * GENERATION as u64 - 1]),
            [Some(7), None, None]
        );
    }
}
