// The first and the last kernel of moe.apply: sorting the routes, and adding up their outputs.
//
// The order of an expert's slots differs from run to run. No value depends on it.
// module: moe_routes sm_80 sm_90

#include <tokenspeed/rows.cuh>
#include <tokenspeed/tensors.cuh>

#include "../../../scan.cuh"
#include "tiles.cuh"

// The slot of a route whose id no expert has.
constexpr u32 NO_SLOT = ~0u;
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
    Indices ids;
    u64 ids_pitch;
    u32 routes;
    u32 top_k;
    u32 experts;
    Counts* counts;  // by expert
    u32* slots;      // by route
    u32* tokens;     // by slot
    TileList tiles;
};

// Calls `visit(route, expert)` for this thread's share of some routes, with `p.experts` for none.
template <class Visit>
TS_DEVICE void for_each_route(const Sorting& p, u32 start, u32 end, Visit visit) {
#pragma unroll 1
    for (u32 first = start + threadIdx.x; first < end; first += AT_ONCE * blockDim.x) {
        Index ids[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            const u32 route = min(first + i * blockDim.x, end - 1);
            ids[i] = p.ids.skip(route / p.top_k * p.ids_pitch).load(route % p.top_k);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            const u32 route = first + i * blockDim.x;
            if (route < end) visit(route, ids[i].at_most(p.experts));
        }
    }
}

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

// Turns each expert's `earlier` into the slot of this block's first route. Block 0 lists the tiles.
TS_DEVICE void lay_out_slots(const Sorting& p, volatile Counts* counts) {
    u32 slots_so_far = 0;
    u32 tiles_so_far = 0;
#pragma unroll 1
    for (u32 first = 0; first < p.experts; first += blockDim.x) {
        const u32 expert = first + threadIdx.x;
        const u32 count = expert < p.experts ? counts[expert].earlier + counts[expert].later : 0;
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
    const u32 share = (p.routes + gridDim.x - 1) / gridDim.x;
    const u32 own_start = blockIdx.x * share;
#pragma unroll 1
    for (u32 expert = threadIdx.x; expert < p.experts; expert += blockDim.x) counts[expert] = {};
    __syncthreads();
    for_each_route(p, 0, p.routes, [&](u32 route, u32 expert) {
        if (expert == p.experts) return;
        atomicAdd(route < own_start ? &counts[expert].earlier : &counts[expert].later, 1);
    });
    __syncthreads();
    lay_out_slots(p, counts);
    __syncthreads();
    for_each_route(p, own_start, min(own_start + share, p.routes), [&](u32 route, u32 expert) {
        const u32 slot = expert < p.experts ? atomicAdd(&counts[expert].earlier, 1) : NO_SLOT;
        p.slots[route] = slot;
        if (slot != NO_SLOT) p.tokens[slot] = route / p.top_k;
    });
}

extern "C" __global__ void __launch_bounds__(1024) moe_sort(const Sorting p) {
    __shared__ Counts counts[MAX_SHARED_EXPERTS];
    follow_previous_kernel();
    if (p.experts <= MAX_SHARED_EXPERTS) {
        sort(p, counts);
    } else {
        sort(p, p.counts);
    }
}

// `Summing` of call.rs.
struct Summing {
    Matrix<const u16> outputs;  // by slot; each row is whole vectors
    const u32* slots;
    Matrix<const float> weights;
    Matrix<u16> out;
    u32 hidden;
    u32 top_k;
    u32 blocks_per_token;
};

// A thread adds one vector of each of a token's outputs, in the order of its routes.
template <class T>
TS_DEVICE void sum(const Summing& p) {
    using Vector = Pack<T, PACK_WIDTH>;
    const size_t token = blockIdx.x / p.blocks_per_token;
    const u32 column = (blockIdx.x % p.blocks_per_token * blockDim.x + threadIdx.x) * PACK_WIDTH;
    if (column >= p.hidden) return;

    float sums[PACK_WIDTH] = {};
#pragma unroll 1
    for (u32 first = 0; first < p.top_k; first += AT_ONCE) {
        u32 slots[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            slots[i] = first + i < p.top_k ? p.slots[token * p.top_k + first + i] : NO_SLOT;
        }
        Vector outputs[AT_ONCE] = {};
        float weights[AT_ONCE] = {};
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            if (slots[i] == NO_SLOT) continue;
            outputs[i] = Vector::load(p.outputs.row(slots[i]) + column);
            weights[i] = p.weights.row(token)[first + i];
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
#pragma unroll
            for (int j = 0; j < PACK_WIDTH; ++j) sums[j] += weights[i] * outputs[i][j];
        }
    }

    u16* out = p.out.row(token) + column;
    if (size_t(out) % VECTOR_BYTES == 0 && column + PACK_WIDTH <= p.hidden) {
        Vector::of([&](int j) { return sums[j]; }).store(out);
        return;
    }
#pragma unroll
    for (int j = 0; j < PACK_WIDTH; ++j) {
        if (column + j < p.hidden) out[j] = T::narrow(sums[j]);
    }
}

#define KERNEL(name, T)                                          \
    extern "C" __global__ void moe_sum_##name(const Summing p) { \
        follow_previous_kernel();                                \
        sum<T>(p);                                               \
    }

KERNEL(fp16, Fp16)
KERNEL(bf16, Bf16)
