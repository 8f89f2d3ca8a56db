// Attention of one warp's 16 queries, on the tensor cores of sm_80 and later.
#pragma once

#include "softmax.cuh"

template <class T, int DIM>
struct WarpAttention {
    static constexpr int ROW_BYTES = 2 * DIM, CHUNKS = ROW_BYTES / 16;

    uint4 queries[DIM / 16];
    float sums[DIM / 2] = {};
    Softmax softmax;

    // Rows past `count` repeat the last one.
    INLINE void load_queries(const u16* first, size_t pitch, int count) {
        const auto row = [&](int half) {
            return (const u32*)(first + min(threadIdx.x % 32 / 4 + 8 * half, count - 1) * pitch) +
                   threadIdx.x % 4;
        };
        const u32 *upper = row(0), *lower = row(1);
        UNROLL for (int i = 0; i < DIM / 16; ++i)
            queries[i] = {upper[8 * i], lower[8 * i], upper[8 * i + 4], lower[8 * i + 4]};
    }

    template <int KEYS>
    INLINE void attend(u32 keys, u32 values, const int (&from)[2], const int (&to)[2],
                       float scale_log2) {
        const int lane = threadIdx.x % 32;
        const auto four = [](float& first) -> float (&)[4] { return (float (&)[4])first; };
        float scores[KEYS / 2] = {};
        UNROLL for (int i = 0; i < DIM / 16; ++i) {
            UNROLL for (int key = 0; key < KEYS; key += 16) {
                const uint4 k = load_matrices(
                    keys + key * ROW_BYTES +
                    swizzled<ROW_BYTES>(lane / 16 * 8 + lane % 8, 2 * i + lane / 8 % 2));
                mma(T{}, four(scores[key / 2]), queries[i], k.x, k.y);
                mma(T{}, four(scores[key / 2 + 4]), queries[i], k.z, k.w);
            }
        }
        mask(scores, from, to);
        softmax.weigh(scores, scale_log2);
        softmax.rescale(sums);
        UNROLL for (int key = 0; key < KEYS; key += 16) {
            const uint4 weights = round_weights<T>(scores + key / 2);
            UNROLL for (int i = 0; i < DIM / 16; ++i) {
                const uint4 v = load_matrices_transposed(
                    values + key * ROW_BYTES + swizzled<ROW_BYTES>(lane % 16, 2 * i + lane / 16));
                mma(T{}, four(sums[8 * i]), weights, v.x, v.y);
                mma(T{}, four(sums[8 * i + 4]), weights, v.z, v.w);
            }
        }
    }
};
