//! Opening a file as UTF-8, whatever wrote it.

use std::{
    fmt::Display,
    fs::File,
    io::{self, BufReader, Read},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use encoding_rs::{UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use tempfile::TempPath;

use crate::{Error, Result};

/// A file that can be read more than once. A pipe is copied to a temporary file first.
pub struct Input {
    name: PathBuf,
    copy: Option<TempPath>,
}

impl Input {
    /// A device such as `/dev/zero` never ends.
    const MAX_STREAM_BYTES: u64 = 16 << 30;

    pub fn open(path: &Path) -> Result<Self> {
        let copy = || -> io::Result<_> {
            let (file, kind) = File::open(path)
                .and_then(|file| file.metadata().map(|metadata| (file, metadata.file_type())))?;
            if kind.is_file() {
                return Ok(None);
            }
            let mut copy = tempfile::NamedTempFile::new()?;
            match io::copy(&mut file.take(Self::MAX_STREAM_BYTES), &mut copy)? {
                Self::MAX_STREAM_BYTES => Err(io::Error::other("a stream may hold at most 16 GiB")),
                _ => Ok(Some(copy.into_temp_path())),
            }
        };
        Ok(Self {
            name: path.into(),
            copy: copy().map_err(|error| Error::in_file(path, error))?,
        })
    }

    /// The path that the user gave.
    pub fn name(&self) -> &Path {
        &self.name
    }

    /// Where the bytes are.
    pub fn location(&self) -> &Path {
        self.copy.as_deref().unwrap_or(&self.name)
    }

    pub fn error(&self, cause: impl Display) -> Error {
        Error::in_file(&self.name, cause)
    }

    /// The content without a byte-order mark, and converted if it is UTF-16. Other bytes pass unchanged.
    pub fn text(&self) -> Result<BufReader<impl Read + use<>>> {
        let (file, mut head) = (
            File::open(self.location()).map_err(|error| self.error(error))?,
            [1; 4],
        );
        file.read_at(&mut head, 0)
            .map_err(|error| self.error(error))?;
        let unmarked = match head {
            [1..128, 0, 1..128, 0] => Some(UTF_16LE),
            [0, 1..128, 0, 1..128] => Some(UTF_16BE),
            _ => None,
        };
        let decoded = DecodeReaderBytesBuilder::new()
            .encoding(unmarked)
            .utf8_passthru(true)
            .strip_bom(true)
            .build(file);
        Ok(BufReader::with_capacity(1 << 16, decoded))
    }

    /// All of the text, which must not exceed `limit_mib`.
    pub fn bytes(&self, limit_mib: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.text()?
            .take((limit_mib << 20) + 1)
            .read_to_end(&mut bytes)
            .map_err(|error| self.error(error))?;
        if bytes.len() as u64 > limit_mib << 20 {
            Err(self.error(format_args!("larger than the limit of {limit_mib} MiB")))
        } else {
            Ok(bytes)
        }
    }
}
