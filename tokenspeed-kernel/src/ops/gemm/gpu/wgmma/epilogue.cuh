// What a consumer warp does with the accumulators of its 16 rows of a tile.
//
// A lane holds two columns of every eight, in two rows: `acc[i]` is in the row of half i / 2 % 2.
// The rounded values go through shared memory, in swizzled rows of 64 columns of the output.
#pragma once

#include <tokenspeed/async_copy.cuh>
#include <tokenspeed/cache.cuh>
#include <tokenspeed/sync.cuh>
#include <tokenspeed/tma.cuh>

#include "schedule.cuh"

// TMA stores boxes of 16 rows by 64 columns.
constexpr int BOX_COLUMNS = SWIZZLE_BYTES / sizeof(u16);
constexpr int BOX_BYTES = MMA_M * SWIZZLE_BYTES;
constexpr int VECTOR_ELEMENTS = VECTOR_BYTES / sizeof(u16);

// `store_matrices`, with each 8×8 matrix transposed.
TS_DEVICE void store_matrices_transposed(u32 row_address, const u32 (&v)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};"
                 :
                 : "r"(row_address), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3])
                 : "memory");
}

// The output is accumulator · factor + bias, where a row and a column may each have both.
template <class Out, bool HAS_SCALES>
struct Terms {
    float row_factors[2];
    float row_biases[2];

    // This comes before the main loop, which hides the latency of its loads.
    TS_DEVICE Terms(const Params& p, bool is_swapped, int first_row) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int row = first_row + lane_index() / 4 + 8 * half;
            row_factors[half] = p.alpha;
            row_biases[half] = is_swapped ? p.column_bias<Out>(row) : 0.f;
            if constexpr (HAS_SCALES) {
                const float of_a = is_swapped && p.a_scale_step ? 1.f : p.row_factor(row);
                row_factors[half] = is_swapped ? of_a * p.column_factor(row) : of_a;
            }
        }
    }

    template <int COUNT>
    TS_DEVICE void apply(float (&acc)[COUNT], const Params& p, bool is_swapped,
                         int first_column) const {
        constexpr int WIDTH = 2 * COUNT;
        const bool has_column_terms =
            is_swapped ? HAS_SCALES && p.a_scale_step : p.has_column_terms();
        if (!has_column_terms) {
            if (!HAS_SCALES && p.alpha == 1.f && !p.bias) return;
#pragma unroll
            for (int i = 0; i < COUNT; ++i) {
                acc[i] = acc[i] * row_factors[i / 2 % 2] + row_biases[i / 2 % 2];
            }
            return;
        }

        // Each lane loads the terms of one of 32 columns, and gets those of its own by shuffles.
#pragma unroll
        for (int first = 0; first < WIDTH; first += WARP_SIZE) {
            const int column = p.b_row<WIDTH>(first_column, first + lane_index());
            const float loaded_bias = is_swapped ? 0.f : p.column_bias<Out>(column);
            float loaded_factor = 1.f;
            if constexpr (HAS_SCALES) {
                loaded_factor = is_swapped ? p.row_factor(column) : p.column_factor(column);
            }
#pragma unroll
            for (int j = 0; j < 8; ++j) {
                if (first + j / 2 * MMA_N >= WIDTH) continue;
                const int source = j / 2 * MMA_N + lane_index() % 4 * 2 + j % 2;
                const float factor =
                    HAS_SCALES ? __shfl_sync(ALL_LANES, loaded_factor, source) : 1.f;
                const float bias = __shfl_sync(ALL_LANES, loaded_bias, source);
#pragma unroll
                for (int half = 0; half < 2; ++half) {
                    float& value = acc[first / 2 + j / 2 * 4 + 2 * half + j % 2];
                    value = value * row_factors[half] * factor + (bias + row_biases[half]);
                }
            }
        }
    }
};

// Asks L2 for the residual of a warp's slab. Its rows are whole vectors.
template <int WIDTH>
TS_DEVICE void prefetch_residual(const Params& p, int first_row, int first_column) {
    const int row = first_row + lane_index();
    if (lane_index() >= MMA_M || row >= p.m) return;
    const int first = first_column >> p.is_gated();
    const int columns = min(WIDTH >> p.is_gated(), p.out_n - first);
    prefetch_to_l2(p.residual.row(row) + first * sizeof(u16), columns * sizeof(u16));
}

// Stores one tile's slab of 16 rows.
template <class Out, int WIDTH>
struct SlabWriter {
    static constexpr int BOX_COUNT = ceil_div(WIDTH, BOX_COLUMNS);

    const Params& p;
    const Schedule& schedule;
    const TensorMap& map;
    const Job& job;
    // Counted from the first consumer.
    u32 warp;
    // The warpgroup's `staging_bytes`.
    u32 staging;

    TS_DEVICE u32 warp_in_group() const { return warp % WARPGROUP_WARPS; }
    TS_DEVICE int first_row() const { return job.first_row + MMA_M * warp; }

    // Rounds the accumulators of the 16 columns from `column` on, as `store_matrices` takes them.
    static TS_DEVICE void narrow(u32 (&pairs)[4], const float (&acc)[WIDTH / 2], int column) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int first = min(column / 2 + 2 * i, WIDTH / 2 - 2);
            pairs[i] = Out::narrow_pair(acc[first], acc[first + 1]);
        }
    }

    // The same, after adding the values that `load_matrices` gave for those columns.
    static TS_DEVICE void add_and_narrow(u32 (&pairs)[4], const float (&acc)[WIDTH / 2], int column,
                                         uint4 matrices) {
        const u32 terms[] = {matrices.x, matrices.y, matrices.z, matrices.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int first = column / 2 + 2 * i;
            pairs[i] = Out::narrow_pair(acc[first] + Out::widen(terms[i]),
                                        acc[first + 1] + Out::widen(terms[i] >> 16));
        }
    }

    // Loads the slab's residual to where its outputs will be staged.
    TS_DEVICE void stage_residual(u32 boxes) const {
        constexpr int VECTORS_PER_ROW = WIDTH / VECTOR_ELEMENTS;
        constexpr int BOX_VECTORS = BOX_COLUMNS / VECTOR_ELEMENTS;
#pragma unroll 4
        for (int i = lane_index(); i < MMA_M * VECTORS_PER_ROW; i += WARP_SIZE) {
            const int row = i / VECTORS_PER_ROW;
            const int vector = i % VECTORS_PER_ROW;
            const int m = first_row() + row;
            const int n = job.first_column + vector * VECTOR_ELEMENTS;
            const bool is_inside = m < p.m && n < p.out_n;
            const u8* from = is_inside ? p.residual.row(m) + n * sizeof(u16) : p.residual.data;
            const u32 box = boxes + vector / BOX_VECTORS * BOX_BYTES;
            copy_async(box + swizzled<SWIZZLE_BYTES>(row, vector % BOX_VECTORS), from, is_inside);
        }
        commit_copies();
        wait_for_copies<0>();
        __syncwarp();
    }

    TS_DEVICE u8* address_of(int m, int n) const {
        return p.out.row(m) + u32(job.batch) * p.out.batch_bytes + u32(n) * sizeof(u16);
    }

    // Copies COUNT staged vectors to column `n` of every ROW_STEPth row from `m` on, as far as they
    // lie in the ranges `rows` and `columns`. `from(i)` is where each is staged.
    template <int COUNT, int ROW_STEP, class From>
    TS_DEVICE void copy_vectors(From from, int m, int2 rows, int n, int2 columns) const {
        if (n + VECTOR_ELEMENTS <= columns.x || n >= columns.y) return;
        u8* first = address_of(m, n);
        __builtin_assume(__isGlobal(first));
        const auto is_stored = [&](int i) {
            return m + i * ROW_STEP >= rows.x && m + i * ROW_STEP < rows.y;
        };
        const auto to = [&](int i) { return first + i * ROW_STEP * p.out.pitch_bytes; };

        if (schedule.store != ELEMENTS) {
            uint4 vectors[COUNT];
#pragma unroll
            for (int i = 0; i < COUNT; ++i) vectors[i] = *shared_pointer<const uint4>(from(i));
#pragma unroll
            for (int i = 0; i < COUNT; ++i) {
                if (is_stored(i)) *reinterpret_cast<uint4*>(to(i)) = vectors[i];
            }
            return;
        }
#pragma unroll 1
        for (int i = 0; i < COUNT; ++i) {
            const int elements = is_stored(i) ? min(VECTOR_ELEMENTS, columns.y - n) : 0;
#pragma unroll 1
            for (int j = max(columns.x - n, 0); j < elements; ++j) {
                reinterpret_cast<u16*>(to(i))[j] = shared_pointer<const u16>(from(i))[j];
            }
        }
    }

    // The warp has boxes of its own. TMA stores each whole one while the next is staged.
    TS_DEVICE void write_unswapped(const float (&acc)[WIDTH / 2]) const {
        constexpr int WHOLE_BOXES = WIDTH / BOX_COLUMNS;
        const u32 lane = lane_index();
        const u32 boxes = staging + warp_in_group() * BOX_COUNT * BOX_BYTES;
        const bool has_all_rows = MMA_M * (warp + 1) <= schedule.tile_rows;
        const bool uses_tma = WHOLE_BOXES > 0 && schedule.store == BOXES && has_all_rows;
        if (p.has_residual()) stage_residual(boxes);
#pragma unroll
        for (int column = 0; column < WIDTH; column += 2 * MMA_N) {
            const int in_box = column % BOX_COLUMNS;
            const u32 box = boxes + column / BOX_COLUMNS * BOX_BYTES;
            const int vector = in_box / VECTOR_ELEMENTS + lane / 16;
            const u32 staged = box + swizzled<SWIZZLE_BYTES>(lane % 16, vector);
            u32 pairs[4];
            if (p.has_residual()) {
                add_and_narrow(pairs, acc, column, load_matrices(staged));
            } else {
                narrow(pairs, acc, column);
            }
            store_matrices(staged, pairs);

            const bool ends_box = in_box + 2 * MMA_N == BOX_COLUMNS && column + 2 * MMA_N <= WIDTH;
            if (ends_box && uses_tma) {
                fence_async_proxy();
                __syncwarp();
                const int3 at = {job.first_column + column - in_box, first_row(), job.batch};
                if (lane == 0) tma_store(map, at, box);
            }
        }
        __syncwarp();

        // A lane copies one vector of every fourth row.
        constexpr int ROW_STEP = WARP_SIZE / 8;
        const int2 rows = {job.first_own_row, min(job.first_row + schedule.tile_rows, p.m)};
        const int2 columns = {job.first_column, min(job.first_column + WIDTH, p.out_columns())};
#pragma unroll 1
        for (int box = uses_tma ? WHOLE_BOXES : 0; box < BOX_COUNT; ++box) {
            const auto from = [&](int i) {
                const int row = lane / 8 + i * ROW_STEP;
                return boxes + box * BOX_BYTES + swizzled<SWIZZLE_BYTES>(row, lane % 8);
            };
            const int n = job.first_column + box * BOX_COLUMNS + lane % 8 * VECTOR_ELEMENTS;
            copy_vectors<MMA_M / ROW_STEP, ROW_STEP>(from, first_row() + lane / 8, rows, n,
                                                     columns);
        }
    }

    // A lane has each gate's up, half a tile further on.
    TS_DEVICE void write_gated(const float (&acc)[WIDTH / 2]) const {
        if constexpr (IS_FUSED) {
            float outputs[WIDTH / 4];
#pragma unroll
            for (int i = 0; i < WIDTH / 4; ++i) outputs[i] = silu(acc[i]) * acc[WIDTH / 4 + i];
            Job narrower = job;
            narrower.first_column /= 2;
            const SlabWriter<Out, WIDTH / 2> writer = {p, schedule, map, narrower, warp, staging};
            writer.write_unswapped(outputs);
        }
    }

    // The warp has 16 columns of each of the warpgroup's rows of the output.
    TS_DEVICE void write_swapped(const float (&acc)[WIDTH / 2]) const {
        const u32 lane = lane_index();
        const int warpgroup = warp / WARPGROUP_WARPS;
        const int barrier = 1 + warpgroup;
        const bool has_all_rows = (warpgroup + 1) * WGMMA_M <= schedule.tile_rows;
        const bool uses_tma = WIDTH > BOX_COLUMNS && schedule.store == BOXES && has_all_rows;
        // The other warps' stores of the previous tile must have read what this one now writes.
        if (uses_tma) named_barrier_sync(barrier, WARPGROUP_SIZE);
#pragma unroll
        for (int column = 0; column < WIDTH; column += 2 * MMA_N) {
            const int row = lane / 16 * 8 + lane % 8;
            const int vector = 2 * warp_in_group() + lane / 8 % 2;
            u32 pairs[4];
            narrow(pairs, acc, column);
            store_matrices_transposed(
                staging + column * SWIZZLE_BYTES + swizzled<SWIZZLE_BYTES>(row, vector), pairs);

            // The warps store a box each of every 64 rows. The last moves back into the tile.
            const int end = min(column + 2 * MMA_N, WIDTH);
            if (uses_tma && (end % WGMMA_M == 0 || end == WIDTH)) {
                fence_async_proxy();
                named_barrier_sync(barrier, WARPGROUP_SIZE);
                const int box_row = column / WGMMA_M * WGMMA_M + MMA_M * warp_in_group();
                const int first = min(box_row, WIDTH - MMA_M);
                const int n = job.first_row + warpgroup * WGMMA_M;
                if (lane == 0 && box_row < WIDTH) {
                    tma_store(map, {n, job.first_column + first, job.batch},
                              staging + first * SWIZZLE_BYTES);
                }
            }
        }
        if (uses_tma) return;
        __syncwarp();

        // A lane copies one vector of every sixteenth row.
        constexpr int ROW_STEP = WARP_SIZE / 2;
        const int n = first_row() + lane % 2 * VECTOR_ELEMENTS;
        const int2 columns = {job.first_own_row, min(job.first_row + schedule.tile_rows, p.n)};
        const int2 rows = {0, min(job.first_column + WIDTH, p.m)};
        const u32 first =
            staging + swizzled<SWIZZLE_BYTES>(lane / 2, 2 * warp_in_group() + lane % 2);
        const auto from = [&](int i) { return first + i * ROW_STEP * SWIZZLE_BYTES; };
        copy_vectors<ceil_div(WIDTH, ROW_STEP), ROW_STEP>(from, job.first_column + lane / 2, rows,
                                                          n, columns);
    }
};
