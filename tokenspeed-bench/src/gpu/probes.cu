// The bench's own device work: holding a stream, reading memory, and arithmetic at full rate.
// module: probes sm_80

#include "../../../tokenspeed-kernel/src/cuda/include/sm80.cuh"

INLINE u64 now_ns() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// Waits until the host sets flags[0] to `ticket`. If it gives up, it sets flags[1] to it.
extern "C" __global__ void tokenspeed_bench_gate(volatile u32* flags, u32 ticket, u64 patience_ns) {
    for (const u64 start = now_ns(); flags[0] != ticket;) {
        if (now_ns() - start > patience_ns) {
            flags[1] = ticket;
            return;
        }
    }
}

// Reads 64 bytes per thread. The data is zeros, so nothing is ever written.
extern "C" __global__ void tokenspeed_bench_read(uint4* data) {
    const uint4* from = data + size_t(blockIdx.x) * blockDim.x * 4 + threadIdx.x;
    u32 any = 0;
    UNROLL for (int i = 0; i < 4; ++i) {
        const uint4 v = __ldcg(from + i * blockDim.x);
        any |= v.x | v.y | v.z | v.w;
    }
    if (any) data->x = any;
}

// 128 multiply-adds per thread and round.
extern "C" __global__ void tokenspeed_bench_fma(float* zeros, int rounds) {
    const float factor = zeros[0];
    float sum[16], total = 0;
    UNROLL for (int i = 0; i < 16; ++i) sum[i] = zeros[i];
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
        UNROLL for (int i = 0; i < 128; ++i) sum[i % 16] = fmaf(sum[i % 16], factor, factor);
    }
    UNROLL for (int i = 0; i < 16; ++i) total += sum[i];
    if (total != 0) zeros[0] = total;
}

// 8 MMAs of 16×8×16 per warp and round.
extern "C" __global__ void tokenspeed_bench_mma(float* zeros, int rounds) {
    const u32 zero = __float_as_uint(zeros[0]);
    float sum[8][4], total = 0;
    UNROLL for (int i = 0; i < 32; ++i) sum[i / 4][i % 4] = zeros[i];
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
        UNROLL for (int i = 0; i < 8; ++i)
            mma(Bf16{}, sum[i], {zero, zero, zero, zero}, zero, zero);
    }
    UNROLL for (int i = 0; i < 32; ++i) total += sum[i / 4][i % 4];
    if (total != 0) zeros[0] = total;
}
