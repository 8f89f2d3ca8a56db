// The last kernel of moe.apply, which adds up the outputs of each token's routes.
// module: moe_sum sm_80 sm_90

#include <tokenspeed/rows.cuh>

#include "routes.cuh"

// `Summing` of call.rs.
struct Summing {
    Matrix<const u16> outputs;  // by slot; each row is whole vectors
    const u32* slots;
    Matrix<const float> weights;
    Matrix<u16> out;
    u32 hidden;
    u32 top_k;
    Divisor blocks_per_token;
};

// A thread adds one vector of each of a token's outputs, in the order of its routes. It has
// the loads of AT_ONCE routes in flight, and pays for them even if the token has fewer.
template <class T, int AT_ONCE>
TS_DEVICE void sum(const Summing& p) {
    using Vector = Pack<T, PACK_WIDTH>;
    const Division in_token = p.blocks_per_token.divide(blockIdx.x);
    const size_t token = in_token.quotient;
    const u32 column = (in_token.remainder * blockDim.x + threadIdx.x) * PACK_WIDTH;
    // Nothing has read the weights so far, so they would come from memory after the wait.
    if (threadIdx.x < p.top_k) prefetch_line_to_l2(p.weights.row(token) + threadIdx.x);
    follow_previous_kernel();
    if (column >= p.hidden) return;

    float sums[PACK_WIDTH] = {};
#pragma unroll 1
    for (u32 first = 0; first < p.top_k; first += AT_ONCE) {
        u32 slots[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            slots[i] = first + i < p.top_k ? p.slots[token * p.top_k + first + i] : NO_SLOT;
        }
        Vector outputs[AT_ONCE] = {};
        float weights[AT_ONCE] = {};
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            if (slots[i] == NO_SLOT) continue;
            outputs[i] = Vector::load(p.outputs.row(slots[i]) + column);
            weights[i] = p.weights.row(token)[first + i];
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
#pragma unroll
            for (int j = 0; j < PACK_WIDTH; ++j) sums[j] += weights[i] * outputs[i][j];
        }
    }

    u16* out = p.out.row(token) + column;
    if (size_t(out) % VECTOR_BYTES == 0 && column + PACK_WIDTH <= p.hidden) {
        Vector::of([&](int j) { return sums[j]; }).store(out);
        return;
    }
#pragma unroll
    for (int j = 0; j < PACK_WIDTH; ++j) {
        if (column + j < p.hidden) out[j] = T::narrow(sums[j]);
    }
}

#define KERNEL(name, T, AT_ONCE) \
    extern "C" __global__ void moe_sum_##name##_##AT_ONCE(const Summing p) { sum<T, AT_ONCE>(p); }

KERNEL(fp16, Fp16, 2)
KERNEL(fp16, Fp16, 4)
KERNEL(fp16, Fp16, 8)
KERNEL(bf16, Bf16, 2)
KERNEL(bf16, Bf16, 4)
KERNEL(bf16, Bf16, 8)
