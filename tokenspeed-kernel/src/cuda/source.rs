//! A user's CUDA source, compiled when it is first needed and kept on disk.

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
};

use super::{Library, nvrtc};
use crate::{
    Error, Result,
    output::{cache_folder, decode_text, write_whole},
};

/// A source's text, then that of each header that it includes from beside it or from us. What is
/// neither is the toolkit's, which the compiler's version covers.
pub fn with_includes(path: &Path, text: &str) -> Result<Vec<String>> {
    let (mut texts, mut seen) = (Vec::new(), Vec::new());
    gather(path, text, &mut texts, &mut seen).map(|()| texts)
}

fn gather(path: &Path, text: &str, texts: &mut Vec<String>, seen: &mut Vec<PathBuf>) -> Result<()> {
    texts.push(text.replace("\r\n", "\n"));
    let name_in = |line: &str| {
        let rest = line
            .trim()
            .strip_prefix('#')?
            .trim()
            .strip_prefix("include")?
            .trim();
        rest.strip_prefix(['"', '<'])?
            .split(['"', '>'])
            .next()
            .map(String::from)
    };
    for name in text.lines().filter_map(name_in) {
        texts.extend(
            nvrtc::HEADERS
                .iter()
                .filter(|(own, _)| *own == name)
                .map(|(_, text)| text.replace("\r\n", "\n")),
        );
        let header = path.parent().unwrap_or(path).join(name).canonicalize();
        if let Some(header) = header
            .ok()
            .filter(|header| header.is_file() && !seen.contains(header))
        {
            seen.push(header.clone());
            gather(&header, &read(&header)?, texts, seen)?;
        }
    }
    Ok(())
}

/// Comments may be in any encoding.
pub fn read(path: &Path) -> Result<String> {
    fs::read(path)
        .map(|bytes| decode_text(&bytes))
        .map_err(|error| Error::io(path, error))
}

/// The machine code of `text` for compute capability `arch`. `path` names it in errors, and places its headers.
pub fn compile_cached(path: &Path, text: &str, arch: u32) -> Result<Vec<u8>> {
    let library = Library::find(&nvrtc::LIBRARY)?;
    let compiler = nvrtc::Compiler::new(&library)?;
    // The code is for this card alone, so it may use all of its instructions.
    let target = format!(
        "--gpu-architecture=sm_{arch}{}",
        if arch >= 90 { "a" } else { "" }
    );
    let folders = path
        .parent()
        .map(|folder| Path::new(".").join(folder))
        .into_iter()
        .chain(nvrtc::toolkit_paths(&library, "include"));
    let options: Vec<_> = [target, "--std=c++17".into(), "--generate-line-info".into()]
        .into_iter()
        .chain(folders.map(|folder| format!("-I{}", folder.display())))
        .collect();

    let key = hash(&(
        compiler.version(),
        path,
        &options,
        with_includes(path, text)?,
    ));
    let entry = cache_folder().join(format!("nvrtc/{key:016x}"));
    // An entry starts with the hash of its code, so that a damaged one is compiled again.
    let stored = fs::read(&entry).unwrap_or_default();
    if let Some((_, code)) = stored
        .split_first_chunk()
        .filter(|(sum, code)| u64::from_le_bytes(**sum) == hash(code))
    {
        return Ok(code.into());
    }
    let code = compiler.compile_to_cubin(text, &path.to_string_lossy(), &options)?;
    // A cache that cannot be written only costs time.
    let _ = write_whole(&entry, |file| {
        file.write_all(&hash(&&code[..]).to_le_bytes())
            .and_then(|()| file.write_all(&code))
    });
    Ok(code)
}

fn hash(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
