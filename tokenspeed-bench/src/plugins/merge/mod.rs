//! `merge`: joining the files of several ranks or shards.

mod placement;
mod traces;

use std::path::PathBuf;

use crate::{
    App, Result,
    files::{self, Input, Kind, export, save::Save},
};

#[derive(clap::Args)]
struct Flags {
    /// Saves, exports or Chrome traces. A cycle trace goes under its launches in the other traces
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The file to write: a trace, an export if all inputs are exports, or else a save
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
}

/// Adds the command `merge`.
pub fn merge(app: &mut App) {
    app.add_command("merge", "Join results, or per-rank traces on one time axis", run);
}

fn run(Flags { files: paths, output }: Flags) -> Result<()> {
    files::check_output(&output, &paths)?;
    let inputs = paths.iter().map(|path| Input::open(path)).collect::<Result<Vec<_>>>()?;
    let kinds = inputs.iter().map(Kind::of).collect::<Result<Vec<_>>>()?;
    let fits = |kind: Kind| if kinds[0] == Kind::Trace { kind == Kind::Trace } else { kind.holds_results() };
    if let Some((input, kind)) = inputs.iter().zip(&kinds).find(|(_, kind)| !fits(**kind)) {
        return Err(input.error(format_args!("this is {}; merge takes either results or traces", kind.name())));
    }
    if kinds[0] == Kind::Trace {
        return traces::merge(&inputs, &output);
    }
    let results = inputs.iter().map(files::read_results).collect::<Result<Vec<_>>>()?.concat();
    if kinds.contains(&Kind::Save) {
        files::write_json(&output, &Save::of(&results))
    } else {
        files::write_json(&output, &export::of(&results))
    }
}
