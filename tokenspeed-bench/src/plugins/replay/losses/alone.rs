//! Finding the results that stand for a kernel's calls in the workload.

use std::collections::HashMap;

use super::{Evidence, Hardware, ProblemKey, parts::Levels, workload::Work};
use crate::{CaseResult, Environment, Outcome, groups::grouped, noise, stats};

/// One call of a problem outside the workload, in microseconds.
pub struct Alone {
    /// The workload's kernel, if it may be ranked.
    pub own_us: Option<f64>,
    /// The fastest kernel that passed its checks.
    pub best: Option<(String, f64)>,
    pub floor_us: Option<f64>,
    /// The workload's kernel's result, or else the best's.
    pub result: CaseResult,
    /// Whether a kernel on this problem was timed without a check.
    pub has_unverified: bool,
    is_tie: bool,
}

impl Alone {
    pub fn levels(&self, work: &Work) -> Levels {
        let all_calls = |us: f64| (us * 1e3 * work.usage.calls as f64).round();
        let median_us = self.result.median_us().unwrap_or_default();
        let best_us = self.best.as_ref().map_or(median_us, |(_, us)| *us);
        let drift = noise::drift(&self.result, median_us);
        Levels {
            workload: work.time_ns(),
            alone: self.own_us.map(all_calls),
            best: all_calls(best_us.min(median_us)),
            floor: self.floor_us.map(all_calls),
            workload_doubt: stats::doubt(&[drift, self.result.noise().unwrap_or_default()]),
            is_tie: self.is_tie,
        }
    }
}

/// The results of one device that the profiles may be from.
pub struct Bench<'a> {
    pub hardware: &'a Hardware,
    pub device: Option<&'a Environment>,
    /// The devices whose results are not used.
    pub other_devices: Vec<&'a Environment>,
    /// The rivals of each run that has the problem, oldest first.
    rivals: HashMap<ProblemKey, Vec<Vec<&'a CaseResult>>>,
    left_out: &'a HashMap<ProblemKey, String>,
}

fn key_of(result: &CaseResult) -> Option<ProblemKey> {
    Some((
        result.op(),
        result.dtype.parse().ok()?,
        result.shape.clone(),
    ))
}

impl<'a> Bench<'a> {
    /// Of several devices that fit, that of the newest run is taken.
    pub fn new(evidence: &Evidence<'a>, hardware: &'a Hardware) -> Self {
        let all = evidence.runs.iter().copied().flatten();
        let by_device = grouped(all.rev(), |&result| result.environment.name());
        let fitting = by_device
            .iter()
            .filter(|results| hardware.may_be(&results[0].environment));
        let chosen = fitting.min_by_key(|results| {
            let roofline = results.iter().find_map(|result| result.roofline);
            roofline.is_some_and(|roofline| hardware.unfitting_bus(roofline).is_some())
        });
        let device = chosen.map(|results| &results[0].environment);
        let is_chosen = |other: &Environment| device.is_some_and(|it| it.name() == other.name());

        let mut rivals = HashMap::<_, Vec<_>>::new();
        for run in evidence.runs {
            let usable = run.iter().filter(|result| is_chosen(&result.environment));
            for results in grouped(usable, |result| key_of(result)) {
                if let Some(key) = key_of(results[0]) {
                    rivals.entry(key).or_default().push(results);
                }
            }
        }
        let devices = by_device.iter().map(|results| &results[0].environment);
        Self {
            hardware,
            device,
            other_devices: devices.filter(|other| !is_chosen(other)).collect(),
            rivals,
            left_out: evidence.left_out,
        }
    }

    pub fn has(&self, problem: &ProblemKey) -> bool {
        self.rivals.contains_key(problem)
    }

    /// All times are from one run, in which the rivals took turns: the newest that ran the
    /// workload's kernel, or else the newest.
    fn rivals(&self, work: &Work) -> Option<&[&'a CaseResult]> {
        let runs = self.rivals.get(work.problem.as_ref().ok()?)?;
        let is_own = |it: &&CaseResult| it.kernel == work.kernel && it.outcome != Outcome::Skipped;
        let with_own = runs.iter().rfind(|rivals| rivals.iter().any(is_own));
        with_own.or(runs.last()).map(Vec::as_slice)
    }

    /// How the workload's kernel failed on its problem, if it did.
    pub fn fault(&self, work: &Work) -> Option<&'static str> {
        fault_of(&work.kernel, self.rivals(work)?)
    }

    /// The error is the reason why there is no time alone.
    pub fn alone(&self, work: &Work) -> Result<Alone, String> {
        let problem = work.problem.as_ref().map_err(String::clone)?;
        let rivals = self.rivals(work).ok_or_else(|| self.why_missing(problem))?;
        let sound = rivals
            .iter()
            .filter(|it| fault_of(&it.kernel, rivals).is_none());
        let ranked = Vec::from_iter(sound.filter_map(|&it| Some((it, it.median_us()?))));

        let own = ranked.iter().rfind(|(it, _)| it.kernel == work.kernel);
        let verified = ranked
            .iter()
            .filter(|(it, _)| it.outcome == Outcome::Passed);
        let best = verified.min_by(|a, b| a.1.total_cmp(&b.1));
        let Some(&(result, _)) = own.or(best) else {
            return Err("no kernel was both verified and timed on it".to_owned());
        };
        let is_tie = own
            .zip(best)
            .is_some_and(|((own, own_us), (best, best_us))| {
                let noises = [own, best].map(|result| result.noise().unwrap_or_default());
                own.kernel == best.kernel || noise::may_be_luck(own_us / best_us, noises)
            });
        Ok(Alone {
            own_us: own.map(|&(_, us)| us),
            best: best.map(|&(best, us)| (best.kernel.clone(), us)),
            floor_us: result.floor_us(),
            result: result.clone(),
            has_unverified: ranked
                .iter()
                .any(|(it, _)| it.outcome == Outcome::Unverified),
            is_tie,
        })
    }

    fn why_missing(&self, problem: &ProblemKey) -> String {
        if self.device.is_none() && !self.other_devices.is_empty() {
            return "the results are from other hardware".to_owned();
        }
        let reason = self.left_out.get(problem).map(String::as_str);
        reason.unwrap_or("the results lack this shape").to_owned()
    }
}

/// A merged file may have a case twice, and one failure is enough.
fn fault_of(kernel: &str, rivals: &[&CaseResult]) -> Option<&'static str> {
    let mut repeats = rivals.iter().filter(|result| result.kernel == kernel);
    repeats.find_map(|result| result.fault())
}
