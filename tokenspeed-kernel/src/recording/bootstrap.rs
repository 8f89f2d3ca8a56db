//! Starting what the environment asks for.

use std::{env, str::FromStr, sync::Once};

use super::{capture, process::PerProcess, profiling, switches, warn};
use crate::{Error, ProfilingConfig};

/// Reads the `TOKENSPEED_KERNEL_*` variables and `TOKENSPEED_NVTX`, once, and starts what they ask
/// for. Problems are warnings.
///
/// The first annotated call does this by itself. Call it earlier to also profile the GPU work
/// that comes before.
#[cold]
pub fn bootstrap_profiling_from_env() {
    static DONE: PerProcess<Once> = PerProcess::new(Once::new);
    DONE.get().call_once_force(|_| {
        if switch("TOKENSPEED_KERNEL_PROFILE")
            && let Err(error) = profiling::start(ProfilingConfig::from_env())
        {
            warn(format_args!("profiling is off: {error}"));
        }
        if switch("TOKENSPEED_KERNEL_CAPTURE_SHAPES") {
            capture::start(None, None);
        }
        switches::set(switches::NVTX, switch("TOKENSPEED_NVTX"));
        switches::set(switches::UNREAD, false);
    });
}

fn switch(variable: &str) -> bool {
    struct Switch(bool);
    impl FromStr for Switch {
        type Err = Error;

        fn from_str(text: &str) -> Result<Self, Error> {
            match text.to_lowercase().as_str() {
                "1" | "true" | "yes" | "y" | "on" => Ok(Self(true)),
                "0" | "false" | "no" | "n" | "off" => Ok(Self(false)),
                _ => Err(Error::invalid(format!("unknown value {text:?}; expected 1 or 0"))),
            }
        }
    }
    setting(variable).is_some_and(|Switch(on)| on)
}

/// The value of `variable`. `None` if it is unset or empty, and after a warning if it is invalid.
pub(super) fn setting<T: FromStr<Err: std::fmt::Display>>(variable: &str) -> Option<T> {
    let value = env::var_os(variable)?;
    let parsed = Some(value.to_string_lossy().trim()).filter(|text| !text.is_empty())?.parse();
    parsed.map_err(|error| warn(format_args!("{variable} is ignored: {error}"))).ok()
}

pub(super) fn path_setting(variable: &str) -> Option<std::path::PathBuf> {
    env::var_os(variable).filter(|path| !path.is_empty()).map(Into::into)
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
