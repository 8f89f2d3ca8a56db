// GEMM for Hopper: persistent blocks in which two producer threads issue TMA loads, and up to three
// consumer warpgroups multiply. While those store a tile, the next is already being loaded.
//
// Only a tile's width is compiled in. Its rows, which operand they come from, the stages and the
// cluster are arguments, so the launcher can fit the tiles to the product and the card.
//
// A module has four widths, which keeps short the compilation that a first call waits for.
// builds.rs lists the same.
// clang-format off
// module: wgmma_fp16_32 sm_90a -DTYPE=Fp16 -DW0=8 -DW1=16 -DW2=24 -DW3=32
// module: wgmma_fp16_64 sm_90a -DTYPE=Fp16 -DW0=40 -DW1=48 -DW2=56 -DW3=64
// module: wgmma_fp16_96 sm_90a -DTYPE=Fp16 -DW0=72 -DW1=80 -DW2=88 -DW3=96
// module: wgmma_fp16_128 sm_90a -DTYPE=Fp16 -DW0=104 -DW1=112 -DW2=120 -DW3=128
// module: wgmma_fp16_160 sm_90a -DTYPE=Fp16 -DW0=136 -DW1=144 -DW2=152 -DW3=160
// module: wgmma_fp16_192 sm_90a -DTYPE=Fp16 -DW0=168 -DW1=176 -DW2=184 -DW3=192
// module: wgmma_fp16_224 sm_90a -DTYPE=Fp16 -DW0=200 -DW1=208 -DW2=216 -DW3=224
// module: wgmma_fp16_256 sm_90a -DTYPE=Fp16 -DW0=232 -DW1=240 -DW2=248 -DW3=256
// module: wgmma_bf16_32 sm_90a -DTYPE=Bf16 -DW0=8 -DW1=16 -DW2=24 -DW3=32
// module: wgmma_bf16_64 sm_90a -DTYPE=Bf16 -DW0=40 -DW1=48 -DW2=56 -DW3=64
// module: wgmma_bf16_96 sm_90a -DTYPE=Bf16 -DW0=72 -DW1=80 -DW2=88 -DW3=96
// module: wgmma_bf16_128 sm_90a -DTYPE=Bf16 -DW0=104 -DW1=112 -DW2=120 -DW3=128
// module: wgmma_bf16_160 sm_90a -DTYPE=Bf16 -DW0=136 -DW1=144 -DW2=152 -DW3=160
// module: wgmma_bf16_192 sm_90a -DTYPE=Bf16 -DW0=168 -DW1=176 -DW2=184 -DW3=192
// module: wgmma_bf16_224 sm_90a -DTYPE=Bf16 -DW0=200 -DW1=208 -DW2=216 -DW3=224
// module: wgmma_bf16_256 sm_90a -DTYPE=Bf16 -DW0=232 -DW1=240 -DW2=248 -DW3=256
// module: wgmma_fp8_32 sm_90a -DTYPE=Fp8 -DW0=8 -DW1=16 -DW2=24 -DW3=32
// module: wgmma_fp8_64 sm_90a -DTYPE=Fp8 -DW0=40 -DW1=48 -DW2=56 -DW3=64
// module: wgmma_fp8_96 sm_90a -DTYPE=Fp8 -DW0=72 -DW1=80 -DW2=88 -DW3=96
// module: wgmma_fp8_128 sm_90a -DTYPE=Fp8 -DW0=104 -DW1=112 -DW2=120 -DW3=128
// module: wgmma_fp8_160 sm_90a -DTYPE=Fp8 -DW0=136 -DW1=144 -DW2=152 -DW3=160
// module: wgmma_fp8_192 sm_90a -DTYPE=Fp8 -DW0=168 -DW1=176 -DW2=184 -DW3=192
// module: wgmma_fp8_256 sm_90a -DTYPE=Fp8 -DW0=208 -DW1=224 -DW2=240 -DW3=256
// module: wgmma_block_32 sm_90a -DTYPE=Fp8 -DHAS_BLOCK_SCALES -DW0=8 -DW1=16 -DW2=24 -DW3=32
// module: wgmma_block_64 sm_90a -DTYPE=Fp8 -DHAS_BLOCK_SCALES -DW0=40 -DW1=48 -DW2=56 -DW3=64
// module: wgmma_block_128 sm_90a -DTYPE=Fp8 -DHAS_BLOCK_SCALES -DW0=80 -DW1=96 -DW2=112 -DW3=128
// module: wgmma_block_192 sm_90a -DTYPE=Fp8 -DHAS_BLOCK_SCALES -DW0=144 -DW1=160 -DW2=176 -DW3=192
// module: wgmma_block_256 sm_90a -DTYPE=Fp8 -DHAS_BLOCK_SCALES -DW0=208 -DW1=224 -DW2=240 -DW3=256
// module: wgmma_fp16_kn_256 sm_90a -DTYPE=Fp16 -DB_TRANSPOSED -DW0=64 -DW1=128 -DW2=192 -DW3=256
// module: wgmma_bf16_kn_256 sm_90a -DTYPE=Bf16 -DB_TRANSPOSED -DW0=64 -DW1=128 -DW2=192 -DW3=256
// module: wgmma_fp16_fused sm_90a -DTYPE=Fp16 -DFUSED -DW0=32 -DW1=64 -DW2=128 -DW3=256
// module: wgmma_bf16_fused sm_90a -DTYPE=Bf16 -DFUSED -DW0=32 -DW1=64 -DW2=128 -DW3=256
// module: wgmma_fp8_fused sm_90a -DTYPE=Fp8 -DFUSED -DW0=32 -DW1=64 -DW2=128 -DW3=256
// module: wgmma_block_fused sm_90a -DTYPE=Fp8 -DHAS_BLOCK_SCALES -DFUSED -DW0=32 -DW1=64 -DW2=128 -DW3=256
// clang-format on

#include "kernel.cuh"

#ifdef HAS_BLOCK_SCALES
constexpr bool BLOCK_SCALES = true;
#else
constexpr bool BLOCK_SCALES = false;
#endif

// A narrow tile has several K blocks in a stage, or the barriers would set its pace.
TS_DEVICE constexpr int k_blocks_per_stage(int width) {
    constexpr bool IS_FP8 = sizeof(TYPE::Bits) == 1;
    if (IS_FP8 && width <= 32) return 4;
    return width <= 64 ? 2 : 1;
}

#define NAME_OF(width) wgmma_mm_##width
#define KERNEL(width) \
    WGMMA_KERNEL(NAME_OF(width), TYPE, width, k_blocks_per_stage(width), BLOCK_SCALES)

KERNEL(W0)
KERNEL(W1)
KERNEL(W2)
KERNEL(W3)
