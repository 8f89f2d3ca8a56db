//! `doctor`: what this machine has, and what to install for the rest.

use std::process::Command;

use tokenspeed_kernel::{
    DeviceId, DeviceInfo,
    cuda::{self, Library, cudarc::driver::sys::CUDA_VERSION},
};

use crate::{App, Result, terminal};

/// The CUDA version of the built-in PTX.
const OLDEST_DRIVER: (u32, u32) = (12, 4);

/// The CUDA version that cudarc's bindings were built for. CUDA writes 12.4 as 12040.
const BINDINGS: (u32, u32) = (CUDA_VERSION / 1000, CUDA_VERSION % 1000 / 10);

#[derive(clap::Args)]
struct Flags {}

/// Adds the command `doctor`.
pub fn doctor(app: &mut App) {
    app.add_command(
        "doctor",
        "Say which devices and libraries were found, and what to install for the rest",
        run,
    );
}

fn line(is_fine: bool, subject: &str, details: impl std::fmt::Display) -> Result<()> {
    terminal::print(format_args!(
        "{:8} {subject:9} {details}",
        if is_fine { "found" } else { "MISSING" }
    ))
}

fn cpu_features() -> &'static str {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw") {
        return "AVX-512";
    } else if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        return "AVX2 and FMA";
    }
    "baseline vectors only"
}

/// The version of the `nvcc` on the path, which `cuda-version-from-build-system` would take.
fn toolkit_version() -> Option<(u32, u32)> {
    let output = Command::new("nvcc").arg("--version").output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout);

    // One line reads "Cuda compilation tools, release 12.4, V12.4.131".
    let (_, release) = text.split_once(", release ")?;
    let (version, _) = release.split_once(',')?;
    let (major, minor) = version.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

/// How to build bindings for the toolkit, or else the driver, if it has another version.
fn bindings_remedy() -> Option<String> {
    let (installed, version, feature) = match toolkit_version() {
        Some(version) => ("nvcc", version, "cuda-version-from-build-system"),
        None => (
            "the driver",
            cuda::driver_version().ok()?,
            "that version's cuda-* feature",
        ),
    };
    if version == BINDINGS {
        return None;
    }

    let (major, minor) = version;
    Some(format!(
        "; {installed} is for {major}.{minor}. If other users of cudarc need that version, turn off \
         the default features of tokenspeed-kernel and tokenspeed-bench, and turn on builtin and {feature}"
    ))
}

fn print_bindings() -> Result<()> {
    let (major, minor) = BINDINGS;
    let remedy = bindings_remedy().unwrap_or_default();
    let details = format!("bindings for CUDA {major}.{minor}{remedy}");
    line(true, "cudarc", details)
}

fn run(_: Flags) -> Result<()> {
    let cpu = DeviceInfo::query(DeviceId::Cpu)?;
    line(
        true,
        "CPU",
        format_args!(
            "{}, {} threads, {}",
            cpu.name,
            cpu.processors,
            cpu_features()
        ),
    )?;
    match cuda::driver_version() {
        Ok(version @ (major, minor)) => {
            let path = Library::open("libcuda.so.1".as_ref())
                .map_or("the system".into(), |library| {
                    library.path().display().to_string()
                });
            let remedy = if version < OLDEST_DRIVER {
                "; the built-in kernels need NVIDIA's driver 550 or later"
            } else {
                ""
            };
            line(
                remedy.is_empty(),
                "driver",
                format_args!("for CUDA {major}.{minor}, from {path}{remedy}"),
            )?;
        }
        Err(error) => line(
            false,
            "driver",
            format_args!("{error}. GPU kernels need NVIDIA's driver 550 or later"),
        )?,
    }
    print_bindings()?;
    for id in (0..cuda::device_count().unwrap_or(0)).map(DeviceId::Cuda) {
        match DeviceInfo::query(id) {
            Ok(DeviceInfo {
                name,
                arch,
                processors,
                memory_bytes,
                ..
            }) => {
                let remedy = if arch < 80 {
                    "; the built-in kernels need sm_80 or later"
                } else {
                    ""
                };
                let details = format_args!(
                    "{name}, sm_{arch}, {processors} multiprocessors, {} GiB{remedy}",
                    memory_bytes >> 30
                );
                line(remedy.is_empty(), &id.to_string(), details)?;
            }
            Err(error) => line(false, &id.to_string(), error)?,
        }
    }
    for library in cuda::LIBRARIES {
        match Library::find(library) {
            Ok(found) => line(true, library.name, found.path().display())?,
            Err(error) => line(
                false,
                library.name,
                format_args!("For {}. {error}", library.purpose),
            )?,
        }
    }
    let tool = std::env::var_os("NVTX_INJECTION64_PATH")
        .map(|path| format!("ranges go to {}", path.display()));
    line(
        true,
        "NVTX",
        tool.unwrap_or("built in; ranges go to Nsight when it starts the program".into()),
    )
}
