//! `summary`: where a profile's time went.

mod cycles;
mod scopes;

use std::path::PathBuf;

pub(super) use cycles::task_table;
use serde_json::json;

use super::tables::FormatFlag;
use crate::{
    App, Result,
    files::{
        self, Input,
        cycles::Cycles,
        profile::{Profile, Usage},
    },
    flag_values::positive,
    table::{Format, Table, figure},
    terminal,
};

#[derive(clap::Args)]
struct Flags {
    /// Trees, traces or cycle traces. Several, such as parts or ranks, are added up
    #[arg(required = true, value_name = "PROFILE")]
    profiles: Vec<PathBuf>,
    /// Rows per table
    #[arg(long, value_name = "N", default_value = "20", value_parser = positive)]
    top: usize,
    #[command(flatten)]
    output: FormatFlag,
}

/// Adds the command `summary`.
pub fn summary(app: &mut App) {
    app.add_command(
        "summary",
        "Print a profile's top kernels, shapes and scopes by time",
        run,
    );
}

fn run(
    Flags {
        profiles,
        top,
        output: FormatFlag { format },
    }: Flags,
) -> Result<()> {
    let (mut profile, mut inside) = (Profile::default(), None::<Cycles>);
    for (index, path) in profiles.iter().enumerate() {
        let input = Input::open(path)?;
        match (Cycles::read(&input)?, &mut inside) {
            (None, None) => profile.read(&input)?,
            (Some(cycles), None) if index == 0 => inside = Some(cycles),
            (Some(cycles), Some(all)) => all.append(cycles),
            _ => return Err(input.error("cycle traces and other profiles cannot be added up")),
        }
    }
    if let Some(inside) = inside {
        return cycles::print(&inside, top, format);
    }
    if profile.dropped_records > 0 {
        terminal::remark(
            "warning",
            format_args!(
                "the profile lacks {} records that its backend dropped",
                profile.dropped_records
            ),
        );
    }
    let shapes = profile.usage.iter().map(|(key, entry)| (key, entry.usage));
    let mut shapes = Vec::from_iter(shapes);
    shapes.sort_by(|a, b| b.1.time_ns.total_cmp(&a.1.time_ns));
    let (kernels, total_ns) = (profile.by_kernel(), profile.total_ns());
    if format == Format::Json {
        let kernels = kernels
            .iter()
            .take(top)
            .map(|(kernel, usage)| json!({"kernel": kernel, "calls": usage.calls, "time_ns": usage.time_ns}));
        let shapes = shapes.iter().take(top).map(|((kernel, shape), usage)| json!({"kernel": kernel, "shape": shape, "calls": usage.calls, "time_ns": usage.time_ns}));
        return files::print_json(&json!({
            "total_ns": total_ns,
            "kernels": Vec::from_iter(kernels),
            "shapes": Vec::from_iter(shapes),
            "scopes": scopes::json(&profile.scopes, top, profile.idle_ns.is_some()),
        }));
    }

    let figures = |usage: Usage| {
        let mean_us = (usage.calls > 0).then(|| usage.time_ns / usage.calls as f64 / 1e3);
        let share = format!(
            "{:.1}%",
            100.0 * usage.time_ns / total_ns.max(f64::MIN_POSITIVE)
        );
        [
            usage.calls.to_string(),
            figure(Some(usage.time_ns / 1e6), 3),
            figure(mean_us, 2),
            share,
        ]
    };
    let mut by_kernel =
        Table::new(&["Kernel", "Calls", "Total (ms)", "Mean (us)", "Share"]).with_names(&[0]);
    kernels.iter().take(top).for_each(|&(kernel, usage)| {
        by_kernel.push([kernel.to_owned()].into_iter().chain(figures(usage)))
    });
    let mut by_shape = Table::new(&[
        "Kernel",
        "Shape",
        "Calls",
        "Total (ms)",
        "Mean (us)",
        "Share",
    ])
    .with_names(&[0]);
    shapes
        .iter()
        .take(top)
        .for_each(|((kernel, shape), usage)| {
            by_shape.push(
                [kernel.clone(), shape.clone()]
                    .into_iter()
                    .chain(figures(*usage)),
            )
        });
    let scopes = scopes::text(&profile.scopes, top, format);
    match format {
        Format::Csv => terminal::print_exactly(&by_shape.csv()),
        _ if kernels.is_empty() => {
            terminal::print_exactly(&format!("The profile holds no kernel calls.\n{scopes}"))
        }
        _ => terminal::print_exactly(&format!(
            "Top {} of {} kernels, {:.3} ms in all\n\n{}\nTop {} of {} shapes\n\n{}{scopes}",
            top.min(kernels.len()),
            kernels.len(),
            total_ns / 1e6,
            by_kernel.for_people(format),
            top.min(shapes.len()),
            shapes.len(),
            by_shape.for_people(format),
        )),
    }
}
