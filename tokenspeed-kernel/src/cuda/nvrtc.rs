//! Compiling CUDA source with NVRTC, which needs no GPU.

use std::{
    ffi::{CString, c_char, c_void},
    path::{Path, PathBuf},
    ptr,
};

use super::{HEADERS, Library, LibrarySpec, functions};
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

/// The copies of `inside`, such as `include`, that belong with the library, in a toolkit's layout or pip's.
pub fn toolkit_paths(library: &Library, inside: &str) -> Vec<PathBuf> {
    let Some(home) = library.path().parent().and_then(Path::parent) else {
        return Vec::new();
    };
    let homes = [
        home.to_owned(),
        home.with_file_name("cuda_runtime"),
        home.with_file_name("cuda_nvcc"),
        home.with_file_name("cuda_cccl"),
    ];
    homes
        .iter()
        .map(|home| home.join(inside))
        .filter(|path| path.exists())
        .collect()
}

/// The folders of the toolkit's headers. CUDA 13 keeps CUB and libcu++ in one of their own.
pub fn include_paths(library: &Library) -> Vec<PathBuf> {
    ["include", "include/cccl"]
        .iter()
        .flat_map(|inside| toolkit_paths(library, inside))
        .collect()
}

type Program = *mut c_void;

const SUCCESS: i32 = 0;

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
        let mut major = 0;
        let mut minor = 0;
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
        let program = self.compile_program(source, file_name, options)?;
        Ok(text_of(
            &program.output(self.api.nvrtcGetPTXSize, self.api.nvrtcGetPTX),
        ))
    }

    /// The same to machine code, which also loads on a driver that is older than the compiler.
    pub(super) fn compile_to_cubin(
        &self,
        source: &str,
        file_name: &str,
        options: &[String],
    ) -> Result<Vec<u8>> {
        let program = self.compile_program(source, file_name, options)?;
        Ok(program.output(self.api.nvrtcGetCUBINSize, self.api.nvrtcGetCUBIN))
    }

    fn compile_program(
        &self,
        source: &str,
        file_name: &str,
        options: &[String],
    ) -> Result<OwnedProgram<'_>> {
        let c_text = |text: &str| {
            CString::new(text).map_err(|_| Error::invalid(format!("{file_name}: holds a NUL byte")))
        };
        let source = c_text(source)?;
        let name = c_text(file_name)?;
        let options = options
            .iter()
            .map(|option| c_text(option))
            .collect::<Result<Vec<_>>>()?;
        let mut header_names = Vec::new();
        let mut header_texts = Vec::new();
        for (name, text) in HEADERS {
            header_names.push(c_text(name)?);
            header_texts.push(c_text(text)?);
        }

        let api = &self.api;
        let mut program = OwnedProgram {
            api,
            raw: ptr::null_mut(),
        };
        // SAFETY: the strings outlive the call, which copies them, and both arrays have the length given.
        let mut code = unsafe {
            (api.nvrtcCreateProgram)(
                &mut program.raw,
                source.as_ptr(),
                name.as_ptr(),
                HEADERS.len() as i32,
                pointers(&header_texts).as_ptr(),
                pointers(&header_names).as_ptr(),
            )
        };
        if code == SUCCESS {
            // SAFETY: the program is live, and the array has the length given.
            code = unsafe {
                (api.nvrtcCompileProgram)(
                    program.raw,
                    options.len() as i32,
                    pointers(&options).as_ptr(),
                )
            };
        }
        if code != SUCCESS {
            let log = program.output(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog);
            return Err(Error::Vendor {
                call: "NVRTC",
                code,
                message: text_of(&log),
            });
        }
        Ok(program)
    }
}

/// Destroyed when dropped. NVRTC answers a null program with an error.
struct OwnedProgram<'a> {
    api: &'a Api,
    raw: Program,
}

impl OwnedProgram<'_> {
    /// The log or the code, by NVRTC's pair of functions for it. Empty if there is none.
    fn output(
        &self,
        size_of: unsafe extern "C" fn(Program, *mut usize) -> i32,
        read: unsafe extern "C" fn(Program, *mut c_char) -> i32,
    ) -> Vec<u8> {
        let mut size = 0;
        // SAFETY: the pointer is to a live value.
        unsafe { size_of(self.raw, &mut size) };
        let mut bytes = vec![0u8; size];
        if size > 0 {
            // SAFETY: the buffer has the size that NVRTC asked for.
            unsafe { read(self.raw, bytes.as_mut_ptr().cast()) };
        }
        bytes
    }
}

impl Drop for OwnedProgram<'_> {
    fn drop(&mut self) {
        // SAFETY: nothing uses the program afterwards.
        unsafe { (self.api.nvrtcDestroyProgram)(&mut self.raw) };
    }
}

fn pointers(texts: &[CString]) -> Vec<*const c_char> {
    texts.iter().map(|text| text.as_ptr()).collect()
}

fn text_of(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').into()
}
