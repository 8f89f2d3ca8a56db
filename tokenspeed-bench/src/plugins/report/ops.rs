//! The results, as a section and a line of the conclusion for each op, dtype and device.

use std::collections::BTreeMap;

use super::{
    figures::Group,
    html::{Html, Section},
    scaling,
};
use crate::{
    CaseResult, Outcome,
    groups::grouped,
    plugins::tables::{conditions, shape_table},
    words::{self, counted},
};

/// The tables of later shapes are folded.
const OPEN_SHAPES: usize = 3;
/// Lines of each kind in the conclusion.
const MAX_LINES: usize = 5;

/// The rivals on each problem of one op, dtype and device. Neither list is empty.
pub struct Op<'a> {
    title: String,
    problems: Vec<&'a [CaseResult]>,
}

pub fn ops(problems: &[Vec<CaseResult>]) -> Vec<Op<'_>> {
    let device_of = |rivals: &[CaseResult]| rivals[0].environment.device.clone();
    let devices = grouped(problems, |rivals| device_of(rivals)).len();
    let groups = grouped(problems.iter().map(Vec::as_slice), |rivals| {
        (rivals[0].op(), rivals[0].dtype.clone(), device_of(rivals))
    });

    let mut ops = Vec::new();
    for problems in groups {
        let first = &problems[0][0];
        let mut title = format!("{} in {}", first.op(), first.short_dtype());
        if devices > 1 {
            title += &format!(" on {}", first.environment.name());
        }
        ops.push(Op { title, problems });
    }
    ops
}

impl Op<'_> {
    fn results(&self) -> impl Iterator<Item = &CaseResult> {
        self.problems.iter().copied().flatten()
    }

    pub fn section(&self) -> Section {
        let timed = self.results().find(|result| result.timing.is_some());
        let mut html = Html::note(&conditions(timed.unwrap_or(&self.problems[0][0])));
        for result in self.results().filter(|it| it.outcome.is_failure()) {
            html += failure(result);
        }

        let group = Group::new(&self.problems);
        if !group.problems.is_empty() {
            html += group.legend();
            html += scaling::curves(&group);
            let charts = Html::from_iter([group.latencies(), group.roofline()]);
            html += charts.inside("div class=\"charts\"");
        }

        let mut shapes = self.problems.iter().enumerate().map(|(index, rivals)| {
            let mut content = Html::table(&shape_table(rivals));
            content += group.distributions(rivals);
            Html::details(&rivals[0].shape.to_string(), index < OPEN_SHAPES, content)
        });
        html += shapes.by_ref().take(OPEN_SHAPES).collect();
        if shapes.len() > 0 {
            let summary = counted(shapes.len() as u64, "more shape");
            html += Html::details(&summary, false, shapes.collect());
        }
        Section::new(&self.title, html)
    }

    /// Which kernel wins most often, by how much, and how far the winners are from the limit.
    fn standing(&self) -> Option<String> {
        let mut wins = BTreeMap::<&str, u64>::new();
        let mut speedups = Vec::new();
        let mut shares = Vec::new();
        for rivals in &self.problems {
            let Some(best_us) = rivals[0].median_us() else {
                continue;
            };
            *wins.entry(&rivals[0].kernel).or_default() += 1;
            shares.extend(rivals[0].share_of_limit().map(|(share, _)| share));
            let has_rival = rivals[1..].iter().any(|it| it.median_us().is_some());
            let baseline = rivals.iter().find(|it| it.is_baseline && has_rival);
            speedups.extend(baseline.and_then(|it| Some(it.median_us()? / best_us)));
        }

        let (winner, won) = wins.iter().max_by_key(|(_, won)| **won)?;
        let shapes = counted(wins.values().sum(), "shape");
        let mut line = format!("{}: {winner} is fastest on {won} of {shapes}.", self.title);
        if let Some(speedup) = geometric_mean(&speedups) {
            line += &format!(" The fastest kernels run at {speedup:.2}× the baseline's speed.");
        }
        if let Some(share) = geometric_mean(&shares) {
            let percent = words::share(share, 1.0);
            line += &format!(" The best time is at {percent} of the hardware's limit.");
        }
        Some(line)
    }
}

fn geometric_mean(values: &[f64]) -> Option<f64> {
    let sum_of_logs: f64 = values.iter().map(|value| value.ln()).sum();
    Some((sum_of_logs / values.len() as f64).exp()).filter(|mean| mean.is_finite())
}

fn failure(result: &CaseResult) -> Html {
    let finding = || result.verdict.as_ref()?.findings().into_iter().next();
    let why = result.reason.clone().or_else(finding);
    Html::failure(&format!(
        "{} {} at {}: {}",
        result.outcome.label(),
        result.kernel,
        result.shape,
        why.unwrap_or("a wrong result".into())
    ))
}

/// The kernels that cannot be trusted, if there are any.
pub fn failures(ops: &[Op<'_>]) -> Html {
    let results = ops.iter().flat_map(Op::results);
    let faults = results.filter_map(|result| Some((&result.kernel, result.fault()?)));
    let kernels = grouped(faults, |&fault| fault);

    let mut html = Html::default();
    for cases in kernels.iter().take(MAX_LINES) {
        let (kernel, fault) = cases[0];
        let shapes = counted(cases.len() as u64, "shape");
        html += Html::failure(&format!(
            "{kernel} {fault} on {shapes}, and is not ranked there."
        ));
    }
    if kernels.len() > MAX_LINES {
        let more = kernels.len() - MAX_LINES;
        html += Html::failure(&format!("The sections below have {more} more such faults."));
    }
    html
}

/// What results say without a profile.
pub fn conclusion(ops: &[Op<'_>]) -> Html {
    let count = |outcome| {
        let results = ops.iter().flat_map(Op::results);
        results.filter(|result| result.outcome == outcome).count()
    };
    let passed = count(Outcome::Passed);
    let unverified = count(Outcome::Unverified);
    let ran = passed + unverified + count(Outcome::Wrong) + count(Outcome::Error);
    let mut lead = format!("{passed} of {} passed.", counted(ran as u64, "case"));
    if unverified > 0 {
        lead += &format!(" {unverified} ran without a check.");
    }
    let mut html = Html::text(&lead).inside("p class=\"lead\"");

    let standings = Vec::from_iter(ops.iter().filter_map(Op::standing));
    let shown = standings.iter().take(MAX_LINES);
    html += Html::from_iter(shown.map(|line| Html::text(line).inside("li"))).inside("ul");
    if !standings.is_empty() {
        let mut note = "Ratios are geometric means over the shapes.".to_owned();
        if standings.len() > MAX_LINES {
            note += &format!(" These are the first {MAX_LINES} of {}.", standings.len());
        }
        html += Html::note(&note);
    }
    html
}
