// What both kernels take, and how they finish. The weights are an MMA's rows, and tokens its
// columns.
#pragma once

#include <tokenspeed/swizzle.cuh>
#include <tokenspeed/tensors.cuh>

#include "layout.cuh"

static_assert(HALF_K * sizeof(u16) == SWIZZLE_BYTES, "half a tile's K is a swizzled row of A");

// `Params` of params.rs.
struct Params {
    Weights weights;
    int m;
    int n;
    int k;
    u32 is_a_aligned;    // its rows are whole vectors
    u32 is_out_aligned;  // its rows are whole runs
    Matrix<u16> out;
    const u16* bias;  // may be null
    Matrix<const u16> a;
};

// `Splits` of mma.rs. The pointers are null unless gridDim.y splits K.
struct Splits {
    float* sums;
    u32* counters;
};

// `Schedule` of wgmma.rs. The grid is the splits, by the blocks along N, by those along M.
struct Schedule {
    u32 stages;
    u32 stage_bytes;
    u32 consumers;
    u32 loaded_tokens;  // the rest of a wgmma's columns hold anything
};

// The K tiles of one of `splits` blocks. Each gets at least one.
struct KRange {
    u32 first;
    u32 end;

    TS_DEVICE KRange(const Params& p, u32 split, u32 splits)
        : first(p.weights.k_tiles * split / splits),
          end(p.weights.k_tiles * (split + 1) / splits) {}
};

// A thread finishes a run of so many neighbouring outputs.
constexpr int RUN = 4;

TS_DEVICE void add_to(float4& sum, float4 other) {
    sum = {sum.x + other.x, sum.y + other.y, sum.z + other.z, sum.w + other.w};
}

template <class T>
TS_DEVICE float4 load_biases(const Params& p, int column) {
    const auto at = [&](int i) { return T::widen(p.bias[min(column + i, p.n - 1)]); };
    return p.bias ? float4{at(0), at(1), at(2), at(3)} : float4{};
}

template <class T>
TS_DEVICE void store_run(const Params& p, int token, int column, float4 values) {
    if (column >= p.n) return;
    u16* to = p.out.row(token) + column;
    const u32 pairs[] = {T::narrow_pair(values.x, values.y), T::narrow_pair(values.z, values.w)};
    if (p.is_out_aligned) {
        *reinterpret_cast<uint2*>(to) = {pairs[0], pairs[1]};
        return;
    }
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
        if (column + i < p.n) to[i] = pairs[i / 2] >> (i % 2 * 16);
    }
}

// Writes a warp's accumulators as rows of `pitch` sums, one for each of the first `tokens`.
template <int COUNT>
TS_DEVICE void store_sums(const float (&acc)[COUNT], float* sums, u32 pitch, int tokens) {
    const int first_token = lane_index() % QUAD * 2;
    float* first = sums + first_token * pitch + lane_index() / QUAD;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        const int token = i / 4 * MMA_N + i % 2;
        if (first_token + token < tokens) first[token * pitch + i / 2 % 2 * 8] = acc[i];
    }
}
