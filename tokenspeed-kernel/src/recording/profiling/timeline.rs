//! When one device was idle, and when its work overlapped, from records that come in any order.

use std::{collections::BTreeMap, ops::Range};

use super::tree::{NodeId, TotalsByNode};

/// Records of other threads may come late and fill a gap, so this many of the latest gaps stay open.
const OPEN_GAPS: usize = 1 << 17;

/// A stretch with no work.
#[derive(Clone, Copy)]
struct Gap {
    start_ns: u64,
    /// The work that ended it.
    node: NodeId,
}

#[derive(Default)]
pub struct Timeline {
    busy_until_ns: u64,
    /// By their ends. The time before the first work is a gap from 0, which is not idle time.
    gaps: BTreeMap<u64, Gap>,
}

impl Timeline {
    /// Adds a piece of work. Its overlap goes to `totals`, and so does any gap that is now final.
    pub fn add(&mut self, work: Range<u64>, node: NodeId, totals: &mut TotalsByNode) {
        if work.end > self.busy_until_ns {
            let start_ns = std::mem::replace(&mut self.busy_until_ns, work.end);
            self.gaps.insert(work.end, Gap { start_ns, node });
        }

        let mut filled_ns = 0;
        while let Some((&end_ns, &gap)) = self.gaps.range(work.start + 1..).next()
            && gap.start_ns < work.end
        {
            self.gaps.remove(&end_ns);
            filled_ns += end_ns.min(work.end) - gap.start_ns.max(work.start);
            if gap.start_ns < work.start {
                self.gaps.insert(work.start, Gap { node, ..gap });
            }
            if work.end < end_ns {
                let start_ns = work.end;
                self.gaps.insert(end_ns, Gap { start_ns, ..gap });
            }
        }
        let own = totals.entry(node).or_default();
        own.overlap_ns += work.end - work.start - filled_ns;
        let first_start_ns = own.gaps.first_start_ns.get_or_insert(work.start);
        *first_start_ns = work.start.min(*first_start_ns);

        while self.gaps.len() > OPEN_GAPS
            && let Some((end_ns, gap)) = self.gaps.pop_first()
        {
            charge(end_ns, gap, totals);
        }
    }

    /// Adds the open gaps to `totals`, as they are now.
    pub fn charge_open_gaps(&self, totals: &mut TotalsByNode) {
        for (&end_ns, &gap) in &self.gaps {
            charge(end_ns, gap, totals);
        }
    }

    /// The same device, with no open gaps.
    pub fn continued(&self) -> Self {
        Self {
            busy_until_ns: self.busy_until_ns,
            gaps: BTreeMap::new(),
        }
    }
}

fn charge(end_ns: u64, gap: Gap, totals: &mut TotalsByNode) {
    if gap.start_ns == 0 {
        return;
    }
    let gaps = &mut totals.entry(gap.node).or_default().gaps;
    let idle_ns = end_ns - gap.start_ns;
    gaps.total_ns += idle_ns;
    match gaps.first_start_ns == Some(end_ns) {
        true => gaps.first_ns = idle_ns,
        false => gaps.longest_later_ns = idle_ns.max(gaps.longest_later_ns),
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use super::*;

    /// Each piece of work has its position as its node.
    fn totals_of(work: &[Range<u64>]) -> TotalsByNode {
        let mut timeline = Timeline::default();
        let mut totals = TotalsByNode::default();
        for (node, work) in (0..).zip(work) {
            timeline.add(work.clone(), node, &mut totals);
        }
        timeline.charge_open_gaps(&mut totals);
        totals
    }

    #[test]
    fn a_gap_belongs_to_the_work_that_ends_it() {
        let totals = totals_of(&[100..110, 105..120, 150..160, 130..135, 90..95]);
        let idle = [0, 1, 2, 3, 4].map(|node| totals[&node].gaps.total_ns);
        let overlap = [0, 1, 2, 3, 4].map(|node| totals[&node].overlap_ns);
        assert_eq!(idle, [5, 0, 15, 10, 0]);
        assert_eq!(overlap, [0, 5, 0, 0, 0]);
    }

    #[test]
    fn any_order_gives_the_sums_of_counting_each_nanosecond() {
        let mut random = SmallRng::seed_from_u64(1);
        for _ in 0..200 {
            let mut work = Vec::new();
            let mut running = [0u64; 600];
            for _ in 0..30 {
                let start = random.random_range(1..500);
                let end = start + random.random_range(1..40);
                for count in &mut running[start..end] {
                    *count += 1;
                }
                work.push(start as u64..end as u64);
            }
            let first = running.iter().position(|&count| count > 0).unwrap();
            let last = running.iter().rposition(|&count| count > 0).unwrap();
            let idle = running[first..last].iter().filter(|&&count| count == 0);
            let overlap = running.iter().map(|count| count.saturating_sub(1));

            let totals = totals_of(&work);
            let found_idle: u64 = totals.values().map(|each| each.gaps.total_ns).sum();
            let found_overlap: u64 = totals.values().map(|each| each.overlap_ns).sum();
            assert_eq!(found_idle, idle.count() as u64);
            assert_eq!(found_overlap, overlap.sum::<u64>());
        }
    }
}
