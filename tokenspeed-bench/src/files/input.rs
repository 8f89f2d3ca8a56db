//! Opening a file as UTF-8, whatever wrote it.

use std::{
    fmt::Display,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use encoding_rs::{UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use super::Kind;
use crate::{Error, Result, terminal};

const GZIP_MARK: [u8; 2] = [0x1f, 0x8b];
const BUFFER_BYTES: usize = 1 << 16;
/// Enough of a pipe to tell its kind.
const HEAD_MIB: u64 = 1;

/// A file that can be read more than once. It may be compressed with gzip.
pub struct Input {
    name: PathBuf,
    /// What a pipe delivered. This file has no name, so it is gone however the process ends.
    copy: Option<File>,
}

impl Input {
    /// Opens a file of any [`Kind`].
    pub fn open(path: &Path) -> Result<Self> {
        let modified = path.metadata().and_then(|file| file.modified());
        if let Some(partial) = newer_partial(path, modified.as_ref().ok().copied()) {
            let partial = partial.display();
            let origin = "from a run that was killed or is still going";
            if let Err(error) = modified {
                let cause = format!("{error}, but {partial} is there, {origin}; give that instead");
                return Err(Error::in_file(path, cause));
            }
            let name = path.display();
            terminal::remark(
                "warning",
                format!("{partial} is newer than {name}, {origin}"),
            );
        }
        Self::open_within(path, |head| Ok(Kind::of(head)?.max_pipe_mib()))
    }

    /// `limit_mib` tells from the start of a pipe how much it may deliver.
    pub fn open_within(path: &Path, limit_mib: impl Fn(&Self) -> Result<u64>) -> Result<Self> {
        let in_file = |error| Error::in_file(path, error);
        let file = File::open(path).map_err(in_file)?;
        let mut input = Self {
            name: path.into(),
            copy: None,
        };
        if file.metadata().map_err(in_file)?.is_file() {
            return Ok(input);
        }

        let mut copy = tempfile::tempfile().map_err(in_file)?;
        input.copy = Some(copy.try_clone().map_err(in_file)?);
        let mut copy_up_to = |bytes| io::copy(&mut (&file).take(bytes), &mut copy).map_err(in_file);
        if copy_up_to(HEAD_MIB << 20)? == HEAD_MIB << 20 {
            let limit_mib = limit_mib(&input)?;
            let room = limit_mib.saturating_sub(HEAD_MIB) << 20;
            if copy_up_to(room + 1)? > room {
                return Err(input.too_large(limit_mib));
            }
        }
        Ok(input)
    }

    /// The path that the user gave.
    pub fn name(&self) -> &Path {
        &self.name
    }

    pub fn error(&self, cause: impl Display) -> Error {
        Error::in_file(&self.name, cause)
    }

    fn too_large(&self, limit_mib: u64) -> Error {
        self.error(format_args!("larger than the limit of {limit_mib} MiB"))
    }

    fn location(&self) -> PathBuf {
        self.copy.as_ref().map_or(self.name.clone(), path_of)
    }

    /// The bytes from their start, and whether they are being unpacked.
    fn unpacked(&self) -> io::Result<(Box<dyn BufRead>, bool)> {
        let mut file = BufReader::with_capacity(BUFFER_BYTES, File::open(self.location())?);
        if !file.fill_buf()?.starts_with(&GZIP_MARK) {
            return Ok((Box::new(file), false));
        }
        let unpacked = BufReader::with_capacity(BUFFER_BYTES, MultiGzDecoder::new(file));
        Ok((Box::new(unpacked), true))
    }

    /// For a reader that opens its file itself.
    pub fn read_by_path<T>(
        &self,
        read: impl FnOnce(&Path) -> tokenspeed_kernel::Result<T>,
    ) -> Result<T> {
        let (bytes, is_packed) = self.unpacked().map_err(|error| self.error(error))?;
        let mut plain = None;
        if is_packed {
            let limit_mib = Kind::of(self)?.max_pipe_mib();
            let copy = plain.insert(tempfile::tempfile().map_err(|error| self.error(error))?);
            let copied = io::copy(&mut bytes.take((limit_mib << 20) + 1), copy);
            if copied.map_err(|error| self.error(error))? > limit_mib << 20 {
                return Err(self.too_large(limit_mib));
            }
        }
        let path = plain.as_ref().map_or_else(|| self.location(), path_of);
        read(&path).map_err(|error| {
            let message = error.to_string();
            Error::usage(message.replace(&*path.to_string_lossy(), &self.name.to_string_lossy()))
        })
    }

    /// The content without a byte-order mark, and converted if it is UTF-16. Other bytes pass unchanged.
    pub fn text(&self) -> Result<BufReader<impl Read + use<>>> {
        let (mut bytes, _) = self.unpacked().map_err(|error| self.error(error))?;
        let unmarked = match bytes.fill_buf().map_err(|error| self.error(error))? {
            [1..128, 0, 1..128, 0, ..] => Some(UTF_16LE),
            [0, 1..128, 0, 1..128, ..] => Some(UTF_16BE),
            _ => None,
        };
        let decoded = DecodeReaderBytesBuilder::new()
            .encoding(unmarked)
            .utf8_passthru(true)
            .strip_bom(true)
            .build(bytes);
        Ok(BufReader::with_capacity(BUFFER_BYTES, decoded))
    }

    /// The start of the text, which tells what kind of file it is.
    pub fn head(&self) -> Result<Vec<u8>> {
        let mut head = Vec::new();
        let read = self
            .text()?
            .take(BUFFER_BYTES as u64)
            .read_to_end(&mut head);
        read.map_err(|error| self.error(error))?;
        Ok(head)
    }

    /// All of the text, which must not exceed `limit_mib`.
    pub fn bytes(&self, limit_mib: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.text()?
            .take((limit_mib << 20) + 1)
            .read_to_end(&mut bytes)
            .map_err(|error| self.error(error))?;
        if bytes.len() as u64 > limit_mib << 20 {
            return Err(self.too_large(limit_mib));
        }
        Ok(bytes)
    }
}

/// A path that opens this file anew.
fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// The newest of `<path>.partial` and those that later runs have renamed to `<path>.partial.N`,
/// unless it is older than `than`.
fn newer_partial(path: &Path, than: Option<std::time::SystemTime>) -> Option<PathBuf> {
    let dated = |suffix: String| {
        let mut partial = path.as_os_str().to_owned();
        partial.push(suffix);
        let modified = Path::new(&partial).metadata().ok()?.modified().ok()?;
        Some((modified, PathBuf::from(partial)))
    };
    let renamed = (1..).map_while(|number| dated(format!(".partial.{number}")));
    let (modified, newest) = renamed.chain(dated(".partial".into())).max()?;
    (Some(modified) >= than).then_some(newest)
}
