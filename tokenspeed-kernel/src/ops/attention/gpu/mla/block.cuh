// The arguments of the kernel for MLA decode, and its shared memory.
#pragma once

#include "../panels.cuh"
#include "../ring.cuh"
#include "../shares.cuh"

constexpr int LATENT = 512;
constexpr int KEY_DIM = LATENT + PANEL_COLUMNS;
// Of a sequence's rows, which are the heads of each query in turn.
constexpr int UNIT_ROWS = WGMMA_M;
constexpr int STEP_KEYS = 64;
constexpr int STAGES = 2;
constexpr int CONSUMERS = 2;
constexpr int LOADERS_PER_PART = WARPGROUP_WARPS / 2;

using Queries = Panels<UNIT_ROWS, KEY_DIM>;
using HalfLatents = Panels<STEP_KEYS, LATENT / CONSUMERS>;
// A stage has two parts, so that the first can be loaded again while the second is still in use.
// The front is the first half of each latent, and the back is the rest of each key.
using Front = HalfLatents;
using Back = Panels<STEP_KEYS, KEY_DIM - LATENT / CONSUMERS>;
using Fronts = Ring<STAGES, Front::BYTES>;
using Backs = Ring<STAGES, Back::BYTES>;
using StepShare = Share<STEP_KEYS, 1>;

// `Params` of mod.rs.
struct Params {
    Batch batch;
    Paging paging;
    u32 box_keys;  // that one copy moves; they lie in one page
    Mask mask;
    Scoring scoring;
    QueryRows<const u16> q;
    Partials partials;
    Outputs outputs;
};

// What goes with a stage.
struct Notes {
    u64 weighed;  // a barrier, for the weights and the next two
    float corrections[UNIT_ROWS];
    RowStats stats[UNIT_ROWS];  // after a segment's last step
    bool has_wrong_page;        // from the loaders of the front

    TS_DEVICE Barrier weighed_barrier() const { return {shared_address(&weighed)}; }
};

// The queries, the two rings, their barriers, and the stages' notes.
struct Memory {
    static constexpr int FRONTS = Queries::BYTES;
    static constexpr int BACKS = FRONTS + Fronts::BYTES;
    static constexpr int FRONT_BARRIERS = BACKS + Backs::BYTES;
    static constexpr int BACK_BARRIERS = FRONT_BARRIERS + Fronts::BARRIERS_BYTES;
    static constexpr int NOTES = BACK_BARRIERS + Backs::BARRIERS_BYTES;
    static_assert(NOTES + STAGES * sizeof(Notes) - FRONT_BARRIERS <= 2048, "NOTES_BYTES of mod.rs");

    u32 start;

    TS_DEVICE u32 queries() const { return start; }
    TS_DEVICE Fronts fronts() const { return {start + FRONTS, start + FRONT_BARRIERS}; }
    TS_DEVICE Backs backs() const { return {start + BACKS, start + BACK_BARRIERS}; }
    TS_DEVICE Notes& notes(int stage) const { return shared_pointer<Notes>(start + NOTES)[stage]; }

    // One thread calls it.
    TS_DEVICE void init_barriers() const {
        fronts().init(WARPGROUP_SIZE, LOADERS_PER_PART);
        backs().init(CONSUMERS * WARPGROUP_SIZE, LOADERS_PER_PART);
#pragma unroll
        for (int stage = 0; stage < STAGES; ++stage) {
            notes(stage).weighed_barrier().init(WARPGROUP_SIZE);
        }
        fence_barrier_init();
    }
};
