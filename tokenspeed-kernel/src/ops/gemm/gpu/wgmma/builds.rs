//! The kernels that wgmma.cu is compiled into.

use crate::{
    DType, Error, Result,
    cuda::{Module, embed_ptx},
    ops::{gemm::gpu::params::Gemm, launch::SWIZZLE_BYTES},
};

/// What a K block has of each row.
pub const K_BLOCK_BYTES: usize = SWIZZLE_BYTES;
/// The rows of a tile that one consumer warpgroup takes.
pub const WGMMA_M: usize = 64;
pub const MAX_CONSUMERS: usize = 3;
pub const MAX_WIDTH: usize = 256;

/// A module, and the widths of its tiles.
struct Build {
    module: Module,
    widths: [usize; 4],
}

macro_rules! build {
    ($name:literal, $widths:expr) => {
        Build {
            module: embed_ptx!($name, sm_90a),
            widths: $widths,
        }
    };
}

static FP16: [Build; 8] = [
    build!("wgmma_fp16_32", [8, 16, 24, 32]),
    build!("wgmma_fp16_64", [40, 48, 56, 64]),
    build!("wgmma_fp16_96", [72, 80, 88, 96]),
    build!("wgmma_fp16_128", [104, 112, 120, 128]),
    build!("wgmma_fp16_160", [136, 144, 152, 160]),
    build!("wgmma_fp16_192", [168, 176, 184, 192]),
    build!("wgmma_fp16_224", [200, 208, 216, 224]),
    build!("wgmma_fp16_256", [232, 240, 248, 256]),
];
static BF16: [Build; 8] = [
    build!("wgmma_bf16_32", [8, 16, 24, 32]),
    build!("wgmma_bf16_64", [40, 48, 56, 64]),
    build!("wgmma_bf16_96", [72, 80, 88, 96]),
    build!("wgmma_bf16_128", [104, 112, 120, 128]),
    build!("wgmma_bf16_160", [136, 144, 152, 160]),
    build!("wgmma_bf16_192", [168, 176, 184, 192]),
    build!("wgmma_bf16_224", [200, 208, 216, 224]),
    build!("wgmma_bf16_256", [232, 240, 248, 256]),
];
static FP8: [Build; 7] = [
    build!("wgmma_fp8_32", [8, 16, 24, 32]),
    build!("wgmma_fp8_64", [40, 48, 56, 64]),
    build!("wgmma_fp8_96", [72, 80, 88, 96]),
    build!("wgmma_fp8_128", [104, 112, 120, 128]),
    build!("wgmma_fp8_160", [136, 144, 152, 160]),
    build!("wgmma_fp8_192", [168, 176, 184, 192]),
    build!("wgmma_fp8_256", [208, 224, 240, 256]),
];
static FP8_BLOCK: [Build; 5] = [
    build!("wgmma_block_32", [8, 16, 24, 32]),
    build!("wgmma_block_64", [40, 48, 56, 64]),
    build!("wgmma_block_128", [80, 96, 112, 128]),
    build!("wgmma_block_192", [144, 160, 176, 192]),
    build!("wgmma_block_256", [208, 224, 240, 256]),
];
static FP16_TRANSPOSED: [Build; 1] = [build!("wgmma_fp16_kn_256", [64, 128, 192, 256])];
static BF16_TRANSPOSED: [Build; 1] = [build!("wgmma_bf16_kn_256", [64, 128, 192, 256])];
static FP16_FUSED: [Build; 1] = [build!("wgmma_fp16_fused", FUSED_WIDTHS)];
static BF16_FUSED: [Build; 1] = [build!("wgmma_bf16_fused", FUSED_WIDTHS)];
static FP8_FUSED: [Build; 1] = [build!("wgmma_fp8_fused", FUSED_WIDTHS)];
static FP8_BLOCK_FUSED: [Build; 1] = [build!("wgmma_block_fused", FUSED_WIDTHS)];
const FUSED_WIDTHS: [usize; 4] = [32, 64, 128, 256];

/// What is multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operands {
    Fp16,
    Bf16,
    Fp8,
    Fp8WithBlockScales,
    Fp16WithTransposedB,
    Bf16WithTransposedB,
}

impl Operands {
    fn of(gemm: &Gemm) -> Result<Self> {
        match (gemm.dtype, gemm.is_b_transposed) {
            (DType::F16, false) => Ok(Self::Fp16),
            (DType::F16, true) => Ok(Self::Fp16WithTransposedB),
            (DType::BF16, false) => Ok(Self::Bf16),
            (DType::BF16, true) => Ok(Self::Bf16WithTransposedB),
            (DType::F8E4M3, false) if gemm.has_block_scales() => Ok(Self::Fp8WithBlockScales),
            (DType::F8E4M3, false) => Ok(Self::Fp8),
            (dtype, _) => Err(Error::unsupported(format!(
                "wgmma cannot read this b in {dtype}: only fp16 and bf16 may be stored as [K, N]"
            ))),
        }
    }
}

/// The kernels that differ only in their tiles' width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Family {
    pub operands: Operands,
    /// Whether they have the code for SwiGLU and a residual.
    pub is_fused: bool,
}

impl Family {
    pub fn of(gemm: &Gemm) -> Result<Self> {
        if gemm.is_fused() && gemm.is_b_transposed {
            return Err(Error::unsupported(
                "needs b stored as [N, K] for swiglu or a residual",
            ));
        }
        Ok(Self {
            operands: Operands::of(gemm)?,
            is_fused: gemm.is_fused(),
        })
    }

    fn builds(self) -> &'static [Build] {
        match (self.operands, self.is_fused) {
            (Operands::Fp16, false) => &FP16,
            (Operands::Fp16, true) => &FP16_FUSED,
            (Operands::Bf16, false) => &BF16,
            (Operands::Bf16, true) => &BF16_FUSED,
            (Operands::Fp8, false) => &FP8,
            (Operands::Fp8, true) => &FP8_FUSED,
            (Operands::Fp8WithBlockScales, false) => &FP8_BLOCK,
            (Operands::Fp8WithBlockScales, true) => &FP8_BLOCK_FUSED,
            (Operands::Fp16WithTransposedB, _) => &FP16_TRANSPOSED,
            (Operands::Bf16WithTransposedB, _) => &BF16_TRANSPOSED,
        }
    }

    /// From the narrowest up.
    pub fn widths(self) -> impl Iterator<Item = usize> {
        self.builds().iter().flat_map(|build| build.widths)
    }

    pub fn module(self, width: usize) -> Option<&'static Module> {
        let has_it = |build: &&Build| build.widths.contains(&width);
        self.builds().iter().find(has_it).map(|build| &build.module)
    }

    pub fn is_fp8(self) -> bool {
        self.operands == Operands::Fp8 || self.has_block_scales()
    }

    pub fn has_block_scales(self) -> bool {
        self.operands == Operands::Fp8WithBlockScales
    }

    pub fn is_b_transposed(self) -> bool {
        use Operands::{Bf16WithTransposedB, Fp16WithTransposedB};
        matches!(self.operands, Fp16WithTransposedB | Bf16WithTransposedB)
    }

    /// Whether a tile may start at any row of `B`. It may not if `B` has block scales, nor if TMA
    /// counts that coordinate in 16 bytes.
    pub fn has_free_b_rows(self) -> bool {
        !self.has_block_scales() && !self.is_b_transposed()
    }

    /// Whether a tile's rows may come from `B`.
    pub fn may_swap(self) -> bool {
        self.has_free_b_rows() && !self.is_fused
    }

    /// `k_blocks_per_stage` of wgmma.cu.
    pub fn k_blocks_per_stage(self, width: usize) -> usize {
        match width {
            ..=32 if self.is_fp8() => 4,
            ..=64 => 2,
            _ => 1,
        }
    }

    /// `MAX_CONSUMERS` of kernel.cuh.
    pub fn max_consumers(self, width: usize) -> usize {
        let partial_sums = if self.is_fp8() {
            self.k_blocks_per_stage(width)
        } else {
            0
        };
        let sums = width / 2 * (1 + partial_sums);
        let has_registers = sums <= 128 && width <= 200 && !self.has_block_scales();
        if has_registers { MAX_CONSUMERS } else { 2 }
    }
}
