// Hopper's tensor cores at full rate, which only wgmma reaches.
// module: probes_hopper sm_90a

#include "../../../tokenspeed-kernel/src/cuda/include/sm90.cuh"

// 4 MMAs of 64×256 by 32 bytes per warpgroup and round. Zeros draw the least power, so the clock
// stays up.
template <class T>
INLINE void multiply_zeros(float* zeros, int rounds) {
    __shared__ __align__(1024) u32 tile[256 * 32];
    for (int i = threadIdx.x; i < 256 * 32; i += blockDim.x) tile[i] = 0;
    fence_for_copy_engine();
    __syncthreads();
    const u64 rows = describe_tile(shared_address(tile));
    float sum[128] = {}, total = 0;
    pin(sum);
#pragma unroll 1
    do {
        wgmma_begin();
        UNROLL for (int step = 0; step < 4; ++step)
            wgmma(T{}, sum, rows + 2 * step, rows + 2 * step, true);
        wgmma_commit();
        wgmma_wait<1>();
    } while (--rounds > 0);
    wgmma_wait<0>();
    pin(sum);
    UNROLL for (int i = 0; i < 128; ++i) total += sum[i];
    if (total != 0) zeros[0] = total;
}

extern "C" __global__ void __launch_bounds__(256, 1)
    tokenspeed_bench_wgmma16(float* zeros, int rounds) {
    multiply_zeros<Bf16>(zeros, rounds);
}

extern "C" __global__ void __launch_bounds__(256, 1)
    tokenspeed_bench_wgmma8(float* zeros, int rounds) {
    multiply_zeros<Fp8>(zeros, rounds);
}
