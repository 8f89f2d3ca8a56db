// The shared memory of the Hopper kernel, and the producer that fills it.
#pragma once

#include <tokenspeed/async_copy.cuh>
#include <tokenspeed/cache.cuh>
#include <tokenspeed/wgmma.cuh>

#include "../../../tma_4d.cuh"
#include "formats.cuh"

constexpr int CONSUMERS = 2;
constexpr int BLOCK_SLABS = CONSUMERS * WARPGROUP_WARPS;
constexpr int MAX_WIDTH = 256;
constexpr int MAX_STAGES = 16;
// A stage has 128 bytes of each slot's inputs.
constexpr int STAGE_K = SWIZZLE_BYTES / sizeof(u16);
constexpr int ROW_VECTORS = SWIZZLE_BYTES / VECTOR_BYTES;
// A panel has 128 bytes of each row of the weights. Quantized ones last for several stages.
constexpr int PANEL_BYTES = BLOCK_SLABS * MMA_M * SWIZZLE_BYTES;
template <class Weights>
constexpr int STAGES_PER_PANEL = 16 / Weights::BITS;
// The outputs leave through two buffers for each consumer, of so many slots.
constexpr int CHUNK_SLOTS = 32;
constexpr int CHUNK_BYTES = CHUNK_SLOTS * SWIZZLE_BYTES;

static_assert(2 * MAX_STAGES == WARP_SIZE, "a lane for each barrier");

// `Schedule` of wgmma.rs.
struct Schedule {
    Divisor row_blocks;
    u32 stages;
    u32 expert_slabs;  // from one expert to the next, in the tensor map's last dimension
};

// The barriers, the outputs' buffers, a ring of panels, and a ring of inputs. Both rings have as
// many places, so a panel is free again when the stage that loads it is.
struct Memory {
    static constexpr int CHUNKS = SWIZZLE_ALIGNMENT;
    static constexpr int PANELS = CHUNKS + 2 * CONSUMERS * CHUNK_BYTES;

    u32 start;
    u32 stages;
    u32 width;

    TS_DEVICE Barrier full(int stage) const { return {start + Barrier::BYTES * stage}; }
    TS_DEVICE Barrier empty(int stage) const { return full(MAX_STAGES + stage); }
    TS_DEVICE u32 chunk(u32 consumer, u32 turn) const {
        return start + CHUNKS + (2 * consumer + turn % 2) * CHUNK_BYTES;
    }
    TS_DEVICE u32 panel(int place) const { return start + PANELS + place * PANEL_BYTES; }
    TS_DEVICE u32 inputs(int stage) const { return panel(stages) + stage * width * SWIZZLE_BYTES; }

    // One warp calls it. A stage is full after each producer's copies, and after the panel's.
    TS_DEVICE void init_barriers() const {
        const bool is_empty_barrier = lane_index() >= MAX_STAGES;
        full(lane_index()).init(is_empty_barrier ? BLOCK_SLABS : WARPGROUP_SIZE + 1);
        fence_barrier_init();
    }
};

// A warpgroup. TMA cannot gather rows, so its threads copy the inputs.
template <class Weights>
struct Producer {
    static constexpr int ROWS_AT_ONCE = WARPGROUP_SIZE / ROW_VECTORS;
    static constexpr int MAX_COPIES = MAX_WIDTH / ROWS_AT_ONCE;

    const Product& p;
    const Schedule& schedule;
    const TensorMap& weights;  // [slabs, halves, rows of a half, bytes]
    const Memory memory;
    PipelineState next;
    PipelineState next_panel;

    // One thread calls it.
    TS_DEVICE void load_panel(const Task& task, u32 stage_index, Barrier full) {
        if (stage_index % STAGES_PER_PANEL<Weights> != 0) return full.arrive();
        const int byte = stage_index / STAGES_PER_PANEL<Weights> * SWIZZLE_BYTES;
        const int slab = task.expert * schedule.expert_slabs + task.row_block * BLOCK_SLABS;
        full.arrive_and_expect(PANEL_BYTES);
        tma_load(memory.panel(next_panel.stage), weights, int4{byte, 0, 0, slab}, full,
                 task.weights_policy());
        next_panel.advance(memory.stages);
    }

    TS_DEVICE void load(const Task& task) {
        const u32 first_slot = threadIdx.x / ROW_VECTORS;
        const u32 vector = threadIdx.x % ROW_VECTORS;
        const auto has_copy = [&](int i) { return first_slot + i * ROWS_AT_ONCE < task.slots; };
        u32 rows[MAX_COPIES];
#pragma unroll
        for (int i = 0; i < MAX_COPIES; ++i) {
            const u32 slot = task.first_slot + first_slot + i * ROWS_AT_ONCE;
            if (has_copy(i)) rows[i] = p.input_row(p.tokens, slot);
        }

        const u32 pitch_bytes = p.inputs.pitch * sizeof(u16);
#pragma unroll 1
        for (u32 index = 0; index * STAGE_K < p.k; ++index) {
            const Barrier full = memory.full(next.stage);
            memory.empty(next.stage).wait(next.parity ^ 1);
            if (threadIdx.x == 0) load_panel(task, index, full);

            const u32 k = index * STAGE_K + vector * RUN;
            const u8* from = reinterpret_cast<const u8*>(p.inputs.data + (k < p.k ? k : 0));
            const u32 to = memory.inputs(next.stage) + swizzled<SWIZZLE_BYTES>(first_slot, vector);
#pragma unroll
            for (int i = 0; i < MAX_COPIES; ++i) {
                if (i % 4 == 0 && i * ROWS_AT_ONCE >= task.slots) break;
                if (!has_copy(i)) continue;
                copy_async(to + i * ROWS_AT_ONCE * SWIZZLE_BYTES,
                           from + size_t(rows[i]) * pitch_bytes, k < p.k);
            }
            full.arrive_after_copies();
            next.advance(memory.stages);
        }
    }

    TS_DEVICE void run() {
        for (Tasks tasks(p.tiles, schedule.row_blocks); tasks.has_next();) load(tasks.next());
        // A thread must outlive its copies.
        commit_copies();
        wait_for_copies<0>();
    }
};
