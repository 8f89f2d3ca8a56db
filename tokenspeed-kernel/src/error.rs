//! The crate's one error type.

use std::path::{Path, PathBuf};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The kernel cannot run this device, dtype or shape. The bench shows the case as skipped.
    #[error("{0}")]
    Unsupported(String),
    /// The caller passed something that no kernel could accept.
    #[error("{0}")]
    Invalid(String),
    /// A driver, library or device is missing, or held by another tool.
    #[error("{0}")]
    Unavailable(String),
    /// An allocation failed.
    #[error("cannot allocate {bytes} bytes on {device}")]
    OutOfMemory {
        /// The size of the request.
        bytes: usize,
        /// Where it was made.
        device: String,
    },
    /// A call into the CUDA driver or a vendor library failed.
    #[error("{call} failed: {message}")]
    Vendor {
        /// The function that failed.
        call: &'static str,
        /// The library's status code.
        code: i32,
        /// The library's description of that code.
        message: String,
    },
    /// A file could not be read or written.
    #[error("{}: {source}", path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// What the system reported.
        source: std::io::Error,
    },
    /// An error of a user's own type, returned by their kernel.
    #[error("{0}")]
    Other(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// An [`Error::Unsupported`] with this reason.
    pub fn unsupported(reason: impl Into<String>) -> Self {
        Self::Unsupported(reason.into())
    }

    /// An [`Error::Invalid`] with this reason.
    pub fn invalid(reason: impl Into<String>) -> Self {
        Self::Invalid(reason.into())
    }

    /// An [`Error::Io`] about `path`.
    pub fn io(path: impl AsRef<Path>, source: std::io::Error) -> Self {
        Self::Io {
            path: path.as_ref().to_owned(),
            source,
        }
    }
}
