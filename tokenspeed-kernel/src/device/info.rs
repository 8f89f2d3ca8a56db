//! What a device is, known without opening it.

use std::{fmt, str::FromStr};

use cudarc::driver::{result, sys::CUdevice_attribute as Attribute};
use serde::{Deserialize, Serialize};

use crate::{Error, Result, cuda};

/// Which device: the host, or a CUDA device by its ordinal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
#[non_exhaustive]
pub enum DeviceId {
    /// The host's processors and memory.
    Cpu,
    /// A CUDA device.
    Cuda(usize),
}

impl DeviceId {
    /// The first GPU if there is one, else the CPU.
    pub fn auto() -> Self {
        if cuda::device_count().is_ok_and(|count| count > 0) {
            Self::Cuda(0)
        } else {
            Self::Cpu
        }
    }

    /// Whether this is a CUDA device.
    pub fn is_cuda(self) -> bool {
        matches!(self, Self::Cuda(_))
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

impl FromStr for DeviceId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            _ => text
                .strip_prefix("cuda:")
                .and_then(|ordinal| ordinal.parse().ok())
                .map(Self::Cuda),
        }
        .ok_or_else(|| {
            Error::invalid(format!(
                "unknown device {text:?}; expected cpu, cuda or cuda:N"
            ))
        })
    }
}

impl TryFrom<String> for DeviceId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<DeviceId> for String {
    fn from(id: DeviceId) -> Self {
        id.to_string()
    }
}

/// The facts about a device that kernels and reports need.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Which device this is.
    pub id: DeviceId,
    /// Its product name.
    pub name: String,
    /// Compute capability as major·10 + minor; 0 for the CPU.
    pub arch: u32,
    /// Multiprocessors, or CPU threads.
    pub processors: usize,
    /// Bytes of memory. For the CPU, a container's limit counts.
    pub memory_bytes: u64,
    /// Bytes of the last-level cache; 0 if unknown.
    pub cache_bytes: u64,
    /// Bytes of shared memory that a block may have; 0 for the CPU.
    pub shared_bytes: usize,
    /// Highest processor clock in kHz; 0 for the CPU.
    pub clock_khz: u64,
    /// Highest memory clock in kHz; 0 for the CPU.
    pub memory_clock_khz: u64,
    /// Width of the memory bus in bits; 0 for the CPU.
    pub bus_bits: u64,
}

impl DeviceInfo {
    /// Asks the system or the driver. Creates no CUDA context.
    pub fn query(id: DeviceId) -> Result<Self> {
        match id {
            DeviceId::Cpu => Ok(Self::host()),
            DeviceId::Cuda(ordinal) => Self::cuda(ordinal),
        }
    }

    /// `nvidia:9.0` or `cpu:x86_64`.
    pub fn platform(&self) -> String {
        match self.id {
            DeviceId::Cpu => format!("cpu:{}", std::env::consts::ARCH),
            DeviceId::Cuda(_) => format!("nvidia:{}.{}", self.arch / 10, self.arch % 10),
        }
    }

    pub(super) fn host() -> Self {
        let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
        let field = |path, key: &str| {
            read(path)
                .lines()
                .find(|line| line.starts_with(key))?
                .split_once(':')
                .map(|(_, value)| value.trim().to_owned())
        };
        let kib = |text: &str| {
            text.trim()
                .trim_end_matches(['k', 'K', 'B', ' '])
                .parse::<u64>()
                .ok()
                .map(|kib| kib << 10)
        };
        let installed = field("/proc/meminfo", "MemTotal").and_then(|text| kib(&text));
        let limits = [
            "/sys/fs/cgroup/memory.max",
            "/sys/fs/cgroup/memory/memory.limit_in_bytes",
        ];
        let limits = limits
            .into_iter()
            .filter_map(|path| read(path).trim().parse().ok());
        let caches = (0..5).filter_map(|index| {
            kib(&read(&format!(
                "/sys/devices/system/cpu/cpu0/cache/index{index}/size"
            )))
        });
        Self {
            id: DeviceId::Cpu,
            name: field("/proc/cpuinfo", "model name").unwrap_or_else(|| "CPU".into()),
            arch: 0,
            processors: std::thread::available_parallelism().map_or(1, usize::from),
            memory_bytes: limits.chain(installed).min().unwrap_or(u64::MAX),
            cache_bytes: caches.max().unwrap_or(0),
            shared_bytes: 0,
            clock_khz: 0,
            memory_clock_khz: 0,
            bus_bits: 0,
        }
    }

    fn cuda(ordinal: usize) -> Result<Self> {
        let count = cuda::device_count()?;
        if ordinal >= count {
            return Err(Error::Unavailable(format!(
                "there is no cuda:{ordinal}: the driver sees {count} device(s)"
            )));
        }
        let device = result::device::get(ordinal as i32)?;
        let attribute = |which| {
            // SAFETY: `device` came from the driver.
            unsafe { result::device::get_attribute(device, which) }.map(|value| value as u64)
        };
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(Self {
            id: DeviceId::Cuda(ordinal),
            name: result::device::get_name(device)?,
            arch: (major * 10 + minor) as u32,
            processors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            // SAFETY: `device` came from the driver.
            memory_bytes: unsafe { result::device::total_mem(device) }? as u64,
            cache_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
            shared_bytes: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )? as usize,
            clock_khz: attribute(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?,
            memory_clock_khz: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?,
            bus_bits: attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?,
        })
    }
}
