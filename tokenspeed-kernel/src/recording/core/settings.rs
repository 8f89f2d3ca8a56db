//! Reading environment variables.

use std::{env, fmt::Display, path::PathBuf, str::FromStr};

use super::warning::warn;
use crate::Error;

/// The value of `variable`. `None` if it is unset or empty, and after a warning if it is invalid.
pub fn setting<T: FromStr<Err: Display>>(variable: &str) -> Option<T> {
    let value = env::var_os(variable)?;
    let value = value.to_string_lossy();
    if value.trim().is_empty() {
        return None;
    }
    let parsed = value.trim().parse();
    parsed
        .map_err(|error| warn(format_args!("{variable} is ignored: {error}")))
        .ok()
}

pub fn path_setting(variable: &str) -> Option<PathBuf> {
    env::var_os(variable)
        .filter(|path| !path.is_empty())
        .map(Into::into)
}

pub fn switch_setting(variable: &str) -> Option<bool> {
    setting(variable).map(|Switch(on)| on)
}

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
pub(crate) use choice;
