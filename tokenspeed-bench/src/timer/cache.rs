//! Emptying the last-level cache.
//!
//! It is done by reading. Writing would leave dirty lines, whose write-back the next kernel pays for.

use std::{hint::black_box, sync::OnceLock};

use tokenspeed_kernel::{Device, DeviceInfo};

use crate::{Result, gpu};

/// Host memory that is several times the size of the cache.
pub struct HostBallast(Vec<u64>);

impl HostBallast {
    /// The process has one, since it is most of a small run's memory.
    pub fn get(cpu: &DeviceInfo) -> &'static Self {
        static SHARED: OnceLock<HostBallast> = OnceLock::new();
        // Not zeros: untouched pages would all map to the one zero page.
        SHARED.get_or_init(|| {
            Self(vec![
                1;
                (4 * cpu.cache_bytes).clamp(64 << 20, 1 << 30) as usize
                    / 8
            ])
        })
    }

    pub fn bytes(&self) -> usize {
        self.0.len() * 8
    }

    /// Every thread of the pool reads its share, so that each core's own caches are emptied too.
    pub fn read(&self) {
        rayon::broadcast(|thread| {
            let share = self
                .0
                .chunks(self.0.len().div_ceil(thread.num_threads()))
                .nth(thread.index())
                .unwrap_or_default();
            // Four streams at once keep more loads in flight than one.
            let quarter = share.len() / 4;
            let line = |at: usize| (0..4).fold(0, |sum, stream| sum ^ share[stream * quarter + at]);
            black_box((0..quarter).step_by(8).fold(0, |sum, at| sum ^ line(at)));
        });
    }
}

pub enum Evictor {
    Host(&'static HostBallast),
    Gpu(gpu::Ballast),
}

impl Evictor {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(match device.id().is_cuda() {
            true => Self::Gpu(gpu::Ballast::new(
                device,
                (4 * device.info().cache_bytes).max(64 << 20) as usize,
            )?),
            false => Self::Host(HostBallast::get(device.info())),
        })
    }

    pub fn evict(&self, device: &Device) -> Result<()> {
        match self {
            Self::Host(ballast) => ballast.read(),
            Self::Gpu(ballast) => ballast.read(device)?,
        }
        gpu::wait_for_all(device)
    }
}
