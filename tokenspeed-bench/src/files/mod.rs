//! The files that the bench reads and writes.

pub mod capture;
pub mod cycles;
pub mod export;
mod input;
pub mod profile;
pub mod save;
pub mod shapes;
pub mod trace;
pub mod tree;

use std::path::{Path, PathBuf};

pub use input::Input;

use crate::{CaseResult, Error, Result};

/// What a file holds, told by its content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Save,
    Export,
    Capture,
    Tree,
    MsgpackTree,
    Trace,
    Tuning,
    /// `[]`: an export or a capture.
    EmptyList,
}

impl Kind {
    /// Each kind has keys that no other starts with. The earliest decides.
    const KEYS: [(&str, Kind); 16] = [
        ("\"tokenspeed-bench\"", Self::Save),
        ("\"tokenspeed-tuning\"", Self::Tuning),
        ("\"median_latency_us\"", Self::Export),
        ("\"op_family\"", Self::Export),
        ("\"timestamp_ns\"", Self::Capture),
        ("\"family\"", Self::Capture),
        ("tokenspeed partial capture", Self::Capture),
        ("\"children\"", Self::Tree),
        ("\"frame\"", Self::Tree),
        ("\"traceEvents\"", Self::Trace),
        ("\"ph\"", Self::Trace),
        ("\"schemaVersion\"", Self::Trace),
        ("\"deviceProperties\"", Self::Trace),
        ("\"baseTimeNanoseconds\"", Self::Trace),
        ("\"megaKernelCycleTrace\"", Self::Trace),
        ("\"results\"", Self::Save),
    ];

    pub fn of(input: &Input) -> Result<Self> {
        let head = input.head()?;
        if matches!(head[..], [0x91 | 0x92, 0x80..=0x8f, ..]) {
            return Ok(Self::MsgpackTree);
        }
        let head = String::from_utf8_lossy(&head);
        let found = Self::KEYS
            .iter()
            .filter_map(|&(key, kind)| Some((head.find(key)?, kind)))
            .min_by_key(|&(at, _)| at);
        match (found, head.split_whitespace().collect::<String>().as_str()) {
            (Some((_, kind)), _) => Ok(kind),
            (_, "[]") => Ok(Self::EmptyList),
            (_, "") => Err(input.error("the file is empty")),
            _ => Err(input.error(
                "this is not a save, an export, a shape capture, a profile or a tuning table",
            )),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Save => "a save",
            Self::Export => "an export",
            Self::Capture => "a shape capture",
            Self::Tree | Self::MsgpackTree => "a profile tree",
            Self::Trace => "a trace",
            Self::Tuning => "a tuning table",
            Self::EmptyList => "an empty list",
        }
    }

    /// The most that a pipe may deliver. Formats that are read as a stream are limited only by
    /// the temporary folder.
    fn max_pipe_mib(self) -> u64 {
        match self {
            Self::Capture | Self::Trace => 16 << 10,
            Self::Tuning => 256,
            _ => save::MAX_MIB,
        }
    }

    pub fn is_profile(self) -> bool {
        matches!(self, Self::Tree | Self::MsgpackTree | Self::Trace)
    }

    pub fn holds_results(self) -> bool {
        matches!(self, Self::Save | Self::Export | Self::EmptyList)
    }
}

/// The paths, with the profiles that `record` wrote in the place of their folder.
pub fn with_recordings_opened(paths: Vec<PathBuf>) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for path in paths {
        let profiles = recorded_in(&path);
        if profiles.is_empty() {
            files.push(path);
        } else {
            files.extend(profiles);
        }
    }
    files
}

/// The profiles that `record` has in a folder. A process that has not finished its file has a partial one.
pub fn recorded_in(folder: &Path) -> Vec<PathBuf> {
    named_in(folder, |name| {
        let finished = name.strip_suffix(".partial").unwrap_or(name);
        let is_replaced = finished != name && folder.join(finished).exists();
        let is_recorded = finished.starts_with("profile-") && finished.contains("-pid");
        is_recorded && finished.ends_with(".hatchet") && !is_replaced
    })
}

/// What a folder holds under the names that pass the test, in their order.
pub fn named_in(folder: &Path, test: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let entries = entries.filter(|entry| entry.file_name().to_str().is_some_and(&test));
    let mut paths = Vec::from_iter(entries.map(|entry| entry.path()));
    paths.sort();
    paths
}

/// Reads a save or an export.
pub fn read_results(input: &Input) -> Result<Vec<CaseResult>> {
    let results = match Kind::of(input)? {
        Kind::Save => save::read(input)?,
        Kind::Export | Kind::EmptyList => export::read(input)?,
        other => {
            return Err(input.error(format_args!(
                "this is {}, not a save or an export",
                other.name()
            )));
        }
    };
    let is_time = |time: &f64| time.is_finite() && *time > 0.0;
    let has_bad_time = |result: &&CaseResult| {
        let samples = result.timing.iter().flat_map(|timing| &timing.samples_us);
        !result
            .latency
            .iter()
            .flat_map(|latency| [&latency.p50, &latency.p90, &latency.min])
            .chain(samples)
            .all(is_time)
    };
    match results.iter().find(has_bad_time) {
        Some(bad) => Err(input.error(format_args!(
            "{} at {} has a time that is not a positive number",
            bad.kernel, bad.shape
        ))),
        None => Ok(results),
    }
}

/// Refuses an output before any work is done for it: one that cannot be written, or is also an input.
pub fn check_output(path: &Path, inputs: &[impl AsRef<Path>]) -> Result<()> {
    // This creates the output's folders, so that they can be resolved.
    let writable = tokenspeed_kernel::output::check_writable(path);
    check_distinct(path, inputs)?;
    writable.map_err(|error| Error::usage(format!("cannot write {error}")))
}

/// Refuses an output that is one of the `others` under any name.
pub fn check_distinct(path: &Path, others: &[impl AsRef<Path>]) -> Result<()> {
    let file = resolve_file(path);
    let is_same = |other: &Path| file.is_some() && resolve_file(other) == file;
    if others.iter().any(|other| is_same(other.as_ref())) {
        return Err(Error::in_file(
            path,
            "this would overwrite another file of the same command",
        ));
    }
    Ok(())
}

/// The path with no links or `..`, also of a file that does not exist yet. `None` for a pipe or a device.
fn resolve_file(path: &Path) -> Option<PathBuf> {
    if path.exists() {
        return path.canonicalize().ok().filter(|path| path.is_file());
    }
    let path = std::path::absolute(path).ok()?;
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}

pub fn write_json(path: &Path, value: &impl serde::Serialize) -> Result<()> {
    Ok(tokenspeed_kernel::output::write_whole(path, |out| {
        serde_json::to_writer_pretty(&mut *out, value)?;
        out.write_all(b"\n")
    })?)
}

/// The same text, on stdout.
pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    crate::terminal::print_exactly(
        &(serde_json::to_string_pretty(value).map_err(Error::failure)? + "\n"),
    )
}
