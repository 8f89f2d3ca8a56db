//! What the best kernels would save on a workload's calls.

use std::{collections::BTreeSet, fmt::Write};

use serde::Serialize;
use tokenspeed_kernel::{DeviceInfo, Shape};

use super::traffic::{Traffic, Usage};
use crate::{
    CaseResult, Result, Task,
    ecs::{Query, Res},
    files::{self, save::Save},
    plugins::{Results, tables::FormatFlag},
    table::{Format, Table, escape_markdown, figure},
    terminal,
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

fn summarize(traffic: &Traffic, device: &DeviceInfo, tasks: &Query<(&Task, &Usage)>) -> Summary {
    let mut summary = Summary {
        captured_calls: traffic.calls,
        ..Summary::default()
    };
    let mut not_run = traffic.unrunnable.clone();
    for (task, usage) in tasks {
        let results = CaseResult::of_task(task, device);
        let timed = |wanted: &dyn Fn(&CaseResult) -> bool| {
            results
                .iter()
                .filter(|result| wanted(result))
                .find_map(|result| Some((result.kernel.clone(), result.median_us()?)))
        };
        let (Some((best, best_us)), Some(baseline)) = (
            timed(&|_| true),
            timed(&|result| result.is_baseline).or(timed(&|_| true)),
        ) else {
            not_run
                .entry((task.op.name(), no_kernel(task)))
                .or_default()
                .add(usage.total());
            continue;
        };
        for (recorded, spent) in usage.kernels.clone() {
            let calls = spent.calls;
            let own = timed(&|result| result.kernel == recorded);
            let (stand_in, recorded_us) = own
                .map_or((Some(baseline.0.clone()), baseline.1), |(_, time)| {
                    (None, time)
                });
            let (op, dtype, shape) = (
                task.op.name(),
                task.problem.dtype.name(),
                task.problem.shape.clone(),
            );
            summary.replayed_calls += calls;
            summary.recorded_us += calls as f64 * recorded_us;
            summary.best_us += calls as f64 * best_us;
            summary.shapes.push(Line {
                op,
                dtype,
                shape,
                is_bound: usage.is_bound,
                calls,
                recorded,
                stand_in,
                recorded_us,
                best: best.clone(),
                best_us,
            });
        }
    }
    summary
        .shapes
        .sort_by(|a, b| b.saving_us().total_cmp(&a.saving_us()));
    summary.not_run = not_run
        .into_iter()
        .map(|((op, reason), spent)| NotRun {
            op,
            reason,
            calls: spent.calls,
        })
        .collect();
    summary
        .not_run
        .sort_by_key(|entry| std::cmp::Reverse(entry.calls));
    summary
}

pub fn print(
    traffic: Res<Traffic>,
    device: Res<DeviceInfo>,
    results: Res<Results>,
    flag: Option<Res<FormatFlag>>,
    tasks: Query<(&Task, &Usage)>,
) -> Result<()> {
    let summary = summarize(&traffic, &device, &tasks);
    match flag.map_or(Format::Text, |flag| flag.format) {
        Format::Json => {
            let mut document = serde_json::json!(Save::of(&results.0));
            document["replay"] = serde_json::json!(summary);
            files::print_json(&document)
        }
        Format::Csv => {
            terminal::remark("replay", summary.text(Format::Text).trim());
            Ok(())
        }
        format => terminal::print_exactly(&summary.text(format)),
    }
}

impl Summary {
    fn share(&self, calls: u64) -> String {
        format!("{:.1}%", 100.0 * calls as f64 / self.captured_calls as f64)
    }

    fn text(&self, format: Format) -> String {
        let mut text = String::new();
        let paragraph = |words: String| {
            format!(
                "\n{}\n",
                if format == Format::Markdown {
                    escape_markdown(&words) + "\n"
                } else {
                    terminal::plain(&words)
                }
            )
        };
        if !self.not_run.is_empty() {
            let mut table = Table::new(&["Op", "Calls", "Share of calls", "Reason"]);
            self.not_run.iter().for_each(|entry| {
                table.push([
                    entry.op.clone(),
                    entry.calls.to_string(),
                    self.share(entry.calls),
                    entry.reason.clone(),
                ])
            });
            text += &(paragraph("Not replayed:".into()) + &table.for_people(format));
        }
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
            let shape = format!(
                "{}{}",
                line.shape,
                if line.is_bound { " (bound)" } else { "" }
            );
            let recorded = line
                .stand_in
                .as_ref()
                .map_or(line.recorded.clone(), |stand_in| {
                    format!("{stand_in} for {}", line.recorded)
                });
            let [recorded_us, best_us, saving] = [line.recorded_us, line.best_us, line.saving_us()]
                .map(|time| figure(Some(time), 2));
            table.push([
                line.op.clone(),
                line.dtype.into(),
                shape,
                line.calls.to_string(),
                recorded,
                recorded_us,
                line.best.clone(),
                best_us,
                saving,
            ]);
        }
        if !table.is_empty() {
            text += &(paragraph("Shapes on which another kernel is faster:".into())
                + &table.for_people(format));
        }
        let stand_ins: BTreeSet<_> = self
            .shapes
            .iter()
            .filter_map(|line| Some((line.stand_in.as_ref()?, &line.recorded)))
            .collect();
        for (stand_in, recorded) in stand_ins {
            text += &paragraph(format!(
                "The baseline {stand_in} stands in for {recorded:?} where that kernel is not ours, or could not be ranked."
            ));
        }
        let bounded: Vec<_> = self
            .shapes
            .iter()
            .filter(|line| line.is_bound)
            .map(|line| format!("{} {}", line.op, line.shape))
            .collect();
        if let Some(first) = bounded.first() {
            text += &paragraph(format!(
                "The capture gives only a maximum length for {} shape(s), such as {first}: their times are an upper bound.",
                bounded.len()
            ));
        }
        let mut total = format!(
            "Replayed {} of {} calls ({}).",
            self.replayed_calls,
            self.captured_calls,
            self.share(self.replayed_calls)
        );
        if self.replayed_calls > 0 {
            let saving = self.recorded_us - self.best_us;
            let (recorded, best, share) = (
                self.recorded_us,
                self.best_us,
                100.0 * saving / self.recorded_us,
            );
            let _ = write!(
                total,
                " Recorded kernels: {recorded:.1} us. Best available: {best:.1} us. Saving: {saving:.1} us ({share:.1}%)."
            );
        }
        text + &paragraph(total)
    }
}
