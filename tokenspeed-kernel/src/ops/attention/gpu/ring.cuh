// A ring in shared memory, from a producer to the warps that read it.
#pragma once

#include <tokenspeed/barrier.cuh>

using namespace tokenspeed;

// Slots that a producer fills in turn. Each side has its own copy, with its own position.
template <int SLOTS, int SLOT_BYTES>
struct Ring {
    static constexpr int BYTES = SLOTS * SLOT_BYTES;
    static constexpr int BARRIERS_BYTES = 2 * SLOTS * Barrier::BYTES;

    u32 slots;
    u32 barriers;
    PipelineState next;

    TS_DEVICE u32 slot() const { return slots + next.stage * SLOT_BYTES; }
    TS_DEVICE Barrier full() const { return {barriers + 2 * next.stage * Barrier::BYTES}; }
    TS_DEVICE Barrier empty() const { return {full().address + Barrier::BYTES}; }
    TS_DEVICE void advance() { next.advance(SLOTS); }

    // One thread calls it.
    TS_DEVICE void init(int readers, int filling_warps = 1) const {
#pragma unroll
        for (int slot = 0; slot < SLOTS; ++slot) {
            Barrier{barriers + 2 * slot * Barrier::BYTES}.init(filling_warps);
            Barrier{barriers + (2 * slot + 1) * Barrier::BYTES}.init(readers);
        }
    }

    TS_DEVICE u32 wait_until_empty() const {
        empty().wait(next.parity ^ 1);
        return slot();
    }
    TS_DEVICE u32 wait_until_full() const {
        full().wait(next.parity);
        return slot();
    }

    // The whole of a reading warp calls it.
    TS_DEVICE void release() {
        __syncwarp();
        if (lane_index() == 0) empty().arrive();
        advance();
    }

    // For a ring whose readers are counted by thread. racecheck follows a barrier only from the
    // threads that arrive at it, so it needs this after plain accesses.
    TS_DEVICE void release_by_thread() {
        empty().arrive();
        advance();
    }
};
