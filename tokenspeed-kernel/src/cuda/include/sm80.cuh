// Instructions of sm_80 and later, behind small named functions.
#pragma once

#include "elements.cuh"

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// A kernel that may overlap the previous one calls this before it touches memory, and may not use
// __ldg, which can move across it.
INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
INLINE void follow_previous_kernel() { let_next_kernel_start(), wait_for_previous_kernel(); }

// Only a hint, so it may come before the wait. Both numbers must be multiples of 16.
INLINE void prefetch_to_l2(const void* from, u32 bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Whether this thread is the last of `count` to get here. It then sees, through __ldcg, what the
// others wrote before, and the counter is zero again.
INLINE bool arrives_last(u32* counter, u32 count) {
    u32 earlier;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(counter), "r"(count - 1)
                 : "memory");
    return earlier == count - 1;
}
INLINE bool is_last_block(u32* counter, int blocks) {
    __syncthreads();
    return __syncthreads_or(threadIdx.x == 0 && arrives_last(counter, blocks));
}

INLINE void add_release(u32* counter, u32 value) {
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}
INLINE u32 load_acquire(const u32* counter) {
    u32 value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    return value;
}

// A barrier of `threads` threads. Number 0 is that of __syncthreads.
INLINE void sync_named(int number, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
INLINE void arrive_named(int number, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

INLINE float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// Copies 16 bytes to shared memory, or writes zeros without reading.
INLINE void copy_async(u32 to, const void* from, bool valid) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
}
// The same under a policy for L2.
INLINE void copy_async(u32 to, const void* from, bool valid, u64 policy) {
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to),
        "l"(from), "r"(valid ? 16 : 0), "l"(policy)
        : "memory");
}
INLINE u64 evict_first() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}
INLINE u64 evict_normal() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}
INLINE uint4 load_global(const uint4* from, u64 policy) {
    uint4 v;
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from), "l"(policy));
    return v;
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int STILL_PENDING>
INLINE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
}

// Where a piece of 16 bytes lies in rows of shared memory, so that ldmatrix meets no bank conflict.
// For rows of 128 bytes it is the copy engine's layout too.
template <int ROW_BYTES>
INLINE u32 swizzled(int row, int piece) {
    return row * ROW_BYTES + (piece ^ row % 8) * 16;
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

// The same, with each 8×8 matrix of 16-bit elements transposed.
INLINE uint4 load_matrices_transposed(u32 row_address) {
    uint4 v;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(row_address)
                 : "memory");
    return v;
}

#define MMA_M16N8K16(type)                                       \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type   \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "           \
        "{%0,%1,%2,%3};"                                         \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

// sum[16×8] += a[16 × 32 bytes] · b[8 × 32 bytes]ᵀ. Of `a`, x and z are the upper eight rows; x and
// y meet b0. The order of k inside a register is free as long as both sides agree.
INLINE void mma(Fp16, float (&sum)[4], uint4 a, u32 b0, u32 b1) { MMA_M16N8K16("f16"); }
INLINE void mma(Bf16, float (&sum)[4], uint4 a, u32 b0, u32 b1) { MMA_M16N8K16("bf16"); }

// fp8 goes through fp16, which holds it exactly and accumulates in full fp32.
INLINE void mma_fp8_half(float (&sum)[4], u32 upper, u32 lower, u32 b) {
    const uint4 a = {Fp8::to_fp16_pair<0>(upper), Fp8::to_fp16_pair<0>(lower),
                     Fp8::to_fp16_pair<1>(upper), Fp8::to_fp16_pair<1>(lower)};
    mma(Fp16{}, sum, a, Fp8::to_fp16_pair<0>(b), Fp8::to_fp16_pair<1>(b));
}
INLINE void mma(Fp8, float (&sum)[4], uint4 a, u32 b0, u32 b1) {
    mma_fp8_half(sum, a.x, a.y, b0);
    mma_fp8_half(sum, a.z, a.w, b1);
}
