// Building blocks of kernels that make one pass over rows of 16-bit elements.
#pragma once

#include <tokenspeed/dependent_launch.cuh>
#include <tokenspeed/elements.cuh>

namespace tokenspeed {

// The 16-bit elements of one 16-byte access.
constexpr int PACK_WIDTH = VECTOR_BYTES / sizeof(u16);
// The loads that a thread has in flight.
constexpr int PACKS_PER_THREAD = 4;

// WIDTH elements that move as one: 8 where rows are aligned to 16 bytes, else 1.
template <class T, int WIDTH>
struct Pack {
    static_assert(sizeof(typename T::Bits) == 2 && (WIDTH == 1 || WIDTH == PACK_WIDTH));

    u32 words[(WIDTH + 1) / 2];

    static TS_DEVICE Pack load(const u16* from) {
        if constexpr (WIDTH == 1) {
            return {*from};
        } else {
            const uint4 v = *reinterpret_cast<const uint4*>(from);
            return {v.x, v.y, v.z, v.w};
        }
    }

    // Rounds value(0), value(1), …
    template <class Value>
    static TS_DEVICE Pack of(Value value) {
        Pack pack;
#pragma unroll
        for (int i = 0; i < WIDTH; i += 2) {
            pack.words[i / 2] = T::narrow_pair(value(i), WIDTH == 1 ? 0.f : value(i + 1));
        }
        return pack;
    }

    TS_DEVICE void store(u16* to) const {
        if constexpr (WIDTH == 1) {
            *to = words[0];
        } else {
            *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
        }
    }

    TS_DEVICE float operator[](int i) const { return T::widen(words[i / 2] >> (i % 2 * 16)); }
};

// A thread's share of the part of a row that its block holds in registers at once.
template <class T, int WIDTH>
struct RowTile {
    Pack<T, WIDTH> packs[PACKS_PER_THREAD];

    // The elements of the whole block's tile.
    static TS_DEVICE u32 length() { return PACKS_PER_THREAD * WIDTH * blockDim.x; }

    // Where this thread's `pack` starts, in the tile that starts at column `first`.
    static TS_DEVICE u32 column(u32 first, int pack) {
        return first + (pack * blockDim.x + threadIdx.x) * WIDTH;
    }

    // Zeros stand for what lies past the row's `len` elements.
    TS_DEVICE void load(const u16* row, u32 first, u32 len) {
#pragma unroll
        for (int i = 0; i < PACKS_PER_THREAD; ++i) {
            packs[i] = {};
            if (column(first, i) < len) packs[i] = Pack<T, WIDTH>::load(row + column(first, i));
        }
    }
};

// A row kernel calls this on its parameters while the previous kernel still runs. Overload it for a
// struct that has something to prefetch into L2.
template <class Params>
TS_DEVICE void prefetch_inputs(const Params&) {}

}  // namespace tokenspeed

// Declares the kernel FUNCTION_DTYPE_WIDTH, which runs `function<T, WIDTH>(const Params&)`.
#define TS_ROW_KERNEL(function, Params, dtype, T, WIDTH) \
    extern "C" __global__ void __launch_bounds__(1024)   \
        function##_##dtype##_##WIDTH(const Params p) {   \
        using tokenspeed::prefetch_inputs;               \
        prefetch_inputs(p);                              \
        tokenspeed::follow_previous_kernel();            \
        function<tokenspeed::T, WIDTH>(p);               \
    }

// FUNCTION_fp16_8 and FUNCTION_bf16_8.
#define TS_PACKED_ROW_KERNELS(function, Params)    \
    TS_ROW_KERNEL(function, Params, fp16, Fp16, 8) \
    TS_ROW_KERNEL(function, Params, bf16, Bf16, 8)

// Those two, and FUNCTION_fp16_1 and FUNCTION_bf16_1.
#define TS_ROW_KERNELS(function, Params)           \
    TS_PACKED_ROW_KERNELS(function, Params)        \
    TS_ROW_KERNEL(function, Params, fp16, Fp16, 1) \
    TS_ROW_KERNEL(function, Params, bf16, Bf16, 1)
