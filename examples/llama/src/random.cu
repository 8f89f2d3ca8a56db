// The GPU side of random.rs.
// module: random sm_80

#include <tokenspeed/elements.cuh>

using namespace tokenspeed;

struct Random {
    u64 seed;
    float centre;
    float step;
    int divisor;
};

TS_DEVICE u64 mix(u64 state, u64 input) {
    return (state ^ state >> 29 ^ input) * 0x9e3779b97f4a7c15;
}

template <class T>
TS_DEVICE void fill(Random random, typename T::Bits* out, u64 len) {
    const u64 threads = u64(gridDim.x) * blockDim.x;
    for (u64 at = u64(blockIdx.x) * blockDim.x + threadIdx.x; at < len; at += threads) {
        const signed char draw = mix(mix(random.seed, at), 0) >> 56;
        out[at] = T::narrow(random.centre + random.step * (draw / random.divisor));
    }
}

#define KERNEL(name, T)                                                            \
    extern "C" __global__ void fill_##name(Random random, T::Bits* out, u64 len) { \
        fill<T>(random, out, len);                                                 \
    }

KERNEL(fp32, Fp32)
KERNEL(fp16, Fp16)
KERNEL(bf16, Bf16)
