// What the kernels take. The weights are an MMA's rows, and tokens its columns.
#pragma once

#include <tokenspeed/swizzle.cuh>
#include <tokenspeed/tensors.cuh>

#include "layout.cuh"

static_assert(HALF_K * sizeof(u16) == SWIZZLE_BYTES, "half a tile's K is a swizzled row of A");

constexpr int A_ROW_BYTES = TILE_K * sizeof(u16);
constexpr int A_ROW_VECTORS = A_ROW_BYTES / VECTOR_BYTES;
constexpr int VECTOR_ELEMENTS = VECTOR_BYTES / sizeof(u16);

// `Params` of params.rs.
struct Params {
    Weights weights;
    int m;
    int n;
    int k;
    int half_n;          // where the second half starts
    u32 is_a_aligned;    // its rows are whole vectors
    u32 has_whole_runs;  // in each half of the rows of the output and the residual
    u32 has_swiglu;
    Matrix<u16> out;
    const u16* bias;  // may be null
    Matrix<const u16> a;
    Matrix<const u16> residual;  // may be null
};

// `Splits` of mma.rs. The pointers are null unless gridDim.y splits K.
struct Splits {
    float* sums;
    u32* counters;
};

// `Rings` of skinny.rs.
struct Rings {
    // Each block has so many, and the first `longer_blocks` have one more.
    u32 slabs;
    u32 longer_blocks;
    u32 stages;
    u32 stage_bytes;
    u32 slab_bytes;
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
