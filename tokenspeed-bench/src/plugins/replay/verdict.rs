//! What the best kernels would save on a workload's calls, and for a profile where its time is lost.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use serde::Serialize;
use serde_json::json;
use tokenspeed_kernel::{DeviceInfo, Shape};

use super::{
    losses::{Account, Evidence},
    lost_time::{self, paragraph},
    traffic::{Traffic, Usage},
};
use crate::{
    CaseResult, Result, Task,
    ecs::{Query, Res},
    files::{self, save::Save},
    plugins::{Results, tables::FormatFlag},
    table::{Format, Table, figure},
    terminal,
    words::{brief, counted, share},
};

/// The calls of one recorded kernel on one problem.
#[derive(Serialize)]
struct Line {
    op: String,
    dtype: &'static str,
    shape: Shape,
    /// Whether a size is only a maximum, which makes the times upper bounds.
    is_bound: bool,
    calls: u64,
    recorded: String,
    /// The baseline, where the recorded kernel could not be timed.
    stand_in: Option<String>,
    recorded_us: f64,
    best: String,
    best_us: f64,
}

impl Line {
    fn saving_us(&self) -> f64 {
        self.calls as f64 * (self.recorded_us - self.best_us)
    }
}

#[derive(Serialize)]
struct NotRun {
    op: String,
    reason: String,
    calls: u64,
    /// A capture has none.
    time_ns: Option<f64>,
}

#[derive(Default, Serialize)]
struct Summary {
    captured_calls: u64,
    replayed_calls: u64,
    recorded_us: f64,
    best_us: f64,
    shapes: Vec<Line>,
    not_run: Vec<NotRun>,
}

pub fn no_kernel(task: &Task) -> String {
    format!(
        "no kernel here runs it in {} with this shape",
        task.problem.dtype
    )
}

pub fn print(
    traffic: Res<Traffic>,
    device: Res<DeviceInfo>,
    results: Res<Results>,
    flag: Option<Res<FormatFlag>>,
    tasks: Query<(&Task, &Usage)>,
) -> Result<()> {
    let summary = summarize(&traffic, &device, &tasks);
    let evidence = Evidence {
        runs: &[&results.0],
        left_out: &traffic.left_out,
    };
    let account = match &traffic.profile {
        Some(profile) => Some(Account::of(&[profile], &evidence)?),
        None => None,
    };

    let format = flag.map_or(Format::Text, |flag| flag.format);
    match (format, account) {
        (Format::Json, account) => {
            let mut document = json!(Save::of(&results.0));
            document["replay"] = json!(summary);
            if let Some(account) = account {
                document["losses"] = account.json();
            }
            files::print_json(&document)
        }
        (Format::Csv, None) => {
            terminal::remark("replay", summary.of_capture(Format::Text).trim());
            Ok(())
        }
        (Format::Csv, Some(account)) => {
            terminal::remark(
                "replay",
                lost_time::conclusion(&account, Format::Text).trim(),
            );
            terminal::print_exactly(&account.flat_table().csv())
        }
        (_, None) => terminal::print_exactly(&summary.of_capture(format)),
        (_, Some(account)) => terminal::print_exactly(&summary.of_profile(&account, format)),
    }
}

fn summarize(traffic: &Traffic, device: &DeviceInfo, tasks: &Query<(&Task, &Usage)>) -> Summary {
    let mut summary = Summary {
        captured_calls: traffic.calls,
        ..Summary::default()
    };
    let mut not_run = traffic.unrunnable.clone();
    for (task, usage) in tasks {
        match lines(task, usage, &CaseResult::of_task(task, device)) {
            Some(lines) => summary.shapes.extend(lines),
            None => {
                let key = (task.op.name(), no_kernel(task));
                not_run.entry(key).or_default().add(usage.total());
            }
        }
    }
    for line in &summary.shapes {
        summary.replayed_calls += line.calls;
        summary.recorded_us += line.calls as f64 * line.recorded_us;
        summary.best_us += line.calls as f64 * line.best_us;
    }
    for ((op, reason), spent) in not_run {
        summary.not_run.push(NotRun {
            op,
            reason,
            calls: spent.calls,
            time_ns: spent.time_ns,
        });
    }
    summary
        .shapes
        .sort_by(|a, b| b.saving_us().total_cmp(&a.saving_us()));
    summary.not_run.sort_by_key(|entry| Reverse(entry.calls));
    summary
}

/// One for each recorded kernel. `None` if no kernel is ranked.
fn lines(task: &Task, usage: &Usage, fastest_first: &[CaseResult]) -> Option<Vec<Line>> {
    let ranked = Vec::from_iter(
        fastest_first
            .iter()
            .filter_map(|it| Some((it, it.median_us()?))),
    );
    let best = ranked.first()?;
    let baseline = ranked.iter().find(|(it, _)| it.is_baseline).unwrap_or(best);
    let lines = usage.kernels.iter().map(|(recorded, spent)| {
        let own = ranked.iter().find(|(it, _)| it.kernel == *recorded);
        Line {
            op: task.op.name(),
            dtype: task.problem.dtype.name(),
            shape: task.problem.shape.clone(),
            is_bound: usage.is_bound,
            calls: spent.calls,
            recorded: recorded.clone(),
            stand_in: own.is_none().then(|| baseline.0.kernel.clone()),
            recorded_us: own.unwrap_or(baseline).1,
            best: best.0.kernel.clone(),
            best_us: best.1,
        }
    });
    Some(lines.collect())
}

impl Summary {
    fn of_capture(&self, format: Format) -> String {
        self.not_replayed(format) + &self.savings(format)
    }

    /// Where the profile is from other hardware, the kernels can still be weighed by its calls.
    fn of_profile(&self, account: &Account, format: Format) -> String {
        let calls = match account.has_results() {
            true => paragraph(&self.coverage(), format),
            false => self.savings(format),
        };
        lost_time::tables(account, format) + &calls + &lost_time::conclusion(account, format)
    }

    fn share_of_calls(&self, calls: u64) -> String {
        share(calls as f64, self.captured_calls as f64)
    }

    fn coverage(&self) -> String {
        format!(
            "Replayed {} of {} calls ({}).",
            self.replayed_calls,
            self.captured_calls,
            self.share_of_calls(self.replayed_calls)
        )
    }

    fn not_replayed(&self, format: Format) -> String {
        if self.not_run.is_empty() {
            return String::new();
        }
        let mut table = Table::new(&["Op", "Calls", "Share of calls", "Reason"]);
        for entry in &self.not_run {
            table.push([
                entry.op.clone(),
                entry.calls.to_string(),
                self.share_of_calls(entry.calls),
                entry.reason.clone(),
            ]);
        }
        paragraph("Not replayed:", format) + &table.for_people(format)
    }

    fn savings(&self, format: Format) -> String {
        let mut text = String::new();
        let table = self.faster_kernels();
        if !table.is_empty() {
            text += &paragraph("Shapes on which another kernel is faster:", format);
            text += &table.for_people(format);
        }
        for caveat in self.caveats() {
            text += &paragraph(&caveat, format);
        }

        let mut total = self.coverage();
        if self.replayed_calls > 0 {
            let saving_us = self.recorded_us - self.best_us;
            total += &format!(
                " Recorded kernels: {:.1} us. Best available: {:.1} us. Saving: {saving_us:.1} us ({}).",
                self.recorded_us,
                self.best_us,
                share(saving_us, self.recorded_us)
            );
        }
        text + &paragraph(&total, format)
    }

    fn faster_kernels(&self) -> Table {
        let mut table = Table::new(&[
            "Op",
            "Dtype",
            "Shape",
            "Calls",
            "Recorded",
            "p50 (us)",
            "Best",
            "p50 (us)",
            "Saves (us)",
        ]);
        for line in self.shapes.iter().filter(|line| line.saving_us() > 0.0) {
            let bound = if line.is_bound { " (bound)" } else { "" };
            let recorded = match &line.stand_in {
                Some(stand_in) => format!("{stand_in} for {}", line.recorded),
                None => line.recorded.clone(),
            };
            table.push([
                line.op.clone(),
                line.dtype.into(),
                format!("{}{bound}", line.shape),
                line.calls.to_string(),
                recorded,
                figure(Some(line.recorded_us), 2),
                line.best.clone(),
                figure(Some(line.best_us), 2),
                figure(Some(line.saving_us()), 2),
            ]);
        }
        table.with_names(&[4])
    }

    fn caveats(&self) -> Vec<String> {
        let mut caveats = Vec::new();
        let mut stood_for = BTreeMap::<&str, BTreeSet<&str>>::new();
        for line in &self.shapes {
            if let Some(stand_in) = &line.stand_in {
                stood_for
                    .entry(stand_in)
                    .or_default()
                    .insert(&line.recorded);
            }
        }
        for (stand_in, recorded) in stood_for {
            let first = brief(recorded.first().unwrap_or(&""));
            let others = match recorded.len() - 1 {
                0 => String::new(),
                others => format!(" and {}", counted(others as u64, "other kernel")),
            };
            caveats.push(format!(
                "The baseline {stand_in} stands in for {first:?}{others} where the recorded kernel is not ours, or could not be ranked."
            ));
        }
        let bounded = Vec::from_iter(self.shapes.iter().filter(|line| line.is_bound));
        if let Some(first) = bounded.first() {
            caveats.push(format!(
                "The capture gives only a maximum length for {} shape(s), such as {} {}: their times are an upper bound.",
                bounded.len(),
                first.op,
                first.shape
            ));
        }
        caveats
    }
}
