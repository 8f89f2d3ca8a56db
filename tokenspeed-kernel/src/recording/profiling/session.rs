//! One running profile, from its start to its last file.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use super::{
    backend::Start,
    config::{Mode, OutputFormat, ProfilingConfig, profile_file},
    format::Finished,
    recording::{Part, Recording},
    threads,
    tracer::Tracer,
};
use crate::{
    Error, Result,
    recording::core::{claim::Claim, partial::PartialFile, process, signals, warning::warn},
    sync::lock,
};

/// With the time to collect and write, a kill then loses at most 5 s.
const PARTIAL_INTERVAL: Duration = Duration::from_secs(2);

/// A signal may have been sent because a device hangs.
const DEVICE_WAIT_AFTER_SIGNAL: Duration = Duration::from_secs(2);

pub struct Session {
    pub config: ProfilingConfig,
    pub recording: Arc<Recording>,
    pub tracer: Arc<dyn Tracer>,
    /// Its file. Parts have their number before the extension.
    file: Claim,
    pub partial: PartialFile,
    /// When the partial file was last due, and the count of records that it has.
    last_partial: Option<Instant>,
    records_in_partial: Option<u64>,
    parts: usize,
    last_cut: Instant,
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
        let path = profile_file(&config);
        let folder = path.parent().map(PathBuf::from).unwrap_or_default();
        let recording = Arc::new(Recording::new(id, &config, folder));
        // The driver and the tracing library start threads of their own.
        let tracer = signals::blocked(|| start_backend(&config, recording.clone()))?;

        let file = Claim::take(&path);
        let mut session = Self {
            config,
            recording,
            tracer,
            partial: PartialFile::beside(file.path()),
            file,
            last_partial: None,
            records_in_partial: None,
            parts: 0,
            last_cut: Instant::now(),
        };
        if session.is_periodic() {
            session.parts = first_free_part(&session.output(), session.config.format());
        }
        if session.parts > 0 {
            warn(format_args!(
                "{} has parts of an earlier profile, so this one starts at part_{}",
                session.output().display(),
                session.parts
            ));
        }
        threads::start(session.recording.clone());
        Ok(session)
    }

    /// The path of its files, without their suffix.
    fn output(&self) -> PathBuf {
        self.file.path().with_extension("")
    }

    pub fn is_periodic(&self) -> bool {
        self.config.mode == Some(Mode::PeriodicFlushing)
    }

    /// Whether the next part is due. If so, the one after it is due an interval from now.
    pub fn take_turn_for_part(&mut self) -> bool {
        let is_due = self.is_periodic() && self.last_cut.elapsed() >= self.config.flush_interval;
        if is_due {
            self.last_cut = Instant::now();
        }
        is_due
    }

    /// Brings in what threads and devices have so far. Returns the count of records in no part yet.
    pub fn collect(&self) -> u64 {
        threads::hand_in();
        warn_of(self.tracer.flush());
        lock(&self.recording.part).record_count()
    }

    pub fn wait_for_devices(&self) {
        if signals::received().is_none() {
            return warn_of(self.tracer.wait_for_devices());
        }
        let (sender, waited) = mpsc::channel();
        let tracer = self.tracer.clone();
        process::spawn("tokenspeed", move || {
            let _ = sender.send(tracer.wait_for_devices());
        });
        let is_busy = |_| Err(Error::Unavailable("the device is still busy".into()));
        let outcome = waited.recv_timeout(DEVICE_WAIT_AFTER_SIGNAL);
        warn_of(outcome.unwrap_or_else(is_busy));
    }

    /// Scopes that are still open end now.
    pub fn finish(&mut self) -> Finished {
        threads::stop(&self.recording);
        self.wait_for_devices();
        warn_of(self.tracer.stop());
        self.cut()
    }

    /// What was collected, as the next file.
    pub fn cut(&mut self) -> Finished {
        let part = self.recording.take_part();
        if part.dropped > 0 {
            let kept: u64 = part.totals.values().map(|totals| totals.launches).sum();
            warn(format_args!(
                "the GPU backend dropped {} of {} records",
                part.dropped,
                kept + part.dropped
            ));
        }
        let mut profile = self.finished(part);
        if self.is_periodic() {
            profile.suffix = format!(".part_{}{}", self.parts, profile.suffix);
        }
        self.parts += 1;
        self.last_cut = Instant::now();
        self.records_in_partial = Some(0);
        profile
    }

    /// When it is due, rewrites the partial file: a tree of what is in no finished file yet.
    pub fn keep_partial(&mut self) {
        if (self.last_partial).is_some_and(|last| last.elapsed() < PARTIAL_INTERVAL) {
            return;
        }
        self.last_partial = Some(Instant::now());
        let records = self.collect();
        if self.records_in_partial == Some(records) {
            return;
        }
        let mut tree = self.finished(self.recording.copy_totals());
        if tree.format == OutputFormat::ChromeTrace {
            tree.format = OutputFormat::Hatchet;
        }
        match self.partial.claim().map(|path| tree.write(path)) {
            Some(Err(error)) => self.partial.warn_of_failure("the profile", error),
            _ => self.records_in_partial = Some(records),
        }
    }

    fn finished(&self, part: Part) -> Finished {
        let format = self.config.format();
        Finished {
            session: self.recording.id,
            output: self.output(),
            suffix: format!(".{}", format.name()),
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
    if let Err(error) = outcome {
        warn(format_args!(
            "the profile may lack its last device work: {error}"
        ));
    }
}
