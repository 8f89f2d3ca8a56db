//! Naming and writing output files.

use std::{
    fs::{self, File, Permissions},
    io::{self, BufWriter, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
};

use crate::{Error, Rank, Result};

static BYTES_WRITTEN: AtomicU64 = AtomicU64::new(0);

/// Writes a file whole or not at all, creating its folders. A pipe or a device is written directly.
pub fn write_whole(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let fill = |file: &File| {
        let mut buffered = BufWriter::with_capacity(1 << 16, Counted(file));
        write(&mut buffered)?;
        buffered.flush()
    };
    let written = match Destination::open(path) {
        Ok(Destination::Stream) => File::options()
            .write(true)
            .open(path)
            .and_then(|file| fill(&file)),
        Ok(Destination::Replace(draft, target)) => {
            fill(draft.as_file()).and_then(|()| Ok(draft.persist(target).map(drop)?))
        }
        Err(error) => Err(error),
    };
    written.map_err(|error| Error::io(path, error))
}

/// What [`write_whole`] has written in this process, which tells a long write from one that hangs.
pub(crate) fn bytes_written() -> u64 {
    BYTES_WRITTEN.load(Ordering::Relaxed)
}

struct Counted<'a>(&'a File);

impl Write for Counted<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.0.write(bytes)?;
        BYTES_WRITTEN.fetch_add(count as u64, Ordering::Relaxed);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Finds out, without touching the file, whether [`write_whole`] could start. Creates its folders.
pub fn check_writable(path: &Path) -> Result<()> {
    Destination::open(path)
        .map(drop)
        .map_err(|error| Error::io(path, error))
}

/// Text as editors and PowerShell save it: UTF-8 or UTF-16, with or without a byte order mark.
pub(crate) fn decode_text(bytes: &[u8]) -> String {
    let wide = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(
            bytes.as_chunks().0.iter().copied().map(unit),
        ))
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..128, 0, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..128, ..] => wide(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into(),
    };
    text.trim_start_matches('\u{feff}').into()
}

/// Where what can be made again is kept: `TOKENSPEED_KERNEL_CACHE_DIR`, or else `tokenspeed` in the user's cache.
pub fn cache_folder() -> PathBuf {
    let variable = |name| {
        std::env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let users = variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    variable("TOKENSPEED_KERNEL_CACHE_DIR")
        .unwrap_or_else(|| users.unwrap_or(".cache".into()).join("tokenspeed"))
}

enum Destination {
    Stream,
    /// A draft beside the file that it will replace.
    Replace(tempfile::NamedTempFile, PathBuf),
}

impl Destination {
    fn open(path: &Path) -> io::Result<Self> {
        let existing = fs::metadata(path).ok();
        match &existing {
            _ if names_folder(path) => return Err(io::ErrorKind::IsADirectory.into()),
            Some(metadata) if metadata.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
            Some(metadata) if !metadata.is_file() => return Ok(Self::Stream),
            _ => {}
        }
        // Through a link, the file that it points to is replaced.
        let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let folder = target.parent().unwrap_or(Path::new("/"));
        fs::create_dir_all(folder)?;
        let permissions = existing.map_or(Permissions::from_mode(0o666), |metadata| {
            metadata.permissions()
        });
        let draft = tempfile::Builder::new()
            .prefix(".tokenspeed-")
            .permissions(permissions)
            .tempfile_in(folder)?;
        Ok(Self::Replace(draft, target))
    }
}

/// Fills in `{rank}` and `{pid}`. In a launched job, a path with neither gets `-rank<N>` before its
/// extension, so that ranks do not overwrite one another.
pub fn path_for_rank(path: &Path, rank: Option<usize>) -> PathBuf {
    personalize(path, rank, false)
}

/// As [`path_for_rank`] for this process. A forked child also adds `-pid<N>`.
pub(crate) fn path_for_process(path: &Path, is_forked: bool) -> PathBuf {
    let path = personalize(path, Rank::from_env().map(|rank| rank.index), is_forked);
    // The program may change its folder before the file is written.
    std::path::absolute(&path).unwrap_or(path)
}

fn personalize(path: &Path, rank: Option<usize>, is_forked: bool) -> PathBuf {
    let (text, pid) = (path.to_str().unwrap_or_default(), std::process::id());
    let (has_rank, has_pid) = (text.contains("{rank}"), text.contains("{pid}"));
    let filled = || {
        text.replace("{rank}", &rank.unwrap_or(0).to_string())
            .replace("{pid}", &pid.to_string())
    };
    let path = if has_rank || has_pid {
        PathBuf::from(filled())
    } else {
        path.to_owned()
    };
    let mut suffix = rank
        .filter(|_| !has_rank && !has_pid)
        .map(|rank| format!("-rank{rank}"))
        .unwrap_or_default();
    if is_forked && !has_pid {
        suffix += &format!("-pid{pid}");
    }
    before_extension(path, &suffix)
}

/// `path` with `suffix` before its extension, unless it is a pipe or a device.
pub(crate) fn before_extension(path: PathBuf, suffix: &str) -> PathBuf {
    let Some(stem) = path
        .file_stem()
        .filter(|_| !suffix.is_empty() && !is_stream(&path))
    else {
        return path;
    };
    let mut name = stem.to_owned();
    name.push(suffix);
    if let Some(extension) = path.extension() {
        name.push(".");
        name.push(extension);
    }
    path.with_file_name(name)
}

/// Whether it is a pipe or a device.
pub(crate) fn is_stream(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

pub(crate) fn create_folder_of(file: &Path) -> io::Result<()> {
    file.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Whether only a folder can have this path, such as `out/` or `.`.
fn names_folder(path: &Path) -> bool {
    let text = path.as_os_str().as_encoded_bytes();
    path.file_name().is_none() || text.ends_with(b"/") || text.ends_with(b"/.")
}

/// `path`, or the file `name` in it if it names a folder.
pub(crate) fn or_file_in_it(path: &Path, name: &str) -> PathBuf {
    if names_folder(path) {
        path.join(name)
    } else {
        path.to_owned()
    }
}

/// `path` with `suffix` added to its last part.
pub(crate) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut path = path.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_keep_processes_apart() {
        let pid = std::process::id();
        let name = |path: &str, rank, is_forked| {
            personalize(path.as_ref(), rank, is_forked)
                .display()
                .to_string()
        };
        assert_eq!(name("a/shapes.json", None, false), "a/shapes.json");
        assert_eq!(name("a/shapes.json", Some(3), false), "a/shapes-rank3.json");
        assert_eq!(name("{rank}/shapes", Some(3), false), "3/shapes");
        assert_eq!(
            name("{rank}.json", Some(3), true),
            format!("3-pid{pid}.json")
        );
        assert_eq!(name("p{pid}.json", Some(3), true), format!("p{pid}.json"));
        assert_eq!(name("/dev/null", Some(3), true), "/dev/null");
    }

    #[test]
    fn a_failed_write_leaves_the_old_file_and_no_draft() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/file");
        write_whole(&path, |out| out.write_all(b"old")).unwrap();
        let failed = write_whole(&path, |out| {
            out.write_all(&[0; 1 << 20])
                .and(Err(io::ErrorKind::StorageFull.into()))
        });
        assert!(failed.unwrap_err().to_string().contains("new/file"));
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(folder.path().join("new")).unwrap().count(), 1);
    }
}
