// Reductions across lanes and across a block. Every thread gets a result.
#pragma once

#include <tokenspeed/common.cuh>

namespace tokenspeed {

struct Sum {
    TS_DEVICE float operator()(float a, float b) const { return a + b; }
};

// Passes over NaN.
struct Max {
    TS_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Reduces each group of LANES neighbouring lanes. The whole warp must call it.
template <int LANES = WARP_SIZE, class Op>
TS_DEVICE float warp_reduce(float value, Op op) {
    static_assert(LANES <= WARP_SIZE && (LANES & (LANES - 1)) == 0, "LANES is a power of two");
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2) {
        value = op(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// The sum over this lane and those before it. The whole warp must call it.
TS_DEVICE u32 warp_inclusive_sum(u32 value) {
    const u32 lane = lane_index();
#pragma unroll
    for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
        const u32 earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane >= distance) value += earlier;
    }
    return value;
}

// For a block of whole warps. 0 must be neutral for the values, as it is for the maximum of
// magnitudes. Two calls with the same `Op` need a __syncthreads between them.
template <class Op>
TS_DEVICE float block_reduce(float value, Op op) {
    __shared__ float warp_results[WARP_SIZE];
    const int lane = lane_index();
    warp_results[warp_index()] = warp_reduce(value, op);
    __syncthreads();
    return warp_reduce(lane < blockDim.x / WARP_SIZE ? warp_results[lane] : 0.f, op);
}

}  // namespace tokenspeed
