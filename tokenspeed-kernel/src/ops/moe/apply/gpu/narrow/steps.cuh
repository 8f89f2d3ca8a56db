// How a warp multiplies one step of a slab, in each format of the weights.
//
// ldmatrix gives a lane one word of each 16 bytes of its two rows. An MMA may take K in any order,
// so the lane reads the inputs that go with those words.
#pragma once

#include "scales.cuh"

// A lane's addresses in a stage.
struct StepOperands {
    u32 weights;  // in the first two vectors
    u32 inputs;   // in the first fragment
    u32 fragment_bytes;
    u32 scales[HALVES];

    // In x and y, the lane's word of vector 2 · pair of its two rows. In z and w, that of the next.
    TS_DEVICE uint4 load_weights(int pair) const {
        return load_matrices(weights ^ pair * 2 * VECTOR_BYTES);
    }

    template <class Run>
    TS_DEVICE Run load_inputs(int fragment, int vector) const {
        return shared_pointer<const Run>(inputs + fragment * fragment_bytes)[vector * QUAD];
    }
};

// Calls `visit(unit)` for each unit of a step that starts `remaining_k` before the row's end.
template <class Weights, class Visit>
TS_DEVICE void for_each_unit(u32 remaining_k, Visit visit) {
    if (remaining_k >= STEP_K<Weights>) {
#pragma unroll
        for (int unit = 0; unit < STEP_K<Weights> / UNIT_K; ++unit) visit(unit);
        return;
    }
#pragma unroll 1
    for (int unit = 0; unit * UNIT_K < remaining_k; ++unit) visit(unit);
}

template <class Weights>
struct Step;

// A step has one scale, which its sums are multiplied by.
template <class T>
struct Step<BlockFp8<T>> {
    using Weights = BlockFp8<T>;

    static constexpr int UNIT_PAIRS = UNIT_K / (2 * VECTOR_BYTES);

    template <int FRAGMENTS>
    static TS_DEVICE void multiply_vector(float (&sums)[FRAGMENTS][4], const StepOperands& operands,
                                          int vector, u32 upper, u32 lower) {
        const uint4 a = {widen_fp8_pair<0>(T{}, upper), widen_fp8_pair<0>(T{}, lower),
                         widen_fp8_pair<1>(T{}, upper), widen_fp8_pair<1>(T{}, lower)};
#pragma unroll
        for (int j = 0; j < FRAGMENTS; ++j) {
            const uint2 x = operands.load_inputs<uint2>(j, vector);
            mma(T{}, sums[j], a, x.x, x.y);
        }
    }

    template <int FRAGMENTS>
    static TS_DEVICE void add_to(float (&acc)[FRAGMENTS][4], const StepOperands& operands,
                                 u32 remaining_k) {
        const float scales[] = {StagedScales<Weights>::load(operands.scales[0]),
                                StagedScales<Weights>::load(operands.scales[1])};
        float sums[FRAGMENTS][4] = {};
        for_each_unit<Weights>(remaining_k, [&](int unit) {
#pragma unroll
            for (int i = 0; i < UNIT_PAIRS; ++i) {
                const int pair = unit * UNIT_PAIRS + i;
                const uint4 words = operands.load_weights(pair);
                multiply_vector(sums, operands, 2 * pair, words.x, words.y);
                multiply_vector(sums, operands, 2 * pair + 1, words.z, words.w);
            }
        });
#pragma unroll
        for (int i = 0; i < FRAGMENTS * 4; ++i) {
            acc[i / 4][i % 4] += sums[i / 4][i % 4] * scales[i % 4 / 2];
        }
    }
};

// Each vector has a scale, which its weights are multiplied by.
template <class T>
struct Step<Mxfp4<T>> {
    using Weights = Mxfp4<T>;

    // ptxas folds this into the multiplication that takes it.
    template <int HALF>
    static TS_DEVICE u32 in_both_halves(u32 pair) {
        u32 both;
        asm("{ .reg .b16 half<2>; mov.b32 {half0, half1}, %1; mov.b32 %0, {half%2, half%2}; }"
            : "=r"(both)
            : "r"(pair), "n"(HALF));
        return both;
    }

    template <int FRAGMENTS>
    static TS_DEVICE void multiply_vector(float (&acc)[FRAGMENTS][4], const StepOperands& operands,
                                          int vector, uint4 upper, uint4 lower) {
#pragma unroll
        for (int j = 0; j < FRAGMENTS; ++j) {
            const uint4 x = operands.load_inputs<uint4>(j, vector);
            mma(T{}, acc[j], {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
            mma(T{}, acc[j], {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
        }
    }

    template <int FRAGMENTS>
    static TS_DEVICE void add_to(float (&acc)[FRAGMENTS][4], const StepOperands& operands,
                                 u32 remaining_k) {
        const u32 own_upper = StagedScales<Weights>::load(operands.scales[0]);
        const u32 own_lower = StagedScales<Weights>::load(operands.scales[1]);
        for_each_unit<Weights>(remaining_k, [&](int unit) {
            const u32 upper = __shfl_sync(ALL_LANES, own_upper, unit, QUAD);
            const u32 lower = __shfl_sync(ALL_LANES, own_lower, unit, QUAD);
            const uint4 words = operands.load_weights(unit);
            multiply_vector(acc, operands, 2 * unit,
                            Weights::unpack(&words.x, in_both_halves<0>(upper)),
                            Weights::unpack(&words.y, in_both_halves<0>(lower)));
            multiply_vector(acc, operands, 2 * unit + 1,
                            Weights::unpack(&words.z, in_both_halves<1>(upper)),
                            Weights::unpack(&words.w, in_both_halves<1>(lower)));
        });
    }
};
