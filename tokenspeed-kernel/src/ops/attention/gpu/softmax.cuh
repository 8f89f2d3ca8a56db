// The online softmax of a warp's 16 queries, over scores as the tensor cores leave them.
//
// Of every eight keys, a lane holds two for query lane / 4, then the same two for that query + 8.
// So element i of an array belongs to the query of half i / 2 % 2.
#pragma once

#include <tokenspeed/math.cuh>
#include <tokenspeed/mma.cuh>
#include <tokenspeed/reduce.cuh>

using namespace tokenspeed;

// The window of attention that has none. It is `MAX_SIZE` of the ops, so no sequence is longer.
constexpr int NO_WINDOW = (1u << 31) - (1 << 16);
// The maximum before any score. It is finite, so that subtracting it from -∞ gives no NaN.
constexpr float NO_SCORE = -1e38f;
// The lanes that share a query.
constexpr int QUERY_LANES = 4;
// The keys of one MMA of weights and values, and the elements of one MMA of queries and keys.
constexpr int MMA_K = MMA_K_BYTES / sizeof(u16);

// `HeadParams` of mod.rs.
struct HeadParams {
    int q;
    int kv;
    int window;
    float scale_log2;  // the scale of the scores, times log2(e)
};

// Keeps the scores of keys from `from[half]` up to `to[half]`, counted from the first of `scores`.
template <int COUNT>
TS_DEVICE void mask_scores(float (&scores)[COUNT], const int (&from)[2], const int (&to)[2]) {
    // It moves the bounds, so that each comparison is with a constant.
    const int lane_offset = threadIdx.x % QUERY_LANES * 2;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        const int key = i / 4 * MMA_N + i % 2;
        const int half = i / 2 % 2;
        if (key < from[half] - lane_offset || key >= to[half] - lane_offset)
            scores[i] = minus_infinity();
    }
}

struct Softmax {
    float row_max[2] = {NO_SCORE, NO_SCORE};  // of the scaled scores
    float lane_sum[2] = {};                   // this lane's part of the sum of weights
    float correction[2];  // what the last update asks of the earlier accumulators

    // Turns scores into weights, relative to the new maximum.
    template <int COUNT>
    TS_DEVICE void update(float (&scores)[COUNT], float scale_log2) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float lane_max = fmaxf(scores[2 * half], scores[2 * half + 1]);
#pragma unroll
            for (int i = 4 + 2 * half; i < COUNT; i += 4) {
                lane_max = fmaxf(lane_max, fmaxf(scores[i], scores[i + 1]));
            }
            const float tile_max = __fmul_rn(warp_reduce<QUERY_LANES>(lane_max, Max{}), scale_log2);
            const float new_max = fmaxf(row_max[half], tile_max);
            correction[half] = fast_exp2(row_max[half] - new_max);
            row_max[half] = new_max;
            lane_sum[half] *= correction[half];
        }
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            const int half = i / 2 % 2;
            scores[i] = fast_exp2(fmaf(scores[i], scale_log2, -row_max[half]));
            lane_sum[half] += scores[i];
        }
    }

    template <int COUNT>
    TS_DEVICE void rescale(float (&acc)[COUNT]) const {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) acc[i] *= correction[i / 2 % 2];
    }

    // The whole warp must call it.
    TS_DEVICE float row_sum(int half) const {
        return warp_reduce<QUERY_LANES>(lane_sum[half], Sum{});
    }
};

// The weights of 16 keys, as the A fragment of an MMA.
template <class T>
TS_DEVICE uint4 round_weights(const float* weights) {
    const auto pair = [&](int i) { return T::narrow_pair(weights[i], weights[i + 1]); };
    return {pair(0), pair(2), pair(4), pair(6)};
}
