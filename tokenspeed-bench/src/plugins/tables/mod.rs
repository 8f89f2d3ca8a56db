//! Showing results.

mod notes;
mod rows;
mod verify_lines;

use std::fmt::Write;

use notes::notes;
use rows::flat_table;
pub(super) use rows::shape_table;
use tokenspeed_kernel::DeviceInfo;
use verify_lines::verify_lines;

use super::{REPLAY, Results, VERIFY, replay, results};
use crate::{
    App, CaseResult, Outcome, Result, Stage, Task, World,
    app::ReservedStdout,
    ecs::{Commands, Res, Single},
    files::{self, save::Save},
    table::{Format, escape_markdown},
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

/// Prints the [`Results`]: text and Markdown as they come, JSON and CSV at the end.
pub fn tables(app: &mut App) {
    app.add_plugins(results)
        .add_flags::<FormatFlag>()
        .add_flags_to::<VerifyFlags>(VERIFY)
        .add_systems(Stage::Startup, reserve_stdout)
        .add_systems(Stage::Report, print_task)
        .add_systems(Stage::Finish, print_document);
}

fn reserve_stdout(flag: Res<FormatFlag>, mut commands: Commands) {
    if matches!(flag.format, Format::Json | Format::Csv) {
        commands.insert_resource(ReservedStdout);
    }
}

fn print_task(
    flag: Res<FormatFlag>,
    verify: Option<Res<VerifyFlags>>,
    device: Res<DeviceInfo>,
    task: Single<&Task>,
    all: Res<Results>,
) -> Result<()> {
    let first_of_task = all.0.len().saturating_sub(task.cases.len());
    let (earlier, results) = all.0.split_at(first_of_task);
    let text = match (flag.format, verify) {
        (Format::Text, Some(verify)) => verify_lines(results, earlier, &device, verify.verbose),
        (Format::Text | Format::Markdown, _) => section(results, earlier, &device, flag.format),
        (Format::Json | Format::Csv, _) => {
            let attempted = results
                .iter()
                .filter(|result| result.outcome != Outcome::Skipped);
            for note in notes(attempted, &device) {
                terminal::remark("note", note);
            }
            return Ok(());
        }
    };
    terminal::print_exactly(&text)
}

fn print_document(world: &mut World, flag: Res<FormatFlag>, results: Res<Results>) -> Result<()> {
    match flag.format {
        // Replay prints the parts of the profile's time instead.
        Format::Csv if replay::is_of_profile(world) => Ok(()),
        // Replay prints the document, with its summary in it.
        Format::Json if world.command() != REPLAY => files::print_json(&Save::of(&results.0)),
        Format::Csv => terminal::print_exactly(&flat_table(&results.0).csv()),
        _ => Ok(()),
    }
}

/// The heading of an op if it is new, then the shape's table and its notes.
fn section(
    results: &[CaseResult],
    earlier: &[CaseResult],
    device: &DeviceInfo,
    format: Format,
) -> String {
    let Some(first) = results.first() else {
        return String::new();
    };
    let is_markdown = format == Format::Markdown;
    let line = |marker: &str, text: &str| {
        if is_markdown {
            format!("{marker}{}\n", escape_markdown(text))
        } else {
            terminal::plain(text) + "\n"
        }
    };
    let mut text = String::new();
    if earlier
        .last()
        .is_none_or(|last| (last.op(), &last.dtype) != (first.op(), &first.dtype))
    {
        text += if earlier.is_empty() { "" } else { "\n" };
        text += &line(
            "## ",
            &format!(
                "Op: {} ({}) | Platform: {}",
                first.op(),
                first.dtype,
                first.environment.platform
            ),
        );
        text += &line("\n", &conditions(first));
    }
    text += &format!(
        "\n{}{}",
        line("### ", &format!("Shape: {}", first.shape)),
        if is_markdown { "\n" } else { "" }
    );
    let table = shape_table(results);
    if !table.is_empty() {
        text += &(table.for_people(format) + if is_markdown { "\n" } else { "" });
    }
    notes(results, device)
        .iter()
        .for_each(|note| text += &line("- ", note));
    text
}

pub(super) fn conditions(result: &CaseResult) -> String {
    let mut text = format!(
        "Device: {}",
        result
            .environment
            .device
            .as_deref()
            .unwrap_or(&result.environment.platform)
    );
    if let Some(driver) = &result.environment.driver {
        let _ = write!(text, ", driver {driver}");
    }
    if let Some(timing) = &result.timing {
        let _ = write!(text, " | Timer: {}, {} cache", timing.timer, timing.cache);
    }
    if let Some(roofline) = result.roofline {
        text += " | Ceilings: ";
        if let Some(tflops) = roofline.known_peak_tflops() {
            let decimals = if tflops < 10.0 { 2 } else { 0 };
            let _ = write!(text, "{tflops:.decimals$} TFLOPs, ");
        }
        let _ = write!(text, "{:.0} GB/s", roofline.peak_gb_s);
    }
    text
}
