//! One running profile, from its start to its last file.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use super::{
    Mode, OutputFormat, ProfilingConfig,
    backend::{Start, Tracer},
    config::named_output,
    format::Finished,
    recording::Recording,
};
use crate::{
    Result,
    fork::is_forked,
    output,
    recording::{lane, warn},
    sync::lock,
};

pub struct Session {
    pub id: u64,
    pub config: ProfilingConfig,
    pub recording: Arc<Recording>,
    pub tracer: Arc<dyn Tracer>,
    /// The path of its files, without their suffix.
    output: PathBuf,
    parts: usize,
    last_cut: Instant,
}

/// Adds the rank to a path that has no extension yet, so that a dot in it stays part of the name.
pub fn own_output(output: &Path) -> PathBuf {
    let output = named_output(output);
    output::path_for_process(&output::with_suffix(&output, ".extension"), is_forked())
        .with_extension("")
}

/// The number after that of the last part which an earlier profile left, so that none is replaced.
fn first_free_part(output: &Path, format: OutputFormat) -> usize {
    let number_of = |entry: std::fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let rest = name
            .strip_prefix(output.file_name()?.to_str()?)?
            .strip_prefix(".part_")?;
        rest.strip_suffix(format.name())?
            .strip_suffix('.')?
            .parse::<u32>()
            .ok()
    };
    let entries = output
        .parent()
        .and_then(|folder| folder.read_dir().ok())
        .into_iter()
        .flatten()
        .flatten();
    entries
        .filter_map(number_of)
        .max()
        .map_or(0, |last| last as usize + 1)
}

impl Session {
    pub fn start(id: u64, config: ProfilingConfig, start_backend: Start<'_>) -> Result<Self> {
        let output = own_output(&config.output);
        let recording = Arc::new(Recording::new(
            &config,
            output.parent().unwrap_or(&output).to_owned(),
        ));
        let tracer = start_backend(&config, recording.clone())?;
        let parts = if config.mode == Some(Mode::PeriodicFlushing) {
            first_free_part(&output, config.format())
        } else {
            0
        };
        if parts > 0 {
            warn(format_args!(
                "{} has parts of an earlier profile, so this one starts at part_{parts}",
                output.display()
            ));
        }
        Ok(Self {
            id,
            config,
            recording,
            tracer,
            output,
            parts,
            last_cut: Instant::now(),
        })
    }

    pub fn is_periodic(&self) -> bool {
        self.config.mode == Some(Mode::PeriodicFlushing)
    }

    pub fn is_due(&self) -> bool {
        self.is_periodic() && self.last_cut.elapsed() >= self.config.flush_interval
    }

    /// Brings in what threads and devices have so far. Returns whether there is anything.
    pub fn collect(&mut self, wait_for_devices: bool) -> bool {
        self.last_cut = Instant::now();
        lane::for_each(|lane| {
            lane.profile
                .iter_mut()
                .for_each(|profile| profile.hand_in())
        });
        warn_of(self.tracer.flush(wait_for_devices));
        let part = lock(&self.recording.part);
        !part.totals.is_empty() || part.dropped > 0
    }

    /// Scopes that are still open end now.
    pub fn finish(mut self) -> Finished {
        lane::for_each(|lane| {
            drop(
                lane.profile
                    .take_if(|profile| profile.feeds(&self.recording)),
            )
        });
        warn_of(self.tracer.stop());
        self.cut()
    }

    /// What was collected, as the next file.
    pub fn cut(&mut self) -> Finished {
        let (format, part) = (self.config.format(), self.recording.take_part());
        let numbering = if self.is_periodic() {
            format!(".part_{}", self.parts)
        } else {
            String::new()
        };
        self.parts += 1;
        if part.dropped > 0 {
            let kept: u64 = part.totals.values().map(|totals| totals.launches).sum();
            warn(format_args!(
                "the GPU backend dropped {} of {} records",
                part.dropped,
                kept + part.dropped
            ));
        }
        Finished {
            output: self.output.clone(),
            suffix: format!("{numbering}.{}", format.name()),
            format,
            backend: self.tracer.backend(),
            wants_costs: self.recording.wants_costs,
            start_ns: self.recording.start_ns,
            // Copied after the part was taken, so that it has every node that the part names.
            nodes: lock(&self.recording.tree).nodes.clone(),
            part,
        }
    }
}

/// What the backend did deliver is still worth writing.
fn warn_of(outcome: Result<()>) {
    outcome.unwrap_or_else(|error| {
        warn(format_args!(
            "the profile may lack its last device work: {error}"
        ))
    });
}
