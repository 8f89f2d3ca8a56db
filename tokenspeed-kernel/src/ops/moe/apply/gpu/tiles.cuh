// How the routes are cut into tiles. A route is one of a token's experts.
//
// The routes are sorted by expert, and a route's place in that order is its slot. A tile is a run
// of one expert's slots.
#pragma once

#include <tokenspeed/cache.cuh>

#include "../../../divisor.cuh"

// The tiles of a group read the same weights at about the same time, so they share them in L2.
constexpr u32 MAX_GROUP_TILES = 8;
// The tiles of a group are as even as multiples of this allow.
constexpr u32 TILE_STEP = 16;

// Neighbouring tiles of one expert. The list has a copy for each of them.
struct alignas(VECTOR_BYTES) Group {
    u32 expert;
    u32 first_slot;
    u32 slots;  // 0 past the last tile
    u32 first_tile;
};

// `TileList` of call.rs.
struct TileList {
    Group* groups;
    u32 capacity;
    u32 width;  // the most slots of a tile
};

// A tile, times one block of its expert's rows.
struct Task {
    u32 expert;
    u32 first_slot;
    u32 slots;
    u32 row_block;
    bool shares_weights;  // with other tiles

    // The shuffles tell ptxas that all lanes agree. The whole warp must call it.
    TS_DEVICE Task uniform() const {
        const auto of_first_lane = [](u32 value) { return __shfl_sync(ALL_LANES, value, 0); };
        return {of_first_lane(expert), of_first_lane(first_slot), of_first_lane(slots),
                of_first_lane(row_block), of_first_lane(shares_weights) != 0};
    }

    // Weights that are read once should not push the inputs out of L2.
    TS_DEVICE u64 weights_policy() const { return shares_weights ? evict_normal() : evict_first(); }
};

// Every `stride`-th task, by default those of this block. Each is looked up one task ahead.
class Tasks {
  public:
    TS_DEVICE Tasks(const TileList& list, Divisor row_blocks, u32 first = blockIdx.x,
                    u32 stride = gridDim.x)
        : list(list), row_blocks(row_blocks), stride(stride), index(first) {
        look_up();
    }

    TS_DEVICE bool has_next() const { return group.slots > 0; }

    TS_DEVICE Task next() {
        const u32 in_group = index - group.first_tile * row_blocks.value;
        // With few tokens most groups are one tile, which spares the divisions.
        Task task = {group.expert, group.first_slot, group.slots, in_group, false};
        if (group.slots > list.width) task = of_several_tiles(in_group);
        index += stride;
        look_up();
        return task;
    }

  private:
    TS_DEVICE Task of_several_tiles(u32 in_group) const {
        const u32 tiles = ceil_div(group.slots, list.width);
        const u32 even_width = ceil_div(group.slots, tiles * TILE_STEP) * TILE_STEP;
        const u32 width = min(even_width, list.width);
        const u32 skipped = in_group % tiles * width;
        return {group.expert, group.first_slot + skipped, min(width, group.slots - skipped),
                in_group / tiles, true};
    }

    TS_DEVICE void look_up() {
        const u32 tile = row_blocks.divide(index).quotient;
        group = {};
        if (tile < list.capacity) group = list.groups[tile];
    }

    const TileList& list;
    const Divisor row_blocks;
    const u32 stride;
    u32 index;
    Group group;
};
