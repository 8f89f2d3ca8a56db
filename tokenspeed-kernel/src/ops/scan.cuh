// Prefix sums over the threads of a block.
#pragma once

#include <tokenspeed/reduce.cuh>
#include <tokenspeed/sync.cuh>

using namespace tokenspeed;

struct Scan {
    u32 before;  // the sum over the threads before this one
    u32 total;
};

// The first `threads` of a block, which are whole warps.
struct Team {
    static constexpr int BARRIER = 1;

    u32 threads;

    TS_DEVICE u32 warps() const { return threads / WARP_SIZE; }
    TS_DEVICE void sync() const { named_barrier_sync(BARRIER, threads); }
};

// Every thread of the team must call it.
TS_DEVICE Scan prefix_sum(Team team, u32 value) {
    __shared__ u32 warp_totals[WARP_SIZE];
    const u32 lane = lane_index();
    const u32 up_to_own = warp_inclusive_sum(value);
    if (lane == WARP_SIZE - 1) warp_totals[warp_index()] = up_to_own;
    team.sync();
    const u32 of_warp = lane < team.warps() ? warp_totals[lane] : 0;
    // The next call may overwrite the totals.
    team.sync();
    const u32 of_earlier_warps = __reduce_add_sync(ALL_LANES, lane < warp_index() ? of_warp : 0);
    return {of_earlier_warps + up_to_own - value, __reduce_add_sync(ALL_LANES, of_warp)};
}
