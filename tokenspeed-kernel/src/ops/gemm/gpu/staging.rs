//! How a block of a bandwidth-bound kernel streams its rows of `B`.

use crate::{Device, launch::cuda_struct};

/// What all blocks together ask into L2 while the previous kernel runs.
const PREFETCH_BYTES: usize = 6 << 20;
const CACHE_LINE_BYTES: usize = 128;

cuda_struct! {
    /// `Staging` of staging.cuh.
    pub struct Staging {
        rows: i32,
        stages: i32,
        prefetch_bytes: i32,
    }
}

impl Staging {
    /// For blocks that each take `rows` of the `all_rows`.
    pub fn new(device: &Device, rows: usize, all_rows: usize, stages: usize) -> Self {
        let lines_per_row = if device.overlaps() {
            PREFETCH_BYTES / all_rows / CACHE_LINE_BYTES
        } else {
            0
        };
        Self {
            rows: rows as i32,
            stages: stages as i32,
            prefetch_bytes: (lines_per_row * CACHE_LINE_BYTES) as i32,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Result, launch::check_struct, ops::launch::source};

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_structs_match_the_cuda_source() -> Result<()> {
        check_struct::<Staging>(&source("gemm/gpu/staging.cuh"))
    }
}
