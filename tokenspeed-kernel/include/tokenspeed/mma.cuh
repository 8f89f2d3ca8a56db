// A warp's tensor-core instructions (sm_80 and later): ldmatrix, stmatrix and mma.sync.
//
// Of a 16×8 accumulator, a lane holds columns 2·(lane % 4) and the next: first in row lane / 4,
// then in that row + 8.
#pragma once

#include <tokenspeed/elements.cuh>

namespace tokenspeed {

constexpr int MMA_M = 16;
constexpr int MMA_N = 8;
// What one `mma` or `wgmma` takes of each row, along K.
constexpr int MMA_K_BYTES = 32;

// Loads four matrices of 8 rows by 16 bytes. Lane i gives the address of row i % 8 of matrix i / 8.
TS_DEVICE uint4 load_matrices(u32 row_address) {
    uint4 v;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(row_address)
                 : "memory");
    return v;
}

// The same, with each 8×8 matrix of 16-bit elements transposed.
TS_DEVICE uint4 load_matrices_transposed(u32 row_address) {
    uint4 v;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(row_address)
                 : "memory");
    return v;
}

// The reverse of `load_matrices` (sm_90 and later).
TS_DEVICE void store_matrices(u32 row_address, const u32 (&v)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
                 :
                 : "r"(row_address), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3])
                 : "memory");
}

#define TS_MMA_M16N8K16(type)                                        \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])     \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

// acc[16×8] += a[16 × 32 bytes] · b[8 × 32 bytes]ᵀ. Of `a`, x and z are the upper eight rows, and x
// and y meet b0. The order of K inside a register is free as long as both sides agree.
TS_DEVICE void mma(Fp16, float (&acc)[4], uint4 a, u32 b0, u32 b1) { TS_MMA_M16N8K16("f16"); }
TS_DEVICE void mma(Bf16, float (&acc)[4], uint4 a, u32 b0, u32 b1) { TS_MMA_M16N8K16("bf16"); }

#undef TS_MMA_M16N8K16

// 16 bytes of K of an fp8 product.
TS_DEVICE void mma_fp8_half(float (&acc)[4], u32 a_upper, u32 a_lower, u32 b) {
    const uint4 a = {Fp8::to_fp16_pair<0>(a_upper), Fp8::to_fp16_pair<0>(a_lower),
                     Fp8::to_fp16_pair<1>(a_upper), Fp8::to_fp16_pair<1>(a_lower)};
    mma(Fp16{}, acc, a, Fp8::to_fp16_pair<0>(b), Fp8::to_fp16_pair<1>(b));
}

// fp8 goes through fp16, which holds it exactly and accumulates in full fp32.
TS_DEVICE void mma(Fp8, float (&acc)[4], uint4 a, u32 b0, u32 b1) {
    mma_fp8_half(acc, a.x, a.y, b0);
    mma_fp8_half(acc, a.z, a.w, b1);
}

}  // namespace tokenspeed
