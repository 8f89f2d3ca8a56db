// Building blocks of the kernels that make one pass over rows of 16-bit elements.
#pragma once

#include "sm80.cuh"

// The loads that a thread has in flight.
constexpr int PACKS = 4;

// WIDTH elements that move as one: 8 where rows are aligned to 16 bytes, else 1.
template <class T, int WIDTH>
struct Pack {
    u32 words[(WIDTH + 1) / 2];

    static INLINE Pack load(const u16* from) {
        if constexpr (WIDTH == 1)
            return {*from};
        else {
            const uint4 v = *(const uint4*)from;
            return {v.x, v.y, v.z, v.w};
        }
    }
    INLINE void store(u16* to) const {
        if constexpr (WIDTH == 1)
            *to = words[0];
        else
            *(uint4*)to = {words[0], words[1], words[2], words[3]};
    }
    INLINE float operator[](int i) const { return T::widen(words[i / 2] >> i % 2 * 16); }

    // Rounds value(0), value(1), …
    template <class Value>
    static INLINE Pack of(Value value) {
        Pack pack;
        UNROLL for (int i = 0; i < WIDTH; i += 2) pack.words[i / 2] =
            T::narrow_pair(value(i), WIDTH == 1 ? 0.f : value(i + 1));
        return pack;
    }
};

// A block's pass over a row, a stretch of PACKS per thread at a time.
template <class T, int WIDTH>
struct Stretch {
    Pack<T, WIDTH> packs[PACKS];

    static INLINE u32 length() { return PACKS * WIDTH * blockDim.x; }
    static INLINE u32 column(u32 first, int pack) {
        return first + (pack * blockDim.x + threadIdx.x) * WIDTH;
    }

    // Zeros stand for what lies past the end.
    INLINE void load(const u16* row, u32 first, u32 len) {
        UNROLL for (int i = 0; i < PACKS; ++i) {
            packs[i] = {};
            if (column(first, i) < len) packs[i] = Pack<T, WIDTH>::load(row + column(first, i));
        }
    }
};

// Joins the values of LANES neighbouring lanes, and gives each the result.
template <int LANES, class Join>
INLINE float across_lanes(float value, Join join) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2) value =
        join(value, __shfl_xor_sync(~0u, value, distance));
    return value;
}

// The same for a block, once per kernel. Joining with 0 must change nothing.
template <class Join>
INLINE float across_block(float value, Join join) {
    __shared__ float of_warps[32];
    const int lane = threadIdx.x % 32;
    of_warps[threadIdx.x / 32] = across_lanes<32>(value, join);
    __syncthreads();
    return across_lanes<32>(lane < blockDim.x / 32 ? of_warps[lane] : 0.f, join);
}

struct Sum {
    INLINE float operator()(float a, float b) const { return a + b; }
};
struct Max {
    INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
};

INLINE float silu(float x) { return __fdividef(x, 1.f + fast_exp2(-LOG2_E * x)); }

// Arguments with nothing to ask into L2 while the previous kernel runs.
struct NoPrefetch {
    INLINE void prefetch() const {}
};

// Declares NAME_fp16_8 and so on, for `function<T, WIDTH>(const Params&)`.
#define ROW_KERNEL(function, Params, name, T, WIDTH)   \
    extern "C" __global__ void __launch_bounds__(1024) \
        function##_##name##_##WIDTH(const Params p) {  \
        p.prefetch();                                  \
        follow_previous_kernel();                      \
        function<T, WIDTH>(p);                         \
    }
#define PACKED_ROW_KERNELS(function, Params)    \
    ROW_KERNEL(function, Params, fp16, Fp16, 8) \
    ROW_KERNEL(function, Params, bf16, Bf16, 8)
#define ROW_KERNELS(function, Params)           \
    PACKED_ROW_KERNELS(function, Params)        \
    ROW_KERNEL(function, Params, fp16, Fp16, 1) \
    ROW_KERNEL(function, Params, bf16, Bf16, 1)
