//! The profile of a process that runs under `tokenspeed-bench record`.
//!
//! It starts when the process starts CUDA, calls an operator or opens a scope, whichever is first.

use std::{
    env,
    ffi::OsString,
    path::PathBuf,
    sync::{
        Arc, Once, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, SystemTime},
};

use super::{bootstrap::current_switches, scope::Scope};
use crate::{
    Rank, cuda,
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
            operators::OperatorCall,
            threads,
        },
    },
};

const FOLDER: &str = "TOKENSPEED_RECORD_FOLDER";
/// Both are nanoseconds of Unix time, which other hosts of a job have too.
const BEGIN: &str = "TOKENSPEED_RECORD_BEGIN";
const END: &str = "TOKENSPEED_RECORD_END";

static BACKEND: PerProcess<OnceLock<Arc<Injected>>> = PerProcess::new(OnceLock::new);
static BEFORE_LAUNCH: OnceLock<fn()> = OnceLock::new();
static HAS_GIVEN_UP_CUPTI: AtomicBool = AtomicBool::new(false);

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

fn stop(session: u64) {
    let mut control = control();
    if control.running() == Some(session)
        && let Err(error) = control.stop()
    {
        warn(format_args!("the profile is kept for a retry: {error}"));
    }
}

/// `None` unless the profile is running.
#[inline]
fn backend() -> Option<&'static Injected> {
    current_switches();
    let backend = BACKEND.get().get()?;
    (!backend.recording.is_over()).then_some(backend)
}

/// For the driver to call while it starts, so that no launch comes before the subscription.
pub fn attach_to_driver() {
    let Some(backend) = backend() else { return };
    if HAS_GIVEN_UP_CUPTI.load(Ordering::Relaxed) {
        return;
    }
    if let Err(error) = cuda::while_starting(|| backend.attach(before_launch)) {
        warn_of_unrecorded_gpu(error);
    }
}

/// Leaves CUPTI to torch.profiler, which is about to start. A profile that uses it ends now.
pub fn give_up_cupti() {
    HAS_GIVEN_UP_CUPTI.store(true, Ordering::Relaxed);
    if let Some(backend) = backend().filter(|backend| backend.is_attached()) {
        stop(backend.recording.id);
        warn(format_args!(
            "torch.profiler needs CUPTI, which takes one tool at a time, so the recording of process {} ends here",
            std::process::id()
        ));
    }
}

fn warn_of_unrecorded_gpu(cause: impl std::fmt::Display) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        warn(format_args!(
            "the GPU work of process {} is not recorded: {cause}",
            std::process::id()
        ));
    });
}

fn before_launch() {
    let Some(backend) = backend() else { return };
    if backend.move_to_gpu() {
        // The CUDA runtime has registered its own exit handler by now, and ours must run before it.
        process::finish_files_at_exit();
    }
    if let Some(hook) = BEFORE_LAUNCH.get() {
        hook();
    }
}

/// Has `hook` called on each thread that is about to queue GPU work. The first one given stays.
pub fn call_before_launches(hook: fn()) {
    BEFORE_LAUNCH.get_or_init(|| hook);
}

/// When an operator's scope is to be opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperatorTiming {
    /// Nothing is being recorded.
    Never,
    /// The host's time counts.
    AtOnce,
    /// Only if it queues GPU work. Most operators do not.
    AtLaunch,
}

/// For an operator that is starting. `uses_gpu` says whether it has an input on one.
#[inline]
pub fn operator_timing(uses_gpu: bool) -> OperatorTiming {
    let Some(backend) = backend() else {
        return OperatorTiming::Never;
    };
    if backend.is_on_gpu() {
        return OperatorTiming::AtLaunch;
    }
    if uses_gpu && !backend.is_attached() {
        // The host's time would be only that of the launches.
        backend.move_to_gpu();
        warn_of_unrecorded_gpu(missing_subscription());
    }
    match uses_gpu || backend.recording.is_early() {
        true => OperatorTiming::AtLaunch,
        false => OperatorTiming::AtOnce,
    }
}

fn missing_subscription() -> String {
    if HAS_GIVEN_UP_CUPTI.load(Ordering::Relaxed) {
        return "CUPTI is held by torch.profiler".into();
    }
    let injected = env::var_os("CUDA_INJECTION64_PATH").unwrap_or_default();
    format!(
        "the GPU is not NVIDIA's, or another tool such as Nsight holds CUPTI \
         (CUDA_INJECTION64_PATH is {injected:?})"
    )
}

/// Opens the scope of an operator's call.
pub fn operator_scope(call: OperatorCall<'_>) -> Scope {
    let ticket = threads::with_own(|profile| profile.open_operator(call));
    Scope::new(ticket.unwrap_or(0), 0)
}

/// How many scopes are open on this thread.
#[inline]
pub fn scope_depth() -> usize {
    threads::with_own(|profile| profile.depth()).unwrap_or(0)
}
