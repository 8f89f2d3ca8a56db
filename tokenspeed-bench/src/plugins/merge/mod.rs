//! `merge`: joining the files of several ranks or shards.

mod placement;
mod traces;

use std::path::{Path, PathBuf};

use tokenspeed_kernel::selection::TuningTable;

use crate::{
    App, Error, Result,
    files::{self, Input, Kind, export, save::Save},
};

#[derive(clap::Args)]
struct Flags {
    /// Saves, exports, tuning tables or Chrome traces. A cycle trace goes under its launches in the other traces
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The file to write: a trace, a tuning table, an export if all inputs are exports, or else a save
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
}

/// Adds the command `merge`.
pub fn merge(app: &mut App) {
    app.add_command(
        "merge",
        "Join results, tuning tables, or per-rank traces on one time axis",
        run,
    );
}

fn run(
    Flags {
        files: paths,
        output,
    }: Flags,
) -> Result<()> {
    files::check_output(&output, &paths)?;
    let inputs = paths
        .iter()
        .map(|path| Input::open(path))
        .collect::<Result<Vec<_>>>()?;
    let kinds = inputs.iter().map(Kind::of).collect::<Result<Vec<_>>>()?;
    let fits = |kind: Kind| {
        matches!(kind, Kind::Trace | Kind::Tuning) && kind == kinds[0]
            || kind.holds_results() && kinds[0].holds_results()
    };
    if let Some((input, kind)) = inputs.iter().zip(&kinds).find(|(_, kind)| !fits(**kind)) {
        return Err(input.error(format_args!(
            "this is {}; merge takes either results, tuning tables or traces",
            kind.name()
        )));
    }
    if kinds[0] == Kind::Trace {
        return traces::merge(&inputs, &output);
    }
    if kinds[0] == Kind::Tuning {
        return merge_tables(&inputs, &output);
    }
    let results = inputs
        .iter()
        .map(files::read_results)
        .collect::<Result<Vec<_>>>()?
        .concat();
    if kinds.contains(&Kind::Save) {
        files::write_json(&output, &Save::of(&results))
    } else {
        files::write_json(&output, &export::of(&results))
    }
}

/// Where two tables have the same problem, the later one's entry stays.
fn merge_tables(inputs: &[Input], output: &Path) -> Result<()> {
    let mut all = TuningTable::default();
    for input in inputs {
        all.extend(
            TuningTable::read(input.location())
                .map_err(Error::usage)?
                .entries()
                .iter()
                .cloned(),
        );
    }
    Ok(all.write(output)?)
}
