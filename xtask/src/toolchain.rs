//! The CUDA compiler that writes the committed PTX.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use tokenspeed_kernel::cuda::{Library, nvrtc};

use crate::{run, target_dir};

/// A driver rejects PTX that is newer than itself, so this is the oldest CUDA that we support.
pub const VERSION: (u32, u32) = (12, 4);
/// NVRTC, the headers, `ptxas`, and CUB with libcu++. CUDA 12.4's own CUB does not compile under NVRTC.
const WHEELS: [&str; 4] = [
    "nvidia-cuda-nvrtc-cu12==12.4.127",
    "nvidia-cuda-runtime-cu12==12.4.127",
    "nvidia-cuda-nvcc-cu12==12.4.131",
    "nvidia-cuda-cccl-cu12==12.8.90",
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
        if let Ok(toolchain) = Self::from_wheels(&wheels) {
            return Ok(toolchain);
        }
        fetch_wheels(&wheels)?;
        Self::from_wheels(&wheels)
    }

    fn from_wheels(folder: &Path) -> Result<Self> {
        ensure!(
            folder.join("nvidia/cuda_cccl").is_dir(),
            "{} lacks CUB",
            folder.display()
        );
        Self::around(&Library::open(
            &folder.join("nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
        )?)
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

fn fetch_wheels(folder: &Path) -> Result<()> {
    eprintln!(
        "Fetching NVRTC {}.{} into {}",
        VERSION.0,
        VERSION.1,
        folder.display()
    );
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip", "install", "--quiet", "--upgrade", "--no-deps"])
        .args(["--only-binary=:all:", "--target"])
        .arg(folder)
        .args(WHEELS);
    run(&mut pip).context("cannot fetch NVRTC; install pip, or CUDA 12.4")
}
