// A block of the step's kernel. One warp, the producer, streams weights and cached keys into a
// ring, and goes on into later tasks while the consumers wait for activations.
#pragma once

#include <tokenspeed/mma.cuh>
#include <tokenspeed/sync.cuh>

#include "tasks.cuh"

using T = ELEMENT;

// The producer's warp comes after the consumers.
constexpr int CONSUMER_WARPS = 8;
constexpr int CONSUMER_THREADS = CONSUMER_WARPS * WARP_SIZE;
constexpr int THREADS = CONSUMER_THREADS + WARP_SIZE;
constexpr int MAX_SEQUENCES = MMA_N;
constexpr int MAX_STAGES = 16;
// A stage holds up to so much of each row of a slab: 16 rows of the weights.
constexpr int MAX_STAGE_K = 512;
constexpr int STAGE_BYTES = MMA_M * MAX_STAGE_K * sizeof(u16);

TS_DEVICE void sync_consumers() { named_barrier_sync(1, CONSUMER_THREADS); }
// The warps come from different places in the code, which `bar.sync` does not allow.
TS_DEVICE void sync_with_producer() {
    asm volatile("barrier.sync 2, %0;" ::"n"(THREADS) : "memory");
}

// Each side has its own copy, with its own position.
struct Ring {
    u32 barriers;
    u32 start;
    u32 stages;
    PipelineState next;

    TS_DEVICE Barrier full(int stage) const { return {barriers + stage * Barrier::BYTES}; }
    TS_DEVICE Barrier empty(int stage) const { return full(MAX_STAGES + stage); }
    TS_DEVICE u32 stage() const { return start + next.stage * STAGE_BYTES; }
    TS_DEVICE u32 end() const { return start + stages * STAGE_BYTES; }
};

struct Producer {
    const Params& p;
    Ring ring;

    TS_DEVICE Barrier full() const { return ring.full(ring.next.stage); }
    TS_DEVICE void advance() { ring.next.advance(ring.stages); }

    // More loads in flight would not arrive sooner, and activations would queue behind them.
    TS_DEVICE u32 acquire() const {
        const int earlier = ring.next.stage - int(p.stages_in_flight);
        const bool is_of_last_round = earlier < 0;
        ring.full(is_of_last_round ? earlier + ring.stages : earlier)
            .wait(ring.next.parity ^ is_of_last_round);
        ring.empty(ring.next.stage).wait(ring.next.parity ^ 1);
        // No lane still waits for a barrier that the next load moves on.
        __syncwarp();
        return ring.stage();
    }
};

// Every consumer warp waits for every stage, and releases it.
struct Consumer {
    const Params& p;
    Ring ring;
    Exchange exchange;
    Tracer& tracer;
    u32 task_index;

    // For one task at a time.
    TS_DEVICE u32 scratch() const { return ring.end(); }

    TS_DEVICE u32 wait_for_stage() const {
        ring.full(ring.next.stage).wait(ring.next.parity);
        return ring.stage();
    }

    TS_DEVICE void release_stage() {
        __syncwarp();
        if (lane_index() == 0) ring.empty(ring.next.stage).arrive();
        ring.next.advance(ring.stages);
    }

    TS_DEVICE void trace_wait(Kind kind, const Header& task) const {
        tracer.begin_wait(u32(kind), task.owner, task_index);
    }
    TS_DEVICE void trace_work(Kind kind, const Header& task) const {
        tracer.begin(u32(kind), task.owner, task_index);
    }
};
