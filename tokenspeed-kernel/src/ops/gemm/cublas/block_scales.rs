//! Block scales in the layouts that cuBLASLt reads, which the op's operands cannot have.

use crate::{
    CudaScratch, Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    launch::{Matrix, launch},
    ops::gemm::{Scales, gpu::params::Gemm},
};

static MODULE: Module = embed_ptx!("cublas_block_scales", sm_90);

/// The one architecture on which the library has these scales.
const ARCH: u32 = 90;
/// The library needs M to be a multiple of this, and pads the rows of `B`'s scales to one.
const SCALES_PER_VECTOR: usize = 4;
const THREADS: usize = 256;

/// Room for one call's copies.
pub struct BlockScales<'a> {
    original: &'a Gemm,
    a: Matrix,
    b: Matrix,
    /// Of the larger copy.
    most_scales: usize,
    _scratch: CudaScratch<'a>,
}

impl<'a> BlockScales<'a> {
    /// `None` for a product without block scales.
    pub fn reserve(device: &'a Device, gemm: &'a Gemm) -> Result<Option<Self>> {
        if !gemm.has_block_scales() {
            return Ok(None);
        }
        let [_, m, n, k] = gemm.sizes();
        if device.info().arch != ARCH || !m.is_multiple_of(SCALES_PER_VECTOR) {
            return Err(Error::unsupported(
                "cuBLASLt's block scales need sm_90 and M % 4 == 0",
            ));
        }

        let k_blocks = k.div_ceil(Scales::BLOCK);
        let b_pitch = k_blocks.next_multiple_of(SCALES_PER_VECTOR);
        let a_scales = k_blocks * m;
        let b_scales = n.div_ceil(Scales::BLOCK) * b_pitch;
        let scratch = device.cuda_scratch((a_scales + b_scales) * size_of::<f32>())?;
        Ok(Some(Self {
            original: gemm,
            a: Matrix {
                data: scratch.address(),
                pitch: m as u64,
            },
            b: Matrix {
                data: scratch.address() + (a_scales * size_of::<f32>()) as u64,
                pitch: b_pitch as u64,
            },
            most_scales: a_scales.max(b_scales),
            _scratch: scratch,
        }))
    }

    /// The product with the copies for its scales.
    pub fn product(&self) -> Gemm {
        let mut gemm = *self.original;
        gemm.params.a_scales = self.a;
        gemm.params.b_scales = self.b;
        gemm
    }

    /// Queues the kernel that writes the copies.
    pub fn fill(&self, device: &Device) -> Result<()> {
        let grid = Launch::new(self.most_scales.div_ceil(THREADS), THREADS as u32);
        // SAFETY: the op checked the scales' sizes, and the scratch has room for both copies.
        unsafe {
            launch(
                device,
                &MODULE,
                "lay_out_block_scales",
                grid,
                &[&self.original.params, &self.a, &self.b],
            )
        }
    }
}
