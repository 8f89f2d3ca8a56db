//! `merge`: joining the files of several ranks or shards.

mod event;
mod placement;
mod source;
mod traces;
mod trees;

use std::path::{Path, PathBuf};

use tokenspeed_kernel::selection::TuningTable;

use crate::{
    App, Result,
    files::{self, Input, Kind, export, save::Save},
};

#[derive(clap::Args)]
struct Flags {
    /// Saves, exports, tuning tables, profile trees or Chrome traces. A cycle trace goes under its launches in the other traces
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The file to write: a trace (with gzip if it ends in .gz), a tree, a tuning table, an export if all inputs are exports, or else a save
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
}

/// Adds the command `merge`.
pub fn merge(app: &mut App) {
    app.add_command(
        "merge",
        "Join results, tuning tables, trees, or per-rank traces on one time axis",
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
    let first = kinds[0];
    let fits = |kind: Kind| match kind {
        Kind::Trace | Kind::Tuning => kind == first,
        Kind::Tree | Kind::MsgpackTree => matches!(first, Kind::Tree | Kind::MsgpackTree),
        _ => kind.holds_results() && first.holds_results(),
    };
    if let Some((input, kind)) = inputs.iter().zip(&kinds).find(|(_, kind)| !fits(**kind)) {
        return Err(input.error(format_args!(
            "this is {}; merge takes either results, tuning tables or traces, or else trees",
            kind.name()
        )));
    }
    match first {
        Kind::Trace => return traces::merge(&inputs, &output),
        Kind::Tree | Kind::MsgpackTree => return trees::merge(&inputs, &output),
        Kind::Tuning => return merge_tables(&inputs, &output),
        _ => {}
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
        let table = input.read_by_path(|path| TuningTable::read(path))?;
        all.extend(table.entries().iter().cloned());
    }
    Ok(all.write(output)?)
}
