// Instructions of sm_80 and later, behind small named functions.
#pragma once

#include "elements.cuh"

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// A load of data that is used once, and so should not displace anything in L1.
INLINE uint4 load_streaming(const void* from) {
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from));
    return v;
}

// Copies 16 bytes to shared memory, or writes zeros without reading.
INLINE void copy_async(u32 to, const void* from, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0) : "memory");
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int STILL_PENDING>
INLINE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
}

// Four matrices of 8 rows by 16 bytes. Lane i gives the address of row i % 8 of matrix i / 8.
INLINE uint4 load_matrices(u32 row_address) {
    uint4 v;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(row_address)
                 : "memory");
    return v;
}

#define MMA_M16N8K16(type)                                                                                            \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "         \
        "{%0,%1,%2,%3};"                                                                                              \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                                      \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

// sum[16×8] += a[16 × 32 bytes] · b[8 × 32 bytes]ᵀ. Of `a`, x and z are the upper eight rows; x and y
// meet b0. The order of k inside a register is free as long as both sides agree.
INLINE void mma(Fp16, float (&sum)[4], uint4 a, u32 b0, u32 b1) { MMA_M16N8K16("f16"); }
INLINE void mma(Bf16, float (&sum)[4], uint4 a, u32 b0, u32 b1) { MMA_M16N8K16("bf16"); }

// fp8 goes through fp16, which holds it exactly and accumulates in full fp32.
INLINE void mma_fp8_half(float (&sum)[4], u32 upper, u32 lower, u32 b) {
    const uint4 a = {Fp8::to_fp16_pair<0>(upper), Fp8::to_fp16_pair<0>(lower), Fp8::to_fp16_pair<1>(upper),
                     Fp8::to_fp16_pair<1>(lower)};
    mma(Fp16{}, sum, a, Fp8::to_fp16_pair<0>(b), Fp8::to_fp16_pair<1>(b));
}
INLINE void mma(Fp8, float (&sum)[4], uint4 a, u32 b0, u32 b1) {
    mma_fp8_half(sum, a.x, a.y, b0);
    mma_fp8_half(sum, a.z, a.w, b1);
}
