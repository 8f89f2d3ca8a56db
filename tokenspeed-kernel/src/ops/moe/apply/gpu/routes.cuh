// The routes of a call, and the sort of as few as a warp has lanes. sort.cu sorts more.
#pragma once

#include <tokenspeed/reduce.cuh>
#include <tokenspeed/tensors.cuh>

#include "tiles.cuh"

// The slot of a route whose id no expert has.
constexpr u32 NO_SLOT = ~0u;

// `Routes` of call.rs.
struct Routes {
    Indices ids;
    u64 ids_pitch;
    u32* slots;  // by route
    u32 count;
    Divisor top_k;
    u32 experts;

    TS_DEVICE u32 token(u32 route) const { return top_k.divide(route).quotient; }
    TS_DEVICE Index id(u32 route) const {
        const Division in_token = top_k.divide(route);
        return ids.skip(in_token.quotient * ids_pitch).load(in_token.remainder);
    }
};

TS_DEVICE void list_tiles(const TileList& list, const Group& all_of_expert) {
    const u32 group_slots = MAX_GROUP_TILES * list.width;
#pragma unroll 1
    for (u32 tile = 0; tile * list.width < all_of_expert.slots; ++tile) {
        const u32 group = tile / MAX_GROUP_TILES;
        const u32 skipped = group * group_slots;
        list.groups[all_of_expert.first_tile + tile] = {
            all_of_expert.expert, all_of_expert.first_slot + skipped,
            min(all_of_expert.slots - skipped, group_slots),
            all_of_expert.first_tile + group * MAX_GROUP_TILES};
    }
}

// Fills the list of tiles and each slot's token, both of which have an entry for every lane.
// Returns the slot of the lane's route. Experts take their slots in the order of their first
// routes.
TS_DEVICE u32 sort_in_warp(const Routes& routes, const TileList& tiles, u32* tokens) {
    const u32 route = lane_index();
    const u32 expert =
        route < routes.count ? routes.id(route).at_most(routes.experts) : routes.experts;
    const bool has_expert = expert < routes.experts;
    const u32 lanes_of_expert = __match_any_sync(ALL_LANES, expert);
    const u32 first_lane = __ffs(lanes_of_expert) - 1;

    // The first lane of an expert stands for all of them.
    const u32 own_slots = has_expert && route == first_lane ? __popc(lanes_of_expert) : 0;
    const u32 own_tiles = ceil_div(own_slots, tiles.width);
    const u32 first_slot = warp_inclusive_sum(own_slots) - own_slots;
    const u32 first_tile = warp_inclusive_sum(own_tiles) - own_tiles;
    tiles.groups[route] = {};
    __syncwarp();
    list_tiles(tiles, {expert, first_slot, own_slots, first_tile});

    const u32 earlier_lanes = (1u << route) - 1;
    const u32 in_expert = __popc(lanes_of_expert & earlier_lanes);
    const u32 slot = __shfl_sync(ALL_LANES, first_slot, first_lane) + in_expert;
    if (!has_expert) return NO_SLOT;
    tokens[slot] = routes.token(route);
    return slot;
}
