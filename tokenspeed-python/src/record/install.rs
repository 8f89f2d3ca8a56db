//! The files and variables that make a program load the recorder.

use std::{
    env,
    ffi::{CStr, OsStr, OsString, c_void},
    fs::{self, Permissions},
    mem::{self, offset_of},
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use object::{Object, ObjectSection, ObjectSymbol, elf, read::elf::ElfFile64};
use tokenspeed_bench::{Error, Result};

/// The path of the Python module.
pub const MODULE: &str = "TOKENSPEED_RECORD_MODULE";
const INJECTION: &str = "CUDA_INJECTION64_PATH";
/// `_record_hook.py` knows this name too.
const COPY: &str = "libtokenspeed_record.so";

/// Fills the empty `folder`, and returns the variables.
pub fn install(folder: &Path) -> Result<Vec<(&'static str, OsString)>> {
    let module = own_path().ok_or_else(|| Error::failure("cannot find the package's library"))?;
    let copy = folder.join(COPY);
    write_copy(&module, &copy)?;
    for (source, name) in [
        ("_record_hook.py", "sitecustomize.py"),
        ("_record_pytorch.py", "_tokenspeed_record_pytorch.py"),
    ] {
        let source = module.with_file_name(source);
        fs::copy(&source, folder.join(name)).map_err(|error| Error::in_file(&source, error))?;
    }

    let mut variables = vec![
        (MODULE, module.into()),
        ("PYTHONPATH", python_path(folder)?),
    ];
    match env::var_os(INJECTION).filter(|other| !other.is_empty()) {
        Some(other) => eprintln!(
            "warning: GPU work is not recorded: another tool, such as Nsight, holds CUPTI ({INJECTION} is {other:?})"
        ),
        None => variables.push((INJECTION, copy.into())),
    }
    Ok(variables)
}

fn python_path(folder: &Path) -> Result<OsString> {
    let mut path = env::join_paths([folder])
        .map_err(|_| Error::usage("the folder's path has a colon, which PYTHONPATH cannot hold"))?;
    // An empty entry would stand for the current folder.
    if let Some(users) = env::var_os("PYTHONPATH").filter(|users| !users.is_empty()) {
        path.push(":");
        path.push(users);
    }
    Ok(path)
}

fn write_copy(module: &Path, copy: &Path) -> Result<()> {
    let mut library = fs::read(module).map_err(|error| Error::in_file(module, error))?;
    weaken_python_symbols(&mut library)
        .ok_or_else(|| Error::in_file(module, "this is no 64-bit ELF library"))?;
    fs::write(copy, library)
        .and_then(|()| fs::set_permissions(copy, Permissions::from_mode(0o755)))
        .map_err(|error| Error::in_file(copy, error))?;

    let path = std::ffi::CString::new(copy.as_os_str().as_bytes()).map_err(Error::usage)?;
    // SAFETY: the path is a C string.
    if unsafe { libc::access(path.as_ptr(), libc::X_OK) } != 0 {
        return Err(Error::usage(
            "programs cannot load a library from the output folder, which is mounted noexec; give -o another",
        ));
    }
    Ok(())
}

/// A process with no Python refuses to load a library that needs Python's symbols, unless they are weak.
/// No linker can be told to make them so.
fn weaken_python_symbols(library: &mut [u8]) -> Option<()> {
    let file = ElfFile64::<object::Endianness>::parse(&*library).ok()?;
    let (table, _) = file.section_by_name(".dynsym")?.file_range()?;
    let mut positions = Vec::new();
    for symbol in file.dynamic_symbols() {
        let name = symbol.name().ok()?.trim_start_matches('_');
        if symbol.is_undefined() && name.starts_with("Py") {
            let entry = table as usize + symbol.index().0 * size_of::<libc::Elf64_Sym>();
            positions.push(entry + offset_of!(libc::Elf64_Sym, st_info));
        }
    }
    // The binding is the upper half of that byte.
    for position in positions {
        let info = library.get_mut(position)?;
        *info = elf::STB_WEAK << 4 | *info & 0xf;
    }
    Some(())
}

/// The file that this library was loaded from.
pub fn own_path() -> Option<PathBuf> {
    // SAFETY: `Dl_info` is plain data, and on success `dladdr` has filled its name with a C string.
    let name = unsafe {
        let mut own: libc::Dl_info = mem::zeroed();
        let is_found = libc::dladdr(own_path as *const c_void, &mut own) != 0;
        is_found.then(|| CStr::from_ptr(own.dli_fname))?
    };
    fs::canonicalize(OsStr::from_bytes(name.to_bytes())).ok()
}
