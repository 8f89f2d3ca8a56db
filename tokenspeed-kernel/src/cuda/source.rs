//! A user's CUDA source, compiled when it is first needed and kept on disk.

use std::{
    collections::{BTreeMap, HashSet},
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
};

use super::{Library, headers, nvrtc};
use crate::{
    Error, Result,
    output::{cache_folder, decode_text, write_whole},
};

/// The target of a check, which has no card. Its instructions include those of every earlier one.
const CHECKED_TARGET: &str = "compute_90a";
/// From this version on, NVRTC can check a source without generating code.
const SYNTAX_ONLY_VERSION: (u32, u32) = (12, 4);

/// What a module adds to the compiler's command line.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    /// Searched in order, after the source's own folder and before the toolkit's.
    pub include_paths: Vec<PathBuf>,
    /// Each macro's value, by name.
    pub defines: BTreeMap<String, String>,
}

impl Options {
    pub(super) const fn new() -> Self {
        Self {
            include_paths: Vec::new(),
            defines: BTreeMap::new(),
        }
    }

    /// The folders in which the source at `path` finds headers, apart from the toolkit's.
    fn folders(&self, path: &Path) -> Vec<PathBuf> {
        let own = path.parent().map(|folder| Path::new(".").join(folder));
        own.into_iter().chain(self.include_paths.clone()).collect()
    }

    fn command_line(&self, path: &Path, library: &Library, target: &str) -> Result<Vec<String>> {
        let mut words = vec![format!("--gpu-architecture={target}"), "--std=c++17".into()];
        for (name, value) in &self.defines {
            if !is_identifier(name) {
                return Err(Error::invalid(format!(
                    "cannot define {name:?}: it is not an identifier"
                )));
            }
            words.push(format!("-D{name}={value}"));
        }
        for folder in self
            .folders(path)
            .into_iter()
            .chain(nvrtc::include_paths(library))
        {
            words.push(format!("-I{}", folder.display()));
        }
        Ok(words)
    }
}

fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// A source's text, then that of each header that it includes from beside it or from us. What is
/// neither is the toolkit's, which the compiler's version covers.
pub fn with_includes(path: &Path, text: &str) -> Result<Vec<String>> {
    with_includes_from(path, text, &Options::new())
}

/// As [`with_includes`], also with the headers that `options` lead to.
pub fn with_includes_from(path: &Path, text: &str, options: &Options) -> Result<Vec<String>> {
    let mut walk = IncludeWalk {
        folders: options.folders(path),
        defines: &options.defines,
        seen: HashSet::new(),
        texts: Vec::new(),
    };
    walk.visit(path.parent(), text)?;
    Ok(walk.texts)
}

/// Follows `#include` lines without preprocessing. It takes every file that a line might mean, since one
/// too many only costs a compilation.
struct IncludeWalk<'a> {
    folders: Vec<PathBuf>,
    defines: &'a BTreeMap<String, String>,
    seen: HashSet<PathBuf>,
    texts: Vec<String>,
}

impl IncludeWalk<'_> {
    /// `own_folder` is where `text` lies, unless it is one of our headers.
    fn visit(&mut self, own_folder: Option<&Path>, text: &str) -> Result<()> {
        self.texts.push(text.replace("\r\n", "\n"));
        for line in text.lines() {
            let Some(name) = included_name(line, self.defines) else {
                continue;
            };
            if let Some(header) = headers::find(name) {
                if self.seen.insert(name.into()) {
                    self.visit(None, header)?;
                }
                continue;
            }
            let folders = own_folder
                .into_iter()
                .chain(self.folders.iter().map(PathBuf::as_path));
            let candidates: Vec<_> = folders.map(|folder| folder.join(name)).collect();
            for header in candidates.iter().filter(|header| header.is_file()) {
                let identity = header
                    .canonicalize()
                    .map_err(|error| Error::io(header, error))?;
                if self.seen.insert(identity) {
                    self.visit(header.parent(), &read(header)?)?;
                }
            }
        }
        Ok(())
    }
}

/// The file that an `#include` line names, itself or through one of `defines`.
fn included_name<'a>(line: &'a str, defines: &'a BTreeMap<String, String>) -> Option<&'a str> {
    let directive = line.trim().strip_prefix('#')?.trim();
    let operand = directive.strip_prefix("include")?.trim();
    let quoted = defines
        .get(operand.split_whitespace().next()?)
        .map_or(operand, String::as_str);
    quoted.strip_prefix(['"', '<'])?.split(['"', '>']).next()
}

/// Comments may be in any encoding.
pub fn read(path: &Path) -> Result<String> {
    fs::read(path)
        .map(|bytes| decode_text(&bytes))
        .map_err(|error| Error::io(path, error))
}

/// The machine code of `text` for compute capability `arch`. `path` names it in errors, and places its headers.
pub fn compile_cached(path: &Path, text: &str, arch: u32) -> Result<Vec<u8>> {
    compile_cached_with(path, text, arch, &Options::new())
}

/// As [`compile_cached`], with include paths and defines.
pub fn compile_cached_with(
    path: &Path,
    text: &str,
    arch: u32,
    options: &Options,
) -> Result<Vec<u8>> {
    let library = Library::find(&nvrtc::LIBRARY)?;
    let compiler = nvrtc::Compiler::new(&library)?;
    // The code is for this card alone, so it may use all of its instructions.
    let target = format!("sm_{arch}{}", if arch >= 90 { "a" } else { "" });
    let mut command_line = options.command_line(path, &library, &target)?;
    command_line.push("--generate-line-info".into());

    let texts = with_includes_from(path, text, options)?;
    let key = hash(&(compiler.version(), path, &command_line, texts));
    let entry = cache_folder().join(format!("nvrtc/{key:016x}"));
    if let Some(code) = read_entry(&entry) {
        return Ok(code);
    }
    let code = compiler.compile_to_cubin(text, &path.to_string_lossy(), &command_line)?;
    write_entry(&entry, &code);
    Ok(code)
}

/// Compiles `text` for its errors alone.
pub(super) fn check(path: &Path, text: &str, options: &Options) -> Result<()> {
    let library = Library::find(&nvrtc::LIBRARY)?;
    let compiler = nvrtc::Compiler::new(&library)?;
    let mut command_line = options.command_line(path, &library, CHECKED_TARGET)?;
    if compiler.version() >= SYNTAX_ONLY_VERSION {
        command_line.push("--fdevice-syntax-only".into());
    }
    compiler.compile(text, &path.to_string_lossy(), &command_line)?;
    Ok(())
}

/// An entry starts with the hash of its code, so that a damaged one is compiled again.
fn read_entry(entry: &Path) -> Option<Vec<u8>> {
    let stored = fs::read(entry).ok()?;
    let (checksum, code) = stored.split_first_chunk()?;
    (u64::from_le_bytes(*checksum) == hash(&code)).then(|| code.into())
}

fn write_entry(entry: &Path, code: &[u8]) {
    // A cache that cannot be written only costs time.
    let _ = write_whole(entry, |file| {
        file.write_all(&hash(&code).to_le_bytes())?;
        file.write_all(code)
    });
}

fn hash(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_are_followed_through_include_paths_and_defines() {
        let folder = tempfile::tempdir().unwrap();
        let outer = "#include \"inner.cuh\"\n#include <cuda_bf16.h>\n#include TILES";
        let inner = "#include <outer.cuh>";
        let tiles = "constexpr int TILE = 64;";
        for (name, text) in [
            ("outer.cuh", outer),
            ("inner.cuh", inner),
            ("tiles.cuh", tiles),
        ] {
            fs::write(folder.path().join(name), text).unwrap();
        }
        let options = Options {
            include_paths: vec![folder.path().into()],
            defines: [("TILES".into(), "<tiles.cuh>".into())].into(),
        };

        let source = "# include <outer.cuh>";
        let texts = with_includes_from("k.cu".as_ref(), source, &options).unwrap();
        assert_eq!(texts, [source, outer, inner, tiles]);
    }
}
