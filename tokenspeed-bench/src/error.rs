//! Errors, by the exit status that they lead to.

use std::fmt::Display;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a command or a case failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Bad usage or input: exit status 2.
    #[error("{0}")]
    Usage(String),
    /// A wrong kernel, a regression, or nothing to run: exit status 1.
    #[error("{0}")]
    Failure(String),
    /// A kernel or the device failed: exit status 1.
    #[error(transparent)]
    Kernel(#[from] tokenspeed_kernel::Error),
}

impl Error {
    /// An [`Error::Usage`] with this message.
    pub fn usage(message: impl Display) -> Self {
        Self::Usage(message.to_string())
    }

    /// An [`Error::Failure`] with this message.
    pub fn failure(message: impl Display) -> Self {
        Self::Failure(message.to_string())
    }

    /// Bad input in the file at `path`.
    pub fn in_file(path: &std::path::Path, cause: impl Display) -> Self {
        Self::Usage(format!("{}: {cause}", path.display()))
    }

    pub(crate) fn exit_status(&self) -> u8 {
        if matches!(self, Self::Usage(_)) { 2 } else { 1 }
    }
}

impl From<tokenspeed_kernel::cuda::cudarc::driver::DriverError> for Error {
    fn from(error: tokenspeed_kernel::cuda::cudarc::driver::DriverError) -> Self {
        Self::Kernel(error.into())
    }
}
