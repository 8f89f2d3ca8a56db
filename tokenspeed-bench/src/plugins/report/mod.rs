//! `report`: one page that needs no network and runs no script.

mod bars;
mod changes;
mod chart;
mod figures;
mod flame;
mod html;
mod lanes;
mod losses;
mod ops;
mod profiles;
mod runs;
mod scaling;

use std::path::{Path, PathBuf};

use html::{Html, Section};
use losses::Losses;
use runs::Run;

use crate::{
    App, Result,
    files::{self, Input, Kind, cycles::Cycles, profile::Profile},
};

#[derive(clap::Args)]
struct Flags {
    /// Saves, exports, profiles, folders of `record` and cycle traces, in any order
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The page to write
    #[arg(short, long, value_name = "OUT", default_value = "report.html")]
    output: PathBuf,
}

/// Adds the command `report`.
pub fn report(app: &mut App) {
    app.add_command(
        "report",
        "Say where a profile's time is lost, and draw it and saves on one offline HTML page",
        run,
    );
}

/// The files by kind, each with its name. Their order is not that of the command line.
#[derive(Default)]
struct Inputs {
    runs: Vec<Run>,
    profiles: Vec<(String, Profile)>,
    cycle_traces: Vec<(String, Cycles)>,
}

fn run(mut flags: Flags) -> Result<()> {
    flags.files = files::with_recordings_opened(flags.files);
    files::check_output(&flags.output, &flags.files)?;
    flags.files.sort();
    let page = page(&read(&flags.files)?)?;
    tokenspeed_kernel::output::write_whole(&flags.output, |out| out.write_all(page.as_bytes()))?;
    Ok(())
}

fn read(paths: &[PathBuf]) -> Result<Inputs> {
    let mut inputs = Inputs::default();
    for path in paths {
        let input = Input::open(path)?;
        let name = name_among(path, paths);
        if Kind::of(&input)?.holds_results() {
            let results = files::read_results(&input)?;
            inputs.runs.push(Run { name, results });
        } else if let Some(cycles) = Cycles::read(&input)? {
            inputs.cycle_traces.push((name, cycles));
        } else {
            let mut profile = Profile::default();
            profile.read(&input)?;
            inputs.profiles.push((name, profile));
        }
    }
    runs::sort_oldest_first(&mut inputs.runs);
    Ok(inputs)
}

/// The file's name, or its path where another file has that name too.
fn name_among(path: &Path, paths: &[PathBuf]) -> String {
    let is_namesake = |other: &PathBuf| other != path && other.file_name() == path.file_name();
    match path.file_name() {
        Some(name) if !paths.iter().any(is_namesake) => name.display().to_string(),
        _ => path.display().to_string(),
    }
}

fn page(inputs: &Inputs) -> Result<String> {
    let problems = runs::problems(&inputs.runs)?;
    let ops = ops::ops(&problems);
    let changes = changes::changes(&inputs.runs);
    let accounts = losses::accounts(&inputs.profiles, &inputs.runs)?;

    let mut conclusion = Html::from_iter(accounts.iter().map(Losses::conclusion));
    if !inputs.runs.is_empty() && !accounts.iter().any(Losses::has_results) {
        conclusion += ops::conclusion(&ops);
    }
    conclusion += ops::failures(&ops);

    let mut sections = Vec::new();
    for (name, profile) in &inputs.profiles {
        sections.push(profiles::section(name, profile));
    }
    sections.extend(accounts.iter().flat_map(Losses::sections));
    sections.extend(ops.iter().map(ops::Op::section));
    for change in &changes {
        conclusion += change.conclusion();
        sections.push(change.section());
    }
    for (name, cycles) in &inputs.cycle_traces {
        conclusion += lanes::conclusion(name, cycles);
        let title = format!("Cycle trace {name}");
        sections.push(Section::new(title, lanes::section(cycles)));
    }
    conclusion += what_is_missing(inputs, &accounts);
    Ok(html::page(conclusion, sections))
}

/// The commands that give what these files cannot.
fn what_is_missing(inputs: &Inputs, accounts: &[Losses<'_>]) -> Html {
    let mut html = Html::default();
    if accounts.is_empty() && !inputs.runs.is_empty() {
        html += Html::note("To see where a program loses its time, profile it and replay that:");
        let mut commands = Html::command_line("TOKENSPEED_KERNEL_PROFILE=1 ./my-program");
        commands += replay_commands("profile.hatchet");
        html += commands.inside("pre");
    }
    for account in accounts.iter().filter(|account| !account.has_results()) {
        html += Html::note(match account.has_problems() {
            true => {
                "To see what its kernels lose, time them alone on the hardware that it is from:"
            }
            false => {
                "To see what its kernels lose, time them alone. That takes a profile with shapes \
                 (in torch.profiler, record_shapes=True), and a bench that has their ops:"
            }
        });
        html += replay_commands(&account.names().join(" ")).inside("pre");
    }
    html
}

fn replay_commands(profiles: &str) -> Html {
    Html::from_iter([
        Html::command_line(&format!(
            "tokenspeed-bench replay {profiles} --save run.json"
        )),
        Html::command_line(&format!("tokenspeed-bench report {profiles} run.json")),
    ])
}
