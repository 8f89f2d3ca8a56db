// How sums become outputs, in all three kernels.
//
// A block writes its sums to memory as a row for each token: those of its columns in the first
// half of N, and then those in the second. A thread finishes the same run of each half.
#pragma once

#include <tokenspeed/math.cuh>

#include "params.cuh"

constexpr int RUN = 4;
constexpr int RUNS_PER_TILE = TILE_COLUMNS / RUN;

// Writes a slab's accumulators for the first `tokens`. The second half starts `columns` later.
template <int COUNT>
TS_DEVICE void store_sums(const float (&acc)[COUNT], float* sums, u32 columns, u32 pitch,
                          int tokens) {
    const int first_token = lane_index() % QUAD * 2;
    float* first = sums + first_token * pitch + lane_index() / QUAD;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        const int token = i / 4 * MMA_N + i % 2;
        if (first_token + token < tokens) first[token * pitch + i / 2 % 2 * columns] = acc[i];
    }
}

struct Run {
    float values[RUN];

    TS_DEVICE void add(float4 other) {
        values[0] += other.x;
        values[1] += other.y;
        values[2] += other.z;
        values[3] += other.w;
    }
};

// The run from `column` on in each half of N. With SwiGLU, they are gates and their ups.
struct RunPair {
    Run first;
    Run second;
};

template <class T>
struct Epilogue {
    const Params& p;
    int column;
    // What a token's sums start from.
    RunPair biases = {};

    TS_DEVICE Epilogue(const Params& p, int column) : p(p), column(column) {
        if (!p.bias) return;
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            biases.first.values[i] = T::widen(p.bias[min(column + i, p.n - 1)]);
            biases.second.values[i] = T::widen(p.bias[min(p.half_n + column + i, p.n - 1)]);
        }
    }

    TS_DEVICE void store(int token, RunPair sums) const {
        if (p.has_swiglu) {
#pragma unroll
            for (int i = 0; i < RUN; ++i) {
                sums.first.values[i] = silu(sums.first.values[i]) * sums.second.values[i];
            }
        } else {
            store_run(token, p.half_n + column, p.n, sums.second);
        }
        store_run(token, column, p.half_n, sums.first);
    }

    // Adds the residual, and stores the run's outputs from `first` up to `end`.
    TS_DEVICE void store_run(int token, int first, int end, Run run) const {
        if (first >= end) return;
        if (!p.has_whole_runs) {
            store_elements(p, token, first, min(end - first, RUN), run);
            return;
        }
        if (p.residual.data) {
            const uint2 pairs = *reinterpret_cast<const uint2*>(p.residual.row(token) + first);
            run.add({T::widen(pairs.x), T::widen(pairs.x >> 16), T::widen(pairs.y),
                     T::widen(pairs.y >> 16)});
        }
        *reinterpret_cast<uint2*>(p.out.row(token) + first) = {
            T::narrow_pair(run.values[0], run.values[1]),
            T::narrow_pair(run.values[2], run.values[3]),
        };
    }

    static TS_DEVICE void store_elements(const Params& p, int token, int first, int count,
                                         Run run) {
#pragma unroll 1
        for (int at = first; at < first + count; ++at) {
            const float residual = p.residual.data ? T::widen(p.residual.row(token)[at]) : 0.f;
            p.out.row(token)[at] = T::narrow(run.values[0] + residual);
            // An index that varies would move the run out of the registers.
            run = {run.values[1], run.values[2], run.values[3]};
        }
    }
};
