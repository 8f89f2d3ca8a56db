//! How a block of a bandwidth-bound kernel streams its rows of `B`.

use crate::Device;

/// What all blocks together ask into L2 while the previous kernel runs.
const PREFETCH_BYTES: usize = 6 << 20;

/// `Staging` of staging.cuh.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Staging {
    rows: i32,
    stages: i32,
    prefetch_bytes: i32,
}

impl Staging {
    /// For blocks that each take `rows` of the `all_rows`.
    pub fn new(device: &Device, rows: usize, all_rows: usize, stages: usize) -> Self {
        let prefetch_bytes = if device.overlaps() {
            PREFETCH_BYTES / all_rows / 128 * 128
        } else {
            0
        };
        Self {
            rows: rows as i32,
            stages: stages as i32,
            prefetch_bytes: prefetch_bytes as i32,
        }
    }
}
