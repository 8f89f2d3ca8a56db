// The running softmax of a warp's 16 queries, over scores as the tensor cores leave them: of every
// eight keys, a lane holds two for query lane / 4, then the same two for that query + 8.
#pragma once

#include "../../../cuda/include/rows.cuh"

constexpr int NO_WINDOW = (1u << 31) - (1 << 16);

// `HeadParams` of mod.rs.
struct Heads {
    int q, kv, window;
    float scale_log2;
};

// Keeps the scores of keys from `from[half]` up to `to[half]`, counted from the first of `scores`.
template <int COUNT>
INLINE void mask(float (&scores)[COUNT], const int (&from)[2], const int (&to)[2]) {
    const int own = threadIdx.x % 4 * 2;
    UNROLL for (int i = 0; i < COUNT; ++i) {
        const int key = i / 4 * 8 + i % 2, half = i / 2 % 2;
        if (key < from[half] - own || key >= to[half] - own) scores[i] = MINUS_INFINITY;
    }
}

struct Softmax {
    float top[2] = {-1e38f, -1e38f};  // the highest scaled score
    float total[2] = {};              // this lane's part of the sum of weights
    float shrink[2];                  // what the last step asks of the earlier sums

    // Turns scores into weights.
    template <int COUNT>
    INLINE void weigh(float (&scores)[COUNT], float scale_log2) {
        UNROLL for (int half = 0; half < 2; ++half) {
            float highest = fmaxf(scores[2 * half], scores[2 * half + 1]);
            UNROLL for (int i = 4 + 2 * half; i < COUNT; i += 4) highest =
                fmaxf(highest, fmaxf(scores[i], scores[i + 1]));
            const float new_top =
                fmaxf(top[half], __fmul_rn(across_lanes<4>(highest, Max{}), scale_log2));
            shrink[half] = fast_exp2(top[half] - new_top);
            top[half] = new_top, total[half] *= shrink[half];
        }
        UNROLL for (int i = 0; i < COUNT; ++i) {
            scores[i] = fast_exp2(fmaf(scores[i], scale_log2, -top[i / 2 % 2]));
            total[i / 2 % 2] += scores[i];
        }
    }

    template <int COUNT>
    INLINE void rescale(float (&sums)[COUNT]) const {
        UNROLL for (int i = 0; i < COUNT; ++i) sums[i] *= shrink[i / 2 % 2];
    }

    INLINE float whole_total(int half) const { return across_lanes<4>(total[half], Sum{}); }
};

// The weights of 16 keys, as the first operand of a product.
template <class T>
INLINE uint4 round_weights(const float* w) {
    return {T::narrow_pair(w[0], w[1]), T::narrow_pair(w[2], w[3]), T::narrow_pair(w[4], w[5]),
            T::narrow_pair(w[6], w[7])};
}
