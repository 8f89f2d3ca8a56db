// The first kernel of moe.apply, which sorts the routes by expert.
//
// The order of an expert's slots differs from run to run. No value depends on it.
// module: moe_sort sm_80 sm_90

#include <tokenspeed/dependent_launch.cuh>

#include "../../../scan.cuh"
#include "routes.cuh"

// With more, one block sorts, with its counts in global memory.
constexpr u32 MAX_SHARED_EXPERTS = 2048;
// The routes whose loads a thread has in flight.
constexpr int AT_ONCE = 8;

// An expert's routes before this block's own, and the others.
struct Counts {
    u32 earlier;
    u32 later;
};

// `Sorting` of call.rs.
struct Sorting {
    Routes routes;
    Counts* counts;  // by expert
    u32* tokens;     // by slot
    TileList tiles;
};

// Calls `visit(route, expert)` for this thread's share of some routes. The expert past the last
// stands for none.
template <class Visit>
TS_DEVICE void for_each_route(const Sorting& p, u32 start, u32 end, Visit visit) {
#pragma unroll 1
    for (u32 first = start + threadIdx.x; first < end; first += AT_ONCE * blockDim.x) {
        Index ids[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            const u32 route = min(first + i * blockDim.x, end - 1);
            ids[i] = p.routes.id(route);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            const u32 route = first + i * blockDim.x;
            if (route < end) visit(route, ids[i].at_most(p.routes.experts));
        }
    }
}

// Turns each expert's `earlier` into the slot of this block's first route. Block 0 lists the tiles.
TS_DEVICE void lay_out_slots(const Sorting& p, volatile Counts* counts) {
    u32 slots_so_far = 0;
    u32 tiles_so_far = 0;
#pragma unroll 1
    for (u32 first = 0; first < p.routes.experts; first += blockDim.x) {
        const u32 expert = first + threadIdx.x;
        const u32 count =
            expert < p.routes.experts ? counts[expert].earlier + counts[expert].later : 0;
        const Scan slots = prefix_sum({blockDim.x}, count);
        const Scan tiles = prefix_sum({blockDim.x}, ceil_div(count, p.tiles.width));
        if (count > 0) {
            const u32 first_slot = slots_so_far + slots.before;
            counts[expert].earlier = counts[expert].earlier + first_slot;
            if (blockIdx.x == 0) {
                list_tiles(p.tiles, {expert, first_slot, count, tiles_so_far + tiles.before});
            }
        }
        slots_so_far += slots.total;
        tiles_so_far += tiles.total;
    }
    if (blockIdx.x > 0) return;
#pragma unroll 1
    for (u32 tile = tiles_so_far + threadIdx.x; tile < p.tiles.capacity; tile += blockDim.x) {
        p.tiles.groups[tile] = {};
    }
}

// Every block counts all routes, which is cheap, and then gives slots to its own.
TS_DEVICE void sort(const Sorting& p, Counts* counts) {
    const u32 experts = p.routes.experts;
    const u32 share = (p.routes.count + gridDim.x - 1) / gridDim.x;
    const u32 own_start = blockIdx.x * share;
    const u32 own_end = min(own_start + share, p.routes.count);
#pragma unroll 1
    for (u32 expert = threadIdx.x; expert < experts; expert += blockDim.x) counts[expert] = {};
    __syncthreads();
    for_each_route(p, 0, p.routes.count, [&](u32 route, u32 expert) {
        if (expert == experts) return;
        atomicAdd(route < own_start ? &counts[expert].earlier : &counts[expert].later, 1);
    });
    __syncthreads();
    lay_out_slots(p, counts);
    __syncthreads();
    for_each_route(p, own_start, own_end, [&](u32 route, u32 expert) {
        const u32 slot = expert < experts ? atomicAdd(&counts[expert].earlier, 1) : NO_SLOT;
        p.routes.slots[route] = slot;
        if (slot != NO_SLOT) p.tokens[slot] = p.routes.token(route);
    });
}

extern "C" __global__ void __launch_bounds__(1024) moe_sort(const Sorting p) {
    __shared__ Counts counts[MAX_SHARED_EXPERTS];
    follow_previous_kernel();
    if (p.routes.experts <= MAX_SHARED_EXPERTS) {
        sort(p, counts);
    } else {
        sort(p, p.counts);
    }
}
