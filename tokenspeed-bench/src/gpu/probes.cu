// The bench's own device work: holding a stream, reading memory, and arithmetic at full rate.
//
// The probes work on zeros, and store only a result that is not zero. So they write nothing, and
// the compiler cannot drop their work.
// module: probes sm_80

#include <tokenspeed/mma.cuh>

using namespace tokenspeed;

TS_DEVICE u64 now_ns() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// Waits until the host sets flags[0] to `ticket`. If it gives up, it sets flags[1] to it.
extern "C" __global__ void tokenspeed_bench_gate(volatile u32* flags, u32 ticket, u64 patience_ns) {
    const u64 start = now_ns();
    while (flags[0] != ticket) {
        if (now_ns() - start > patience_ns) {
            flags[1] = ticket;
            return;
        }
    }
}

// Reads 64 bytes per thread.
extern "C" __global__ void tokenspeed_bench_read(uint4* zeros) {
    constexpr int LOADS = 4;
    const uint4* from = zeros + size_t(blockIdx.x) * blockDim.x * LOADS + threadIdx.x;
    u32 any_bits = 0;
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
        const uint4 v = __ldcg(from + i * blockDim.x);
        any_bits |= v.x | v.y | v.z | v.w;
    }
    if (any_bits) zeros->x = any_bits;
}

// 128 multiply-adds per thread and round, in independent chains.
extern "C" __global__ void tokenspeed_bench_fma(float* zeros, int rounds) {
    constexpr int CHAINS = 16;
    constexpr int FMAS = 128;
    const float factor = zeros[0];
    float acc[CHAINS];
#pragma unroll
    for (int i = 0; i < CHAINS; ++i) acc[i] = zeros[i];
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
#pragma unroll
        for (int i = 0; i < FMAS; ++i) acc[i % CHAINS] = fmaf(acc[i % CHAINS], factor, factor);
    }

    float total = 0;
#pragma unroll
    for (int i = 0; i < CHAINS; ++i) total += acc[i];
    if (total != 0) zeros[0] = total;
}

// 8 independent MMAs of 16×8×16 per warp and round.
extern "C" __global__ void tokenspeed_bench_mma(float* zeros, int rounds) {
    constexpr int MMAS = 8;
    const u32 zero = __float_as_uint(zeros[0]);
    float acc[MMAS][4];
#pragma unroll
    for (int i = 0; i < 4 * MMAS; ++i) acc[i / 4][i % 4] = zeros[i];
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
#pragma unroll
        for (int i = 0; i < MMAS; ++i) mma(Bf16{}, acc[i], {zero, zero, zero, zero}, zero, zero);
    }

    float total = 0;
#pragma unroll
    for (int i = 0; i < 4 * MMAS; ++i) total += acc[i / 4][i % 4];
    if (total != 0) zeros[0] = total;
}
