//! Showing results, and ending with the status that they deserve.

use std::fmt::Write;

use tokenspeed_kernel::DeviceInfo;

use super::{Results, VERIFY, shard::Shard};
use crate::{
    App, Bound, CaseResult, Error, Outcome, Result, Stage, World,
    files::{self, save::Save},
    table::{Format, Table, escape_markdown, figure},
    terminal,
};

#[derive(clap::Args)]
#[group(id = "format-choice")]
pub(super) struct FormatFlag {
    /// The format of standard output
    #[arg(long, value_enum, default_value = "text")]
    pub format: Format,
}

#[derive(clap::Args)]
#[group(id = "verify-output")]
struct VerifyFlags {
    /// Also list skipped cases, and how much of its tolerance each kernel uses
    #[arg(long)]
    verbose: bool,
}

/// Gathers [`Results`], and prints them: text and Markdown as they come, JSON and CSV at the end.
pub fn tables(app: &mut App) {
    app.add_flags::<FormatFlag>().add_flags_to::<VerifyFlags>(VERIFY);
    app.add_system(Stage::Startup, |world: &mut World| {
        world.insert(Results::default());
        Ok(())
    });
    app.add_system(Stage::Report, report_task).add_system(Stage::Finish, |world: &mut World| {
        match world.flags::<FormatFlag>()?.format {
            Format::Json if world.command() != super::REPLAY => files::print_json(&Save::of(Results::of(world)?)),
            Format::Csv => terminal::print_exactly(&flat_table(Results::of(world)?).csv()),
            _ => Ok(()),
        }
    });
}

/// Fails the run if a kernel was wrong or failed, or if none could run.
pub fn exit_status(app: &mut App) {
    app.add_system(Stage::Finish, |world: &mut World| {
        let results = Results::of(world)?;
        let count = |outcome| results.iter().filter(|result| result.outcome == outcome).count();
        let (wrong, failed, ran) =
            (count(Outcome::Wrong), count(Outcome::Error), results.len() - count(Outcome::Skipped));
        let may_be_empty = world.command() == super::REPLAY
            || world.get::<Shard>().is_ok_and(|shard| shard.is_idle)
            || world.is_interrupted();
        let named = world.flags::<super::plan::Flags>().ok().and_then(|flags| flags.kernel_name);
        let named_ran =
            |name: &String| results.iter().any(|result| result.kernel == *name && result.outcome != Outcome::Skipped);
        match results
            .iter()
            .filter(|result| named.as_ref().is_none_or(|name| result.kernel == *name))
            .find_map(|result| result.reason.as_ref())
        {
            _ if wrong + failed > 0 => {
                Err(Error::failure(format!("of {ran} cases, {wrong} gave a wrong result and {failed} failed to run")))
            }
            _ if may_be_empty || (ran > 0 && named.iter().all(named_ran)) => Ok(()),
            reason => Err(Error::failure(format!(
                "nothing matches: every case was skipped{}",
                reason.map(|reason| format!(" ({reason})")).unwrap_or_default()
            ))),
        }
    });
}

fn report_task(world: &mut World) -> Result<()> {
    let (device, format) = (world.get::<DeviceInfo>()?.clone(), world.flags::<FormatFlag>()?.format);
    let results = CaseResult::of_task(world.task()?, &device);
    let earlier = Results::of(world)?;
    let text = match format {
        Format::Text if world.command() == VERIFY => {
            verify_lines(&results, earlier, &device, world.flags::<VerifyFlags>()?.verbose)
        }
        Format::Text | Format::Markdown => section(&results, earlier, &device, format),
        Format::Json | Format::Csv => {
            notes(&results, &device)
                .iter()
                .filter(|note| !note.starts_with("skipped"))
                .for_each(|note| terminal::remark("note", note));
            String::new()
        }
    };
    world.get_mut::<Results>()?.0.extend(results);
    terminal::print_exactly(&text)
}

/// The heading of an op if it is new, then the shape's table and its notes.
fn section(results: &[CaseResult], earlier: &[CaseResult], device: &DeviceInfo, format: Format) -> String {
    let Some(first) = results.first() else { return String::new() };
    let is_markdown = format == Format::Markdown;
    let line = |marker: &str, text: &str| {
        if is_markdown { format!("{marker}{}\n", escape_markdown(text)) } else { terminal::plain(text) + "\n" }
    };
    let mut text = String::new();
    if earlier.last().is_none_or(|last| (last.op(), &last.dtype) != (first.op(), &first.dtype)) {
        text += if earlier.is_empty() { "" } else { "\n" };
        text +=
            &line("## ", &format!("Op: {} ({}) | Platform: {}", first.op(), first.dtype, first.environment.platform));
        text += &line("\n", &conditions(first));
    }
    text += &format!("\n{}{}", line("### ", &format!("Shape: {}", first.shape)), if is_markdown { "\n" } else { "" });
    let table = shape_table(results);
    if !table.is_empty() {
        text += &(table.for_people(format) + if is_markdown { "\n" } else { "" });
    }
    notes(results, device).iter().for_each(|note| text += &line("- ", note));
    text
}

pub(super) fn conditions(result: &CaseResult) -> String {
    let mut text = format!("Device: {}", result.environment.device.as_deref().unwrap_or(&result.environment.platform));
    if let Some(driver) = &result.environment.driver {
        let _ = write!(text, ", driver {driver}");
    }
    if let Some(timing) = &result.timing {
        let _ = write!(text, " | Timer: {}, {} cache", timing.timer, timing.cache);
    }
    if let Some(roofline) = result.roofline {
        let decimals = if roofline.peak_tflops < 10.0 { 2 } else { 0 };
        let _ = write!(text, " | Ceilings: {:.decimals$} TFLOPs, {:.0} GB/s", roofline.peak_tflops, roofline.peak_gb_s);
    }
    text
}

const FIGURES: [&str; 8] = ["p50 (us)", "p90 (us)", "p99 (us)", "TFLOPs", "GB/s", "vs baseline", "Of limit", "Verdict"];

fn bound_name(bound: Bound) -> &'static str {
    if bound == Bound::Memory { "memory" } else { "arithmetic" }
}

/// The three percentiles, TFLOPs and GB/s.
fn speeds(result: &CaseResult) -> [Option<f64>; 5] {
    let latency = result.ranked_latency();
    [latency.map(|it| it.p50), latency.map(|it| it.p90), latency.map(|it| it.p99), result.tflops(), result.gb_per_s()]
}

fn speedup(result: &CaseResult, rivals: &[CaseResult]) -> Option<f64> {
    Some(rivals.iter().find(|rival| rival.is_baseline)?.median_us()? / result.median_us()?)
}

/// The rivals on one problem.
pub(super) fn shape_table(results: &[CaseResult]) -> Table {
    let mut table = Table::new(&[&["Kernel"][..], &FIGURES].concat());
    for result in results.iter().filter(|result| result.outcome != Outcome::Skipped) {
        let figures = speeds(result);
        let ratio = speedup(result, results).map_or("-".into(), |ratio| format!("{ratio:.2}x"));
        let limit = result
            .share_of_limit()
            .map_or("-".into(), |(share, bound)| format!("{:>3.0}% {}", 100.0 * share, bound_name(bound)));
        let verdict =
            format!("{}{}", result.outcome.label(), if result.is_above_limit() { ", above limit" } else { "" });
        let name =
            format!("{}{}", result.kernel, if result.is_baseline && results.len() > 1 { " (baseline)" } else { "" });
        table.push([name].into_iter().chain(figures.map(|value| figure(value, 2))).chain([ratio, limit, verdict]));
    }
    table
}

/// Whether two results are of rivals on one problem.
pub(super) fn share_problem(a: &CaseResult, b: &CaseResult) -> bool {
    (&a.family, &a.mode, &a.dtype, &a.shape, &a.environment.device)
        == (&b.family, &b.mode, &b.dtype, &b.shape, &b.environment.device)
}

/// One row per case, with unrounded figures.
fn flat_table(results: &[CaseResult]) -> Table {
    let mut table = Table::new(&[
        "op",
        "dtype",
        "shape",
        "kernel",
        "solution",
        "outcome",
        "p50_us",
        "p90_us",
        "p99_us",
        "tflops",
        "gb_s",
        "vs_baseline",
        "share_of_limit",
        "bound",
        "timer",
        "cache",
        "device",
        "reason",
    ]);
    for rivals in results.chunk_by(share_problem) {
        for result in rivals {
            let (limit, timing) = (result.share_of_limit(), result.timing.as_ref());
            let names = [
                result.op(),
                result.short_dtype().into(),
                result.shape.to_string(),
                result.kernel.clone(),
                result.solution.clone(),
                result.outcome.label().into(),
            ];
            let figures = speeds(result).into_iter().chain([speedup(result, rivals), limit.map(|it| it.0)]);
            let rest = [
                limit.map(|it| bound_name(it.1).into()),
                timing.map(|it| it.timer.to_string()),
                timing.map(|it| it.cache.to_string()),
                result.environment.device.clone(),
                result.reason.clone(),
            ];
            table.push(
                names
                    .into_iter()
                    .chain(figures.map(|value| value.map(|value| value.to_string()).unwrap_or_default()))
                    .chain(rest.map(Option::unwrap_or_default)),
            );
        }
    }
    table
}

fn notes(results: &[CaseResult], device: &DeviceInfo) -> Vec<String> {
    let mut notes = Vec::new();
    for result in results {
        let name = &result.kernel;
        notes.extend(result.reason.iter().map(|reason| format!("{} {name}: {reason}", result.outcome.label())));
        if let Some(verdict) = result.verdict.as_ref().filter(|verdict| !verdict.passed()) {
            notes.push(format!("FAIL {name}, on {}:", verdict.check));
            notes.extend(failure_details(result, device));
        }
        if let Some(timing) = result.timing.as_ref().filter(|_| result.median_us().is_some()) {
            notes.extend(timing.notes.iter().map(|note| format!("{name}: {note}")));
            let throttled = timing.clocks.iter().filter(|clocks| !clocks.throttling.is_empty());
            notes.extend(throttled.map(|clocks| {
                format!(
                    "{name}: the card throttled, to {} MHz: {}",
                    clocks.lowest_sm_mhz,
                    Vec::from_iter(clocks.throttling.iter().cloned()).join(", ")
                )
            }));
        }
        if result.is_above_limit() {
            notes.push(format!(
                "{name}: faster than the hardware allows on a cold cache; it skips work, or the op's cost is wrong"
            ));
        }
    }
    notes
}

fn failure_details(result: &CaseResult, device: &DeviceInfo) -> Vec<String> {
    let Some(verdict) = result.verdict.as_ref().filter(|verdict| !verdict.passed()) else { return Vec::new() };
    let (kernel, config) =
        result.kernel.split_once('@').map_or((result.kernel.as_str(), ""), |(kernel, _)| (kernel, " --configs"));
    // A kernel that goes wrong only after many calls needs the timed run to show it.
    let command = if result.timing.is_some() && verdict.check.contains("later") { "" } else { " verify" };
    let program = std::env::args_os().next().unwrap_or_default();
    let (shape, seed) = (result.shape.to_string().replace(' ', ""), verdict.seed);
    let rerun = format!(
        "{}{command} {kernel}{config} --device {} --dtype {} --shapes {shape} --seed {seed}",
        program.display(),
        device.id,
        result.short_dtype()
    );
    verdict
        .findings()
        .into_iter()
        .chain([format!("seed {seed}; reproduce with: {rerun}")])
        .map(|line| format!("  {line}"))
        .collect()
}

/// Python tokenspeed's numerics lines. A case's number counts the shapes that its kernel has had.
fn verify_lines(results: &[CaseResult], earlier: &[CaseResult], device: &DeviceInfo, verbose: bool) -> String {
    let mut lines = Vec::new();
    for result in results {
        let number =
            earlier.iter().filter(|other| (&other.kernel, &other.dtype) == (&result.kernel, &result.dtype)).count();
        let case = format!("{}:{}:{}[{number}] {}", result.op(), result.dtype, result.kernel, result.shape);
        match (&result.reason, &result.verdict) {
            (Some(_), _) if result.outcome == Outcome::Skipped && !verbose => {}
            (Some(reason), _) => lines.push(format!(
                "[{}] {case}: {reason}",
                if result.outcome == Outcome::Skipped { "SKIP" } else { "ERROR" }
            )),
            (None, Some(verdict)) => {
                lines.push(format!("[{}] {case}", result.outcome.label()));
                let [max, relative, mean] =
                    [verdict.max_abs_diff, verdict.max_rel_diff, verdict.mean_abs_diff].map(scientific);
                let (wrong, total) = (verdict.mismatches, verdict.elements);
                let share = 100.0 * wrong as f64 / total.max(1) as f64;
                let used =
                    if verbose { format!(" tolerance_used={:.3}", verdict.tolerance_used) } else { String::new() };
                lines.push(format!("  max_abs_diff={max} max_rel_diff={relative} mean_abs_diff={mean} mismatches={wrong}/{total} ({share:.4}%){used}"));
                lines.extend((!verdict.passed()).then(|| format!("  on {}:", verdict.check)));
                lines.extend(failure_details(result, device));
            }
            (None, None) => {}
        }
    }
    lines.iter().map(|line| terminal::plain(line) + "\n").collect()
}

/// As C's `%.6e`.
fn scientific(value: f64) -> String {
    let text = format!("{value:.6e}");
    text.split_once('e')
        .and_then(|(digits, exponent)| Some(format!("{digits}e{:+03}", exponent.parse::<i32>().ok()?)))
        .unwrap_or(text)
}
