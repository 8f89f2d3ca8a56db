//! `record`: profiling a program that knows nothing of us.

mod folder;
mod program;

use std::{
    ffi::OsString,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::OnceLock,
    time::{Duration, Instant, SystemTime},
};

use folder::Folder;
use program::{End, Program};
use tokenspeed_kernel::__private::record::RecordRequest;

use super::summary;
use crate::{
    App, Error, Result,
    files::profile::{Clock, Profile},
    flag_values::{positive, seconds, seconds_or_zero},
    table::Format,
    terminal,
    words::counted,
};

/// How long other processes may take to write their files, after the program or the duration has ended.
const PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(50);

/// Puts what each process must load into an empty folder, and returns the variables that make it do so.
pub type InstallRecorder = fn(&Path) -> Result<Vec<(&'static str, OsString)>>;

static INSTALL_RECORDER: OnceLock<InstallRecorder> = OnceLock::new();

#[derive(clap::Args)]
struct Flags {
    /// The folder for the profiles, one for each process
    #[arg(short, long, value_name = "DIR", default_value = "recording")]
    output: PathBuf,
    /// Leave out the first seconds, such as a server's start-up
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = seconds_or_zero)]
    delay: Duration,
    /// Stop recording after this many more seconds. The program runs on
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    duration: Option<Duration>,
    /// Rows per table of the summary
    #[arg(long, value_name = "N", default_value = "10", value_parser = positive)]
    top: usize,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// Adds the command `record`. It works in the Python package, which has a library that other programs can load.
pub fn record(app: &mut App) {
    app.add_command(
        "record",
        "Profile an unchanged CUDA or PyTorch program and its children",
        run,
    );
}

/// Makes `record` work.
pub fn provide_recorder(install: InstallRecorder) {
    INSTALL_RECORDER.get_or_init(|| install);
}

/// Ends this process as the program ended.
fn run(flags: Flags) -> Result<()> {
    let install = INSTALL_RECORDER.get().ok_or_else(|| {
        Error::usage(
            "record needs the library of the Python package: run `pip install .` in the repository, \
             then use the tokenspeed-bench that pip installs",
        )
    })?;
    record_program(&flags, *install)?.repeat()
}

fn record_program(flags: &Flags, install: InstallRecorder) -> Result<End> {
    let folder = Folder::claim(&flags.output)?;
    let mut variables = install(folder.recorder_path())?;
    let request = request(flags, &folder)?;
    variables.extend(request.variables());

    let mut program = Program::start(&flags.command, variables);
    let is_due = || request.end.is_some_and(|end| end <= SystemTime::now());
    while program.end().is_none() && !is_due() {
        program.attend(POLL);
    }
    if let Some(end @ End::NotStarted(_)) = program.end() {
        return Ok(end);
    }

    let was_early = SystemTime::now() < request.begin;
    let waiting = Instant::now();
    while folder.has_writers() && waiting.elapsed() < PATIENCE {
        program.attend(POLL);
    }
    // The exit status stays the program's.
    if let Err(error) = summarize(&folder, flags, was_early) {
        terminal::remark("error", error);
    }

    if program.end().is_none() {
        terminal::remark("note", "the recording is over, and the program runs on");
    }
    loop {
        match program.end() {
            Some(end) => return Ok(end),
            None => program.attend(POLL),
        }
    }
}

fn request(flags: &Flags, folder: &Folder) -> Result<RecordRequest> {
    const YEAR: Duration = Duration::from_secs(365 * 86_400);
    if flags.delay.max(flags.duration.unwrap_or_default()) > YEAR {
        return Err(Error::usage("--delay and --duration take at most a year"));
    }
    let begin = SystemTime::now() + flags.delay;
    Ok(RecordRequest {
        folder: folder.path().into(),
        begin,
        end: flags.duration.map(|duration| begin + duration),
    })
}

/// It goes to stderr, because stdout is the program's.
fn summarize(folder: &Folder, flags: &Flags, was_early: bool) -> Result<()> {
    let files = folder.collect();
    if files.is_empty() {
        let cause = match was_early {
            true => "the program ended before --delay had passed",
            false => {
                "no process gave an NVIDIA GPU work or called a PyTorch operator, or another tool such as Nsight held CUPTI"
            }
        };
        terminal::remark("warning", format!("nothing was recorded: {cause}"));
        return Ok(());
    }

    let profile = Profile::of_files(&files)?;
    summary::warn_of_dropped_records(&profile);
    let tables = summary::tables(&profile, flags.top, Format::Text);
    let clock = match profile.clock {
        Clock::Host => "the CPU",
        _ => "the GPU",
    };
    let count = counted(files.len() as u64, "profile");
    let name = terminal::plain(&flags.output.to_string_lossy());
    let text = format!(
        "\n{tables}\n{name} has {count} of {clock}. For the time to be won: tokenspeed-bench replay {name}\n"
    );
    let _ = io::stderr().write_all(text.as_bytes());
    Ok(())
}
