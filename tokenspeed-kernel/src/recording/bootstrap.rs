//! Starting what the environment asks for.

use std::{
    env,
    path::{Path, PathBuf},
    str::FromStr,
    sync::Once,
};

use super::{capture, claim, profiling, switches, warn};
use crate::{Error, ProfilingConfig, fork::PerProcess, output};

const PROFILE: &str = "TOKENSPEED_KERNEL_PROFILE";
const CAPTURE_SHAPES: &str = "TOKENSPEED_KERNEL_CAPTURE_SHAPES";

/// Reads the `TOKENSPEED_KERNEL_*` variables and `TOKENSPEED_NVTX`, once, and starts what they ask
/// for. Problems are warnings.
///
/// The first annotated call does this by itself. Call it earlier to also profile the GPU work
/// that comes before.
#[cold]
pub fn bootstrap_profiling_from_env() {
    static DONE: PerProcess<Once> = PerProcess::new(Once::new);
    DONE.get().call_once_force(|_| {
        if switch(PROFILE)
            && let Err(error) = profiling::start(uncontested_profile())
        {
            warn(format_args!("profiling is off: {error}"));
        }
        if switch(CAPTURE_SHAPES) {
            let output = capture::default_output();
            let suffix = suffix_if_contested(&capture::own_path(&output));
            capture::start(Some(&output::before_extension(output, &suffix)), None);
        }
        switches::set(switches::NVTX, switch("TOKENSPEED_NVTX"));
        switches::set(switches::UNREAD, false);
    });
}

/// The file that the variables will have this process capture shapes to. It starts nothing.
pub fn capture_file_from_env() -> Option<PathBuf> {
    switch(CAPTURE_SHAPES).then(|| capture::own_path(&capture::default_output()))
}

/// The file that the variables will have this process write its profile to. It starts nothing.
pub fn profile_file_from_env() -> Option<PathBuf> {
    switch(PROFILE).then(|| profile_file(&ProfilingConfig::from_env()))
}

/// The file that this process writes a profile with these settings to.
pub fn profile_file(config: &ProfilingConfig) -> PathBuf {
    let extension = format!(".{}", config.format().name());
    output::with_suffix(&profiling::own_output(&config.output), &extension)
}

fn uncontested_profile() -> ProfilingConfig {
    let mut config = ProfilingConfig::from_env();
    let file = profile_file(&config);
    config.output = output::with_suffix(
        &profiling::named_output(&config.output),
        &suffix_if_contested(&file),
    );
    config
}

fn suffix_if_contested(file: &Path) -> String {
    if file.metadata().is_ok_and(|metadata| !metadata.is_file()) || !claim::is_contested(file) {
        return String::new();
    }
    let suffix = format!("-pid{}", std::process::id());
    warn(format_args!(
        "another process records to {}, so this one adds {suffix} to that name",
        file.display()
    ));
    suffix
}

fn switch(variable: &str) -> bool {
    struct Switch(bool);
    impl FromStr for Switch {
        type Err = Error;

        fn from_str(text: &str) -> Result<Self, Error> {
            match text.to_lowercase().as_str() {
                "1" | "true" | "yes" | "y" | "on" => Ok(Self(true)),
                "0" | "false" | "no" | "n" | "off" => Ok(Self(false)),
                _ => Err(Error::invalid(format!(
                    "unknown value {text:?}; expected 1 or 0"
                ))),
            }
        }
    }
    setting(variable).is_some_and(|Switch(on)| on)
}

/// The value of `variable`. `None` if it is unset or empty, and after a warning if it is invalid.
pub(super) fn setting<T: FromStr<Err: std::fmt::Display>>(variable: &str) -> Option<T> {
    let value = env::var_os(variable)?;
    let parsed = Some(value.to_string_lossy().trim())
        .filter(|text| !text.is_empty())?
        .parse();
    parsed
        .map_err(|error| warn(format_args!("{variable} is ignored: {error}")))
        .ok()
}

pub(super) fn path_setting(variable: &str) -> Option<PathBuf> {
    env::var_os(variable)
        .filter(|path| !path.is_empty())
        .map(Into::into)
}

/// Declares an enum whose variants have names in variables and on command lines.
macro_rules! choice {
    ($(#[$meta:meta])* $type:ident $what:literal { $($(#[$variant_meta:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $type {
            $($(#[$variant_meta])* $variant,)*
        }

        impl $type {
            /// Its name in variables and on the command line.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                [$(Self::$variant),*].into_iter().find(|choice| choice.name().eq_ignore_ascii_case(text)).ok_or_else(|| {
                    $crate::Error::invalid(format!("unknown {} {text:?}; expected {}", $what, [$($name),*].join(", ")))
                })
            }
        }
    };
}
pub(super) use choice;
