// moe.topk. A block is one warp, and routes one token.
// module: topk sm_80 sm_90

#include <tokenspeed/dependent_launch.cuh>
#include <tokenspeed/elements.cuh>
#include <tokenspeed/tensors.cuh>

#include "token.cuh"

// `Params` of gpu.rs.
struct Params {
    Matrix<const void> logits;
    Rules rules;
    Matrix<float> weights;
    Indices ids;
    u64 ids_pitch;
};

template <class T>
TS_DEVICE void route(const Params& p) {
    extern __shared__ float shared[];
    const auto* row =
        static_cast<const typename T::Bits*>(p.logits.data) + blockIdx.x * p.logits.pitch;
    Token token = {p.rules, shared};
#pragma unroll 4
    for (u32 id = lane_index(); id < p.rules.experts; id += WARP_SIZE)
        token.logits[id] = T::widen(row[id]);
    token.choose();
    token.for_each_weight([&](u32 place, float weight) {
        p.weights.row(blockIdx.x)[place] = weight;
        p.ids.skip(blockIdx.x * p.ids_pitch).store(place, token.chosen[place]);
    });
}

#define KERNEL(name, T)                                                                   \
    extern "C" __global__ void __launch_bounds__(WARP_SIZE) topk_##name(const Params p) { \
        follow_previous_kernel();                                                         \
        route<T>(p);                                                                      \
    }

KERNEL(fp32, Fp32)
KERNEL(fp16, Fp16)
KERNEL(bf16, Bf16)
