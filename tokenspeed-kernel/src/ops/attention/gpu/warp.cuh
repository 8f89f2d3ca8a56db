// Attention of one warp's 16 queries, on the tensor cores of sm_80 and later.
//
// Values in fp8 are widened to the queries' type, which holds them exactly. Keys are widened to
// fp16, which takes a quarter of the instructions of bf16.
#pragma once

#include "../../pairs.cuh"
#include "chunks.cuh"
#include "outputs.cuh"

template <class T, class Cached, int KEY_DIM, int VALUE_DIM>
struct WarpAttention {
    using Rows = Chunks<Cached, KEY_DIM, VALUE_DIM>;

    static constexpr bool IS_FP8 = sizeof(typename Cached::Bits) == 1;

    static constexpr bool RESCALES_QUERIES =
        IS_FP8 && Format<T>::EXPONENT_BIAS != Format<Fp16>::EXPONENT_BIAS;

    uint4 queries[KEY_DIM / MMA_K];
    float query_factors[2];  // what each query was divided by, if RESCALES_QUERIES
    Sums<VALUE_DIM, IS_FP8> sums;
    Softmax softmax;

    // The lane's two queries. Of every 16 elements it takes those that it gets of a key: four
    // neighbours in fp8, else two from each half.
    TS_DEVICE void load_queries(const u16* upper, const u16* lower) {
        const int first = threadIdx.x % QUERY_LANES * (IS_FP8 ? 4 : 2);
#pragma unroll
        for (int i = 0; i < KEY_DIM / MMA_K; ++i) {
            const int left = first + MMA_K * i;
            const int right = left + (IS_FP8 ? 2 : MMA_K / 2);
            queries[i] = {load_pair(upper + left), load_pair(lower + left),
                          load_pair(upper + right), load_pair(lower + right)};
        }
        if constexpr (RESCALES_QUERIES) rescale_queries();
    }

    // The same from `count` swizzled rows in shared memory. Later rows repeat the last.
    TS_DEVICE void load_shared_queries(u32 rows, int count) {
        const auto vector_of = [&](int row, int vector, int own) {
            return rows + offset_of<KEY_DIM * sizeof(u16)>(min(row, count - 1), vector, own);
        };
        const int lane = lane_index();
#pragma unroll
        for (int i = 0; i < KEY_DIM / MMA_K; ++i) {
            if constexpr (IS_FP8) {
                const auto four_of = [&](int half) {
                    const u32 vector = vector_of(own_query(half), 2 * i, lane / 2 % 2);
                    return shared_pointer<const uint2>(vector)[lane % 2];
                };
                const uint2 upper = four_of(0);
                const uint2 lower = four_of(1);
                queries[i] = {upper.x, lower.x, upper.y, lower.y};
            } else {
                queries[i] = load_matrices(vector_of(lane % MMA_M, 2 * i, lane / MMA_M));
            }
        }
        if constexpr (RESCALES_QUERIES) rescale_queries();
    }

    // Attends to KEYS rows in shared memory, the first of which is `first_key`.
    template <int KEYS>
    TS_DEVICE void attend(u32 rows, const Scoring& scoring, const KeyRange (&visible)[2],
                          int first_key) {
        static_assert(KEYS % MMA_K == 0, "whole MMAs of weights and values");
        const int lane = lane_index();

        float scores[KEYS / 2] = {};
#pragma unroll
        for (int vector = 0; vector < Rows::KEY_VECTORS; vector += 2) {
            const u32 own_row = rows + offset_of(lane / 16 * 8 + lane % 8, vector, lane / 8 % 2);
#pragma unroll
            for (int key = 0; key < KEYS; key += 2 * MMA_N) {
                const uint4 k = load_matrices(own_row + key * Rows::ROW_BYTES);
                add_scores(scores[key / 2], vector, k.x, k.y);
                add_scores(scores[key / 2 + 4], vector, k.z, k.w);
            }
        }

        if constexpr (RESCALES_QUERIES) {
#pragma unroll
            for (int i = 0; i < KEYS / 2; ++i) scores[i] *= query_factors[i / 2 % 2];
        }
        if (scores_need_adjusting(scoring, visible, first_key, KEYS)) {
            adjust_scores(scores, scoring, visible, first_key);
        }
        uint4 weights[KEYS / MMA_K];
        softmax.weigh<T>(scores, scoring.scale_log2, weights,
                         [&](const float (&factors)[2]) { sums.correct(factors); });

#pragma unroll
        for (int key = 0; key < KEYS; key += MMA_K) {
#pragma unroll
            for (int vector = 0; vector < Rows::VALUE_VECTORS; vector += 2) {
                const u32 own_row =
                    rows + offset_of(lane % 16, Rows::KEY_VECTORS + vector, lane / 16);
                const uint4 v = load_matrices_transposed(own_row + key * Rows::ROW_BYTES);
                add_values(weights[key / MMA_K], vector, v.x, v.y);
                add_values(weights[key / MMA_K], vector + 1, v.z, v.w);
            }
        }
    }

  private:
    // From bf16 to fp16, with each query's largest element just under 2¹⁵. That is exact for all
    // elements that are at least 2⁻³¹ of it.
    TS_DEVICE void rescale_queries() {
        constexpr u32 FP32_MANTISSA_BITS = 23;
        constexpr u32 FP32_BIAS = 127;
        constexpr u32 TOP_EXPONENT = 14;
        constexpr int PAIRS = 2 * KEY_DIM / MMA_K;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const auto pair_at = [&](int i) -> u32& {
                uint4& own = queries[i / 2];
                return i % 2 == 0 ? (half == 0 ? own.x : own.y) : (half == 0 ? own.z : own.w);
            };
            float largest = 0;
#pragma unroll
            for (int i = 0; i < PAIRS; ++i) {
                largest = fmaxf(largest, fabsf(Bf16::widen(pair_at(i))));
                largest = fmaxf(largest, fabsf(Bf16::widen(pair_at(i) >> 16)));
            }
            largest = warp_reduce<QUERY_LANES>(largest, Max{});
            // Both factors stay normal numbers.
            const u32 biased_exponent =
                max(__float_as_uint(largest) >> FP32_MANTISSA_BITS, TOP_EXPONENT + 1) -
                TOP_EXPONENT;
            query_factors[half] = __uint_as_float(biased_exponent << FP32_MANTISSA_BITS);
            const float inverse =
                __uint_as_float((2 * FP32_BIAS - biased_exponent) << FP32_MANTISSA_BITS);
#pragma unroll
            for (int i = 0; i < PAIRS; ++i) {
                u32& pair = pair_at(i);
                pair = Fp16::narrow_pair(Bf16::widen(pair) * inverse,
                                         Bf16::widen(pair >> 16) * inverse);
            }
        }
    }

    static TS_DEVICE float (&fragment(float& first))[4] {
        return reinterpret_cast<float (&)[4]>(first);
    }

    // Of a row's `vector + own`. The swizzle repeats from line to line, which leaves a constant.
    template <int ROW_BYTES = Rows::ROW_BYTES>
    static TS_DEVICE u32 offset_of(int row, int vector, int own) {
        constexpr int LINE_VECTORS = SWIZZLE_BYTES / VECTOR_BYTES;
        return swizzled<ROW_BYTES>(row, vector % LINE_VECTORS + own) +
               vector / LINE_VECTORS * SWIZZLE_BYTES;
    }

    // For 8 keys, from their `vector` and the next.
    TS_DEVICE void add_scores(float& scores, int vector, u32 first, u32 second) const {
        if constexpr (IS_FP8) {
            mma(Fp16{}, fragment(scores), queries[vector], Fp8::to_fp16_pair<0>(first),
                Fp8::to_fp16_pair<1>(first));
            mma(Fp16{}, fragment(scores), queries[vector + 1], Fp8::to_fp16_pair<0>(second),
                Fp8::to_fp16_pair<1>(second));
        } else {
            mma(T{}, fragment(scores), queries[vector / 2], first, second);
        }
    }

    // For one vector of 16 values, of which each word has two keys' parts.
    TS_DEVICE void add_values(uint4 weights, int vector, u32 early_keys, u32 late_keys) {
        if constexpr (IS_FP8) {
            // ldmatrix transposes pairs of elements. This sorts the bytes by their element.
            constexpr u32 BY_ELEMENT = 0x3120;
            const u32 early = __byte_perm(early_keys, 0, BY_ELEMENT);
            const u32 late = __byte_perm(late_keys, 0, BY_ELEMENT);
            mma(T{}, fragment(sums.acc[8 * vector]), weights, widen_fp8_pair<0>(T{}, early),
                widen_fp8_pair<0>(T{}, late));
            mma(T{}, fragment(sums.acc[8 * vector + 4]), weights, widen_fp8_pair<1>(T{}, early),
                widen_fp8_pair<1>(T{}, late));
        } else {
            mma(T{}, fragment(sums.acc[4 * vector]), weights, early_keys, late_keys);
        }
    }
};

// The kernels of one head size: KERNEL(name, T, Cached) for each type of queries and of cache.
#define FOR_EACH_CACHE_TYPE(KERNEL) \
    KERNEL(fp16_fp16, Fp16, Fp16)   \
    KERNEL(fp16_fp8, Fp16, Fp8)     \
    KERNEL(bf16_bf16, Bf16, Bf16)   \
    KERNEL(bf16_fp8, Bf16, Fp8)
