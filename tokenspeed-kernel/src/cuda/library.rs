//! Finding a vendor library: by a variable, in a CUDA toolkit, or where pip puts it.

use std::{
    env,
    ffi::{CStr, c_char},
    path::{Path, PathBuf},
};

use libloading::os::unix;

use crate::{Error, Result};

/// How to recognise one library.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LibrarySpec {
    /// Its name in messages.
    pub name: &'static str,
    /// The variable that may give its file or folder. When set, nothing else is tried.
    pub variable: &'static str,
    /// Its file names, best first, each with the oldest CUDA major version that can run it.
    pub files: &'static [(&'static str, u32)],
    /// Its folder under `site-packages/nvidia` in CUDA 12's wheels.
    pub wheel_folder: &'static str,
    /// What it is needed for.
    pub purpose: &'static str,
    /// What to install.
    pub remedy: &'static str,
}

/// A loaded library. It is never unloaded, so its functions stay valid.
#[derive(Debug)]
pub struct Library {
    handle: &'static unix::Library,
    path: PathBuf,
}

impl Library {
    /// Loads the first copy that suits the driver. One that the process already has comes first.
    pub fn find(spec: &LibrarySpec) -> Result<Self> {
        let newest = super::driver_version().map_or(u32::MAX, |(major, _)| major);
        let files: Vec<_> = spec
            .files
            .iter()
            .filter(|file| file.1 <= newest)
            .map(|file| file.0)
            .collect();
        if let Some(given) = env::var_os(spec.variable).filter(|given| !given.is_empty()) {
            let given = PathBuf::from(given);
            let inside = files
                .iter()
                .map(|file| given.join(file))
                .find(|path| path.is_file());
            return Self::open(inside.as_ref().unwrap_or(&given)).map_err(|error| {
                Error::Unavailable(format!("{} from {}: {error}", spec.name, spec.variable))
            });
        }
        let loaded = files
            .iter()
            .find_map(|file| Self::open_with(file.as_ref(), libc::RTLD_NOLOAD).ok());
        let in_folder = |folder: PathBuf| {
            files
                .iter()
                .find_map(|file| Self::open(&folder.join(file)).ok())
        };
        loaded
            .or_else(|| {
                search_folders(spec.wheel_folder)
                    .into_iter()
                    .find_map(in_folder)
            })
            .ok_or_else(|| {
                Error::Unavailable(format!(
                    "{} was not found ({}): {}, or set {} to its path",
                    spec.name,
                    files.join(", "),
                    spec.remedy,
                    spec.variable
                ))
            })
    }

    /// Loads exactly this file.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, 0)
    }

    fn open_with(path: &Path, flags: i32) -> Result<Self> {
        // SAFETY: the file is a vendor library or one that the user named; loading it is the intent.
        let handle =
            unsafe { unix::Library::open(Some(path), flags | unix::RTLD_LAZY | unix::RTLD_LOCAL) };
        let handle = handle.map_err(|error| {
            let cause =
                std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            Error::Unavailable(format!("cannot load {}: {cause}", path.display()))
        })?;
        let (raw, mut map) = (handle.into_raw(), std::ptr::null::<[*const c_char; 2]>());
        // SAFETY: the handle is live, and a link map starts with an address and then the file's name.
        unsafe {
            let is_known = libc::dlinfo(raw, libc::RTLD_DI_LINKMAP, (&raw mut map).cast()) == 0;
            let path = if is_known && !path.is_absolute() {
                c_text((*map)[1]).into()
            } else {
                path.to_owned()
            };
            Ok(Self {
                handle: Box::leak(Box::new(unix::Library::from_raw(raw))),
                path,
            })
        }
    }

    /// The file that was loaded.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The function called `name`.
    ///
    /// # Safety
    /// `F` must be the `extern "C"` function pointer type of that symbol.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type.
        let symbol = unsafe { self.handle.get::<F>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| {
            Error::Unavailable(format!("{} has no function {name}", self.path.display()))
        })
    }
}

/// Declares a table of a library's functions, with `load` to fill it.
macro_rules! functions {
    ($visibility:vis struct $table:ident { $(fn $name:ident($($argument:ty),* $(,)?) $(-> $output:ty)?;)* }) => {
        #[allow(non_snake_case, clippy::type_complexity)]
        $visibility struct $table {
            $($visibility $name: unsafe extern "C" fn($($argument),*) $(-> $output)?,)*
        }

        impl $table {
            $visibility fn load(library: &$crate::cuda::Library) -> $crate::Result<Self> {
                // SAFETY: each signature is declared as in the vendor's header.
                Ok(unsafe { Self { $($name: library.function(stringify!($name))?,)* } })
            }
        }
    };
}
pub(crate) use functions;

/// Copies a string that a library owns.
///
/// # Safety
/// `pointer` must be null or a C string.
pub(crate) unsafe fn c_text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        "<unnamed>".into()
    } else {
        // SAFETY: the caller vouches for a pointer that is not null.
        unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into()
    }
}

/// The empty path stands for the system loader's own search.
fn search_folders(wheel_folder: &str) -> Vec<PathBuf> {
    let from_variables = |names: &[&str]| {
        names
            .iter()
            .filter_map(env::var_os)
            .map(PathBuf::from)
            .collect::<Vec<_>>()
    };
    let in_toolkits = |roots: Vec<PathBuf>| {
        roots
            .into_iter()
            .flat_map(|root| ["lib64", "lib", "extras/CUPTI/lib64"].map(|folder| root.join(folder)))
    };
    let mut folders: Vec<_> =
        in_toolkits(from_variables(&["CUDA_HOME", "CUDA_PATH", "ROCM_PATH"])).collect();
    folders.push(PathBuf::new());
    let mut installed = children_named(Path::new("/usr/local"), "cuda");
    installed.extend(["/opt/cuda", "/opt/rocm"].map(PathBuf::from));
    folders.extend(in_toolkits(installed));

    let mut prefixes = from_variables(&["VIRTUAL_ENV", "CONDA_PREFIX"]);
    let programs = env::var_os("PATH").unwrap_or_default();
    prefixes.extend(env::split_paths(&programs).filter_map(|bin| bin.parent().map(Path::to_owned)));
    prefixes.extend(env::home_dir().map(|home| home.join(".local")));
    // A relative entry would load code from whatever folder the program happens to run in.
    for prefix in prefixes.iter().filter(|prefix| prefix.is_absolute()) {
        folders.extend(wheel_folders(prefix, wheel_folder));
    }
    folders
}

fn wheel_folders(prefix: &Path, wheel_folder: &str) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for python in children_named(&prefix.join("lib"), "python3") {
        for packages in ["site-packages", "dist-packages"] {
            let nvidia = python.join(packages).join("nvidia");
            folders.extend(["cu13", wheel_folder].map(|folder| nvidia.join(folder).join("lib")));
        }
    }
    folders.retain(|folder| folder.is_dir());
    folders
}

fn children_named(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut children: Vec<_> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
        .collect();
    children.sort();
    children
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_wheel_layouts_are_searched_newest_first() {
        let prefix = tempfile::tempdir().unwrap();
        let nvidia = prefix.path().join("lib/python3.12/site-packages/nvidia");
        let expected = [nvidia.join("cu13/lib"), nvidia.join("cuda_cupti/lib")];
        expected
            .iter()
            .for_each(|folder| std::fs::create_dir_all(folder).unwrap());
        assert_eq!(wheel_folders(prefix.path(), "cuda_cupti"), expected);
    }

    #[test]
    fn a_missing_library_names_its_files_and_remedy() {
        let spec = LibrarySpec {
            purpose: "",
            name: "Nothing",
            variable: "TOKENSPEED_KERNEL_NOTHING_PATH",
            files: &[("libtokenspeed-nothing.so.1", 0)],
            wheel_folder: "nothing",
            remedy: "install nothing",
        };
        assert_eq!(
            Library::find(&spec).unwrap_err().to_string(),
            "Nothing was not found (libtokenspeed-nothing.so.1): install nothing, \
             or set TOKENSPEED_KERNEL_NOTHING_PATH to its path"
        );
    }
}
