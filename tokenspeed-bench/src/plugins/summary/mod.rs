//! `summary`: where a profile's time went.

mod cycles;
mod kernels;
mod scopes;

use std::path::PathBuf;

pub(super) use cycles::task_table;
use kernels::Ranking;

use super::tables::FormatFlag;
use crate::{
    App, Result,
    files::{self, Input, cycles::Cycles, profile::Profile},
    flag_values::positive,
    table::Format,
    terminal,
};

#[derive(clap::Args)]
struct Flags {
    /// Trees, traces, cycle traces, or the folder of `record`. Several, such as parts or ranks, are added up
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

fn run(flags: Flags) -> Result<()> {
    let top = flags.top;
    let format = flags.output.format;
    let mut profile = Profile::default();
    let mut inside = None::<Cycles>;
    let paths = files::with_recordings_opened(flags.profiles);
    for (index, path) in paths.iter().enumerate() {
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

    warn_of_dropped_records(&profile);
    let ranking = || Ranking::of(&profile, top);
    match format {
        Format::Json => {
            let mut document = ranking().json();
            let scopes = scopes::json(&profile.scopes, top, profile.idle_ns.is_some());
            document["scopes"] = scopes.into();
            files::print_json(&document)
        }
        Format::Csv => terminal::print_exactly(&ranking().by_shape().csv()),
        Format::Text | Format::Markdown => terminal::print_exactly(&tables(&profile, top, format)),
    }
}

pub(super) fn warn_of_dropped_records(profile: &Profile) {
    let dropped = profile.dropped_records;
    if dropped > 0 {
        let warning = format!("the profile lacks {dropped} records that its backend dropped");
        terminal::remark("warning", warning);
    }
}

/// The summary as text or Markdown.
pub(super) fn tables(profile: &Profile, top: usize, format: Format) -> String {
    Ranking::of(profile, top).text(format) + &scopes::text(&profile.scopes, top, format)
}
