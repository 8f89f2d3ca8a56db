// Hopper's tensor cores at full rate, which only wgmma reaches.
// module: probes_hopper sm_90a

#include <tokenspeed/tma.cuh>
#include <tokenspeed/wgmma.cuh>

using namespace tokenspeed;

constexpr int THREADS = 2 * WARPGROUP_SIZE;
constexpr int TILE_N = 256;
constexpr int TILE_WORDS = TILE_N * SWIZZLE_BYTES / sizeof(u32);
constexpr int ACCUMULATORS = WGMMA_M * TILE_N / WARPGROUP_SIZE;

// 4 wgmmas of 64×256 by 32 bytes per warpgroup and round. Zeros draw the least power, so the clock
// stays up.
template <class T>
TS_DEVICE void multiply_zeros(float* zeros, int rounds) {
    __shared__ __align__(SWIZZLE_ALIGNMENT) u32 tile[TILE_WORDS];
    for (int i = threadIdx.x; i < TILE_WORDS; i += blockDim.x) tile[i] = 0;
    fence_async_proxy();
    __syncthreads();

    const u64 descriptor = k_major_descriptor(shared_address(tile));
    float acc[ACCUMULATORS] = {};
    fence_registers(acc);
#pragma unroll 1
    do {
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < SWIZZLE_BYTES / MMA_K_BYTES; ++step) {
            const u64 operand = descriptor + descriptor_offset(step * MMA_K_BYTES);
            wgmma(T{}, acc, operand, operand, true);
        }
        wgmma_commit();
        wgmma_wait<1>();
    } while (--rounds > 0);
    wgmma_wait<0>();
    fence_registers(acc);

    // Nothing is written, but the compiler cannot know that.
    float total = 0;
#pragma unroll
    for (int i = 0; i < ACCUMULATORS; ++i) total += acc[i];
    if (total != 0) zeros[0] = total;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    tokenspeed_bench_wgmma16(float* zeros, int rounds) {
    multiply_zeros<Bf16>(zeros, rounds);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    tokenspeed_bench_wgmma8(float* zeros, int rounds) {
    multiply_zeros<Fp8>(zeros, rounds);
}
