//! The losses in order of size, and the sentences that state them.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{Account, Part, Row, alone::Alone, workload::NO_SCOPE};
use crate::{
    groups::grouped,
    words::{brief, counted, share},
};

/// How many losses the conclusion names.
const NAMED: usize = 3;
/// The smallest kernels take 1 to 4 µs on a GPU, whatever they do. A call this short, whose floor
/// is below this share of it, has little in it but its launch.
const LAUNCH_US: f64 = 5.0;
const LAUNCH_FLOOR_SHARE: f64 = 0.2;

/// One part of one kernel over all its shapes, or one kind of gap over all scopes.
#[derive(Serialize)]
pub struct Loss {
    pub part: Part,
    /// The kernel or the outermost scope, or how many there are.
    pub subject: String,
    pub time_ns: u64,
    /// Its time, its part and its subject.
    pub title: String,
    /// Where most of it is, and what would win it.
    pub detail: String,
}

impl Account {
    /// The total, and how much of it could be won.
    pub fn headline(&self) -> String {
        let unit = self.unit();
        let total_ns = self.parts.total();
        let holds = format!("The profile holds {}", unit.time(total_ns));
        let lost_ns = self.parts.lost();
        if !self.has_results() {
            return holds + ".";
        } else if lost_ns == 0.0 {
            return holds + ", and shows no loss.";
        }
        let lost = format!("{} ({})", unit.time(lost_ns), share(lost_ns, total_ns));
        format!("{holds}, of which up to {lost} could be won.")
    }

    /// The total, from the figures that `summary` gives.
    pub fn make_up(&self) -> String {
        if self.gaps.is_empty() && self.overlap_ns() == 0.0 {
            let unknown = if self.tells_gaps {
                ""
            } else {
                ", as it does not tell when the GPU was idle"
            };
            return format!("All of it is the kernels' time{unknown}.");
        }
        let unit = self.unit();
        let start_up_ns = self.parts[Part::StartUp];
        let idle_ns = self.parts[Part::Idle] + start_up_ns;
        let mut text = format!("That is {} of kernels", unit.time(self.kernel_ns()));
        for (before, time_ns, after) in [
            ("less", self.overlap_ns(), "in which they overlap"),
            ("and", self.parts[Part::OutsideKernels], "outside kernels"),
            ("and", idle_ns, "of idle GPU"),
            ("of which", start_up_ns, "is start-up"),
        ] {
            if time_ns > 0.0 {
                text += &format!(", {before} {} {after}", unit.time(time_ns));
            }
        }
        text + "."
    }

    /// Every loss, the largest first.
    pub fn losses(&self) -> Vec<Loss> {
        // A library has a kernel for every few shapes, which are one loss to its user.
        let kernels = grouped(self.replayed(), |&(row, alone)| match alone.own_us {
            Some(_) => row.work.name.clone(),
            None => alone.result.op(),
        });
        let mut losses = Vec::new();
        for part in Part::LOSSES {
            losses.extend(kernels.iter().filter_map(|rows| self.of_kernel(part, rows)));
            losses.extend(self.of_gaps(part));
        }
        losses.sort_by_key(|loss| std::cmp::Reverse(loss.time_ns));
        losses
    }

    pub fn largest_losses(&self) -> Vec<Loss> {
        let mut losses = self.losses();
        losses.truncate(NAMED);
        losses
    }

    /// The total, as the sum of the largest losses and all the other parts.
    pub fn sum(&self) -> String {
        let unit = self.unit();
        let named = Vec::from_iter(self.largest_losses().iter().map(|it| it.time_ns as f64));
        let mut others = Vec::from(Part::ALL);
        others.retain(|part| !Part::LOSSES.contains(part) && self.parts[*part] > 0.0);

        let mut terms = Vec::from_iter(named.iter().map(|&time_ns| unit.figure(time_ns)));
        if self.parts.lost() > named.iter().sum() {
            // This figure stands nowhere else, so it takes up the rounding of the others.
            let shown = named
                .iter()
                .copied()
                .chain(others.iter().map(|&it| self.parts[it]));
            let shown_ns: f64 = shown.map(|time_ns| unit.rounded(time_ns)).sum();
            let smaller_ns = (unit.rounded(self.parts.total()) - shown_ns).max(0.0);
            terms.push(format!("{} (smaller losses)", unit.figure(smaller_ns)));
        }
        for part in others {
            terms.push(format!(
                "{} ({})",
                unit.figure(self.parts[part]),
                part.label()
            ));
        }
        if terms.is_empty() {
            terms.push(unit.figure(0.0));
        }
        format!("{} = {}", unit.time(self.parts.total()), terms.join(" + "))
    }

    fn loss(&self, part: Part, subject: &str, time_ns: f64, detail: String) -> Loss {
        let title = format!(
            "{} ({}), {}: {}",
            self.unit().time(time_ns),
            share(time_ns, self.parts.total()),
            part.full_label(),
            brief(subject)
        );
        Loss {
            part,
            subject: subject.into(),
            time_ns: time_ns as u64,
            title,
            detail,
        }
    }

    /// `All of it is`, or `1.250 ms of it is`.
    fn portion(&self, part_ns: f64, whole_ns: f64) -> String {
        if part_ns == whole_ns {
            return "All of it is".to_owned();
        }
        format!("{} of it is", self.unit().time(part_ns))
    }

    fn of_kernel(&self, part: Part, rows: &[(&Row, &Alone)]) -> Option<Loss> {
        let losing = Vec::from_iter(rows.iter().filter(|(row, _)| row.parts[part] > 0.0));
        let time_ns = losing.iter().map(|(row, _)| row.parts[part]).sum();
        let (row, alone) = losing
            .iter()
            .max_by(|a, b| a.0.parts[part].total_cmp(&b.0.parts[part]))?;

        let portion = self.portion(row.parts[part], time_ns);
        let mut detail = format!("{portion} at {}", row.work.shape);
        if losing.len() > 1 {
            detail += &format!(" (one of {} shapes)", losing.len());
        }
        detail += &format!(". {} {}", times(row, alone), self.remedy(part, alone));
        let subject = match grouped(&losing, |(row, _)| row.work.name.clone()).len() {
            1 => row.work.name.clone(),
            kernels => format!("{kernels} kernels of {}", alone.result.op()),
        };
        Some(self.loss(part, &subject, time_ns, detail))
    }

    fn remedy(&self, part: Part, alone: &Alone) -> &'static str {
        let median_us = alone.result.median_us().unwrap_or_default();
        let is_tiny = |floor_us| median_us < LAUNCH_US && floor_us < LAUNCH_FLOOR_SHARE * median_us;
        match part {
            Part::SlowerKernel => "The command tune makes selection pick the faster one.",
            Part::InWorkload => "Look at what runs beside it, at the clocks, and at its data.",
            Part::NotTimedAlone => "That may be a slow kernel, or one that the workload slows.",
            _ if self.is_on_gpu && alone.floor_us.is_some_and(is_tiny) => {
                "So small a call is mostly its launch: fuse it with a neighbour."
            }
            _ if alone.has_unverified => "Kernels that ran without a check may win some of it.",
            _ => "Winning it takes a new kernel.",
        }
    }

    /// Scopes do not split this loss, since each request may have one of its own.
    fn of_gaps(&self, part: Part) -> Option<Loss> {
        let time_ns = self.parts[part];
        let losing = Vec::from_iter(self.gaps.iter().filter(|gap| gap.parts[part] > 0.0));
        let gap = losing
            .iter()
            .max_by(|a, b| a.parts[part].total_cmp(&b.parts[part]))?;

        let mut detail = self.portion(gap.parts[part], time_ns);
        if !gap.before.is_empty() {
            detail += &format!(" before {}", brief(&gap.before));
        }
        if !gap.scopes.is_empty() {
            detail += &format!(" in {}", gap.path());
        }
        if gap.calls > 0 {
            detail += &format!(", over {}", counted(gap.calls, "call"));
        }
        detail += match part {
            Part::Idle => ". The GPU waits for the host, or for requests.",
            _ => ". No kernel is annotated there.",
        };
        let outermost = BTreeSet::from_iter(losing.iter().filter_map(|gap| gap.scopes.first()));
        let is_all_in_scopes = losing.iter().all(|gap| !gap.scopes.is_empty());
        let subject = match (outermost.first(), outermost.len()) {
            (None, _) => NO_SCOPE.to_owned(),
            (Some(scope), 1) if is_all_in_scopes => scope.to_string(),
            (_, scopes) if is_all_in_scopes => counted(scopes as u64, "scope"),
            (_, scopes) => format!("in and around {}", counted(scopes as u64, "scope")),
        };
        Some(self.loss(part, &subject, time_ns, detail))
    }
}

/// The four times of one call.
fn times(row: &Row, alone: &Alone) -> String {
    let mean_us = row.work.mean_us().unwrap_or_default();
    let mut text = format!("A call takes {mean_us:.2} us in the workload");
    if let Some(own_us) = alone.own_us {
        text += &format!(" and {own_us:.2} us alone");
    }
    if let Some((best, best_us)) = alone.best.iter().find(|(best, _)| *best != row.work.kernel) {
        text += &format!("; {best} takes {best_us:.2} us");
    }
    if let Some(floor_us) = alone.floor_us {
        text += &format!("; the floor is {floor_us:.2} us");
    }
    text + "."
}
