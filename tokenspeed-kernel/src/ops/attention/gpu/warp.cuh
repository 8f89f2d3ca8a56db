// Attention of one warp's 16 queries, on the tensor cores of sm_80 and later.
#pragma once

#include <tokenspeed/swizzle.cuh>

#include "access.cuh"
#include "softmax.cuh"

template <class T, int DIM>
struct WarpAttention {
    // Of one key or value in shared memory.
    static constexpr int ROW_BYTES = DIM * sizeof(u16);
    static constexpr int ROW_VECTORS = ROW_BYTES / VECTOR_BYTES;
    static_assert(WARP_SIZE % ROW_VECTORS == 0, "a warp copies whole rows");

    uint4 queries[DIM / MMA_K];
    float acc[DIM / 2] = {};
    Softmax softmax;

    // Rows past `count` repeat the last one.
    TS_DEVICE void load_queries(const u16* first, size_t pitch, int count) {
        const auto first_pair_of = [&](int half) {
            const u32 query = min(lane_index() / QUERY_LANES + 8 * half, count - 1);
            return first + query * pitch + threadIdx.x % QUERY_LANES * 2;
        };
        const u16* upper = first_pair_of(0);
        const u16* lower = first_pair_of(1);
#pragma unroll
        for (int i = 0; i < DIM / MMA_K; ++i) {
            const int left = MMA_K * i;
            const int right = left + MMA_K / 2;
            queries[i] = {load_pair(upper + left), load_pair(lower + left),
                          load_pair(upper + right), load_pair(lower + right)};
        }
    }

    // Attends to KEYS keys and values in swizzled shared memory. `from` and `to` are as for
    // `mask_scores`.
    template <int KEYS>
    TS_DEVICE void attend(u32 keys, u32 values, const int (&from)[2], const int (&to)[2],
                          float scale_log2) {
        static_assert(KEYS % MMA_K == 0, "whole MMAs of weights and values");
        const int lane = lane_index();
        const auto fragment = [](float& first) -> float (&)[4] {
            return reinterpret_cast<float (&)[4]>(first);
        };

        float scores[KEYS / 2] = {};
#pragma unroll
        for (int i = 0; i < DIM / MMA_K; ++i) {
#pragma unroll
            for (int key = 0; key < KEYS; key += 2 * MMA_N) {
                const u32 offset =
                    swizzled<ROW_BYTES>(lane / 16 * 8 + lane % 8, 2 * i + lane / 8 % 2);
                const uint4 k = load_matrices(keys + key * ROW_BYTES + offset);
                mma(T{}, fragment(scores[key / 2]), queries[i], k.x, k.y);
                mma(T{}, fragment(scores[key / 2 + 4]), queries[i], k.z, k.w);
            }
        }

        mask_scores(scores, from, to);
        softmax.update(scores, scale_log2);
        softmax.rescale(acc);

#pragma unroll
        for (int key = 0; key < KEYS; key += MMA_K) {
            const uint4 weights = round_weights<T>(scores + key / 2);
#pragma unroll
            for (int i = 0; i < DIM / (2 * MMA_N); ++i) {
                const u32 offset = swizzled<ROW_BYTES>(lane % 16, 2 * i + lane / 16);
                const uint4 v = load_matrices_transposed(values + key * ROW_BYTES + offset);
                mma(T{}, fragment(acc[8 * i]), weights, v.x, v.y);
                mma(T{}, fragment(acc[8 * i + 4]), weights, v.z, v.w);
            }
        }
    }
};
