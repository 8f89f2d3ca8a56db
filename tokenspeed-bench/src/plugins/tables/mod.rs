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

use super::{Results, VERIFY};
use crate::{
    App, CaseResult, Outcome, Result, Stage, World,
    app::ReservedStdout,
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

/// Gathers [`Results`], and prints them: text and Markdown as they come, JSON and CSV at the end.
pub fn tables(app: &mut App) {
    app.add_flags::<FormatFlag>()
        .add_flags_to::<VerifyFlags>(VERIFY);
    app.add_system(Stage::Startup, |world: &mut World| {
        world.insert(Results::default());
        if matches!(
            world.flags::<FormatFlag>()?.format,
            Format::Json | Format::Csv
        ) {
            world.insert(ReservedStdout);
        }
        Ok(())
    });
    app.add_system(Stage::Report, report_task)
        .add_system(Stage::Finish, |world: &mut World| {
            match world.flags::<FormatFlag>()?.format {
                Format::Json if world.command() != super::REPLAY => {
                    files::print_json(&Save::of(Results::of(world)?))
                }
                Format::Csv => terminal::print_exactly(&flat_table(Results::of(world)?).csv()),
                _ => Ok(()),
            }
        });
}

fn report_task(world: &mut World) -> Result<()> {
    let (device, format) = (
        world.get::<DeviceInfo>()?.clone(),
        world.flags::<FormatFlag>()?.format,
    );
    let results = CaseResult::of_task(world.task()?, &device);
    let earlier = Results::of(world)?;
    let text = match format {
        Format::Text if world.command() == VERIFY => verify_lines(
            &results,
            earlier,
            &device,
            world.flags::<VerifyFlags>()?.verbose,
        ),
        Format::Text | Format::Markdown => section(&results, earlier, &device, format),
        Format::Json | Format::Csv => {
            let attempted = results
                .iter()
                .filter(|result| result.outcome != Outcome::Skipped);
            notes(attempted, &device)
                .iter()
                .for_each(|note| terminal::remark("note", note));
            String::new()
        }
    };
    world.get_mut::<Results>()?.0.extend(results);
    terminal::print_exactly(&text)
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
