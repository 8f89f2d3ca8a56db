// One of the experts' two products. The operands swap places: 16 rows of the weights, a slab, are
// the rows of an MMA, and a tile's slots are its columns.
//
// A lane has row `lane / 4` of each half of a slab. In the first product those are a gate and its
// up, so a slab gives 8 outputs. In the second it gives 16.
#pragma once

#include <tokenspeed/math.cuh>
#include <tokenspeed/mma.cuh>
#include <tokenspeed/tensors.cuh>

#include "routes.cuh"

constexpr int HALVES = 2;
constexpr int HALF_ROWS = MMA_M / HALVES;
// The lanes that share a row of an MMA.
constexpr int QUAD = 4;

// `Swiglu` of call.rs.
struct Swiglu {
    float alpha;
    float beta;
    float limit;

    TS_DEVICE float of(float gate, float up) const {
        const float limited_gate = at_most_limit(gate);
        const float limited_up = -at_most_limit(-at_most_limit(up));
        const float denominator = 1.f + fast_exp2(-LOG2_E * alpha * limited_gate);
        return __fdividef(limited_gate, denominator) * (limited_up + beta);
    }

    // fminf would drop a NaN.
    TS_DEVICE float at_most_limit(float value) const {
        float least;
        asm("min.NaN.f32 %0, %1, %2;" : "=f"(least) : "f"(value), "f"(limit));
        return least;
    }
};

// `Product` of call.rs.
struct Product {
    TileList tiles;
    const u8* weights;   // [experts, rows, k]
    const void* scales;  // null if the weights have none
    const u16* biases;   // [experts, rows]; may be null
    Matrix<const u16> inputs;
    const u32* tokens;    // by slot
    Matrix<u16> outputs;  // by slot; each row is whole vectors
    u32 rows;
    u32 k;
    u32 is_gated;
    // Row r of half h of slab s is row s · slab_step + h · half_step + r · row_step of an expert.
    u32 slab_step;
    u32 half_step;
    u32 row_step;
    Swiglu swiglu;
    // Whether no sort has filled `tiles` and `tokens`. wgmma.cu does not take that.
    u32 sorts_itself;
    Routes routes;

    TS_DEVICE u32 output_columns() const { return is_gated ? rows / HALVES : rows; }

    // The first product reads tokens, and the second what the first has stored by slot.
    TS_DEVICE u32 input_row(const u32* slot_tokens, u32 slot) const {
        return is_gated ? slot_tokens[slot] : slot;
    }

    // Rows past the last repeat it, and their outputs mean nothing.
    TS_DEVICE u32 row(u32 slab, int half, u32 in_half = lane_index() / QUAD) const {
        return min(slab * slab_step + half * half_step + in_half * row_step, rows - 1);
    }

    template <class T>
    TS_DEVICE float bias(u32 expert, u32 slab, int half) const {
        return biases ? T::widen(biases[size_t(expert) * rows + row(slab, half)]) : 0.f;
    }
};

// `Sharing` of mma.rs: how the warps of a block of mma.cu share its task.
struct Sharing {
    Divisor row_blocks;
    u32 splits;  // So many neighbouring warps take turns at the steps of one slab.
    u32 slabs_per_warp;
};
