// The shared memory of kernel.cu: a ring of stages for each team.
#pragma once

#include <tokenspeed/swizzle.cuh>
#include <tokenspeed/tma.cuh>

#include "../formats.cuh"

constexpr int MAX_TEAMS = 2;
constexpr int MAX_STAGES = 8;
// Of a team. With no splits, they have the rows of one fp8 scale.
constexpr int CONSUMERS = 8;
// Of a tile.
constexpr int MAX_WIDTH = 32;
// A row is whole units, and its last step multiplies only those that it has.
constexpr int UNIT_K = 64;
// A step is 128 bytes of each row of a slab.
constexpr int STEP_BYTES = MMA_M * SWIZZLE_BYTES;
template <class Weights>
constexpr int STEP_K = SWIZZLE_BYTES * 8 / Weights::BITS;

// cp.async under a predicate, so that a run of these has no branches.
template <int BYTES>
TS_DEVICE void copy_async_if(bool is_wanted, u32 to, const void* from) {
#define COPY(cache_level)                                                                        \
    asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %0, 0; @wanted cp.async." cache_level \
                 ".shared.global [%1], [%2], %3; }"                                              \
                 :                                                                               \
                 : "r"(u32(is_wanted)), "r"(to), "l"(from), "n"(BYTES)                           \
                 : "memory")
    // `.cg`, which bypasses L1, takes only copies of 16 bytes.
    if constexpr (BYTES == VECTOR_BYTES) {
        COPY("cg");
    } else {
        COPY("ca");
    }
#undef COPY
}

// `Schedule` of mod.rs.
struct Schedule {
    Divisor row_blocks;
    u32 expert_slabs;   // from one expert to the next, in the tensor map's last dimension
    u32 task_slabs;     // CONSUMERS / splits
    u32 splits;         // So many consumers take turns at the steps of one slab.
    u32 slot_bytes;     // of a stage's inputs, with their padding
    u32 scales_offset;  // in a stage
    u32 stage_bytes;
    u32 stages;
};

// A task, as the consumers need it. The addresses are those of its first row and slot.
struct alignas(VECTOR_BYTES) TaskInfo {
    u16* outputs;
    u32 slots;  // 0 after the last task
    u32 first_bias;
};

struct StageHeader {
    u64 full;
    u64 empty;
    TaskInfo task;  // if a task starts with this stage
};

__shared__ StageHeader stage_headers[MAX_TEAMS][MAX_STAGES];

// A stage has a step of weights for each consumer, then each slot's inputs for those steps, and
// their scales.
struct Stage {
    u32 start;
    u32 header;

    TS_DEVICE Barrier full() const { return {header}; }
    TS_DEVICE Barrier empty() const { return {header + Barrier::BYTES}; }
    TS_DEVICE TaskInfo& task() const { return shared_pointer<StageHeader>(header)->task; }

    // These two count from `start`.
    static TS_DEVICE u32 weights_offset(u32 consumer) { return consumer * STEP_BYTES; }
    static TS_DEVICE u32 inputs_offset(const Schedule& schedule, u32 slot) {
        return weights_offset(CONSUMERS) + slot * schedule.slot_bytes;
    }
};

// A warp's position in the ring.
class Ring {
  public:
    TS_DEVICE Ring(const Schedule& schedule, const void* shared, u32 team)
        : schedule(schedule),
          first{shared_address(shared) + team * schedule.stages * schedule.stage_bytes,
                shared_address(stage_headers[team])} {}

    // One warp calls it. A stage is full after TMA's copies, and those of both producers' lanes.
    TS_DEVICE void init_barriers() const {
        if (lane_index() < MAX_STAGES) {
            stage_at(lane_index()).full().init(1 + 2 * WARP_SIZE);
            stage_at(lane_index()).empty().init(CONSUMERS * WARP_SIZE);
        }
        fence_barrier_init();
    }

    TS_DEVICE Stage stage() const { return stage_at(state.stage); }
    TS_DEVICE void wait_until_full() const { stage().full().wait(state.parity); }
    TS_DEVICE void wait_until_empty() const { stage().empty().wait(state.parity ^ 1); }
    TS_DEVICE void advance() { state.advance(schedule.stages); }

  private:
    TS_DEVICE Stage stage_at(u32 index) const {
        return {first.start + index * schedule.stage_bytes,
                first.header + index * u32(sizeof(StageHeader))};
    }

    const Schedule& schedule;
    const Stage first;
    PipelineState state;
};
