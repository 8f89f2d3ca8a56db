//! The CUDA compiler that writes the committed PTX.

use std::{path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};
use tokenspeed_kernel::cuda::{Library, nvrtc};

use crate::{run, target_dir};

/// A driver rejects PTX that is newer than itself, so this is the oldest CUDA that we support.
pub const VERSION: (u32, u32) = (12, 4);
/// NVRTC, the headers, and `ptxas`.
const WHEELS: [&str; 3] = [
    "nvidia-cuda-nvrtc-cu12==12.4.127",
    "nvidia-cuda-runtime-cu12==12.4.127",
    "nvidia-cuda-nvcc-cu12==12.4.131",
];

pub struct Toolchain {
    pub compiler: nvrtc::Compiler,
    pub library: PathBuf,
    pub includes: Vec<PathBuf>,
    pub ptxas: PathBuf,
}

impl Toolchain {
    /// An installed CUDA of the right version, or else NVIDIA's wheels in the target folder.
    pub fn find() -> Result<Self> {
        let installed = Library::find(&nvrtc::LIBRARY)
            .ok()
            .and_then(|library| Self::around(&library).ok());
        if let Some(toolchain) = installed {
            return Ok(toolchain);
        }
        let wheels = target_dir().join(format!("cuda-{}.{}", VERSION.0, VERSION.1));
        let open = || {
            Self::around(&Library::open(
                &wheels.join("nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
            )?)
        };
        open().or_else(|_| {
            eprintln!(
                "Fetching NVRTC {}.{} into {}",
                VERSION.0,
                VERSION.1,
                wheels.display()
            );
            let pip = [
                "-m",
                "pip",
                "install",
                "--quiet",
                "--upgrade",
                "--no-deps",
                "--only-binary=:all:",
                "--target",
            ];
            run(Command::new("python3").args(pip).arg(&wheels).args(WHEELS))
                .context("cannot fetch NVRTC; install pip, or CUDA 12.4")?;
            open()
        })
    }

    /// Finds the rest beside the library, in a toolkit's layout or pip's.
    fn around(library: &Library) -> Result<Self> {
        let compiler = nvrtc::Compiler::new(library)?;
        ensure!(
            compiler.version() == VERSION,
            "{} is not NVRTC {VERSION:?}",
            library.path().display()
        );
        let ptxas = nvrtc::toolkit_paths(library, "bin/ptxas")
            .pop()
            .context("ptxas is missing")?;
        Ok(Self {
            compiler,
            library: library.path().into(),
            includes: nvrtc::include_paths(library),
            ptxas,
        })
    }
}
