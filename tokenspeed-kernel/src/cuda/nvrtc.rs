//! Compiling CUDA source with NVRTC, which needs no GPU.

use std::{
    ffi::{CString, c_char, c_void},
    path::{Path, PathBuf},
    ptr,
};

use super::{Library, LibrarySpec, functions};
use crate::{Error, Result};

/// Where NVRTC is looked for.
pub const LIBRARY: LibrarySpec = LibrarySpec {
    name: "NVRTC",
    variable: "TOKENSPEED_KERNEL_NVRTC_PATH",
    files: &[("libnvrtc.so.13", 13), ("libnvrtc.so.12", 12)],
    wheel_folder: "cuda_nvrtc",
    purpose: "compiling .cu files at run time",
    remedy: "install the CUDA toolkit or the nvidia-cuda-nvrtc wheel",
};

/// Ours, which any source may include.
pub(crate) const HEADERS: [(&str, &str); 1] = [(
    "tokenspeed/cycle_trace.cuh",
    include_str!("../../include/tokenspeed/cycle_trace.cuh"),
)];

/// The copies of `inside`, such as `include`, that belong with the library, in a toolkit's layout or pip's.
pub fn toolkit_paths(library: &Library, inside: &str) -> Vec<PathBuf> {
    let Some(home) = library.path().parent().and_then(Path::parent) else {
        return Vec::new();
    };
    let homes = [
        home.to_owned(),
        home.with_file_name("cuda_runtime"),
        home.with_file_name("cuda_nvcc"),
    ];
    homes
        .iter()
        .map(|home| home.join(inside))
        .filter(|path| path.exists())
        .collect()
}

type Program = *mut c_void;

functions! {
    struct Api {
        fn nvrtcVersion(*mut i32, *mut i32) -> i32;
        fn nvrtcCreateProgram(*mut Program, *const c_char, *const c_char, i32, *const *const c_char, *const *const c_char) -> i32;
        fn nvrtcDestroyProgram(*mut Program) -> i32;
        fn nvrtcCompileProgram(Program, i32, *const *const c_char) -> i32;
        fn nvrtcGetProgramLogSize(Program, *mut usize) -> i32;
        fn nvrtcGetProgramLog(Program, *mut c_char) -> i32;
        fn nvrtcGetPTXSize(Program, *mut usize) -> i32;
        fn nvrtcGetCUBINSize(Program, *mut usize) -> i32;
        fn nvrtcGetCUBIN(Program, *mut c_char) -> i32;
        fn nvrtcGetPTX(Program, *mut c_char) -> i32;
    }
}

/// A loaded NVRTC.
pub struct Compiler {
    api: Api,
    version: (u32, u32),
}

impl Compiler {
    /// Takes the compiler's functions from `library`.
    pub fn new(library: &Library) -> Result<Self> {
        let api = Api::load(library)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are to live integers.
        unsafe { (api.nvrtcVersion)(&mut major, &mut minor) };
        // NVRTC opens this by bare name, which the loader cannot find in a wheel's folder.
        let builtins = library
            .path()
            .with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
        let _ = Library::open(&builtins);
        Ok(Self {
            api,
            version: (major as u32, minor as u32),
        })
    }

    /// The CUDA version of the PTX that it writes.
    pub fn version(&self) -> (u32, u32) {
        self.version
    }

    /// Compiles `source` to PTX. An error holds the compiler's log, which cites `file_name` and lines.
    pub fn compile(&self, source: &str, file_name: &str, options: &[String]) -> Result<String> {
        self.run(source, file_name, options, false)
            .map(|ptx| text_of(&ptx))
    }

    /// The same to machine code, which also loads on a driver that is older than the compiler.
    pub(super) fn compile_to_cubin(
        &self,
        source: &str,
        file_name: &str,
        options: &[String],
    ) -> Result<Vec<u8>> {
        self.run(source, file_name, options, true)
    }

    fn run(
        &self,
        source: &str,
        file_name: &str,
        options: &[String],
        to_cubin: bool,
    ) -> Result<Vec<u8>> {
        let c_text = |text: &str| {
            CString::new(text).map_err(|_| Error::invalid(format!("{file_name}: holds a NUL byte")))
        };
        let (source, name) = (c_text(source)?, c_text(file_name)?);
        let options = options
            .iter()
            .map(|option| c_text(option))
            .collect::<Result<Vec<_>>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let [(header_name, header)] = HEADERS;
        let (api, header_name, header) = (&self.api, c_text(header_name)?, c_text(header)?);
        let mut program = ptr::null_mut();
        // SAFETY: every string outlives the program, and each buffer has the size NVRTC asked for.
        unsafe {
            let mut code = (api.nvrtcCreateProgram)(
                &mut program,
                source.as_ptr(),
                name.as_ptr(),
                1,
                &header.as_ptr(),
                &header_name.as_ptr(),
            );
            if code == 0 {
                code = (api.nvrtcCompileProgram)(program, options.len() as i32, options.as_ptr());
            }
            let (size_of, read) = match code {
                0 if to_cubin => (api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
                0 => (api.nvrtcGetPTXSize, api.nvrtcGetPTX),
                _ => (api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog),
            };
            let mut size = 0;
            size_of(program, &mut size);
            let mut bytes = vec![0u8; size + 1];
            read(program, bytes.as_mut_ptr().cast());
            (api.nvrtcDestroyProgram)(&mut program);
            if code == 0 {
                Ok(bytes)
            } else {
                Err(Error::Vendor {
                    call: "NVRTC",
                    code,
                    message: text_of(&bytes),
                })
            }
        }
    }
}

fn text_of(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').into()
}
