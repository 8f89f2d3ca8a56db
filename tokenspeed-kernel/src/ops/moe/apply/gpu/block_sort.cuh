// Every block of a product sorts a few routes for itself, which takes less time than a launch that
// does.
#pragma once

#include "product.cuh"

__shared__ Group block_groups[WARP_SIZE];
__shared__ u32 block_tokens[WARP_SIZE];

// One warp calls it, before a barrier of the block. `width` is that of `p.tiles`, and may be a
// constant.
TS_DEVICE void sort_in_block(const Product& p, u32 width) {
    const u32 slot = sort_in_warp(p.routes, {block_groups, WARP_SIZE, width}, block_tokens);
    const bool tells_the_sum = p.is_gated && blockIdx.x == 0;
    if (tells_the_sum && lane_index() < p.routes.count) p.routes.slots[lane_index()] = slot;
}

// These two give the result of whichever sort there was.
TS_DEVICE TileList sorted_tiles(const Product& p, u32 width) {
    return {p.sorts_itself ? block_groups : p.tiles.groups, p.tiles.capacity, width};
}
TS_DEVICE const u32* sorted_tokens(const Product& p) {
    return p.sorts_itself ? block_tokens : p.tokens;
}
