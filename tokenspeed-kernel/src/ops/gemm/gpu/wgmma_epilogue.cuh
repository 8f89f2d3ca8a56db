// What a consumer warp of wgmma.cu does with the accumulators of its 16 rows of a tile.
//
// A lane holds two columns of every eight, in two rows: `acc[i]` is in the row of half i / 2 % 2.
#pragma once

#include <tokenspeed/sync.cuh>
#include <tokenspeed/tma.cuh>
#include <tokenspeed/wgmma.cuh>

#include "wgmma_schedule.cuh"

// A warp stores a box of 16 rows by 64 columns at a time, from two alternating buffers.
constexpr int STORE_COLUMNS = SWIZZLE_BYTES / sizeof(u16);
constexpr int STORE_BUFFER_BYTES = MMA_M * SWIZZLE_BYTES;
constexpr int STORE_BUFFERS = 2;

// Publishes this split's accumulators. Returns whether the warp was the last of its rows to do so,
// and now holds the whole sums. They are added in a fixed order. `slot` numbers those rows among
// all tiles.
template <int COUNT>
TS_DEVICE bool reduce_splits(float (&acc)[COUNT], const Schedule& schedule, int slot,
                             int own_split) {
    constexpr int VECTORS = COUNT / 4;
    const int lane = lane_index();
    float4* partials =
        schedule.partials + size_t(slot) * schedule.splits * (VECTORS * WARP_SIZE) + lane;
    // Where a split keeps acc[i] and the next three.
    const auto partial_of = [&](int split, int i) {
        return partials + (split * COUNT + i) * (WARP_SIZE / 4);
    };
#pragma unroll
    for (int i = 0; i < COUNT; i += 4) {
        __stcg(partial_of(own_split, i), float4{acc[i], acc[i + 1], acc[i + 2], acc[i + 3]});
    }
    __syncwarp();
    const bool is_last = lane == 0 && arrives_last(schedule.counters + slot, schedule.splits);
    if (!__any_sync(ALL_LANES, is_last)) return false;

#pragma unroll
    for (float& value : acc) value = 0;
#pragma unroll 1
    for (int split = 0; split < schedule.splits; ++split) {
#pragma unroll
        for (int i = 0; i < COUNT; i += 4) {
            const float4 partial = __ldcg(partial_of(split, i));
            acc[i] += partial.x;
            acc[i + 1] += partial.y;
            acc[i + 2] += partial.z;
            acc[i + 3] += partial.w;
        }
    }
    return true;
}

template <class Out, bool COLUMN_FACTORS, int COUNT>
TS_DEVICE void apply_factors_and_bias(float (&acc)[COUNT], const Params& p,
                                      const float (&row_factors)[2], int first_column) {
    constexpr int TILE_N = 2 * COUNT;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) acc[i] *= row_factors[i / 2 % 2];
    if (!p.has_column_terms()) return;

    // Each lane loads the terms of one of 32 columns, and gets those of its own eight by shuffles.
#pragma unroll
    for (int first = 0; first < TILE_N; first += WARP_SIZE) {
        const int loaded_column = first_column + first + lane_index();
        const float loaded_factor = COLUMN_FACTORS ? p.column_factor(loaded_column) : 1.f;
        const float loaded_bias = p.column_bias<Out>(loaded_column);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
            if (first + j / 2 * MMA_N >= TILE_N) continue;
            const int source_lane = j / 2 * MMA_N + threadIdx.x % 4 * 2 + j % 2;
            const int upper = first / 2 + j / 2 * 4 + j % 2;
            const int lower = upper + 2;
            const float factor =
                COLUMN_FACTORS ? __shfl_sync(ALL_LANES, loaded_factor, source_lane) : 1.f;
            const float bias = __shfl_sync(ALL_LANES, loaded_bias, source_lane);
            acc[upper] = acc[upper] * factor + bias;
            acc[lower] = acc[lower] * factor + bias;
        }
    }
}

// What `tma_store` does, for an output that TMA cannot address. `at` is {column, row, batch}.
TS_DEVICE void store_by_elements(const Params& p, int3 at, u32 buffer) {
    u8* box = p.out.row(at.y) + u32(at.z) * p.out.batch_bytes + at.x * sizeof(u16);
#pragma unroll 1
    for (int i = lane_index(); i < min(MMA_M, p.m - at.y) * STORE_COLUMNS; i += WARP_SIZE) {
        const int row = i / STORE_COLUMNS;
        const int column = i % STORE_COLUMNS;
        const u16 value = *shared_pointer<const u16>(
            buffer + swizzled<SWIZZLE_BYTES>(row, column / 8) + column % 8 * 2);
        if (at.x + column < p.n)
            reinterpret_cast<u16*>(box + row * p.out.pitch_bytes)[column] = value;
    }
}

// Rounds the accumulators of STORE_COLUMNS columns into `buffer`, and stores them at `at`.
template <class Out>
TS_DEVICE void store_box(const float* acc, u32 buffer, const Params& p, const Schedule& schedule,
                         const TensorMap& out_map, int3 at) {
    const int lane = lane_index();
    // The store before the previous one read this buffer.
    if (lane == 0) tma_store_wait<STORE_BUFFERS - 1>();
    __syncwarp();
#pragma unroll
    for (int column = 0; column < STORE_COLUMNS; column += 2 * MMA_N) {
        const float* eight = acc + column / 2;
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = Out::narrow_pair(eight[2 * i], eight[2 * i + 1]);
        store_matrices(buffer + swizzled<SWIZZLE_BYTES>(lane % 16, column / 8 + lane / 16), pairs);
    }
    fence_async_proxy();
    __syncwarp();
    if (!schedule.stores_by_tma) {
        store_by_elements(p, at, buffer);
    } else if (lane == 0) {
        tma_store(out_map, at, buffer);
    }
}
