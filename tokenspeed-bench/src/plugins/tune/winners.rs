//! Which case wins a problem, and over which range of M it goes on winning.

use tokenspeed_kernel::{
    DeviceInfo,
    selection::{self, Tuned},
};

use super::probes::{Line, Probe};
use crate::{Case, CaseResult, Outcome, Task, noise::may_be_luck};

/// Nothing is assumed about the M between two measured ones that are further apart than this factor.
const MAX_GAP: usize = 2;

/// An entry of the table.
pub(super) struct Winner {
    pub entry: Tuned,
    /// Its speed over selection's own choice.
    pub gain: f64,
}

/// A case that passed.
#[derive(Clone, Copy)]
struct Timed<'a> {
    case: &'a Case,
    median_us: f64,
    noise: f64,
}

impl Timed<'_> {
    fn beats(&self, other: &Self) -> bool {
        !may_be_luck(other.median_us / self.median_us, [self.noise, other.noise])
    }
}

/// The results of a task in which a case passed.
struct Race<'a> {
    task: &'a Task,
    place: Option<(Line, usize)>,
    timed: Vec<Timed<'a>>,
    best: Timed<'a>,
    /// What selection picks with no table.
    own: Option<Timed<'a>>,
}

impl<'a> Race<'a> {
    fn new(task: &'a Task, device: &DeviceInfo) -> Option<Self> {
        let results = CaseResult::of_task(task, device);
        let timed_case = |case: &'a Case| {
            let label = case.label();
            let result = results.iter().find(|result| result.kernel == label)?;
            let timed = Timed {
                case,
                median_us: result.median_us()?,
                noise: result.noise()?,
            };
            (result.outcome == Outcome::Passed).then_some(timed)
        };
        let timed: Vec<_> = task.cases.iter().filter_map(timed_case).collect();
        let best = *timed
            .iter()
            .min_by(|a, b| a.median_us.total_cmp(&b.median_us))?;

        let ranking = selection::explain(task.op, device, &task.problem)
            .map(|ranking| ranking.candidates)
            .unwrap_or_default();
        let own = ranking
            .iter()
            .find_map(|candidate| find(&timed, candidate.kernel.name()));
        Some(Self {
            task,
            place: Line::of(task),
            timed,
            best,
            own,
        })
    }

    fn winner(&self) -> Timed<'a> {
        self.own
            .filter(|own| !self.best.beats(own))
            .unwrap_or(self.best)
    }

    /// Whether another problem's winner is right here, and as fast as any or faster than no table.
    fn upholds(&self, label: &str) -> bool {
        find(&self.timed, label).is_some_and(|timed| {
            !self.best.beats(&timed) || self.own.is_some_and(|own| timed.beats(&own))
        })
    }

    /// The lowest and highest M around its own at which its winner holds, if those differ.
    fn m_range(&self, races: &[Self]) -> Option<[usize; 2]> {
        let (line, m) = self.place.as_ref()?;
        let label = self.winner().case.label();
        let mut points = Vec::new();
        for race in races {
            if let Some((_, other_m)) = race.place.as_ref().filter(|(other, _)| other == line) {
                points.push((*other_m, race.upholds(&label)));
            }
        }
        points.sort_unstable();
        let range = [
            furthest(*m, points.iter().rev().filter(|point| point.0 < *m)),
            furthest(*m, points.iter().filter(|point| point.0 > *m)),
        ];
        (range != [*m; 2]).then_some(range)
    }
}

fn find<'a>(timed: &[Timed<'a>], label: &str) -> Option<Timed<'a>> {
    timed.iter().find(|own| own.case.label() == label).copied()
}

/// Walks from `m` over the measured points, each an M and whether the winner holds there.
fn furthest<'a>(mut m: usize, points: impl Iterator<Item = &'a (usize, bool)>) -> usize {
    for &(next, holds) in points {
        if !holds || next.max(m) > MAX_GAP * next.min(m) {
            break;
        }
        m = next;
    }
    m
}

/// One for each task that is no probe, and in which a case passed.
pub(super) fn winners(tasks: &[&Task], device: &DeviceInfo, has_ranges: bool) -> Vec<Winner> {
    let races: Vec<_> = tasks
        .iter()
        .filter_map(|task| Race::new(task, device))
        .collect();
    let mut winners = Vec::new();
    for race in &races {
        let Task { op, problem, .. } = race.task;
        if race.task.components.contains::<Probe>() {
            continue;
        }
        let winner = race.winner();
        let mut entry = Tuned::new(device, op, problem, winner.case.kernel, winner.case.config);
        if has_ranges {
            entry.m_range = race.m_range(&races);
        }
        let gain = race.own.map_or(1.0, |own| own.median_us / winner.median_us);
        winners.push(Winner { entry, gain });
    }
    winners
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_ends_before_a_loss_or_a_wide_gap() {
        assert_eq!(furthest(8, [(15, true), (30, true)].iter()), 30);
        assert_eq!(furthest(8, [(15, false), (16, true)].iter()), 8);
        assert_eq!(furthest(8, [(15, true), (33, true)].iter()), 15);
        assert_eq!(furthest(8, [(5, true), (2, true)].iter()), 5);
    }
}
