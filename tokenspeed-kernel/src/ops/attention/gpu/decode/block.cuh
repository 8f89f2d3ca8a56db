// The arguments of the decode kernel, and which part of the work a block has.
#pragma once

#include <tokenspeed/barrier.cuh>

#include "../chunks.cuh"
#include "../shares.cuh"

constexpr int DIM = HEAD_DIM;
constexpr int STAGES = 3;
constexpr int MAX_THREADS = 256;
// A unit is up to this many rows of one kv head: the group's heads of each query in turn.
constexpr int UNIT_ROWS = MMA_M;
constexpr int PARTIAL_FLOATS = DIM + PARTIAL_EXTRA_FLOATS;
// Of a key and its value.
constexpr int SMALL_ROW_BYTES = 256;
constexpr int START_STEPS = 6;

template <int STEP_KEYS>
using StepShare = Share<STEP_KEYS, START_STEPS>;

// `Params` of mod.rs. What a block needs first comes first.
struct Params {
    Batch batch;
    u32 stated_len;  // only a guess
    u32 queries;     // of a sequence
    Divisor group;
    Divisor units_per_kv_head;
    Divisor cluster_warps;
    u32 cluster_blocks;
    Paging paging;
    QueryRows<const u16> q;
    PagedCache<const u8> k_cache;
    PagedCache<const u8> v_cache;
    Mask mask;
    Scoring scoring;
    Divisor slice;  // of a unit's elements, that each block of a cluster finishes
    u32 team_size_log2;
    Partials partials;
    u32* counters;  // for each block
    Outputs outputs;
};

// The rows of one cluster, or before sm_90 of one block. Neighbouring units read the same tokens.
struct Unit {
    u32 index;
    u32 rank;  // of the block in its cluster
    u32 kv_head;
    u32 first_row;
    u32 rows;

    TS_DEVICE Unit(const Params& p) {
#if __CUDA_ARCH__ >= 900
        asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
        rank = cluster_rank();
#else
        index = blockIdx.x;
        rank = 0;
#endif
        const Division in_kv_head = p.units_per_kv_head.divide(index);
        kv_head = in_kv_head.quotient;
        first_row = in_kv_head.remainder * UNIT_ROWS;
        rows = min(UNIT_ROWS, p.queries * p.group.value - first_row);
    }

    // Rows past the last repeat it.
    TS_DEVICE QueryRow query_row(const Params& p, u32 sequence, u32 row) const {
        const Division in_group = p.group.divide(first_row + min(row, rows - 1));
        return {sequence, in_group.quotient, kv_head * p.group.value + in_group.remainder};
    }
};
