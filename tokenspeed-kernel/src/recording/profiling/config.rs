//! What to profile, and where it goes.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use crate::{
    fork::is_forked,
    output,
    recording::core::settings::{choice, path_setting, setting, switch_setting},
};

choice! {
    /// What a profile holds.
    Data "profile data" {
        /// Totals by scope, dtype and shape.
        Tree = "tree",
        /// Every scope and every piece of device work, on a time axis.
        Trace = "trace",
    }
}

choice! {
    /// What measures time.
    Backend "backend" {
        /// The host's clock, around each scope.
        Host = "host",
        /// An NVIDIA device's own records.
        Cupti = "cupti",
        /// An AMD device's own records.
        Roctracer = "roctracer",
    }
}

choice! {
    /// A variant of profiling.
    Mode "profile mode" {
        /// Also samples why each kernel's warps stall. Kernels run one at a time. Needs CUPTI.
        PcSampling = "pcsampling",
        /// Writes `<output>.part_N.<format>` as it goes.
        PeriodicFlushing = "periodic_flushing",
    }
}

choice! {
    /// What is attached to a kernel's scope.
    Hook "hook" {
        /// Its op's FLOPs and bytes.
        Triton = "triton",
        /// Nothing.
        None = "none",
    }
}

choice! {
    /// A profile's file format, which is also its extension.
    OutputFormat "output format" {
        /// A tree as JSON, for `proton-viewer`.
        Hatchet = "hatchet",
        /// The same tree as MessagePack.
        HatchetMsgpack = "hatchet_msgpack",
        /// A trace, for Perfetto and `chrome://tracing`.
        ChromeTrace = "chrome_trace",
    }
}

const DEFAULT_NAME: &str = "profile";

/// The absolute path of this process's files, without their extension.
pub fn own_output(output: &Path) -> PathBuf {
    let output = output::or_file_in_it(output, DEFAULT_NAME);
    // The rank goes before an extension, and a dot in the name is to stay part of it.
    let with_extension = output::with_suffix(&output, ".extension");
    output::path_for_process(&with_extension, is_forked()).with_extension("")
}

/// The file that this process writes a profile with these settings to.
pub fn profile_file(config: &ProfilingConfig) -> PathBuf {
    let extension = format!(".{}", config.format().name());
    output::with_suffix(&own_output(&config.output), &extension)
}

/// The settings of one profile.
///
/// ```
/// use tokenspeed_kernel::{Data, ProfilingConfig};
/// let config = ProfilingConfig::new("runs/decode").data(Data::Trace);
/// assert_eq!(config.format().name(), "chrome_trace");
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ProfilingConfig {
    /// The file's path without its extension. `{rank}` and `{pid}` are filled in.
    pub output: PathBuf,
    /// Chooses the format, unless that is given.
    pub data: Data,
    /// By default CUPTI where there is an NVIDIA GPU, else the host's clock.
    pub backend: Option<Backend>,
    /// By default neither.
    pub mode: Option<Mode>,
    /// By default [`Hook::Triton`].
    pub hook: Hook,
    /// By default hatchet for a tree and chrome_trace for a trace.
    pub output_format: Option<OutputFormat>,
    /// The time between parts under [`Mode::PeriodicFlushing`]; 5 s by default.
    pub flush_interval: Duration,
    /// Whether stopping also takes CUPTI's hooks out of the driver, which otherwise keep launches slower.
    ///
    /// It is off by default, because it can crash the process if another thread is in a CUDA call at
    /// that moment, and it ends any other use of CUPTI in the process.
    pub detach: bool,
}

impl Default for ProfilingConfig {
    fn default() -> Self {
        Self::new(DEFAULT_NAME)
    }
}

impl ProfilingConfig {
    /// A tree written to `<output>.hatchet`.
    pub fn new(output: impl Into<PathBuf>) -> Self {
        Self {
            output: output.into(),
            data: Data::Tree,
            backend: None,
            mode: None,
            hook: Hook::Triton,
            output_format: None,
            flush_interval: Duration::from_secs(5),
            detach: false,
        }
    }

    /// What the `TOKENSPEED_KERNEL_PROFILE_*` variables say. An invalid one warns, and keeps its default.
    pub fn from_env() -> Self {
        struct Seconds(Duration);
        impl std::str::FromStr for Seconds {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let seconds = text
                    .parse()
                    .ok()
                    .filter(|&seconds| seconds > 0.0)
                    .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
                seconds
                    .map(Self)
                    .ok_or_else(|| format!("{text:?} is not a positive number of seconds"))
            }
        }
        let default = Self::default();
        Self {
            output: path_setting("TOKENSPEED_KERNEL_PROFILE_OUTPUT").unwrap_or(default.output),
            data: setting("TOKENSPEED_KERNEL_PROFILE_DATA").unwrap_or(default.data),
            backend: setting("TOKENSPEED_KERNEL_PROFILE_BACKEND"),
            mode: setting("TOKENSPEED_KERNEL_PROFILE_MODE"),
            hook: setting("TOKENSPEED_KERNEL_PROFILE_HOOK").unwrap_or(default.hook),
            output_format: setting("TOKENSPEED_KERNEL_PROFILE_OUTPUT_FORMAT"),
            flush_interval: setting("TOKENSPEED_KERNEL_PROFILE_FLUSH_INTERVAL")
                .map_or(default.flush_interval, |Seconds(time)| time),
            detach: switch_setting("TOKENSPEED_KERNEL_PROFILE_DETACH").unwrap_or(default.detach),
        }
    }

    /// Sets [`data`](Self#structfield.data).
    #[must_use]
    pub fn data(self, data: Data) -> Self {
        Self { data, ..self }
    }

    /// Sets [`backend`](Self#structfield.backend).
    #[must_use]
    pub fn backend(self, backend: Backend) -> Self {
        Self {
            backend: Some(backend),
            ..self
        }
    }

    /// Sets [`mode`](Self#structfield.mode).
    #[must_use]
    pub fn mode(self, mode: Mode) -> Self {
        Self {
            mode: Some(mode),
            ..self
        }
    }

    /// Sets [`hook`](Self#structfield.hook).
    #[must_use]
    pub fn hook(self, hook: Hook) -> Self {
        Self { hook, ..self }
    }

    /// Sets [`output_format`](Self#structfield.output_format).
    #[must_use]
    pub fn output_format(self, format: OutputFormat) -> Self {
        Self {
            output_format: Some(format),
            ..self
        }
    }

    /// Sets [`flush_interval`](Self#structfield.flush_interval).
    #[must_use]
    pub fn flush_interval(self, flush_interval: Duration) -> Self {
        Self {
            flush_interval,
            ..self
        }
    }

    /// Sets [`detach`](Self#structfield.detach).
    #[must_use]
    pub fn detach(self, detach: bool) -> Self {
        Self { detach, ..self }
    }

    /// The format that will be written. It decides what is recorded.
    pub fn format(&self) -> OutputFormat {
        self.output_format.unwrap_or(match self.data {
            Data::Tree => OutputFormat::Hatchet,
            Data::Trace => OutputFormat::ChromeTrace,
        })
    }
}
