//! What `tokenspeed-bench record` asks of a process, and the profile that this starts.

use std::{
    ffi::OsString,
    path::PathBuf,
    sync::{Arc, OnceLock},
    thread,
    time::{Duration, SystemTime},
};

use crate::{
    Rank,
    fork::PerProcess,
    recording::{
        core::{
            process,
            settings::{path_setting, setting},
            warning::warn,
        },
        profiling::{
            backend::Injected,
            config::{ProfilingConfig, profile_file},
            control::control,
            threads,
        },
    },
};

const FOLDER: &str = "TOKENSPEED_RECORD_FOLDER";
/// Both are nanoseconds of Unix time, which other hosts of a job have too.
const BEGIN: &str = "TOKENSPEED_RECORD_BEGIN";
const END: &str = "TOKENSPEED_RECORD_END";

pub(super) static BACKEND: PerProcess<OnceLock<Arc<Injected>>> = PerProcess::new(OnceLock::new);

/// What the command asks of each process.
#[derive(Clone, Debug)]
pub struct RecordRequest {
    /// Where the files go. It is absolute.
    pub folder: PathBuf,
    /// What runs earlier is left out.
    pub begin: SystemTime,
    /// The file is written then, and the process runs on.
    pub end: Option<SystemTime>,
}

impl RecordRequest {
    /// The variables that make the request.
    pub fn variables(&self) -> [(&'static str, OsString); 3] {
        let text = |time: SystemTime| {
            let unix_time = time.duration_since(SystemTime::UNIX_EPOCH);
            OsString::from(unix_time.unwrap_or_default().as_nanos().to_string())
        };
        [
            (FOLDER, self.folder.clone().into()),
            (BEGIN, text(self.begin)),
            (END, self.end.map(text).unwrap_or_default()),
        ]
    }

    pub(super) fn from_env() -> Option<Self> {
        let time = |variable| {
            let unix_time = Duration::from_nanos(setting(variable)?);
            Some(SystemTime::UNIX_EPOCH + unix_time)
        };
        Some(Self {
            folder: path_setting(FOLDER)?,
            begin: time(BEGIN).unwrap_or(SystemTime::UNIX_EPOCH),
            end: time(END),
        })
    }

    /// Starts this process's profile. It makes no CUDA call, so the driver may be starting meanwhile.
    pub(super) fn start(self) {
        let now = SystemTime::now();
        if self.end.is_some_and(|end| end <= now) {
            return;
        }
        let is_early = now < self.begin;
        let started = control().start_with(self.config(), &|_, recording| {
            recording.set_early(is_early);
            let backend = BACKEND.get();
            let backend = backend.get_or_init(|| Arc::new(Injected::new(recording)));
            Ok(backend.clone())
        });
        match started {
            Ok(session) if is_early || self.end.is_some() => {
                process::spawn("tokenspeed", move || self.keep_time(session));
            }
            Ok(_) => {}
            Err(error) => warn(format_args!("this process is not recorded: {error}")),
        }
    }

    fn config(&self) -> ProfilingConfig {
        let rank = Rank::from_env().map(|rank| format!("-rank{}", rank.index));
        let name = format!("profile{}-pid{{pid}}", rank.unwrap_or_default());
        let mut config = ProfilingConfig::new(self.folder.join(&name));
        // An earlier process may have had this id.
        let mut namesakes = 1;
        while profile_file(&config).exists() {
            namesakes += 1;
            config.output = self.folder.join(format!("{name}-{namesakes}"));
        }
        config
    }

    fn keep_time(&self, session: u64) {
        sleep_until(self.begin);
        if let Some(backend) = BACKEND.get().get() {
            // What threads hand in while it is early is dropped.
            threads::hand_in();
            backend.recording.set_early(false);
        }
        if let Some(end) = self.end {
            sleep_until(end);
            stop(session);
        }
    }
}

fn sleep_until(time: SystemTime) {
    thread::sleep(time.duration_since(SystemTime::now()).unwrap_or_default());
}

pub(super) fn stop(session: u64) {
    let mut control = control();
    if control.running() == Some(session)
        && let Err(error) = control.stop()
    {
        warn(format_args!("the profile is kept for a retry: {error}"));
    }
}
